"""The kernels around attention over int8 KV, which kernels/int8_kv.py defines."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgrove.kernels.int8 import BLOCK_INPUTS
from kvgrove.kernels.int8_kv import LEAST_VALUE_PEAK
from kvgrove.kernels.triton.layer import LayerKV, padded

# Of heads in a program. The interpreter's time goes by programs, and hardly by their size.
_ROWS = 256 if triton.knobs.runtime.interpret else 16


def round_and_write(dense: Tensor, smoothing: Tensor, slots: Tensor, kv: LayerKV) -> None:
    """Store a step's keys and values: `dense` is [2, T, KH, D], and `smoothing` [KH, D]."""
    _, tokens, kv_heads, head_dim = dense.shape
    _, page_tokens, _, stored_dim = kv.keys.shape
    _round_and_write[-(-tokens * kv_heads // _ROWS), 2](
        dense,
        smoothing,
        slots,
        *kv,
        tokens * kv_heads,
        KV_HEADS=kv_heads,
        HEAD_DIM=head_dim,
        STORED_DIM=stored_dim,
        PAGE_TOKENS=page_tokens,
        PAGE_STRIDE=kv.keys.stride(0),
        LEAST_PEAK=LEAST_VALUE_PEAK,
        BLOCK=BLOCK_INPUTS,
        ROWS=_ROWS,
        DIMS=padded(stored_dim),
        num_warps=8,
        enable_fp_fusion=True,
    )


def rotate_queries(queries: Tensor, smoothing: Tensor, stored_dim: int) -> Tensor:
    """[T, H, D] -> [T, H, stored_dim], whose products with the stored keys are the scores."""
    tokens, heads, head_dim = queries.shape
    rotated = queries.new_empty((tokens, heads, stored_dim))
    _rotate_queries[(-(-tokens * heads // _ROWS),)](
        queries.contiguous(),
        smoothing,
        rotated,
        tokens * heads,
        HEADS=heads,
        GROUP=heads // len(smoothing),
        HEAD_DIM=head_dim,
        STORED_DIM=stored_dim,
        BLOCK=BLOCK_INPUTS,
        ROWS=_ROWS,
        DIMS=padded(stored_dim),
        num_warps=8,
        enable_fp_fusion=True,
    )
    return rotated


def dense_layer(dense: Tensor, stand_in: Tensor) -> tuple[LayerKV, Tensor]:
    """[2, T, KH, D] as a layer with pages of one token, and the slots that fill it in order."""
    slots = torch.arange(dense.shape[1], device=dense.device)
    return LayerKV(dense[0, :, None], dense[1, :, None], stand_in, stand_in), slots


@triton.jit  # type: ignore[untyped-decorator]
def _hadamard(
    x: tl.tensor, BLOCK: tl.constexpr, ROWS: tl.constexpr, DIMS: tl.constexpr
) -> tl.tensor:
    """Rotates each block, into float32. A sign is the parity of two indices' common bits."""
    common = tl.arange(0, BLOCK)[:, None] & tl.arange(0, BLOCK)[None, :]
    common ^= common >> 4
    common ^= common >> 2
    common ^= common >> 1
    signs = (1 - 2 * (common & 1)).to(tl.float32).to(x.dtype)
    blocks = tl.reshape(x, [ROWS * DIMS // BLOCK, BLOCK])
    return tl.reshape(tl.dot(blocks, signs, input_precision="ieee"), [ROWS, DIMS])


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["smoothing", "slots", "key_scales", "value_scales", "heads"]
)
def _round_and_write(
    dense: tl.tensor,
    smoothing: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    heads: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    STORED_DIM: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    LEAST_PEAK: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """A row is one head of one token. The grid's second axis is keys or values."""
    is_key = tl.program_id(1) == 0
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    dims = tl.arange(0, DIMS)[None, :]
    present, kv_head = row < heads, row % KV_HEADS
    source = dense + (tl.program_id(1) * heads + row).to(tl.int64) * HEAD_DIM + dims
    x = tl.load(source, mask=present & (dims < HEAD_DIM), other=0.0).to(tl.float32)
    if is_key:
        factors = tl.load(smoothing + kv_head * HEAD_DIM + dims, mask=dims < HEAD_DIM, other=1.0)
        x = _hadamard((x / factors).to(dense.dtype.element_ty), BLOCK, ROWS, DIMS)
    scale = tl.maximum(tl.max(tl.abs(x), 1), LEAST_PEAK)[:, None] / 127
    # The last bit of the sum is worth 1, so adding rounds to whole numbers.
    integers = (x / scale + 1.5 * 2**23 - 1.5 * 2**23).to(tl.int8)

    slot = tl.load(slots + row // KV_HEADS, mask=present, other=0)  # 64-bit
    page, head = slot // PAGE_TOKENS, slot % PAGE_TOKENS * KV_HEADS + kv_head
    target = page * PAGE_STRIDE + head * STORED_DIM + dims
    scale_target = page * (PAGE_STRIDE // 4) + head
    if is_key:
        tl.store(keys + target, integers, mask=present & (dims < STORED_DIM))
        tl.store(key_scales + scale_target, scale, mask=present)
    else:
        tl.store(values + target, integers, mask=present & (dims < STORED_DIM))
        tl.store(value_scales + scale_target, scale, mask=present)


@triton.jit(do_not_specialize=["smoothing", "heads"])  # type: ignore[untyped-decorator]
def _rotate_queries(
    queries: tl.tensor,
    smoothing: tl.tensor,
    rotated: tl.tensor,
    heads: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    STORED_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    dtype = queries.dtype.element_ty
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    dims = tl.arange(0, DIMS)[None, :]
    present, in_head = row < heads, dims < HEAD_DIM
    query = tl.load(queries + row * HEAD_DIM + dims, mask=present & in_head, other=0.0)
    factors = tl.load(smoothing + row % HEADS // GROUP * HEAD_DIM + dims, mask=in_head, other=1.0)
    result = _hadamard((query.to(tl.float32) * factors).to(dtype), BLOCK, ROWS, DIMS) / BLOCK
    tl.store(
        rotated + row * STORED_DIM + dims, result.to(dtype), mask=present & (dims < STORED_DIM)
    )
