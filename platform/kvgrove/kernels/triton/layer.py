"""One layer of the pool, as the kernels take it."""

from typing import NamedTuple

from torch import Tensor


class LayerKV(NamedTuple):
    keys: Tensor  # [pages, page's tokens, KH, D], contiguous within a page
    values: Tensor
    # float32: [pages, page's tokens, KH] for int8, [KH] for fp8, and otherwise KH ones.
    key_scales: Tensor
    value_scales: Tensor


def padded(width: int) -> int:
    """The next power of two, which is what a side of a Triton block must be."""
    return 1 << (width - 1).bit_length()
