import itertools
from random import Random

import pytest
import torch

from kvgrove.errors import StartError
from kvgrove.kernels import selection
from kvgrove.protocol import Urgency
from kvgrove_radix.tree.node import OPERATOR
from tests.engine.driving import Driver
from tests.tiny import EOS_TOKEN_ID, VOCAB_SIZE, make_model

SAMPLINGS = {
    "greedy": {},
    "seeded": {"temperature": 0.9, "top_p": 0.9, "seed": 5, "frequency_penalty": 0.5},
}


def random_prompt(length, seed=0):
    return Random(seed).choices(range(3, VOCAB_SIZE), k=length)


PROMPTS = [
    *(random_prompt(length) for length in (1, 15, 16, 17, 33, 150)),  # prefixes of one another
    random_prompt(101) + random_prompt(40, seed=1),
    random_prompt(150) + random_prompt(3, seed=2),
    random_prompt(70, seed=3),
]


@pytest.fixture(scope="module", params=SAMPLINGS)
def baseline(request, tiny_model):
    """Each prompt alone and whole, on the reference kernels, with the cache off."""
    sampling = {"max_tokens": 40, **SAMPLINGS[request.param]}
    driver = Driver(tiny_model, kernels="reference", enable_prefix_caching=False)
    return sampling, [driver.one(prompt, **sampling).token_ids for prompt in PROMPTS]


@pytest.mark.parametrize("kernels", ["reference", "cpu"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_num_batched_tokens": 7},
        {"max_num_batched_tokens": 64, "block_size": 32},
        {"enable_chunked_prefill": False, "max_num_batched_tokens": 16},
        {"enable_prefix_caching": False},
        {"kv_cache_tokens": 208},
        {"async_scheduling": True, "max_num_batched_tokens": 24},
        {"async_scheduling": True, "kv_cache_tokens": 208},
    ],
    ids=str,
)
def test_the_cache_never_changes_an_answer(tiny_model, baseline, kernels, settings):
    sampling, expected = baseline
    driver = Driver(tiny_model, kernels=kernels, **settings)
    cold, warm = driver.batch(PROMPTS, **sampling), driver.batch(PROMPTS, **sampling)
    assert [reply.token_ids for reply in cold] == expected
    assert [reply.token_ids for reply in warm] == expected

    cached = [reply.finish.cached_tokens for reply in warm]
    if "kv_cache_tokens" in settings:
        assert driver.engine.stats(0).preemptions > 0
    elif "enable_prefix_caching" in settings:
        assert not any(cached)
    else:
        assert cached == [len(prompt) - 1 for prompt in PROMPTS]
    forward_tokens = sum(reply.finish.forward_tokens for reply in cold + warm)
    assert forward_tokens == driver.engine.stats(0).forward_tokens
    for prompt, reply in zip(PROMPTS * 2, cold + warm, strict=True):
        assert reply.finish.cached_tokens + reply.finish.computed_tokens == len(prompt)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.15), ("float16", 0.02)])
def test_in_16_bits_warm_and_chunked_logprobs_stay_close(tiny_model, dtype, tolerance):
    def top_logprobs(driver):
        reply = driver.one(PROMPTS[6], max_tokens=1, top_logprobs=5)
        return [entry.logprob for entry in reply.logprobs[0].top]

    whole = Driver(tiny_model, dtype=dtype)
    cold = top_logprobs(whole)
    chunked = top_logprobs(Driver(tiny_model, dtype=dtype, max_num_batched_tokens=9))
    assert top_logprobs(whole) == pytest.approx(cold, abs=tolerance)
    assert chunked == pytest.approx(cold, abs=tolerance)
    assert top_logprobs(Driver(tiny_model)) == pytest.approx(cold, abs=2 * tolerance)


def test_a_cancel_gives_one_terminal_event_with_what_was_computed(tiny_model):
    driver = Driver(tiny_model, max_num_batched_tokens=32, max_num_seqs=1)
    running, queued = driver.submit(random_prompt(100)), driver.submit(random_prompt(100, 1))
    driver.step()
    for sequence_id in (running, queued, running, 99):
        driver.engine.cancel(sequence_id)
    driver.drain()
    finishes = [driver.replies[sequence_id].finish for sequence_id in (running, queued)]
    assert [(each.reason, each.computed_tokens) for each in finishes] == [
        ("cancelled", 32),
        ("cancelled", 0),
    ]
    assert driver.one(random_prompt(100)).finish.cached_tokens == 32


def test_the_reasons_to_end(tiny_model):
    driver, prompt = Driver(tiny_model), random_prompt(20)
    plain = driver.one(prompt)
    assert (plain.finish.reason, plain.finish.output_tokens) == ("length", 8)
    by_id = driver.one(prompt, stop_token_ids=(plain.token_ids[3],))
    assert (by_id.finish.reason, by_id.token_ids) == ("stop", plain.token_ids[:4])
    by_text = driver.one(prompt, stop=(plain.text[-2:],))
    assert (by_text.finish.reason, by_text.text) == ("stop", plain.text.split(plain.text[-2:])[0])
    ended = driver.one(prompt, logit_bias={EOS_TOKEN_ID: 100})
    assert (ended.finish.reason, ended.token_ids, ended.text) == ("stop", [EOS_TOKEN_ID], "")
    ignored = driver.one(prompt, logit_bias={EOS_TOKEN_ID: 100}, ignore_eos=True)
    assert (ignored.finish.reason, ignored.token_ids) == ("length", [EOS_TOKEN_ID] * 8)


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [([], "empty"), ([5] * 400, "408 tokens; 256 fit"), ([VOCAB_SIZE], "outside the vocabulary")],
)
def test_a_request_that_cannot_run_ends_at_once_and_the_next_runs(tiny_model, prompt, cause):
    bad, good = Driver(tiny_model, kv_cache_tokens=256).batch([prompt, random_prompt(10)])
    assert bad.finish.reason == "error"
    assert cause in bad.finish.error
    assert good.finish.reason == "length"


def test_stats_charge_each_tenant_for_its_pages(tiny_model):
    driver = Driver(tiny_model, kv_cache_tokens=1024)
    driver.one(random_prompt(40), tenant="idle", max_tokens=1)
    driver.submit(random_prompt(20), tenant="busy")
    driver.step()
    stats = driver.engine.stats(0)
    assert (stats.cached_tokens, stats.held_tokens, stats.free_tokens) == (48, 32, 944)
    by_tenant = {name: (use.cached_tokens, use.held_tokens) for name, use in stats.tenants.items()}
    assert by_tenant == {OPERATOR.tenant_id: (0, 0), "idle": (48, 0), "busy": (0, 32)}
    assert stats.forward_tokens == 60


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_model_len": 5000}, "5,000.*4,096"),
        ({"kv_cache_tokens": 15}, "less than one page"),
        ({"kv_cache_tokens": 10**13}, "Lower --kv-cache-tokens"),
        ({"device": "tpu"}, "'tpu'. Use auto, cpu"),
        ({"device": "cuda:99"}, "cuda:99, but torch"),
        ({"kernels": "cpu", "block_size": 8}, "multiple of 16"),
    ],
)
def test_settings_that_cannot_work_are_refused_by_name(tiny_model, settings, message):
    with pytest.raises(StartError, match=message):
        Driver(tiny_model, **settings)


def test_auto_keeps_the_checkpoints_type_on_the_native_kernels(tmp_path):
    info = Driver(make_model(tmp_path, dtype=torch.bfloat16)).engine.info
    assert (info.kernels[:3], info.dtype, info.notes) == ("cpu", "bfloat16", ())


def test_without_native_kernels_auto_falls_back_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "supported_builds", dict)
    info = Driver(make_model(tmp_path, dtype=torch.bfloat16)).engine.info
    assert (info.kernels, info.dtype) == ("reference", "float32")
    assert "C++ compiler" in info.notes[0]


def test_a_request_that_cannot_meet_its_deadline_is_refused_before_anything_runs(tiny_model):
    ticks = itertools.count()  # so a step takes a second or more
    driver = Driver(tiny_model, lambda: next(ticks), max_num_batched_tokens=16)
    driver.one(range(3, 203))
    late, in_time = (Urgency(deadline_seconds=seconds) for seconds in (2, 500))
    refused = driver.one(range(4, 204), urgency=late).finish
    assert (refused.reason, refused.forward_tokens) == ("too_late", 0)
    assert refused.error.endswith("seconds or more, and 2 are left")
    assert driver.one(range(3, 203), urgency=late).finish.reason == "length", "it is cached"
    assert driver.one(range(4, 204), urgency=in_time).finish.reason == "length"
