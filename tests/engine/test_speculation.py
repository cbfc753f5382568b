"""Speculation changes nothing but the number of steps. `Driver.drain` checks the counters."""

import os
import signal
from random import Random

import pytest

from kvgrove.engine import cuda_graphs as graphs
from kvgrove.engine.scheduling.pacing import Pacer
from kvgrove.engine.scheduling.sequence import Sequence
from kvgrove.engine.scheduling.step_times import StepFeatures, StepTimes
from kvgrove.engine.speculation.drafts import Drafter
from kvgrove.engine.speculation.ngrams import NgramMatch
from kvgrove.protocol import Caching, Configure, Segment
from kvgrove_radix.rules import Rules, Share
from kvgrove_radix.tree.node import Namespace
from kvgrove_radix.tree.tokens import as_tokens
from tests.engine.driving import Driver
from tests.engine.test_engine import random_prompt
from tests.engine.test_grammars import DIGITS, grammar

PROMPTS = [random_prompt(length, seed=length) for length in (1, 14, 15, 16, 37)]
PLAIN = {"max_tokens": 40, "ignore_eos": True}
PENALTIES = {"frequency_penalty": 1.5, "presence_penalty": 1.0, "repetition_penalty": 1.3}
# With three tokens to choose from, a random model repeats itself now and then.
FEW_TOKENS = {"logit_bias": {10: 50.0, 11: 50.0, 12: 50.0}, "temperature": 1.0, "max_tokens": 60}


def set_costs(monkeypatch, **seconds):
    seconds["drafted_token"] = seconds.get("token", 0.0)
    monkeypatch.setattr(StepTimes, "costs", StepFeatures(**seconds))


@pytest.fixture(autouse=True)
def rows_are_free(monkeypatch):
    set_costs(monkeypatch, step=0.01)


@pytest.fixture(scope="module")
def shared_plain(tiny_model):
    return Driver(tiny_model)


@pytest.fixture
def plain(shared_plain):
    return shared_plain.restored()


@pytest.fixture(scope="module")
def shared_drafting(tiny_model):
    return Driver(tiny_model, enable_speculation=True)


@pytest.fixture
def drafting(shared_drafting):
    return shared_drafting.restored()


@pytest.fixture
def foresee(monkeypatch):
    """A random model copies nothing, so drafts are cut from known replies, with some errors."""

    def foresee(prompts, replies, errors=0.15):
        rng = Random(0)

        def predict(self, tokens, most_tokens):
            for prompt, reply in zip(prompts, replies, strict=True):
                whole = prompt + reply.token_ids + [5] * most_tokens
                if whole[: len(tokens)] == tokens.tolist():
                    ahead = whole[len(tokens) :][:most_tokens]
                    return [(6 if rng.random() < errors else each, 0.9) for each in ahead]
            return []

        monkeypatch.setattr(NgramMatch, "predict", predict)

    return foresee


def account(reply):
    finish = reply.finish
    prompt_tokens = finish.cached_tokens + finish.computed_tokens
    return reply.token_ids, reply.text, finish.reason, finish.output_tokens, prompt_tokens


def logprobs(replies):
    entries = [entry for reply in replies for entry in reply.logprobs]
    return [each.logprob for entry in entries for each in (entry.chosen, *entry.top)]


def assert_same(driver, prompts, expected, **sampling):
    """Returns the tokens that were accepted and those that were rejected."""
    before = driver.engine.stats(0)
    replies = driver.batch(prompts, **sampling)
    assert list(map(account, replies)) == list(map(account, expected))
    assert logprobs(replies) == pytest.approx(logprobs(expected), abs=1e-3)
    after = driver.engine.stats(0)
    accepted = after.accepted_tokens - before.accepted_tokens
    rejected = after.drafted_tokens - before.drafted_tokens - accepted
    if after.preemptions == before.preemptions:
        needed = sum(r.finish.computed_tokens + r.finish.output_tokens - 1 for r in replies)
        assert after.forward_tokens - before.forward_tokens == needed + rejected
    return accepted, rejected


@pytest.mark.parametrize(
    "sampling",
    [
        {},
        {"temperature": 1.5, "seed": 3},
        {"temperature": 0.8, "top_p": 0.9, "top_k": 20, "min_p": 0.01, "top_logprobs": 3},
        {**FEW_TOKENS, **PENALTIES},
        DIGITS,
        {**DIGITS, **PENALTIES, "top_logprobs": 0},
    ],
    ids=["greedy", "hot", "cuts", "penalties", "grammar", "grammar-penalties"],
)
def test_the_reply_is_the_same_token_for_token(plain, drafting, foresee, monkeypatch, sampling):
    monkeypatch.setattr("kvgrove.engine.step_sampler.MASK_SECONDS", 60)
    expected = plain.batch(PROMPTS, **PLAIN | sampling)
    foresee(PROMPTS, expected)
    assert min(assert_same(drafting, PROMPTS, expected, **PLAIN | sampling)) > 50


@pytest.mark.parametrize(
    "settings",
    [
        {"kernels": "reference", "block_size": 4},
        {"block_size": 32},
        {"kv_cache_dtype": "fp8"},
        {"enable_prefix_caching": False},
        {"max_num_batched_tokens": 7},
        {"kv_cache_tokens": 128},
    ],
    ids=str,
)
def test_it_is_the_same_under_other_settings(tiny_model, foresee, settings):
    off = Driver(tiny_model, **settings)
    expected = off.batch(PROMPTS, **PLAIN, temperature=1.0)
    foresee(PROMPTS, expected)
    driver = Driver(tiny_model, enable_speculation=True, **settings)
    assert min(assert_same(driver, PROMPTS, expected, **PLAIN, temperature=1.0)) > 0
    assert (driver.engine.stats(0).preemptions > 0) == ("kv_cache_tokens" in settings)


def test_real_drafts_serve_choices_that_share_a_prompt(plain, drafting):
    def choices(driver):
        ids = [driver.submit([10, 11, 12, 10] * 5, **FEW_TOKENS, seed=seed) for seed in range(4)]
        driver.drain()
        return [account(driver.replies[key]) for key in ids]

    before = drafting.engine.stats(0).accepted_tokens
    assert choices(drafting) == choices(plain)
    assert drafting.engine.stats(0).accepted_tokens > before


def test_a_reply_ends_in_mid_draft_and_leaves_only_its_own_tokens_cached(plain, drafting, foresee):
    prompt, sampling = PROMPTS[3], PLAIN | {"temperature": 1.5}
    whole = plain.one(prompt, **sampling)
    foresee([prompt], [whole], errors=0)
    endings = [{"stop_token_ids": (whole.token_ids[n],)} for n in (3, 15, 16, 20)]
    endings += [{"max_tokens": n} for n in (2, 3, 9, 17, 18)]
    endings += [{"stop": (whole.text[n : n + 4],)} for n in (9, 30)]
    for index, ending in enumerate(endings):
        tenant = f"ending-{index}"
        expected = plain.one(prompt, **sampling | ending)
        assert_same(drafting, [prompt], [expected], tenant=tenant, **sampling | ending)
        later = drafting.one(prompt + whole.token_ids, tenant=tenant, max_tokens=1)
        assert later.finish.cached_tokens == len(prompt) + len(expected.token_ids) - 1


def test_rejected_tokens_are_never_matched(plain, drafting, foresee):
    prompt, sampling = PROMPTS[3], PLAIN | {"tenant": "rejected", "top_logprobs": 0}
    expected = plain.one(prompt, **sampling)
    foresee([prompt], [expected], errors=1)
    running = drafting.submit(prompt, **sampling)
    for _ in range(3):
        drafting.step()
    assert drafting.replies[running].token_ids == expected.token_ids[:3]
    drafting.engine.cancel(running)
    drafting.drain()
    as_drafted = prompt + expected.token_ids[:2] + [6] * 20
    assert drafting.one(as_drafted, **sampling).finish.cached_tokens == len(prompt) + 2
    assert_same(drafting, [prompt], [expected], **sampling)


def test_a_draft_takes_no_page(tiny_model, plain, foresee):
    prompts = [random_prompt(10, seed) for seed in range(2)]
    expected = plain.batch(prompts, max_tokens=22)
    foresee(prompts, expected, errors=0)
    driver = Driver(tiny_model, enable_speculation=True)
    driver.engine.answer(Configure(0, Rules(shares={"a": Share(max_tokens=64)})))
    ids = [driver.submit(prompt, max_tokens=22) for prompt in prompts]
    held_tokens = []
    while driver.engine.has_work:
        driver.step()
        held_tokens.append(driver.engine.stats(0).held_tokens)
    assert held_tokens == [32, 32, 0]  # the prompts, the rest of the first page, the second page
    assert [driver.replies[key].token_ids for key in ids] == [e.token_ids for e in expected]


def test_a_step_with_a_prompt_has_no_draft(plain, drafting, foresee):
    prompt = PROMPTS[3]
    foresee([prompt], [plain.one(prompt, **PLAIN)], errors=0)
    running = drafting.submit(prompt, **PLAIN)
    drafting.step()
    for _ in range(2):  # cold, then cached but for its last token
        drafting.submit(PROMPTS[4], tenant="newcomer", max_tokens=1)
        drafting.step()
    assert len(drafting.replies[running].token_ids) == 3
    drafting.step()
    assert len(drafting.replies[running].token_ids) == 17
    drafting.drain()


def test_a_blended_prompt_drafts_like_any_other(plain, drafting, foresee):
    response = list(range(100, 160))
    first, second = [5, *response, 7], [6, 6, 6, *response, 7]
    warm, blend = (Caching(blends=True, segments=(Segment(n, n + 60),)) for n in (1, 3))
    for driver in (plain, drafting):
        driver.one(first, caching=warm, max_tokens=1)
    expected = plain.one(second, caching=blend, **PLAIN)
    foresee([second], [expected])
    assert min(assert_same(drafting, [second], [expected], caching=blend, **PLAIN)) > 0
    assert drafting.replies[max(drafting.replies)].finish.blended_tokens == 60


def test_a_grammar_ends_a_reply_in_mid_draft(plain, drafting, foresee, monkeypatch):
    monkeypatch.setattr("kvgrove.engine.step_sampler.MASK_SECONDS", 60)
    sampling = DIGITS | {"grammar": grammar("/[0-9]{6}/")}
    expected = plain.one([5], **sampling)
    foresee([[5]], [expected], errors=0)
    assert min(assert_same(drafting, [[5]], [expected], **sampling)) > 0


def test_text_that_a_grammar_forces_takes_few_steps(plain, drafting, monkeypatch):
    monkeypatch.setattr("kvgrove.engine.step_sampler.MASK_SECONDS", 60)
    monkeypatch.setattr(NgramMatch, "_matches", lambda *_: [])
    source = '"ABCDEFGHIJKLMNOPQRSTUVWXYZ" /[0-9]/ "!#$%&()*+-./:;<=>?@[]^_{|}~"'
    sampling = DIGITS | {"grammar": grammar(source), "top_logprobs": 2}
    expected = plain.one([5], **sampling)
    accepted, rejected = assert_same(drafting, [[5]], [expected], **sampling)
    assert rejected == 0
    assert len(expected.token_ids) - accepted <= 8 < accepted / 4


@pytest.mark.parametrize("fate", ["resumes", "crashes"])
def test_masks_that_do_not_come_only_waste_the_draft(plain, drafting, foresee, monkeypatch, fate):
    monkeypatch.setattr("kvgrove.engine.grammar.client.PING_SECONDS", 3600)
    expected = plain.one([5], **DIGITS)
    foresee([[5]], [expected], errors=0)
    guided, engine = drafting.submit([5], **DIGITS), drafting.engine
    while not drafting.replies[guided].token_ids:
        drafting.step()
    engine.grammars.wait_for([guided], 60, 60)
    child, before = engine.grammars.processes[None], engine.stats(0)
    child.send_signal(signal.SIGSTOP)
    os.waitpid(child.pid, os.WUNTRACED)
    try:
        for _ in range(3):  # it has a mask and no more, then none, and then it sits out
            drafting.step()
        assert len(drafting.replies[guided].token_ids) == 2
        assert engine.stats(0).drafted_tokens == before.drafted_tokens + 14 + 13
    finally:
        child.send_signal(signal.SIGCONT if fate == "resumes" else signal.SIGKILL)
    drafting.drain()
    assert drafting.replies[guided].text == expected.text


def test_a_step_with_a_draft_is_replayed_from_a_graph(tiny_model, plain, foresee, monkeypatch):
    monkeypatch.setattr(graphs, "recorder_for", lambda backend: lambda work: work)
    expected = plain.batch(PROMPTS[:2], **PLAIN)
    foresee(PROMPTS[:1], expected[:1])
    driver = Driver(tiny_model, enable_speculation=True, kernels="reference", max_num_seqs=2)
    assert min(assert_same(driver, PROMPTS[:2], expected, **PLAIN)) > 0
    assert driver.engine.runner.graphs.replays == driver.engine.stats(0).steps


@pytest.mark.parametrize("overlaps", [None, True])
def test_it_is_on_by_default(tiny_model, overlaps):
    driver = Driver(tiny_model, enable_speculation=None, async_scheduling=overlaps)
    driver.one([10] * 20, logit_bias={10: 100.0})
    assert driver.engine.stats(0).accepted_tokens > 0


def copying(copied_tokens, length=96):
    """One that has begun a page, and whose output so far is a copy of its prompt's start."""
    tokens = as_tokens(range(length + 1 - copied_tokens))
    sequence = Sequence(0, Namespace("a"), tokens, max_output_tokens=1000)
    tokens.extend(range(copied_tokens))
    return sequence


def draft_lengths(sequences, most_tokens=100, target_seconds=1.0, refeeds=False):
    drafts = Drafter(Pacer(target_seconds, 512), 16, refeeds=refeeds).choose(sequences, most_tokens)
    return [len(drafts.get(sequence, ())) for sequence in sequences]


def test_a_longer_match_gets_a_longer_draft_and_goes_first():
    assert draft_lengths([copying(n) for n in (1, 2, 4, 40)]) == [0, 5, 9, 15]
    assert draft_lengths([copying(n) for n in (2, 40)], most_tokens=5) == [0, 5]


def test_a_token_that_is_fed_again_must_pay_for_two_rows(monkeypatch):
    set_costs(monkeypatch, step=0.02, token=0.004)
    once, twice = (draft_lengths([copying(40)], refeeds=each) for each in (False, True))
    assert once > twice > [0]


def test_under_overlap_a_dear_row_is_drafted_only_if_no_other_tenant_pays_for_it(monkeypatch):
    set_costs(monkeypatch, step=0.02, token=0.004)
    drafter, other = Drafter(Pacer(1.0, 512), 16, overlaps=True), copying(1)
    assert drafter.choose([copying(40), other], 100)
    other.namespace = Namespace("b")
    assert not drafter.choose([copying(40), other], 100)


def test_drafts_shrink_as_rows_cost_more(monkeypatch):
    set_costs(monkeypatch, step=0.02, token=0.001)
    crowds = ([copying(8) for _ in range(count)] for count in (1, 8, 256))
    alone, among_8, among_256 = map(draft_lengths, crowds)
    assert alone[0] > among_8[0] > among_256[0] == 0
    assert draft_lengths([copying(40)], target_seconds=0.0245) == [3]
    set_costs(monkeypatch, step=0.02, token=0.001, pair=1e-5)
    assert draft_lengths([copying(8, length=8000)]) == [0]
