"""Under overlap too, speculation changes nothing but the number of steps."""

from collections import Counter
from random import Random

import pytest

from kvgrove.engine import cuda_graphs
from kvgrove.engine.runner import Runner
from kvgrove.engine.speculation.ngrams import NgramMatch
from kvgrove.reply_parser.shape import ReplyShape
from tests.engine.driving import Driver
from tests.engine.test_engine import random_prompt
from tests.engine.test_grammars import grammar
from tests.engine.test_speculation import FEW_TOKENS, PENALTIES, account, logprobs, set_costs
from tests.engine.test_thinking_budget import THEN_DIGITS
from tests.models.twins import make_twin, save_twin

BOTH = {"enable_speculation": True, "async_scheduling": True}
WAITS, SITS_OUT = 0.0, 1.0  # what the drafter is told that a wait costs


@pytest.fixture(autouse=True)
def no_timing(monkeypatch):
    set_costs(monkeypatch, step=0.01)
    monkeypatch.setattr("kvgrove.engine.step_sampler.MASK_SECONDS", 60)
    monkeypatch.setattr("kvgrove.engine.step_sampler._FREE_OVERLAPPED_MASK_SECONDS", 60)


@pytest.fixture
def plans(monkeypatch):
    """Each step's chunks."""
    seen, forward = [], Runner.forward
    monkeypatch.setattr(
        Runner, "forward", lambda self, plan: seen.append(plan.chunks) or forward(self, plan)
    )
    return seen


def foresee(monkeypatch, texts, rng, errors):
    """Drafts are cut from these texts, with some errors."""

    def predict(self, tokens, most_tokens):
        for text in texts:
            if text[: len(tokens)] == tokens.tolist():
                ahead = [*text[len(tokens) :], *[5] * most_tokens][:most_tokens]
                return [(6 if rng.random() < errors else each, 0.9) for each in ahead]
        return []

    monkeypatch.setattr(NgramMatch, "predict", predict)


def random_request(rng, plain):
    """A prompt, its options, and its reply when it runs alone without drafts."""
    prompt = random_prompt(rng.randint(1, 30), seed=rng.getrandbits(32))
    options = {"max_tokens": rng.randint(1, 45), "temperature": rng.choice([0, 1.0, 1.5])}
    options |= {"seed": rng.getrandbits(64), "ignore_eos": True, "tenant": rng.choice("ab")}
    budget = ReplyShape(reasoning="open", thinking_token_budget=rng.randrange(20))
    options |= rng.choice(
        [
            {},
            {"top_p": 0.9, "top_k": 20, "top_logprobs": 2},
            FEW_TOKENS | PENALTIES,
            {"grammar": grammar('"<" /[0-9]{20}/ ">"')} | PENALTIES,
            {"reply": budget},
            {"reply": budget, "grammar": THEN_DIGITS},
        ]
    )
    whole = reply = plain.one(prompt, **options)
    if rng.random() < 0.4 and "grammar" not in options and whole.text:
        start = rng.randrange(len(whole.text))
        stops = {"stop": (whole.text[start : start + 3],)}
        options |= rng.choice([stops, {"stop_token_ids": (rng.choice(whole.token_ids),)}])
        reply = plain.one(prompt, **options)
    return prompt, options, reply, prompt + whole.token_ids


def run_at_random(rng, driver, requests):
    """They arrive over time, some are cancelled, and each step may wait or not."""
    ids = []
    while len(ids) < len(requests) or driver.engine.has_work:
        if len(ids) < len(requests) and rng.random() < 0.4:
            prompt, options, *_ = requests[len(ids)]
            ids.append(driver.submit(prompt, **options))
        if ids and rng.random() < 0.04:
            driver.engine.cancel(rng.choice(ids))
        driver.engine.scheduler.drafter.wait_seconds = rng.choice([WAITS, SITS_OUT, SITS_OUT])
        driver.step()
    driver.drain()
    return [driver.replies[each] for each in ids]


@pytest.mark.parametrize(
    ("family", "rounds", "has_graphs"),
    [
        ("tiny", 3, False),
        pytest.param("tiny", 4, True, marks=pytest.mark.acceptance),
        pytest.param("tiny", 10, False, marks=pytest.mark.acceptance),
        pytest.param("qwen3.5", 6, False, marks=pytest.mark.acceptance),
        pytest.param("gemma3", 6, False, marks=pytest.mark.acceptance),
    ],
)
def test_replies_are_the_same_token_for_token(
    tiny_model, tmp_path, monkeypatch, plans, family, rounds, has_graphs
):
    folder = tiny_model if family == "tiny" else save_twin(make_twin(family), tmp_path / "model")
    plain = Driver(folder, dtype="float32")
    tokens = 3 * plain.engine.cache.request_pages(48) * plain.engine.cache.page_tokens
    settings = {"dtype": "float32", "kv_cache_tokens": tokens, "max_num_seqs": 4}
    if has_graphs:
        monkeypatch.setattr(cuda_graphs, "recorder_for", lambda backend: lambda work: work)
        settings["kernels"] = "reference"
    driver = Driver(folder, **settings, **BOTH)
    for seed in range(rounds):
        rng = Random(seed)
        requests = [random_request(rng, plain) for _ in range(8)]
        foresee(monkeypatch, [text for *_, text in requests], rng, errors=0.15)
        replies = run_at_random(rng, driver, requests)
        for reply, (_, _, expected, _) in zip(replies, requests, strict=True):
            if reply.finish.reason == "cancelled":
                assert reply.token_ids == expected.token_ids[: len(reply.token_ids)]
            else:
                assert account(reply) == account(expected)
                assert logprobs([reply]) == pytest.approx(logprobs([expected]), abs=1e-3)
        # What the drafts left in the cache is right too.
        for prompt, options, reply, _ in requests[-2:]:
            turn, tenant = [*prompt, *reply.token_ids[:40], 7], options["tenant"]
            again, alone = (
                each.one(turn, tenant=tenant, max_tokens=1, top_logprobs=2)
                for each in (driver, plain)
            )
            assert logprobs([again]) == pytest.approx(logprobs([alone]), abs=1e-3)
    assert not has_graphs or driver.engine.runner.graphs.replays > 0
    stats = driver.engine.stats(0)
    assert stats.drafted_tokens > stats.accepted_tokens > 0 < stats.preemptions
    drafted = Counter(each.awaited_row is None for plan in plans for each in plan if each.draft)
    assert drafted[True] > 0 < drafted[False]


@pytest.mark.parametrize(
    ("wait_seconds", "rows"),
    [
        # The first draft follows a token in flight. Each ends with its page.
        (WAITS, [(8, 1), (16, 1), (16, 1), (0, 1), (0, 1)]),
        (SITS_OUT, [(8, 1), (0, 1), (16, 1), (0, 1), (16, 1)]),
    ],
)
def test_a_sequence_with_a_draft_sits_out_a_step_unless_the_host_waits(
    tiny_model, monkeypatch, plans, wait_seconds, rows
):
    driver, options = Driver(tiny_model, **BOTH), {"max_tokens": 41, "logit_bias": {10: 100.0}}
    foresee(monkeypatch, [[7] * 8 + [10] * 41], Random(0), errors=0)
    ids = [driver.submit([first] * 8, **options) for first in (7, 8)]
    while len(plans) < 6:
        driver.engine.scheduler.drafter.wait_seconds = wait_seconds
        driver.step()
    sizes = [Counter({each.sequence_id: each.new_tokens for each in plan}) for plan in plans[1:]]
    assert [tuple(size[key] for key in ids) for size in sizes] == rows
    driver.drain()
    assert [driver.replies[key].token_ids for key in ids] == [[10] * 41] * 2
