"""Updates the slots' counts and biases, then turns logits into scores and summarises each group.

A slot's entry for a token is twice its count in the output, plus 1 if the prompt has it.
"""

import triton
import triton.language as tl

from kvgrove.kernels.triton.device import dynamic_range
from kvgrove.kernels.triton.sampling.rows import (
    BIASES,
    BLOCK_GROUPS,
    CLEARS_SLOT,
    DRAFT,
    EDITS,
    FREQUENCY_PENALTY,
    GROUP_TOKENS,
    HAS_BIAS,
    HAS_COUNTS,
    HAS_REPETITION,
    INVERSE_TEMPERATURE,
    LARGEST,
    LOGIT_LIMIT,
    LOGPROBS,
    MASK,
    NEW_OUTPUT,
    PRESENCE_PENALTY,
    PROMPT,
    REPETITION_PENALTY,
    ROW_WORDS,
    SLOT,
    SUMMARIES,
    load_float,
    ordered,
    weigh,
)

_UPDATE_TOKENS = tl.constexpr(1024)


@triton.jit  # type: ignore[untyped-decorator]
def update_slots(table: tl.tensor, counts: tl.tensor, biases: tl.tensor, vocab: tl.tensor) -> None:
    """One program for each row. No two rows have anything to write to the same slot."""
    request = table + tl.program_id(0) * ROW_WORDS
    first = tl.load(request + SLOT).to(tl.int64) * vocab
    lanes = tl.arange(0, _UPDATE_TOKENS)
    if tl.load(request + CLEARS_SLOT) != 0:
        bias_count = tl.load(request + BIASES + 1) // 2
        for start in dynamic_range(0, vocab, _UPDATE_TOKENS):
            tokens = start + lanes
            tl.store(counts + first + tokens, 0, mask=tokens < vocab)
            if bias_count > 0:  # a sequence without a bias never reads these
                tl.store(biases + first + tokens, 0.0, mask=tokens < vocab)
        tl.debug_barrier()

        biased = table + tl.load(request + BIASES)
        for start in dynamic_range(0, bias_count, _UPDATE_TOKENS):
            is_listed = start + lanes < bias_count
            tokens = tl.load(biased + start + lanes, mask=is_listed, other=0)
            values = tl.load(biased + bias_count + start + lanes, mask=is_listed, other=0)
            is_listed &= (tokens >= 0) & (tokens < vocab)  # never write to another sequence's slot
            tl.store(biases + first + tokens, values.to(tl.float32, bitcast=True), mask=is_listed)

        prompt = table + tl.load(request + PROMPT)
        prompt_tokens = tl.load(request + PROMPT + 1)
        for start in dynamic_range(0, prompt_tokens, _UPDATE_TOKENS):
            is_listed = start + lanes < prompt_tokens
            tokens = tl.load(prompt + start + lanes, mask=is_listed, other=0)
            tl.store(counts + first + tokens, 1, mask=is_listed)
        tl.debug_barrier()

    output = table + tl.load(request + NEW_OUTPUT)
    output_tokens = tl.load(request + NEW_OUTPUT + 1)
    for start in dynamic_range(0, output_tokens, GROUP_TOKENS):
        places = start + tl.arange(0, GROUP_TOKENS)
        new_tokens = tl.load(output + places, mask=places < output_tokens, other=0)
        tl.atomic_add(counts + first + new_tokens, 2, mask=places < output_tokens, sem="relaxed")


@triton.jit  # type: ignore[untyped-decorator]
def score_blocks(
    logits: tl.tensor,
    table: tl.tensor,
    counts: tl.tensor,
    biases: tl.tensor,
    edited: tl.tensor,
    summaries: tl.tensor,
    vocab: tl.tensor,
    GROUPS: tl.constexpr,
) -> None:
    """One program for each block of each row."""
    row = tl.program_id(1).to(tl.int64)
    request = table + row * ROW_WORDS
    groups = tl.program_id(0) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)
    tokens = groups[:, None] * GROUP_TOKENS + tl.arange(0, GROUP_TOKENS)[None, :]
    is_real = tokens < vocab
    scores = tl.load(logits + row * vocab + tokens, mask=is_real, other=0.0)
    summary = summaries + row * (SUMMARIES * GROUPS) + groups
    if tl.load(request + LOGPROBS) != 0:
        _summarise(summary + 2 * GROUPS, scores, is_real, tl.full([], 1.0, tl.float32), GROUPS)

    edits = tl.load(request + EDITS)
    first = tl.load(request + SLOT).to(tl.int64) * vocab
    if (edits & HAS_BIAS) != 0:
        scores += tl.load(biases + first + tokens, mask=is_real, other=0.0)
    if (edits & (HAS_REPETITION | HAS_COUNTS)) != 0:
        entries = tl.load(counts + first + tokens, mask=is_real, other=0)
        scores = _penalised(scores, entries, tokens, table, request, edits)
    mask_words = tl.load(request + MASK + 1)
    if mask_words != 0:
        words = groups[:, None] * (GROUP_TOKENS // 32) + tl.arange(0, GROUP_TOKENS // 32)[None, :]
        bits = tl.load(table + tl.load(request + MASK) + words, mask=words < mask_words, other=0)
        bits = (bits[:, :, None] >> tl.arange(0, 32)[None, None, :]).reshape(scores.shape)
        # An allowed token must outrank the others even if its own score is NaN or infinitely low.
        allowed_scores = tl.maximum(ordered(scores, False), -LOGIT_LIMIT / 2)
        scores = tl.where((bits & 1) != 0, allowed_scores, -LOGIT_LIMIT)
    if (edits | mask_words) != 0:
        tl.store(edited + row * vocab + tokens, scores, mask=is_real)
    _summarise(summary, scores, is_real, load_float(request + INVERSE_TEMPERATURE), GROUPS)


@triton.jit  # type: ignore[untyped-decorator]
def _penalised(
    scores: tl.tensor,
    entries: tl.tensor,
    tokens: tl.tensor,
    table: tl.tensor,
    request: tl.tensor,
    edits: tl.tensor,
) -> tl.tensor:
    draft = table + tl.load(request + DRAFT)
    for place in dynamic_range(0, tl.load(request + DRAFT + 1), 1):
        entries += tl.where(tokens == tl.load(draft + place), 2, 0)
    if (edits & HAS_REPETITION) != 0:
        factors = tl.where(entries > 0, load_float(request + REPETITION_PENALTY), 1.0)
        scores = tl.where(scores > 0, tl.div_rn(scores, factors), scores * factors)
    if (edits & HAS_COUNTS) != 0:
        penalties = (entries >> 1).to(tl.float32) * load_float(request + FREQUENCY_PENALTY)
        penalties += load_float(request + PRESENCE_PENALTY)
        scores = tl.where(entries > 1, scores - penalties, scores)
    return scores


@triton.jit  # type: ignore[untyped-decorator]
def _summarise(
    summary: tl.tensor,
    scores: tl.tensor,
    is_real: tl.tensor,
    inverse_temperature: tl.tensor,
    GROUPS: tl.constexpr,
) -> None:
    scores = tl.where(is_real, ordered(scores, inverse_temperature == 0), -LARGEST)
    highest = tl.max(scores, 1)
    tl.store(summary, highest)
    if inverse_temperature != 0:
        weights = weigh(scores, is_real, highest[:, None], inverse_temperature)
        tl.store(summary + GROUPS, tl.sum(weights, 1))
