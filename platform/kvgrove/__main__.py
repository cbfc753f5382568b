"""`python -m kvgrove`, the same as the `kvgrove` command."""

import sys

if __name__ == "__main__":
    # `-m` puts the current folder first on the module path, where its files would hide libraries.
    if not sys.flags.safe_path:
        del sys.path[0]

    from kvgrove.cli.main import main

    main(prog_name="kvgrove")
