"""The disk tier's folders: one for each replica, locked by its worker, with one for each tenant."""

import fcntl
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from kvgrove.errors import StartError

NAME_PATTERN = "[0-9a-f]" * 32  # of tenants' folders and of their files
_LOCK = "kvgrove.lock"


def erase_all_but(parent: Path, names: Collection[str]) -> None:
    """The operator's folder may hold other things, so only what has our names goes."""
    for lock in parent.glob(f"*/{_LOCK}"):
        if lock.parent.name not in names:
            for path in lock.parent.glob(NAME_PATTERN):
                shutil.rmtree(path, ignore_errors=True)
            with suppress(OSError):
                lock.unlink()
                lock.parent.rmdir()


def erase_unlocked(parent: Path) -> None:
    """Remove the tenants' folders of each replica that no running worker has locked."""
    for lock in parent.glob(f"*/{_LOCK}"):
        with suppress(OSError), lock.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for path in lock.parent.glob(NAME_PATTERN):
                shutil.rmtree(path, ignore_errors=True)


def lock_folder(path: Path) -> None:
    """Make the folder, and lock it until the process ends. Raises StartError."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.mkdir(mode=0o700, exist_ok=True)
        descriptor = os.open(path / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise StartError(
            f"Cannot use {path} for the disk cache: {error.strerror}. Change --disk-cache-dir."
        ) from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(descriptor)
        raise StartError(
            f"Cannot lock the disk cache in {path}: {error.strerror}. If another server uses it, "
            "give each its own --disk-cache-dir."
        ) from None
