import math
import random
from array import array

import numpy as np
import pytest
import torch

from kvgrove.engine.sampling.inputs import SamplingRow
from kvgrove.engine.sampling.noise import exponential_noise, stream_keys
from kvgrove.engine.sampling.sampler import (
    cutoff_by_selection,
    cutoffs_by_sorting,
    sample_with_torch,
    unpack_bits,
)
from kvgrove.protocol import Sampling

VOCAB = 700
LIKELY_IDS = [3, 699, 256, 255, 400]
LIKELY = [0.4, 0.25, 0.2, 0.1, 0.05]


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


def draw(prompt=(0,), output=(), allowed=b"", **options):
    tokens = array("I", [*prompt, *output])
    return SamplingRow(Sampling(max_tokens=1, **options), tokens, len(prompt), allowed)


def random_logits(rows, device="cpu", vocab=VOCAB):
    return (3 * torch.randn(rows, vocab, generator=torch.Generator().manual_seed(0))).to(device)


def sample(logits, draws):
    return sample_with_torch(logits, draws).result()


def picks(logits, draws):
    return [sampled.token_id for sampled in sample(logits, draws)]


def assert_distributed_as(draws, weights, device):
    row = torch.full((VOCAB,), -math.inf)
    row[LIKELY_IDS] = torch.tensor(LIKELY).log()
    chosen = picks(row.repeat(len(draws), 1).to(device), draws)
    assert set(chosen) == set(LIKELY_IDS[: len(weights)])
    for token_id, weight in zip(LIKELY_IDS, weights, strict=False):
        share = weight / sum(weights)
        deviation = math.sqrt(share * (1 - share) / len(draws))
        assert chosen.count(token_id) / len(draws) == pytest.approx(share, abs=4 * deviation)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, LIKELY),
        ({"temperature": 0.5}, [p**2 for p in LIKELY]),
        ({"temperature": 2.0}, [p**0.5 for p in LIKELY]),
        ({"top_k": 3}, LIKELY[:3]),
        ({"top_k": 10**9}, LIKELY),
        ({"top_p": 0.7}, LIKELY[:3]),
        ({"top_p": 0.7, "top_k": 3}, LIKELY[:2]),
        ({"min_p": 0.2}, LIKELY[:4]),
        ({"min_p": 0.2, "temperature": 0.5}, [p**2 for p in LIKELY[:3]]),
        ({"logit_bias": {3: math.log(2), 400: -100.0}}, [0.8, *LIKELY[1:4]]),
    ],
)
def test_draws_over_seeds_follow_the_distribution(options, weights, device):
    assert_distributed_as([draw(seed=seed, **options) for seed in range(3000)], weights, device)


def test_draws_over_positions_follow_the_distribution(device):
    draws = [draw(prompt=[0] * length, seed=2**64 - 1) for length in range(1, 1500)]
    assert_distributed_as(draws, LIKELY, device)


@pytest.mark.parametrize(
    ("options", "logits", "expected"),
    [
        # Token 0 is in the prompt, token 1 is in the output twice, and token 2 is new.
        ({"presence_penalty": 1.0}, [0, 1.9, 1], 2),
        ({"presence_penalty": 1.0}, [0, 2.1, 1], 1),
        ({"frequency_penalty": 1.0}, [0, 2.9, 1], 2),
        ({"frequency_penalty": 1.0}, [0, 3.1, 1], 1),
        ({"frequency_penalty": -1.0}, [0, 0, 1.9], 1),
        ({"presence_penalty": 2.0, "frequency_penalty": 2.0}, [1.1, 0, 1], 0),
        ({"repetition_penalty": 2.0}, [1.9, 1.9, 1], 2),
        ({"repetition_penalty": 2.0}, [0, 2.1, 1], 1),
        ({"repetition_penalty": 2.0}, [-1, -1, -1.9], 2),
        ({"logit_bias": {2: -100.0}}, [1, 0, 50], 0),
        ({"logit_bias": {0: 1.9}, "repetition_penalty": 2.0}, [0, 0, 1], 2),
    ],
)
def test_bias_and_penalties_move_the_right_tokens(options, logits, expected, device):
    asked = draw(prompt=[0], output=[1, 1], temperature=0, **options)
    assert picks(torch.tensor([logits], dtype=torch.float32, device=device), [asked]) == [expected]
    asked.tokens.append(0)  # raises if the sampler still holds the array's buffer


def mixed_draws(count):
    rng = random.Random(0)
    return [
        draw(
            prompt=rng.choices(range(VOCAB), k=9),
            output=rng.choices(range(VOCAB), k=rng.randrange(5)),
            seed=rng.getrandbits(64),
            temperature=rng.choice([0, 0.7, 1.5]),
            top_k=rng.choice([0, 0, 5, 200, 5000]),
            top_p=rng.choice([1.0, 0.99, 0.8, 0.1]),
            min_p=rng.choice([0, 0, 0.05]),
            repetition_penalty=rng.choice([1, 1.3]),
            frequency_penalty=rng.choice([0, 0.5]),
            top_logprobs=rng.choice([None, 0, 3]),
        )
        for _ in range(count)
    ]


def test_a_row_is_sampled_alike_alone_and_in_a_batch(device):
    logits, draws = random_logits(60, device), mixed_draws(60)
    alone = [sample(logits[row : row + 1], [draws[row]])[0] for row in range(60)]
    assert sample(logits, draws) == alone
    assert torch.equal(logits, random_logits(60, device))


def test_rounding_in_the_logits_does_not_change_a_seeded_draw():
    logits = random_logits(200, vocab=20_000) / 3
    rounded = logits + 1e-4 * logits.flip(1)
    draws = [draw(seed=seed) for seed in range(200)]
    assert picks(rounded, draws) == picks(logits, draws)


def test_selection_and_sorting_keep_the_same_tokens():
    logits = random_logits(200)
    weights = (logits - logits.amax(dim=1, keepdim=True)).exp()
    samplings = [asked.sampling for asked in mixed_draws(200)]
    cutoffs = cutoffs_by_sorting(weights, samplings)
    for row, sampling, cutoff in zip(weights, samplings, cutoffs, strict=True):
        assert torch.equal(row >= cutoff, row >= cutoff_by_selection(row.numpy(), sampling))


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 1e-30},
        {"temperature": 2e-5},
        {"top_p": 0.0},
        {"top_p": 1e-300},
        {"top_k": 1},
        {"min_p": 1.0},
    ],
)
def test_the_narrowest_settings_pick_the_best_token(options, device):
    logits = random_logits(8, device)
    draws = [draw(seed=seed, **options) for seed in range(8)]
    assert picks(logits, draws) == logits.argmax(dim=1).tolist()


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf, 3e38])
@pytest.mark.parametrize("where", [slice(None), slice(5, 7)])
def test_a_broken_row_gives_a_valid_token_and_spares_the_others(poison, where, device):
    logits, others = random_logits(12, device), mixed_draws(11)
    expected = sample(logits[1:], others)
    logits[0, where] = poison
    for options in (
        {"temperature": 0},
        {"temperature": 1e300},
        {"temperature": 1e-4, "top_p": 0.5, "top_k": 9, "min_p": 0.1},
        {"repetition_penalty": 1e-300, "top_p": 1 - 1e-16},
        {"repetition_penalty": 1e300, "logit_bias": dict.fromkeys(range(VOCAB), -100.0)},
    ):
        first, *rest = sample(logits, [draw([5, 9], top_logprobs=5, **options), *others])
        assert rest == expected
        assert 0 <= first.token_id < VOCAB
        assert all(map(math.isfinite, [first.logprob, *dict(first.top).values()]))


def test_logprobs_are_the_models_own(device):
    logits = random_logits(3, device)
    biased = draw(temperature=0.3, logit_bias={7: 100.0}, top_logprobs=2)
    plain, forced, chosen_only = sample(logits, [draw(), biased, draw(top_logprobs=0)])
    expected = logits.log_softmax(dim=1)
    assert (plain.logprob, plain.top) == (None, ())
    assert (forced.token_id, forced.logprob) == (7, pytest.approx(expected[1, 7].item()))
    best = expected[1].argsort(descending=True)[:2].tolist()
    assert forced.top == [(i, pytest.approx(expected[1, i].item())) for i in best]
    assert chosen_only.logprob == pytest.approx(expected[2, chosen_only.token_id].item())
    assert chosen_only.top == []


def test_drawing_on_another_device_reads_nothing_back():
    draws = [*mixed_draws(20), draw(allowed=b"\5")]
    samples = sample_with_torch(torch.empty(21, VOCAB, device="meta"), draws)  # it holds no data
    assert (samples.token_ids.shape, samples.token_ids.device.type) == ((21,), "meta")


def test_a_mask_leaves_only_its_tokens_and_unpacks_alike_on_any_device(device):
    draws = [draw(seed=seed, temperature=1e9, allowed=b"\0\x82") for seed in range(40)]
    assert set(picks(random_logits(40, device), draws)) == {9, 15}
    bits = np.arange(256, dtype=np.uint8).reshape(4, -1)
    expected = np.unpackbits(bits, axis=1, bitorder="little")
    assert unpack_bits(torch.from_numpy(bits).to(device)).tolist() == expected.tolist()


def test_noise_is_splitmix64(device):
    words = [6457827717110365317, 3203168211198807973, 9817491932198370423]  # for this seed
    noise = exponential_noise(torch.tensor([1234567], device=device), 3)
    expected = [-math.log((word / 2**64 + 0.5) % 1) for word in words]
    assert noise[0].tolist() == pytest.approx(expected, rel=1e-6)


def test_neighbouring_seeds_and_positions_get_unrelated_noise():
    seeds, positions = np.divmod(np.arange(400), 20)
    noise = exponential_noise(torch.from_numpy(stream_keys(seeds, positions)), 2000)
    assert (noise.mean().item(), noise.std().item()) == pytest.approx((1, 1), abs=0.01)
    assert (torch.corrcoef(noise) - torch.eye(400)).abs().max() < 0.15


def test_noise_is_never_so_small_that_a_hopeless_token_wins():
    noise = exponential_noise(torch.arange(2**10), 2**10)
    assert 1e-9 < noise.min() < 1e-5


def test_no_rows_give_no_tokens():
    assert sample(torch.empty(0, VOCAB), []) == []
