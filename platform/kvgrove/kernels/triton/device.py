"""What differs between GPUs, and between a GPU and Triton's interpreter."""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl

_INTERPRETED_PROCESSORS = 4  # enough that long work is split, as it is on a GPU


def count_processors(device: torch.device) -> int:
    if device.type != "cuda":
        return _INTERPRETED_PROCESSORS
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def has_ample_shared_memory() -> bool:
    """sm_90 and sm_100 give a block 227 KiB. Others may give as little as 99."""
    if triton.knobs.runtime.interpret:
        return False
    return triton.runtime.driver.active.get_current_target().arch in (90, 100)


def _count(
    start: tl.tensor, end: tl.tensor, step: tl.tensor, **options: object
) -> Iterator[tl.tensor]:
    while end > start:
        yield start
        start = start + step


# With NumPy 2.4, the interpreter of Triton 3.6 cannot make a loop bound of a loaded value.
dynamic_range = _count if triton.knobs.runtime.interpret else tl.range
