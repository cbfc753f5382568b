"""Makes glibc return freed memory to the system. With another C library, these do nothing."""

import ctypes

_M_MMAP_THRESHOLD = -3  # from <malloc.h>
_LARGE_BYTES = 2**19


def give_back_freed_memory() -> None:
    """glibc keeps a freed block resident if something small was allocated behind it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def map_large_blocks() -> None:
    """From now on each large block is a mapping of its own, which goes when it is freed.

    Left alone, glibc raises this threshold to the largest block freed. A full table whose keys
    keep changing is copied every so often, and each copy would leave a hole in some thread's heap.
    """
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_MMAP_THRESHOLD, _LARGE_BYTES)
