"""Repacks several weights at a time, each on one thread."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from threadpoolctl import threadpool_limits

_MAX_THREADS = 4  # each holds a copy or two of the weight that it repacks

Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]


@contextmanager
def repacking_threads(device: torch.device) -> Iterator[Map]:
    """Gives a `map`. For a GPU it stays on this thread, which has the current device.

    Repacking is thousands of short copies. If torch split each one among its threads, they would
    all wait whenever one lost its core, as happens while the checkpoint is being hashed.
    """
    if device.type != "cpu":
        yield map
        return
    threads = min(torch.get_num_threads(), _MAX_THREADS)
    with _one_openmp_thread(), ThreadPoolExecutor(threads, initializer=_one_openmp_thread) as pool:
        yield pool.map


def _one_openmp_thread() -> Any:
    """Limits the calling thread, until the context manager that it returns is left.

    `torch.set_num_threads` would also make MKL use every thread for tiny tensors, for good.
    """
    torch.get_num_threads()  # a thread's first call sets its count, and would undo the limit
    return threadpool_limits(1, "openmp")
