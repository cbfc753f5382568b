"""The `kvgrove` command and its subcommands."""
