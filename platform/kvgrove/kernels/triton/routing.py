"""From a router's logits to each token's experts and their weights, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from kvgrove.kernels.ops import Routing
from kvgrove.kernels.triton import launch_order
from kvgrove.kernels.triton.activations import apply_glu
from kvgrove.kernels.triton.layer import padded

_WARP_VALUES = 256
_LEFT_OUT = tl.constexpr(-(2**31))  # below every key of `_sort_keys`


def route(
    logits: Tensor, routing: Routing, selection_bias: Tensor | None, expert_scales: Tensor | None
) -> Tensor:
    """See `ops.Route`. A token's experts exist and differ, even if its logits are NaN."""
    tokens, experts = logits.shape
    routes = logits.new_empty((tokens, 2 * routing.top_k))
    group_size = experts // routing.groups
    rows = max(_WARP_VALUES // (padded(routing.groups) * padded(group_size)), 1)
    if tokens:
        _route[(-(-tokens // rows),)](
            logits.contiguous(),
            routes,
            selection_bias,
            expert_scales,
            float(routing.scale),
            tokens,
            TOP_K=routing.top_k,
            USES_SIGMOID=routing.uses_sigmoid,
            NORMALIZES=routing.normalizes,
            GROUPS=routing.groups,
            TOP_GROUPS=routing.top_groups,
            GROUP_SIZE=group_size,
            ROWS=rows,
            PADDED_GROUPS=padded(routing.groups),
            GROUP_COLUMNS=padded(group_size),
            **launch_order.options(),
            num_warps=1,  # so that no reduction waits at a barrier
            enable_fp_fusion=True,
        )
    return routes


@triton.jit(do_not_specialize=["tokens"])  # type: ignore[untyped-decorator]
def _route(
    logits: tl.tensor,
    routes: tl.tensor,
    selection_bias: tl.tensor,
    expert_scales: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    TOP_K: tl.constexpr,
    USES_SIGMOID: tl.constexpr,
    NORMALIZES: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    GROUP_COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    token = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    columns = tl.arange(0, PADDED_GROUPS * GROUP_COLUMNS)[None, :]
    group, member = columns // GROUP_COLUMNS, columns % GROUP_COLUMNS
    expert, is_expert = group * GROUP_SIZE + member, (group < GROUPS) & (member < GROUP_SIZE)
    mask = (token < tokens) & is_expert
    launch_order.follow(EARLY)
    ranks = tl.load(logits + token * (GROUPS * GROUP_SIZE) + expert, mask=mask, other=0.0)
    if USES_SIGMOID:
        scores = apply_glu(ranks, 1.0, "sigmoid", 0, 0)
    else:
        scores = tl.where(is_expert, ranks, -float("inf"))
        scores = tl.exp(scores - tl.max(scores, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    if selection_bias is not None:
        ranks = scores + tl.load(selection_bias + expert, mask=is_expert, other=0.0)
    elif GROUPS > 1:
        ranks = scores
    keys = tl.where(is_expert, _sort_keys(ranks), _LEFT_OUT)
    if GROUPS > 1:
        by_group = tl.reshape(keys, [ROWS * PADDED_GROUPS, GROUP_COLUMNS])
        is_of_best = _places(by_group, 2) < 2
        best = tl.where(is_of_best, tl.reshape(ranks, [ROWS * PADDED_GROUPS, GROUP_COLUMNS]), 0.0)
        group_keys = _sort_keys(tl.reshape(tl.sum(best, 1), [ROWS, PADDED_GROUPS]))
        group_keys = tl.where(tl.arange(0, PADDED_GROUPS)[None, :] < GROUPS, group_keys, _LEFT_OUT)
        group_places = tl.reshape(_places(group_keys, TOP_GROUPS), [ROWS * PADDED_GROUPS, 1])
        # The others come last, and are chosen only if the best groups have too few experts.
        by_group = tl.where(
            group_places < TOP_GROUPS, by_group, tl.minimum(by_group, _LEFT_OUT + 1)
        )
        keys = tl.reshape(by_group, [ROWS, PADDED_GROUPS * GROUP_COLUMNS])

    places = _places(keys, TOP_K)
    weights = tl.where(places < TOP_K, scores, 0.0)
    if NORMALIZES:
        weights /= tl.sum(weights, 1)[:, None] + 1e-20
    weights *= scale
    if expert_scales is not None:
        weights *= tl.load(expert_scales + expert, mask=is_expert, other=0.0)
    targets = routes + token * (2 * TOP_K) + places
    tl.store(targets, expert.to(tl.float32), mask=mask & (places < TOP_K))
    tl.store(targets + TOP_K, weights, mask=mask & (places < TOP_K))


@triton.jit  # type: ignore[untyped-decorator]
def _sort_keys(x: tl.tensor) -> tl.tensor:
    """Integers in the floats' order. NaN has a place in it, and a warp finds a maximum at once."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), _LEFT_OUT + 1)


@triton.jit  # type: ignore[untyped-decorator]
def _places(keys: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """0 for each row's largest key, 1 for the next, and at most `COUNT`. The first wins a tie."""
    columns = tl.arange(0, keys.shape[1])[None, :]
    places = tl.full(keys.shape, COUNT, tl.int32)
    for place in tl.static_range(COUNT):
        is_largest = keys == tl.max(keys, 1)[:, None]
        is_chosen = columns == tl.min(tl.where(is_largest, columns, keys.shape[1]), 1)[:, None]
        places = tl.where(is_chosen, place, places)
        keys = tl.where(is_chosen, _LEFT_OUT, keys)
    return places
