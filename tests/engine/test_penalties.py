import random
import tracemalloc
from array import array
from collections import Counter

import pytest
import torch

from kvgrove.engine.sampling.inputs import SamplingRow, SamplingTable
from kvgrove.engine.sampling.sampler import (
    penalise_all_rows,
    penalise_row_by_row,
    sample_with_torch,
)
from kvgrove.protocol import Sampling

VOCAB = 61
OPTIONS = [
    {"repetition_penalty": 1.5},
    {"repetition_penalty": 0.8, "frequency_penalty": 0.3},
    {"presence_penalty": 1.5},
    {"presence_penalty": -0.5, "frequency_penalty": 0.7, "logit_bias": {3: 2.5, 60: -1.0}},
    {"repetition_penalty": 2.0, "logit_bias": {7: 4.0}},
]


def greedy_draw(prompt, **options):
    return SamplingRow(
        Sampling(max_tokens=1, temperature=0, **options), array("I", prompt), len(prompt)
    )


def best_by_definition(logits, draw):
    sampling, scores = draw.sampling, logits.tolist()
    for token_id, bias in sampling.logit_bias.items():
        scores[token_id] += bias
    tokens = [*draw.tokens, *draw.draft]
    for token_id in set(tokens):
        penalty = sampling.repetition_penalty
        scores[token_id] *= 1 / penalty if scores[token_id] > 0 else penalty
    for token_id, count in Counter(tokens[draw.prompt_tokens :]).items():
        scores[token_id] -= sampling.presence_penalty + count * sampling.frequency_penalty
    return scores.index(max(scores))


def test_running_counts_agree_with_the_definition_whatever_is_drafted():
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)
    sequences = [greedy_draw(rng.choices(range(VOCAB), k=12), **each) for each in OPTIONS]
    for _ in range(60):
        draws = list(sequences)
        for draw in sequences:
            draft = tuple(rng.choices(range(VOCAB), k=rng.randint(1, 3)) * 2)
            draws.append(draw.following(draft, b""))
        logits = 2 * torch.randn(len(draws), VOCAB, generator=generator)
        chosen = [sampled.token_id for sampled in sample_with_torch(logits, draws).result()]
        assert chosen == list(map(best_by_definition, logits, draws))
        for draw, token_id in zip(sequences, chosen, strict=False):
            draw.tokens.extend([token_id] * rng.randint(1, 2))


def test_both_ways_to_penalise_repetition_give_the_same_scores():
    rng = random.Random(1)
    draws = [greedy_draw(rng.choices(range(VOCAB), k=30), **each) for each in OPTIONS]
    repetitions = SamplingTable(draws, VOCAB).edits.repetitions
    logits = torch.randn(len(draws), VOCAB, generator=torch.Generator().manual_seed(1))
    by_rows, at_once = logits.clone(), logits.clone()
    penalise_row_by_row(by_rows, repetitions)
    penalise_all_rows(at_once, repetitions)
    assert torch.equal(by_rows, at_once)
    assert (by_rows != logits).any(dim=1).tolist() == [True, True, False, False, True]


def allocated_bytes_of_a_step(prompt_tokens, output_tokens, options):
    """The peak while the host prepares a step of 16 choices that are under way."""
    vocab, rng = 50_000, random.Random(0)
    prompt = rng.choices(range(vocab), k=prompt_tokens)
    draws = [greedy_draw(prompt, **options) for _ in range(16)]
    for draw in draws:
        draw.tokens.extend([5, 6] * (output_tokens // 2))
    SamplingTable(draws, vocab)
    for draw in draws:
        draw.tokens.append(5)
    masked = [draw.following((), b"\xff") for draw in draws[:8]]
    tracemalloc.start()
    try:
        SamplingTable(masked + draws[8:], vocab)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.05},
        {"presence_penalty": 1.0, "frequency_penalty": 1.0},
        {"logit_bias": dict.fromkeys(range(1024), 1.0), "top_logprobs": 20},
    ],
)
def test_a_steps_work_does_not_grow_with_the_prompt_or_the_output(options):
    short = allocated_bytes_of_a_step(10, 10, options)
    assert allocated_bytes_of_a_step(30_000, 10_000, options) < short + 10_000


def test_each_token_is_read_once():
    draw = greedy_draw([1, 2], repetition_penalty=2.0, frequency_penalty=1.0)
    draw.tokens.append(3)
    SamplingTable([draw], 8)
    draw.tokens[:] = array("I", [0, 0, 0, 4])  # a second reading would find the zeros
    edits = SamplingTable([draw], 8).edits
    assert edits.repetitions.seen_bits.tolist() == [[0b11110]]
    assert edits.count_penalties.indices.tolist() == [3, 4]
