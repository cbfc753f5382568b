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
