"""Anonymous files in memory, through which processes on one machine pass large data. Linux only.

A file is written once and has no path, so nothing is left of it when its writer ends.
"""

import os
import secrets
from collections.abc import Iterable
from io import BufferedReader

from kvgrove.protocol import MemoryFile


def write_file(buffers: Iterable[memoryview]) -> MemoryFile:
    """A new file, which lasts until `close_file`. Raises OSError."""
    name = f"kvgrove-{secrets.token_hex(16)}"
    descriptor = os.memfd_create(name)
    try:
        with open(descriptor, "wb", closefd=False) as file:
            file.writelines(buffers)
    except OSError:
        os.close(descriptor)
        raise
    return MemoryFile(os.getpid(), descriptor, name)


def close_file(file: MemoryFile) -> None:
    """In the process that wrote it. Those who are reading it can finish."""
    os.close(file.descriptor)


def open_file(file: MemoryFile) -> BufferedReader:
    """For reading, in any process. Raises OSError if its writer has closed it or has ended."""
    # The number may stand for anything by now, and O_PATH only refers to it without opening it.
    reference = os.open(f"/proc/{file.pid}/fd/{file.descriptor}", os.O_PATH)
    try:
        path = f"/proc/self/fd/{reference}"
        if os.readlink(path) != f"/memfd:{file.name} (deleted)":
            raise FileNotFoundError(f"{file.name} has been closed")
        return open(path, "rb")
    finally:
        os.close(reference)


def read_file(file: MemoryFile, buffers: Iterable[memoryview]) -> bool:
    """Fill the buffers. Returns false if the file is gone, or has another size."""
    try:
        with open_file(file) as opened:
            is_filled = all(opened.readinto(buffer) == len(buffer) for buffer in buffers)
            return is_filled and not opened.read(1)
    except OSError:
        return False
