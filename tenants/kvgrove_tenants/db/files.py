"""Making files survive a loss of power."""

import os
from pathlib import Path


def sync(path: Path) -> None:
    """Write out a file's contents, or a folder's list of names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_file(path: Path, data: bytes) -> None:
    """Replace a file atomically, readable by its owner alone. It must have one writer at a time."""
    # The next writer takes over a draft that a crash left, so no copy of the data lingers.
    draft = path.with_name(f".{path.name}.draft")
    draft.unlink(missing_ok=True)
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        if os.geteuid() == 0 and path.exists():
            # After `sudo`, the server's own user must still be able to read it.
            os.fchown(file.fileno(), path.stat().st_uid, path.stat().st_gid)
        file.write(data)
    sync(draft)
    draft.replace(path)
    sync(path.parent)
