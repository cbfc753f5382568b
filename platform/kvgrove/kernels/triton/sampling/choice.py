"""Picks a row's token and its logprobs from the groups' summaries, reading only a few groups."""

import triton
import triton.language as tl

from kvgrove.kernels import sampling
from kvgrove.kernels.triton.device import dynamic_range
from kvgrove.kernels.triton.sampling.cutoffs import find_cutoff
from kvgrove.kernels.triton.sampling.rows import (
    GROUP_TOKENS,
    INFINITY,
    INVERSE_TEMPERATURE,
    LARGEST,
    LOGPROBS,
    POSITION,
    RECORD,
    ROW_WORDS,
    SEED,
    SUMMARIES,
    load_float,
    ordered,
    scores_of,
    weigh,
)

_LOWEST_LOGPROB = tl.constexpr(sampling.LOWEST_LOGPROB)
_STRIDE = tl.constexpr(sampling.NOISE_STRIDE)
_FIRST_SHIFT, _FIRST_FACTOR = map(tl.constexpr, sampling.NOISE_ROUNDS[0])
_SECOND_SHIFT, _SECOND_FACTOR = map(tl.constexpr, sampling.NOISE_ROUNDS[1])


@triton.jit  # type: ignore[untyped-decorator]
def choose_tokens(
    logits: tl.tensor,
    table: tl.tensor,
    edited: tl.tensor,
    summaries: tl.tensor,
    brackets: tl.tensor,
    candidates: tl.tensor,
    token_ids: tl.tensor,
    vocab: tl.tensor,
    GROUPS: tl.constexpr,
) -> None:
    """One program for each row."""
    row = tl.program_id(0).to(tl.int64)
    request = table + row * ROW_WORDS
    first = scores_of(logits, edited, request, row, vocab)
    summary = summaries + row * (SUMMARIES * GROUPS)
    if tl.load(request + INVERSE_TEMPERATURE) == 0:
        groups = tl.arange(0, GROUPS)
        highest = tl.load(summary + groups, mask=groups * GROUP_TOKENS < vocab, other=-LARGEST)
        start = tl.argmax(highest, 0) * GROUP_TOKENS
        tokens = start + tl.arange(0, GROUP_TOKENS)
        scores = tl.load(first + tokens, mask=tokens < vocab, other=-LARGEST)
        token_id = start + tl.argmax(ordered(scores, True), 0)
    else:
        cutoff = find_cutoff(request, brackets, candidates, row, vocab, GROUPS)
        token_id = _race(request, first, summary, cutoff, vocab, GROUPS)
    tl.store(token_ids + row, token_id)


@triton.jit  # type: ignore[untyped-decorator]
def _race(
    request: tl.tensor,
    first: tl.tensor,
    summary: tl.tensor,
    cutoff: tl.tensor,
    vocab: tl.tensor,
    GROUPS: tl.constexpr,
) -> tl.tensor:
    """The torch sampler's two races, in which the greatest weight / noise wins.

    A summary's sum includes the weights under the cutoff, so it only bounds the group's ratio.
    Groups are read in the order of their bounds, until no other could beat the leader.
    """
    inverse_temperature = load_float(request + INVERSE_TEMPERATURE)
    seed = tl.load(request + SEED).to(tl.int64) & 0xFFFFFFFF
    seed |= tl.load(request + SEED + 1).to(tl.int64) << 32
    key = _mixed(_mixed(seed) + tl.load(request + POSITION).to(tl.int64) * _STRIDE)

    groups = tl.arange(0, GROUPS)
    is_group = groups * GROUP_TOKENS < vocab
    highest = tl.load(summary + groups, mask=is_group, other=-LARGEST)
    sums = tl.load(summary + GROUPS + groups, mask=is_group, other=0.0)
    best = tl.max(highest, 0)
    peaks = weigh(highest, is_group, best, inverse_temperature)
    times = _exponential_noise(key, groups)
    bounds = tl.where(peaks >= cutoff, sums * peaks / times, 0.0)

    members = tl.arange(0, GROUP_TOKENS)
    leader = tl.full([], 0, tl.int32)
    leader_ratio = tl.full([], 0.0, tl.float32)
    leader_weights = tl.full([GROUP_TOKENS], 0.0, tl.float32)
    bound, group = tl.max(bounds, 0, return_indices=True)
    while bound > leader_ratio:
        tokens = group * GROUP_TOKENS + members
        scores = ordered(tl.load(first + tokens, mask=tokens < vocab, other=0.0), False)
        weights = weigh(scores, tokens < vocab, best, inverse_temperature)
        weights = tl.where((tokens < vocab) & (weights >= cutoff), weights, 0.0)
        ratio = tl.sum(weights, 0) / tl.sum(tl.where(groups == group, times, 0.0), 0)
        if ratio > leader_ratio:
            leader = group
            leader_ratio = ratio
            leader_weights = weights
        bounds = tl.where(groups == group, 0.0, bounds)
        bound, group = tl.max(bounds, 0, return_indices=True)

    member_times = _exponential_noise(key, (vocab + GROUP_TOKENS - 1) // GROUP_TOKENS + members)
    return leader * GROUP_TOKENS + tl.argmax(leader_weights / member_times, 0)


@triton.jit  # type: ignore[untyped-decorator]
def _exponential_noise(key: tl.tensor, places: tl.tensor) -> tl.tensor:
    """The values at these places of the key's stream, as in the engine's `noise.py`."""
    words = _mixed(key + (places + 1).to(tl.int64) * _STRIDE)
    uniform = words.to(tl.float64) * 2.0**-64 + 0.5
    return tl.maximum(-tl.log(uniform).to(tl.float32), 1e-20)


@triton.jit  # type: ignore[untyped-decorator]
def _mixed(words: tl.tensor) -> tl.tensor:
    shifted = words.to(tl.uint64, bitcast=True) >> _FIRST_SHIFT
    words = (words ^ shifted.to(tl.int64, bitcast=True)) * _FIRST_FACTOR
    shifted = words.to(tl.uint64, bitcast=True) >> _SECOND_SHIFT
    return (words ^ shifted.to(tl.int64, bitcast=True)) * _SECOND_FACTOR


@triton.jit(do_not_specialize=["alternatives"])  # type: ignore[untyped-decorator]
def record_logprobs(
    logits: tl.tensor,
    table: tl.tensor,
    summaries: tl.tensor,
    token_ids: tl.tensor,
    records: tl.tensor,
    alternatives: tl.tensor,
    vocab: tl.tensor,
    GROUPS: tl.constexpr,
) -> None:
    """One program for each row. Tokens that tie are listed by their ids."""
    row = tl.program_id(0).to(tl.int64)
    request = table + row * ROW_WORDS
    logprobs = tl.load(request + LOGPROBS)
    if logprobs != 0:
        first = logits + row * vocab
        record = records + tl.load(request + RECORD) * (1 + 2 * alternatives)
        groups = tl.arange(0, GROUPS)
        is_group = groups * GROUP_TOKENS < vocab
        summary = summaries + (row * SUMMARIES + 2) * GROUPS + groups
        highest = tl.load(summary, mask=is_group, other=-INFINITY)  # of the tokens not yet listed
        sums = tl.load(summary + GROUPS, mask=is_group, other=0.0)
        best = tl.max(highest, 0)
        log_total = tl.log(tl.sum(sums * weigh(highest, is_group, best, 1.0), 0))
        own = ordered(tl.load(first + tl.load(token_ids + row)), False)
        tl.store(record, tl.maximum(own - best - log_total, _LOWEST_LOGPROB))

        last_logit = tl.full([], INFINITY, tl.float32)
        last_token = tl.full([], 0, tl.int32)
        for rank in dynamic_range(0, tl.minimum(logprobs - 1, alternatives), 1):
            logit, group = tl.max(highest, 0, return_indices=True)
            tokens = group * GROUP_TOKENS + tl.arange(0, GROUP_TOKENS)
            members = ordered(tl.load(first + tokens, mask=tokens < vocab, other=0.0), False)
            is_left = (members < last_logit) | ((members == last_logit) & (tokens > last_token))
            members = tl.where(is_left & (tokens < vocab), members, -INFINITY)
            last_logit = logit
            last_token = group * GROUP_TOKENS + tl.argmax(members, 0)
            next_logit = tl.max(tl.where(tokens == last_token, -INFINITY, members), 0)
            highest = tl.where(groups == group, next_logit, highest)
            tl.store(record + 1 + rank, last_token)
            logprob = tl.maximum(logit - best - log_total, _LOWEST_LOGPROB)
            tl.store(record + 1 + alternatives + rank, logprob)
