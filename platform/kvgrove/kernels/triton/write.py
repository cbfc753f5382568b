"""The kernel that writes a step's keys and values to the pool."""

import triton
import triton.language as tl
from torch import Tensor

from kvgrove.kernels.formats import FP8, FP8_MAX
from kvgrove.kernels.interface import HeadNorm, KVShape, Rotary
from kvgrove.kernels.triton import launch_order
from kvgrove.kernels.triton.layer import LayerKV, padded

# The interpreter's time goes by programs, and hardly by their size.
_ROTATED_PAIRS = 32768 if triton.knobs.runtime.interpret else 2048


def rotate_and_write(
    qkv: Tensor, rotary: Rotary, norm: HeadNorm | None, slots: Tensor, kv: LayerKV, shape: KVShape
) -> Tensor:
    """Norm and rotate the heads of qkv, store any keys and values, and return the queries."""
    qkv, tokens = qkv.contiguous(), len(slots)
    queries = qkv.new_empty((tokens, shape.heads, shape.head_dim))
    dims = padded(shape.head_dim // 2)
    rows = _ROTATED_PAIRS // dims
    token_heads = qkv.shape[1] // shape.head_dim
    # Flags and stand-ins, so that the kernel compiled at start serves every kind of layer.
    stand_in = kv.key_scales
    head_norm = norm or HeadNorm(stand_in, stand_in, 0.0)
    _rotate_and_write[(-(-tokens * token_heads // rows),)](
        qkv,
        rotary.cos.contiguous(),
        rotary.sin.contiguous(),
        queries,
        *kv,
        slots,
        tokens,
        token_heads,
        *((0, stand_in) if rotary.query_scales is None else (1, rotary.query_scales.contiguous())),
        int(norm is not None),
        int(head_norm.norms_values),
        head_norm.query_weight,
        head_norm.key_weight,
        float(head_norm.eps),
        PAIRS=shape.rotary_pairs,
        HEADS=shape.heads,
        KV_HEADS=shape.kv_heads,
        HALF=shape.head_dim // 2,
        PAGE_TOKENS=kv.keys.shape[1],
        PAGE_STRIDE=kv.keys.stride(0),
        IS_FP8=kv.keys.dtype == FP8,
        LIMIT=FP8_MAX,
        ROWS=rows,
        DIMS=dims,
        **launch_order.options(),
        num_warps=8,
        enable_fp_fusion=True,
    )
    return queries


@triton.jit(  # type: ignore[untyped-decorator]
    # Triton would compile again whenever one of these became 1 or a multiple of 16.
    do_not_specialize=[
        "cos",
        "sin",
        "key_scales",
        "value_scales",
        "slots",
        "tokens",
        "token_heads",
        "scales_queries",
        "query_scales",
        "normed",
        "norms_values",
        "query_weight",
        "key_weight",
    ]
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
    token_heads: tl.tensor,
    scales_queries: tl.tensor,
    query_scales: tl.tensor,
    normed: tl.tensor,
    norms_values: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    eps: tl.tensor,
    PAIRS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    IS_FP8: tl.constexpr,
    LIMIT: tl.constexpr,
    ROWS: tl.constexpr,
    DIMS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A row is one head of one token, be it a query, a key or a value, in two halves.

    The halves begin with the elements that rotate together, and share out the rest.
    """
    dtype = qkv.dtype.element_ty
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    token = (row // token_heads).to(tl.int64)
    head = row % token_heads
    is_query = head < HEADS
    is_value = head >= HEADS + KV_HEADS
    dims = tl.arange(0, DIMS)[None, :]
    low_dims, high_dims = dims, dims + HALF
    if PAIRS < HALF:
        low_dims = dims + tl.where(dims < PAIRS, 0, PAIRS)
        high_dims = dims + tl.where(dims < PAIRS, PAIRS, HALF)
    present = token < tokens
    in_half = dims < HALF
    mask = present & in_half
    rotates = present & (head < HEADS + KV_HEADS) & (dims < PAIRS)
    kv_head = tl.maximum(head - HEADS, 0) % KV_HEADS
    source = qkv + row.to(tl.int64) * (2 * HALF)
    launch_order.follow(EARLY)

    # All loads come first, so that a step of one token waits for memory once.
    low = tl.load(source + low_dims, mask=mask, other=0.0).to(tl.float32)
    high = tl.load(source + high_dims, mask=mask, other=0.0).to(tl.float32)
    cosine = tl.load(cos + token * PAIRS + dims, mask=rotates, other=0.0)
    sine = tl.load(sin + token * PAIRS + dims, mask=rotates, other=0.0)
    scale_mask = is_query & (token < tokens * scales_queries)
    query_scale = tl.load(query_scales + token, mask=scale_mask, other=1.0)
    slot = tl.load(slots + token, mask=present, other=0).to(tl.uint32)
    weight = tl.where(is_query, query_weight, key_weight)
    has_weight = in_half & (head < (HEADS + KV_HEADS) * normed)
    low_weight = tl.load(weight + low_dims, mask=has_weight, other=1.0)
    high_weight = tl.load(weight + high_dims, mask=has_weight, other=1.0)
    if IS_FP8:
        scale = tl.load(tl.where(is_value, value_scales, key_scales) + kv_head)

    if normed != 0:
        shrink = tl.rsqrt(tl.sum(low * low + high * high, 1)[:, None] / (2 * HALF) + eps)
        shrink = tl.where(head < HEADS + KV_HEADS * (1 + norms_values), shrink, 1.0)
        low = (low * shrink * low_weight).to(dtype).to(tl.float32)
        high = (high * shrink * high_weight).to(dtype).to(tl.float32)
    new_low = (tl.where(rotates, low * cosine - high * sine, low) * query_scale).to(dtype)
    new_high = (tl.where(rotates, high * cosine + low * sine, high) * query_scale).to(dtype)

    query = queries + (token * HEADS + head) * (2 * HALF)
    tl.store(query + low_dims, new_low, mask=mask & is_query)
    tl.store(query + high_dims, new_high, mask=mask & is_query)

    if IS_FP8:
        new_low = _to_fp8(new_low, scale, LIMIT)
        new_high = _to_fp8(new_high, scale, LIMIT)
    in_page = (slot % PAGE_TOKENS * KV_HEADS + kv_head) * (2 * HALF)
    offset = (slot // PAGE_TOKENS).to(tl.int64) * PAGE_STRIDE + in_page
    target = tl.where(is_value, values, keys) + offset
    tl.store(target + low_dims, new_low, mask=mask & (head >= HEADS))
    tl.store(target + high_dims, new_high, mask=mask & (head >= HEADS))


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
