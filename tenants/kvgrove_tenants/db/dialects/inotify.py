"""Linux's inotify, for one file."""

import asyncio
import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

_IN_ATTRIB = 0x4


@contextmanager
def watching(path: Path, on_touch: Callable[[], None]) -> Iterator[bool]:
    """Call `on_touch` on the event loop whenever a process sets the file's times.

    Yields False if that cannot be done: on another system, or past the user's limit of watches.
    """
    libc = ctypes.CDLL(None)
    flags = os.O_NONBLOCK | os.O_CLOEXEC
    if not hasattr(libc, "inotify_init1") or (descriptor := libc.inotify_init1(flags)) < 0:
        yield False
        return

    def read_events() -> None:
        os.read(descriptor, 65536)
        on_touch()

    loop = asyncio.get_running_loop()
    loop.add_reader(descriptor, read_events)
    try:
        yield libc.inotify_add_watch(descriptor, bytes(path), _IN_ATTRIB) >= 0
    finally:
        loop.remove_reader(descriptor)
        os.close(descriptor)
