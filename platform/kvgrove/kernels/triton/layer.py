"""One layer of the pool, as the kernels take it."""

from typing import NamedTuple

from torch import Tensor


class LayerKV(NamedTuple):
    keys: Tensor  # [pages, page's tokens, KH, D], contiguous within a page
    values: Tensor
    key_scales: Tensor  # [KH], float32; ones unless the KV is fp8
    value_scales: Tensor


def padded(width: int) -> int:
    """The next power of two, which is what a side of a Triton block must be."""
    return 1 << (width - 1).bit_length()
