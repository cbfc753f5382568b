"""The Triton sampler against the torch sampler on a CPU, which defines its results."""

import math
import random
from array import array
from functools import cache

import numpy as np
import pytest
import torch

from kvgrove.engine.sampling.inputs import IGNORED, SamplingRow
from kvgrove.engine.sampling.sampler import sample_with_torch
from kvgrove.protocol import Sampling
from tests.kernels.backends import DEVICE, ON_GPU, needs_triton

pytestmark = needs_triton

# Neither fills its last group, and the first's rows are not aligned.
SMALL_VOCAB, LARGE_VOCAB = 301, 151_936 if ON_GPU else 8400
VOCABS = [SMALL_VOCAB, LARGE_VOCAB, *[262_208] * ON_GPU]
CUTOFFS = [
    {"top_p": 0.9},
    {"top_p": 0.3, "min_p": 0.02},
    {"top_k": 5},
    {"top_k": 7, "top_p": 0.8},
    {"top_k": 200, "top_p": 0.95, "temperature": 3.0},
    {"top_k": 5000, "top_p": 0.5, "min_p": 1e-4},
]
OPTIONS = [
    *CUTOFFS,
    {},
    {"temperature": 0, "top_p": 0.5, "top_logprobs": 3},
    {"temperature": 0.6, "min_p": 0.1, "top_logprobs": 0},
    {"temperature": 0, "repetition_penalty": 1.5, "logit_bias": {3: 2.5, 300: 9.0}},
    {"top_p": 0.9, "presence_penalty": -4.0, "frequency_penalty": 0.5, "top_logprobs": 2},
]


@pytest.fixture(autouse=True)
def overflows_are_silent():
    """As they are on a GPU. The interpreter computes with NumPy."""
    with np.errstate(all="ignore"):
        yield


@cache
def triton_sampler(vocab, sequences=256):
    from kvgrove.engine.sampling.triton_sampler import TritonSampler

    return TritonSampler(DEVICE, vocab, sequences)


def new_row(prompt=(0,), **options):
    return SamplingRow(Sampling(max_tokens=1, **options), array("I", prompt), len(prompt))


def random_logits(rows, vocab, seed=0):
    """Rows from flat to peaked. Every other one is rounded to bfloat16, so it has many ties."""
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(rows, vocab, generator=generator)
    logits *= 0.2 + 5 * torch.rand(rows, 1, generator=generator)
    logits[::2] = logits[::2].bfloat16().float()
    return logits


def assert_agrees(logits, rows, sampler=None):
    on_device = logits.to(DEVICE, copy=True)
    found = (sampler or triton_sampler(logits.shape[1]))(on_device, rows).result()
    expected = sample_with_torch(logits, rows).result()
    assert [each.token_id for each in found] == [each.token_id for each in expected]
    for row_logits, ours, theirs in zip(logits, found, expected, strict=True):
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-4)
        # torch lists tokens that tie in any order.
        logprobs = pytest.approx([logprob for _, logprob in theirs.top], abs=1e-4)
        assert list(dict(ours.top).values()) == logprobs
        if ours.top:
            by_token = row_logits.nan_to_num(-1e30, 1e30, -1e30).log_softmax(0).clamp(min=-9999)
            assert by_token[list(dict(ours.top))].tolist() == logprobs
    torch.testing.assert_close(on_device.cpu(), logits, rtol=0, atol=0, equal_nan=True)
    return found


@pytest.mark.parametrize("vocab", VOCABS if ON_GPU else [LARGE_VOCAB])
def test_any_mix_of_rows_gets_the_torch_samplers_tokens(vocab):
    rng, rows = random.Random(0), []
    for index, options in enumerate(OPTIONS * (27 if ON_GPU else 1)):  # more than one launch takes
        row = new_row(rng.choices(range(vocab), k=vocab // 9), seed=rng.getrandbits(64), **options)
        row.tokens.extend(rng.choices(range(vocab), k=vocab // 30))
        mask = rng.randbytes(vocab // rng.choice([7, 20])) if index % 4 == 1 else b""
        rows.append(row.following((), mask))
    logits = random_logits(len(rows), vocab)
    found = assert_agrees(logits, rows)
    for index in range(0, len(rows), 10):
        alone = triton_sampler(vocab)(logits[index : index + 1].to(DEVICE), [rows[index]])
        assert alone.result() == [found[index]]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"top_k": 2}, 3),
        ({"top_p": 0.4}, 3),
        ({"top_p": 0.3}, 1),
        ({"top_k": 4, "top_p": 0.78}, 3),
        ({"top_p": 0.78}, 4),
        ({"min_p": 0.6}, 3),
    ][: 6 if ON_GPU else 2],
)
def test_a_cutoff_keeps_the_tokens_that_tie_with_the_last(options, kept):
    vocab, draws = (LARGE_VOCAB, 100) if ON_GPU else (SMALL_VOCAB, 6)
    token_ids = [vocab - 1, 0, 255, 256, 7, 8]
    logits = torch.full((draws, vocab), -math.inf)
    logits[:, token_ids] = torch.tensor([0.31, 0.21, 0.21, 0.13, 0.08, 0.06]).log()
    found = assert_agrees(logits, [new_row(seed=seed, **options) for seed in range(draws)])
    assert {each.token_id for each in found} == set(token_ids[:kept])


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf, 3e38])
@pytest.mark.parametrize("where", [slice(None), slice(255, 257)][not ON_GPU :])
def test_broken_logits_give_the_torch_samplers_tokens(poison, where):
    rows = [
        new_row(temperature=0, top_logprobs=2),
        new_row([5, 255], temperature=1e-4, top_p=0.5, top_k=9, repetition_penalty=1e-300),
        new_row(temperature=1e300).following((), bytes(31) + b"\x80"),
    ]
    if ON_GPU:
        rows += [new_row(seed=seed, **options) for seed, options in enumerate(OPTIONS)]
    logits = random_logits(len(rows), LARGE_VOCAB if ON_GPU else SMALL_VOCAB)
    logits[:, where] = poison
    assert_agrees(logits, rows)


def test_counts_follow_their_sequences_through_drafts_and_pauses():
    rng, vocab = random.Random(0), SMALL_VOCAB
    favoured = dict.fromkeys(range(8), 30.0)  # so the choice is among tokens that have been counted
    options = [
        {"repetition_penalty": 1.5},
        {"presence_penalty": 2.0, "frequency_penalty": -1.5},
        {"repetition_penalty": 0.9, "frequency_penalty": 2.0},
    ]
    sequences = [
        new_row(rng.choices(range(8), k=3), temperature=0, logit_bias=favoured, **each)
        for each in options * (10 if ON_GPU else 1)
    ]
    for step in range(30 if ON_GPU else 4):
        running = rng.sample(sequences, k=2 * len(sequences) // 3)
        drafted = [row.following(tuple(rng.choices(range(8), k=3)), b"") for row in running]
        rows = [*running, IGNORED, *drafted]
        found = assert_agrees(random_logits(len(rows), vocab, step), rows)
        for row, sampled in zip(running, found, strict=False):
            row.tokens.extend([sampled.token_id] * rng.randint(1, 2))


def test_a_slot_keeps_nothing_of_its_last_sequence_which_is_counted_anew():
    sampler, logits = triton_sampler(SMALL_VOCAB, 1), torch.zeros(1, SMALL_VOCAB)
    logits[0, :5] = torch.tensor([5.0, 4.9, 4.8, 4.7, 4.6])
    options = {"temperature": 0, "repetition_penalty": 2.0, "presence_penalty": 1.0}
    first = new_row([0], logit_bias={2: -9.0}, **options)
    first.tokens.append(1)
    assert assert_agrees(logits, [first], sampler)[0].token_id == 3

    others = [new_row([9], logit_bias={8: 1.0}, **options) for _ in range(32)]
    sampler._slots.assign([row.penalties for row in others[:-1]])
    slot = first.penalties.slot
    assert assert_agrees(logits, others[-1:], sampler)[0].token_id == 0
    assert (first.penalties.slot, others[-1].penalties.slot) == (None, slot)
    first.tokens.append(3)
    assert assert_agrees(logits, [first], sampler)[0].token_id == 4


def test_a_step_uploads_only_the_new_tokens(monkeypatch):
    from kvgrove.engine.sampling import triton_sampler as module

    sizes, upload = [], module.upload_joined

    def measured(parts, device):
        sizes.append(sum(map(len, parts)))
        return upload(parts, device)

    monkeypatch.setattr(module, "upload_joined", measured)
    options = {"repetition_penalty": 1.1, "logit_bias": dict.fromkeys(range(200), 1.0)}
    row = new_row([1] * 5000, temperature=0, **options)
    for _ in range(2):
        assert_agrees(random_logits(1, SMALL_VOCAB), [row])
        row.tokens.append(2)
    assert sizes == [len(row.packed) + 4 * (5000 + 2 * 200), len(row.packed) + 4]


def test_no_rows_give_no_tokens():
    assert_agrees(torch.empty(0, SMALL_VOCAB), [])
