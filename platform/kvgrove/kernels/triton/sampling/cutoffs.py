"""Finds the least weight that top-k and top-p keep, by narrowing it down in three stages.

1. `total_over_pivots` measures how much of the row lies above each of a few weights, the pivots.
2. `collect_candidates` finds the two pivots around the cutoff, and lists the weights between them.
3. `find_cutoff` bisects that list.

With top-k, the measure is a count and the list has no upper end, since top-p then applies to the
kept tokens. Every sum has a fixed order, so a row gets the same cutoff in any batch and any run.
"""

import triton
import triton.language as tl

from kvgrove.kernels.triton.device import dynamic_range
from kvgrove.kernels.triton.sampling.rows import (
    BLOCK_GROUPS,
    BLOCK_TOKENS,
    GROUP_TOKENS,
    INVERSE_TEMPERATURE,
    LARGEST,
    MIN_P,
    ROW_WORDS,
    SUMMARIES,
    TOP_K,
    TOP_P,
    load_float,
    ordered,
    scores_of,
    weigh,
)

PIVOTS = tl.constexpr(16)
# A row's bracket. It ends with the totals of each block over each pivot, then the blocks' counts
# of candidates.
_BEST = tl.constexpr(0)  # the highest score
_LOW = tl.constexpr(1)  # the pivot at or below the cutoff
_MISSING = tl.constexpr(2)  # the mass that top-p needs from the candidates
_PIVOT_WEIGHTS = tl.constexpr(4)
_TOTALS = tl.constexpr(_PIVOT_WEIGHTS.value + PIVOTS.value)

_LEAST_WEIGHT = tl.constexpr(1e-30)  # above that of padding and of masked tokens, and hopeless too
_SEARCH_TOKENS = tl.constexpr(4096)
_PACKED_TOKENS = tl.constexpr(8192)


def bracket_values(groups: int) -> int:
    return int(_TOTALS.value + groups // BLOCK_GROUPS.value * (PIVOTS.value + 1))


@triton.jit  # type: ignore[untyped-decorator]
def _bracket_of(brackets: tl.tensor, row: tl.tensor, GROUPS: tl.constexpr) -> tl.tensor:
    return brackets + row * (_TOTALS + GROUPS // BLOCK_GROUPS * (PIVOTS + 1))


@triton.jit  # type: ignore[untyped-decorator]
def _limits(request: tl.tensor, vocab: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A row's top-k and top-p, which are 0 and 1 where they keep every token."""
    is_random = tl.load(request + INVERSE_TEMPERATURE) != 0
    top_k = tl.load(request + TOP_K)
    top_k = tl.where(is_random & (top_k < vocab), top_k, 0)
    return top_k, tl.where(is_random, load_float(request + TOP_P), 1.0)


@triton.jit  # type: ignore[untyped-decorator]
def total_over_pivots(
    logits: tl.tensor,
    table: tl.tensor,
    edited: tl.tensor,
    summaries: tl.tensor,
    brackets: tl.tensor,
    vocab: tl.tensor,
    GROUPS: tl.constexpr,
) -> None:
    """One program for each block of each row."""
    block = tl.program_id(0)
    row = tl.program_id(1).to(tl.int64)
    request = table + row * ROW_WORDS
    top_k, top_p = _limits(request, vocab)
    if (top_k > 0) | (top_p < 1):
        inverse_temperature = load_float(request + INVERSE_TEMPERATURE)
        summary = summaries + row * (SUMMARIES * GROUPS)
        all_groups = tl.arange(0, GROUPS)
        is_group = all_groups * GROUP_TOKENS < vocab
        highest = tl.load(summary + all_groups, mask=is_group, other=-LARGEST)
        best = tl.max(highest, 0)
        peaks = weigh(highest, is_group, best, inverse_temperature)

        # The first pivot is min-p. The others rise by one factor from a likely bound on the cutoff.
        if top_k > 0:
            bound = tl.min(tl.where(is_group, peaks, 1.0), 0)
        else:
            # The tokens below this bound together weigh less than what top-p leaves out.
            sums = tl.load(summary + GROUPS + all_groups, mask=is_group, other=0.0)
            bound = (1 - top_p) * tl.sum(sums * peaks, 0) / vocab
        floor = tl.maximum(load_float(request + MIN_P), _LEAST_WEIGHT)
        steps = tl.arange(0, PIVOTS)
        log_factor = -tl.log(tl.maximum(bound, floor)) / (PIVOTS - 1)
        pivots = _pivot(steps, floor, log_factor)
        bracket = _bracket_of(brackets, row, GROUPS)
        if block == 0:
            tl.store(bracket + _BEST, best)
            tl.store(bracket + _PIVOT_WEIGHTS + steps, pivots)

        totals = bracket + _TOTALS + block * PIVOTS
        if (top_k > 0) & (top_k * (4 * GROUP_TOKENS) <= vocab):
            # A pivot under k groups' peaks is under k tokens, so the row need not be read.
            groups = block * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)
            is_own = groups * GROUP_TOKENS < vocab
            own_peaks = weigh(tl.load(summary + groups), is_own, best, inverse_temperature)
            is_above = own_peaks[None, :] >= pivots[:, None]
            tl.store(totals + steps, tl.sum(is_above.to(tl.float32), 1))
        else:
            tokens = block * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
            first = scores_of(logits, edited, request, row, vocab)
            scores = ordered(tl.load(first + tokens, mask=tokens < vocab, other=0.0), False)
            weights = weigh(scores, tokens < vocab, best, inverse_temperature)
            measures = tl.where(top_k > 0, 1.0, weights)
            for step in tl.static_range(PIVOTS):
                pivot = _pivot(step, floor, log_factor)
                tl.store(totals + step, tl.sum(tl.where(weights >= pivot, measures, 0.0), 0))


@triton.jit  # type: ignore[untyped-decorator]
def _pivot(step: tl.tensor, floor: tl.tensor, log_factor: tl.tensor) -> tl.tensor:
    return tl.where(step == 0, floor, tl.maximum(tl.exp(log_factor * (step - PIVOTS)), floor))


@triton.jit  # type: ignore[untyped-decorator]
def collect_candidates(
    logits: tl.tensor,
    table: tl.tensor,
    edited: tl.tensor,
    summaries: tl.tensor,
    brackets: tl.tensor,
    candidates: tl.tensor,
    vocab: tl.tensor,
    GROUPS: tl.constexpr,
) -> None:
    """One program for each block of each row. A block's list starts where its tokens do."""
    block = tl.program_id(0)
    row = tl.program_id(1).to(tl.int64)
    request = table + row * ROW_WORDS
    top_k, top_p = _limits(request, vocab)
    if (top_k > 0) | (top_p < 1):
        bracket = _bracket_of(brackets, row, GROUPS)
        steps = tl.arange(0, PIVOTS)
        blocks = tl.arange(0, GROUPS // BLOCK_GROUPS)[:, None]
        by_block = bracket + _TOTALS + blocks * PIVOTS + steps[None, :]
        totals = tl.sum(tl.load(by_block, mask=blocks * BLOCK_TOKENS < vocab, other=0.0), 0)
        pivots = tl.load(bracket + _PIVOT_WEIGHTS + steps)
        # The best token weighs 1, and is always kept.
        mass = tl.maximum(top_p * tl.max(totals, 0), 1.0)
        suffices = (totals >= tl.where(top_k > 0, top_k.to(tl.float32), mass)) | (steps == 0)
        low = tl.max(tl.where(suffices, pivots, 0.0), 0)
        high = tl.where(top_k > 0, 2.0, tl.min(tl.where(suffices, 2.0, pivots), 0))
        if block == 0:
            tl.store(bracket + _LOW, low)
            tl.store(bracket + _MISSING, mass - tl.max(tl.where(suffices, 0.0, totals), 0))

        best = tl.load(bracket + _BEST)
        inverse_temperature = load_float(request + INVERSE_TEMPERATURE)
        groups = block * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)
        highest = tl.load(summaries + row * (SUMMARIES * GROUPS) + groups)
        peaks = weigh(highest, groups * GROUP_TOKENS < vocab, best, inverse_temperature)
        count = tl.full([], 0, tl.int32)
        if tl.max(peaks, 0) >= low:
            tokens = block * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
            first = scores_of(logits, edited, request, row, vocab)
            scores = ordered(tl.load(first + tokens, mask=tokens < vocab, other=0.0), False)
            weights = weigh(scores, tokens < vocab, best, inverse_temperature)
            is_candidate = (weights >= low) & (weights < high)
            ranks = tl.cumsum(is_candidate.to(tl.int32), 0)
            listed = candidates + row * 2 * vocab + block * BLOCK_TOKENS
            tl.store(listed + ranks - 1, weights, mask=is_candidate)
            count = tl.sum(is_candidate.to(tl.int32), 0)
        tl.store(bracket + _TOTALS + GROUPS // BLOCK_GROUPS * PIVOTS + block, count.to(tl.float32))


@triton.jit  # type: ignore[untyped-decorator]
def find_cutoff(
    request: tl.tensor,
    brackets: tl.tensor,
    candidates: tl.tensor,
    row: tl.tensor,
    vocab: tl.tensor,
    GROUPS: tl.constexpr,
) -> tl.tensor:
    """The least weight that a row keeps, in the row's one program."""
    cutoff = load_float(request + MIN_P)
    top_k, top_p = _limits(request, vocab)
    if (top_k > 0) | (top_p < 1):
        bracket = _bracket_of(brackets, row, GROUPS)
        lists = candidates + row * 2 * vocab
        joined = lists + vocab
        count = _join(lists, bracket, joined, vocab, GROUPS // BLOCK_GROUPS)
        cutoff = tl.load(bracket + _LOW)
        missing = tl.load(bracket + _MISSING)
        if top_k > 0:
            cutoff = _bisect(joined, count, cutoff, top_k.to(tl.float32), True)
            kept_mass, _, _ = _split(joined, count, cutoff, False)
            missing = tl.maximum(top_p * tl.sum(kept_mass, 0), 1.0)
        if top_p < 1:
            cutoff = _bisect(joined, count, cutoff, missing, False)
    return cutoff


@triton.jit  # type: ignore[untyped-decorator]
def _join(
    lists: tl.tensor, bracket: tl.tensor, joined: tl.tensor, vocab: tl.tensor, BLOCKS: tl.constexpr
) -> tl.tensor:
    """Copy the blocks' lists end to end, and return their length."""
    blocks = tl.arange(0, BLOCKS)
    stored = bracket + _TOTALS + BLOCKS * PIVOTS + blocks
    counts = tl.load(stored, mask=blocks * BLOCK_TOKENS < vocab, other=0.0).to(tl.int32)
    starts = tl.cumsum(counts, 0) - counts
    for done in dynamic_range(0, tl.max(counts, 0), _PACKED_TOKENS // BLOCKS):
        places = done + tl.arange(0, _PACKED_TOKENS // BLOCKS)[None, :]
        is_listed = places < counts[:, None]
        weights = tl.load(lists + blocks[:, None] * BLOCK_TOKENS + places, mask=is_listed)
        tl.store(joined + starts[:, None] + places, weights, mask=is_listed)
    tl.debug_barrier()
    return tl.sum(counts, 0)


@triton.jit  # type: ignore[untyped-decorator]
def _bisect(
    weights: tl.tensor, count: tl.tensor, low: tl.tensor, wanted: tl.tensor, COUNTS: tl.constexpr
) -> tl.tensor:
    """The greatest weight with `wanted` tokens or mass at or above it, and at least `low`.

    Each step halves the floats between the two ends, then moves an end to the nearest weight.
    """
    high = tl.full([], 1.0, tl.float32)
    while low < high:
        bits = (low.to(tl.int32, bitcast=True) + high.to(tl.int32, bitcast=True) + 1) >> 1
        measures, above, below = _split(weights, count, bits.to(tl.float32, bitcast=True), COUNTS)
        if tl.sum(measures, 0) >= wanted:
            low = tl.min(above, 0)
        else:
            high = tl.max(below, 0)
    return low


@triton.jit  # type: ignore[untyped-decorator]
def _split(
    weights: tl.tensor, count: tl.tensor, pivot: tl.tensor, COUNTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For each lane: its count or mass from `pivot` up, and its nearest weight on either side."""
    measures = tl.full([_SEARCH_TOKENS], 0.0, tl.float32)
    above = tl.full([_SEARCH_TOKENS], 1.0, tl.float32)
    below = tl.full([_SEARCH_TOKENS], 0.0, tl.float32)
    for start in dynamic_range(0, count, _SEARCH_TOKENS):
        places = start + tl.arange(0, _SEARCH_TOKENS)
        some = tl.load(weights + places, mask=places < count, other=0.0)
        is_above = some >= pivot
        measures += tl.where(is_above, 1.0 if COUNTS else some, 0.0)
        above = tl.where(is_above, tl.minimum(above, some), above)
        below = tl.where(is_above, below, tl.maximum(below, some))
    return measures, above, below
