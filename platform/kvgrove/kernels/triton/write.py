"""Scatters a step's keys and values into their slots, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from kvgrove.kernels.interface import KVShape

_BLOCK_VALUES = 1024


def write_kv(
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    key_pool: Tensor,
    value_pool: Tensor,
    shape: KVShape,
) -> None:
    """`keys` [T, KH, D] is contiguous, and `values` is the last columns of a contiguous qkv."""
    width = shape.kv_heads * shape.head_dim
    # From the shape, because torch may report any stride for a single row.
    value_stride = shape.heads * shape.head_dim + 2 * width
    if not keys.is_contiguous() or (len(values) > 1 and values.stride(0) != value_stride):
        raise ValueError(f"Keys with strides {keys.stride()} or values with {values.stride()}")
    _write[len(slots), -(-width // _BLOCK_VALUES)](
        keys,
        values,
        slots,
        key_pool,
        value_pool,
        WIDTH=width,
        VALUE_STRIDE=value_stride,
        BLOCK=_BLOCK_VALUES,
        enable_fp_fusion=True,
    )


@triton.jit(do_not_specialize=["slots"])  # type: ignore[untyped-decorator]
def _write(
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    key_pool: tl.tensor,
    value_pool: tl.tensor,
    WIDTH: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    target = tl.load(slots + token) * WIDTH + columns  # slots are 64-bit
    key = tl.load(keys + token * WIDTH + columns, mask=mask)
    value = tl.load(values + token * VALUE_STRIDE + columns, mask=mask)
    tl.store(key_pool + target, key, mask=mask)
    tl.store(value_pool + target, value, mask=mask)
