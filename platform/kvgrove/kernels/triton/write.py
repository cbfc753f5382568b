"""The kernels that write to the pool: a step's keys and values, and page copies."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgrove.kernels.formats import FP8, FP8_MAX
from kvgrove.kernels.interface import HeadNorm, KVShape, Rotary
from kvgrove.kernels.triton.layer import LayerKV, padded

# The interpreter's time goes by programs, and hardly by their size.
_ROTATED_PAIRS = 32768 if triton.knobs.runtime.interpret else 2048
_COPIED_BYTES = 2048


def rotate_and_write(
    qkv: Tensor, rotary: Rotary, norm: HeadNorm | None, slots: Tensor, kv: LayerKV, shape: KVShape
) -> Tensor:
    """Norm and turn the heads of qkv, store its keys and values, and return the queries."""
    qkv, tokens = qkv.contiguous(), len(slots)
    queries = qkv.new_empty((tokens, shape.heads, shape.head_dim))
    dims = padded(shape.head_dim // 2)
    rows = _ROTATED_PAIRS // dims
    _rotate_and_write[(-(-tokens * (shape.heads + 2 * shape.kv_heads) // rows),)](
        qkv,
        rotary.cos.contiguous(),
        rotary.sin.contiguous(),
        queries,
        *kv,
        slots,
        tokens,
        # A flag and stand-ins, so that the kernel compiled at start serves either kind of model.
        *((1, norm.query_weight, norm.key_weight, float(norm.eps)) if norm else (0, qkv, qkv, 0.0)),
        HEADS=shape.heads,
        KV_HEADS=shape.kv_heads,
        HALF=shape.head_dim // 2,
        IS_FP8=kv.keys.dtype == FP8,
        LIMIT=FP8_MAX,
        ROWS=rows,
        DIMS=dims,
        num_warps=8,
        enable_fp_fusion=True,
    )
    return queries


def copy_page(storage: Tensor, shape: KVShape, source: int, target: int, tokens: int) -> None:
    """In all layers of storage [2, layers, slots, KH, D]."""
    slot_bytes = shape.kv_heads * shape.head_dim * storage.element_size()
    _copy_page[-(-tokens * slot_bytes // _COPIED_BYTES), 2 * shape.layers](
        storage.view(torch.uint8),
        storage.shape[2] // shape.page_tokens,
        source,
        target,
        tokens,
        SLOT_BYTES=slot_bytes,
        PAGE_TOKENS=shape.page_tokens,
        BLOCK=_COPIED_BYTES,
        enable_fp_fusion=True,
    )


@triton.jit(  # type: ignore[untyped-decorator]
    # Triton would compile again whenever one of these became 1 or a multiple of 16.
    do_not_specialize=["cos", "sin", "key_scales", "value_scales", "slots", "tokens", "normed"]
)
def _rotate_and_write(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    normed: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    IS_FP8: tl.constexpr,
    LIMIT: tl.constexpr,
    ROWS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """A row is one head of one token, be it a query, a key or a value, in two halves."""
    dtype = qkv.dtype.element_ty
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    token = (row // (HEADS + 2 * KV_HEADS)).to(tl.int64)
    head = row % (HEADS + 2 * KV_HEADS)
    is_query = head < HEADS
    is_value = head >= HEADS + KV_HEADS
    dims = tl.arange(0, DIMS)[None, :]
    present = token < tokens
    mask = present & (dims < HALF)
    source = qkv + row.to(tl.int64) * (2 * HALF) + dims
    given_low = tl.load(source, mask=mask, other=0.0)
    given_high = tl.load(source + HALF, mask=mask, other=0.0)

    low, high = given_low.to(tl.float32), given_high.to(tl.float32)
    if normed != 0:
        shrink = tl.rsqrt(tl.sum(low * low + high * high, 1)[:, None] / (2 * HALF) + eps)
        low_weight = _either(is_query, query_weight + dims, key_weight + dims, dims < HALF)
        high_weight = _either(
            is_query, query_weight + HALF + dims, key_weight + HALF + dims, dims < HALF
        )
        low = (low * shrink * low_weight).to(dtype).to(tl.float32)
        high = (high * shrink * high_weight).to(dtype).to(tl.float32)
    cosine = tl.load(cos + token * HALF + dims, mask=mask, other=0.0)
    sine = tl.load(sin + token * HALF + dims, mask=mask, other=0.0)
    new_low = tl.where(is_value, given_low, (low * cosine - high * sine).to(dtype))
    new_high = tl.where(is_value, given_high, (high * cosine + low * sine).to(dtype))

    query = queries + (token * HEADS + head) * (2 * HALF) + dims
    tl.store(query, new_low, mask=mask & is_query)
    tl.store(query + HALF, new_high, mask=mask & is_query)

    kv_head = tl.maximum(head - HEADS, 0) % KV_HEADS
    if IS_FP8:
        scale = tl.where(is_value, tl.load(value_scales + kv_head), tl.load(key_scales + kv_head))
        new_low = _to_fp8(new_low, scale, LIMIT)
        new_high = _to_fp8(new_high, scale, LIMIT)
    slot = tl.load(slots + token, mask=present, other=0)  # 64-bit
    target = (slot * KV_HEADS + kv_head) * (2 * HALF) + dims
    key_mask = mask & (head >= HEADS) & (head < HEADS + KV_HEADS)
    tl.store(keys + target, new_low, mask=key_mask)
    tl.store(keys + target + HALF, new_high, mask=key_mask)
    tl.store(values + target, new_low, mask=mask & is_value)
    tl.store(values + target + HALF, new_high, mask=mask & is_value)


@triton.jit  # type: ignore[untyped-decorator]
def _either(chosen: tl.tensor, this: tl.tensor, that: tl.tensor, mask: tl.tensor) -> tl.tensor:
    loaded = tl.where(chosen, tl.load(this, mask, other=0.0), tl.load(that, mask, other=0.0))
    return loaded.to(tl.float32)


@triton.jit  # type: ignore[untyped-decorator]
def _to_fp8(x: tl.tensor, scale: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """Rounds in float32 and leaves the cast nothing to do, since the interpreter's rounds wrongly.

    Adding a number whose last bit is worth one step of e4m3 rounds to such steps, ties to even.
    """
    scaled = tl.div_rn(x.to(tl.float32), tl.broadcast_to(scale, x.shape))
    scaled = tl.clamp(scaled, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
    power = (scaled.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    shift = tl.maximum(power, 1 / 64) * (1.5 * 2**20)  # e4m3's steps are equal below 1/64
    return (scaled + shift - shift).to(tl.float8e4nv)


@triton.jit(do_not_specialize=["pages", "source", "target", "tokens"])  # type: ignore[untyped-decorator]
def _copy_page(
    storage: tl.tensor,
    pages: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    tokens: tl.tensor,
    SLOT_BYTES: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    first_page = tl.program_id(1).to(tl.int64) * pages
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < tokens * SLOT_BYTES
    copied = tl.load(storage + (first_page + source) * (PAGE_TOKENS * SLOT_BYTES) + offsets, mask)
    tl.store(storage + (first_page + target) * (PAGE_TOKENS * SLOT_BYTES) + offsets, copied, mask)
