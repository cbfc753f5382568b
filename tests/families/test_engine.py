"""Each family's twin through the whole engine, against transformers in float32."""

import pytest
import torch

from kvgrove.engine.speculation.ngrams import NgramMatch
from kvgrove.protocol import Caching, Configure
from kvgrove_radix.rules import Rules, Share
from tests.engine.driving import Driver
from tests.engine.test_speculation import set_costs
from tests.engine.tiers.driving import PERSISTS, Tiered
from tests.kernels.backends import needs_triton
from tests.models.running import random_tokens
from tests.models.twins import HYBRIDS, TWINS, WINDOW, make_twin, save_twin, twin_logits

TOP = 20
OPTIONS = {"max_tokens": 5, "ignore_eos": True, "top_logprobs": TOP}
PROMPT = random_tokens(3 * WINDOW + 4)
KERNELS = [
    "auto",
    pytest.param("reference", marks=pytest.mark.acceptance),
    pytest.param("triton", marks=[needs_triton, pytest.mark.acceptance]),
]


class Twin:
    def __init__(self, name, folder):
        self.model = make_twin(name)
        self.folder = save_twin(self.model, folder)

    def check(self, prompt, reply):
        """Every token's likeliest alternatives have the log-probabilities of transformers."""
        assert reply.finish.reason == "length"
        logits = twin_logits(self.model, prompt + reply.token_ids[:-1])[len(prompt) - 1 :]
        for at, expected in zip(reply.logprobs, logits.log_softmax(1), strict=True):
            actual = torch.tensor([each.logprob for each in at.top])
            token_ids = [each.token_id for each in at.top]
            torch.testing.assert_close(actual, expected[token_ids], atol=1e-4, rtol=0)
            torch.testing.assert_close(actual, expected.topk(TOP).values, atol=1e-4, rtol=0)


@pytest.fixture(scope="module", params=[*TWINS, *HYBRIDS])
def twin(request, tmp_path_factory):
    return Twin(request.param, tmp_path_factory.mktemp("twin"))


@pytest.fixture(params=KERNELS)
def settings(request):
    return {"device": "cpu", "kernels": request.param, "max_num_batched_tokens": 29}


def test_cold_in_chunks_and_then_warm_in_a_batch(twin, settings):
    driver = Driver(twin.folder, **settings)
    caching = Caching(snapshots=(21, len(PROMPT) - 1))
    twin.check(PROMPT, driver.one(PROMPT, caching=caching, **OPTIONS))
    prompts = [PROMPT, [*PROMPT[:21], 7, 8, 9]]
    replies = driver.batch(prompts, **OPTIONS)
    assert [reply.finish.cached_tokens for reply in replies] == [len(PROMPT) - 1, 21]
    for prompt, reply in zip(prompts, replies, strict=True):
        twin.check(prompt, reply)


def test_preempted(twin, settings):
    """The tenant's cap holds two prompts and one more page, and both replies need a page."""
    driver = Driver(twin.folder, **settings)
    cap_tokens = (2 * driver.engine.cache.request_pages(14) + 1) * driver.engine.cache.page_tokens
    driver.engine.answer(Configure(0, Rules(shares={"a": Share(max_tokens=cap_tokens)})))
    prompts = [random_tokens(14, seed) for seed in (1, 2)]
    replies = driver.batch(prompts, caching=Caching(store=False), **OPTIONS)
    assert driver.engine.stats(0).preemptions
    for prompt, reply in zip(prompts, replies, strict=True):
        twin.check(prompt, reply)


def test_restored_from_disk(twin, settings, tmp_path):
    before = Tiered(twin.folder, tmp_path / "disk", PERSISTS, kv_cache_tokens=8192, **settings)
    before.one(PROMPT, max_tokens=1)
    before.skip(60)
    [reply] = before.restarted().batch([PROMPT], **OPTIONS)
    assert reply.finish.cached_tokens >= 32
    twin.check(PROMPT, reply)


def test_with_drafts(twin, settings, monkeypatch):
    prompt, driver = PROMPT[: WINDOW + 2], Driver(twin.folder, enable_speculation=True, **settings)
    whole = prompt + driver.one(prompt, **OPTIONS).token_ids
    set_costs(monkeypatch, step=0.01)

    def predict(self, tokens, most_tokens):  # one right token, and then a wrong one
        return [(each, 0.9) for each in (whole[len(tokens)], 6)][:most_tokens]

    monkeypatch.setattr(NgramMatch, "predict", predict)
    reply = driver.one(prompt, **OPTIONS)
    assert driver.engine.stats(0).accepted_tokens
    twin.check(prompt, reply)
