"""Repacks several weights at a time, each on one thread."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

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
    torch_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(min(torch_threads, _MAX_THREADS)) as pool:
            yield pool.map
    finally:
        torch.set_num_threads(torch_threads)
