import math
import os
import re
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from kvgrove.engine.detokenizer import Detokenizer
from kvgrove.engine.grammar import client
from kvgrove.engine.grammar.client import GrammarClient
from kvgrove.engine.grammar.messages import GrammarSetup
from kvgrove.engine.grammar.process import CACHED_GRAMMARS, GrammarCache, model_trie
from kvgrove.guidance import compile_grammar
from kvgrove.protocol import Grammar, Purge
from tests.engine.driving import Driver
from tests.serving import PATIENCE_SECONDS
from tests.vocabularies import STYLES, save_tokenizer


def grammar(source):
    return Grammar(source.encode(), f"start: {source}")


DIGITS = {"grammar": grammar('"<" /[0-9]{60}/ ">"'), "max_tokens": 80, "temperature": 1.0}


@pytest.fixture(scope="module")
def shared_driver(tiny_model):
    return Driver(tiny_model, kv_cache_tokens=160, dtype="float32")


@pytest.fixture
def driver(shared_driver):
    return shared_driver.restored()


@pytest.fixture(scope="module")
def shared_overlapping(tiny_model):
    return Driver(tiny_model, kv_cache_tokens=160, dtype="float32", async_scheduling=True)


@pytest.fixture
def overlapping(shared_overlapping):
    return shared_overlapping.restored()


@pytest.fixture
def faulty(tiny_model, monkeypatch):
    """A driver whose grammar processes have the faults of `faulty_grammars`."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    monkeypatch.setattr(client, "GRAMMAR_MODULE", "tests.engine.faulty_grammars")
    monkeypatch.setattr(client, "HANG_SECONDS", math.inf)
    return Driver(tiny_model, dtype="float32")


@contextmanager
def stopped(driver):
    """Stops the shared grammar process, which is not pinged meanwhile."""
    (process,) = driver.engine.grammars.processes.values()
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(client, "PING_SECONDS", math.inf)
            yield process
    finally:
        process.send_signal(signal.SIGCONT)


def step_until(driver, condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "it stalled"
        driver.step()


def test_a_mask_survives_preemption(driver):
    prompts = [[10 + index] * 10 for index in range(4)]
    alone = [driver.one(prompt, **DIGITS).text for prompt in prompts]
    preemptions = driver.engine.stats(0).preemptions
    together = driver.batch(prompts, **DIGITS)
    assert driver.engine.stats(0).preemptions > preemptions
    assert [reply.text for reply in together] == alone
    assert all(re.fullmatch(r"<\d{60}>", text) for text in alone)
    assert {reply.finish.reason for reply in together} == {"stop"}


def test_others_run_while_a_grammar_is_not_ready_and_it_can_be_cancelled(driver):
    driver.one([5], **DIGITS)
    with stopped(driver):
        late, cancelled = driver.submit([5], **DIGITS), driver.submit([5], **DIGITS)
        plain = driver.submit([6])
        driver.engine.cancel(cancelled)
        while driver.replies[plain].finish is None:
            driver.step()
        assert driver.replies[cancelled].finish.reason == "cancelled"
    driver.drain()
    assert driver.replies[late].finish.reason == "stop"


@pytest.mark.parametrize(
    ("overlaps", "fate"),
    [
        (False, "resumes"),
        *((True, fate) for fate in ("resumes", "cancelled", "preempted", "stuck")),
    ],
)
def test_a_late_mask_holds_up_only_its_own_sequence(
    driver, overlapping, monkeypatch, overlaps, fate
):
    driver = overlapping if overlaps else driver
    engine = driver.engine
    monkeypatch.setattr(client, "HANG_SECONDS", math.inf)
    expected, preemptions = driver.one([5], **DIGITS).text, engine.stats(0).preemptions
    plain = driver.submit([6] * 100, max_tokens=59 if fate == "preempted" else 20, ignore_eos=True)
    late = driver.submit([5], **DIGITS)
    engine.grammars.wait_for([late], PATIENCE_SECONDS, PATIENCE_SECONDS)
    with stopped(driver) as process:
        while driver.replies[plain].finish is None:
            driver.step()
        assert len(driver.replies[late].token_ids) == 1
        assert (engine.stats(0).preemptions > preemptions) == (fate == "preempted")
        if fate == "cancelled":
            engine.cancel(late)
        if fate == "stuck":
            monkeypatch.setattr(client, "HANG_SECONDS", -1)
            engine.grammars.exchange()
            monkeypatch.setattr(client, "HANG_SECONDS", math.inf)
            assert process.poll() is not None
    driver.drain()
    reply = driver.replies[late]
    if fate == "cancelled":
        assert reply.finish.reason == "cancelled"
    else:
        assert reply.text == expected


def test_a_purge_reaches_a_request_whose_grammar_is_not_ready(driver):
    late = driver.submit([7] * 40, **DIGITS)
    driver.engine.answer(Purge(0, "a"))
    driver.drain()
    assert (driver.replies[late].finish.stored, driver.engine.stats(0).cached_tokens) == (False, 0)


def test_a_grammar_that_fails_ends_only_its_own_sequence(driver):
    bad, good = driver.submit([5], grammar=grammar("absent")), driver.submit([5], **DIGITS)
    driver.drain()
    assert driver.replies[bad].finish.reason == "too_complex"
    assert driver.replies[good].finish.reason == "stop"


def test_replies_go_on_unchanged_when_the_grammar_process_dies(tiny_model):
    driver = Driver(tiny_model, dtype="float32")
    expected = driver.one([5], **DIGITS).text
    guided = [driver.submit([5], tenant, **DIGITS) for tenant in "ab"]
    while not all(len(driver.replies[each].token_ids) > 3 for each in guided):
        driver.step()
    driver.engine.grammars.processes[None].kill()
    plain = driver.submit([6])
    driver.drain()
    assert [driver.replies[each].text for each in guided] == [expected] * 2
    assert driver.replies[plain].finish.reason == "length"


@pytest.mark.parametrize("fault", ["crashes", "holds the GIL", "never ends"])
def test_a_grammar_that_crashes_or_hangs_holds_up_only_its_own_tenant(faulty, monkeypatch, fault):
    expected, replies = faulty.one([5], tenant="b", **DIGITS).text, faulty.replies
    running = [faulty.submit([5], tenant, **DIGITS) for tenant in "bc"]
    step_until(faulty, lambda: all(replies[each].token_ids for each in running))
    culprit = faulty.submit([5], "a", grammar=grammar(f'"{fault}"'))
    step_until(faulty, lambda: all(replies[each].finish for each in running))
    # A hang is never given up on so far, so whoever waited for it would wait for ever.
    later = faulty.submit([5], "d", **DIGITS)
    step_until(faulty, lambda: replies[later].finish)
    assert [replies[each].text for each in (*running, later)] == [expected] * 3

    if fault != "crashes":
        assert replies[culprit].finish is None
        monkeypatch.setattr(client, "HANG_SECONDS", 1.0)
    step_until(faulty, lambda: replies[culprit].finish)
    what = "crashed" if fault == "crashes" else "stopped answering"
    assert replies[culprit].finish.error == f"The grammar process {what}."


def test_a_tenant_is_isolated_for_a_while_after_its_grammar_crashed(faulty, monkeypatch):
    processes = faulty.engine.grammars.processes
    crashes = {"grammar": grammar('"crashes"')}
    faulty.one([5], tenant="a", **crashes)
    faulty.one([5], tenant="b", **DIGITS)
    shared = processes[None]
    assert faulty.one([5], tenant="a", **crashes).finish.reason == "error"
    assert processes[None] is shared

    monkeypatch.setattr(client, "ISOLATION_SECONDS", 0)
    faulty.one([5], tenant="a", **crashes)
    assert faulty.one([5], tenant="a", **DIGITS).finish.reason == "stop"
    assert processes == {None: shared}


def test_requests_fail_if_no_grammar_process_can_start(faulty, monkeypatch):
    monkeypatch.setattr(client, "GRAMMAR_MODULE", "tests.engine.absent")
    assert faulty.one([5], **DIGITS).finish.error == "The grammar process crashed."


def test_a_tenant_whose_masks_are_late_is_not_waited_for_again(monkeypatch):
    waits, clock = [], [0.0]
    grammars = GrammarClient(GrammarSetup("", 0, ()), lambda: clock[0])

    def receive(seconds):
        waits.append(seconds)
        clock[0] += seconds
        return False

    monkeypatch.setattr(grammars, "exchange", lambda: None)
    monkeypatch.setattr(grammars, "receive", receive)
    grammars.open(1, "slow", 1.0, grammar("a"))
    for _ in range(1000):
        grammars.wait_for([1], 0.02, 0.0)
        clock[0] += 0.01
    assert 0.04 < sum(waits) / clock[0] < 0.06


def test_the_cache_is_per_tenant_and_shared_by_weight():
    cache, kept = GrammarCache(), grammar("kept")
    cache.add("quiet", 1, kept, "matcher")
    assert cache.get("other", kept) is None
    grammars = [grammar(str(number)) for number in range(CACHED_GRAMMARS)]
    for tenant, weight in (("heavy", 3), ("light", 1)):
        for each in grammars:
            cache.add(tenant, weight, each, "matcher")
    held = [sum(bool(cache.get(t, each)) for each in grammars) for t in ("heavy", "light")]
    assert held == pytest.approx([CACHED_GRAMMARS * 3 / 4, CACHED_GRAMMARS / 4], abs=1)
    assert cache.get("quiet", kept) == "matcher"
    cache.forget("quiet")
    assert cache.get("quiet", kept) is None


@pytest.mark.parametrize("style", STYLES)
def test_forced_text_is_spelt_rightly_and_a_special_marker_reaches_the_reply(tmp_path, style):
    tokenizer = save_tokenizer(tmp_path, style)
    tokenizer.add_special_tokens(["[TOOL_CALLS]"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    end_id, marker_id = map(tokenizer.token_to_id, ("</s>", "[TOOL_CALLS]"))
    trie = model_trie(GrammarSetup(str(tmp_path), tokenizer.get_vocab_size() + 7, (end_id,)))
    text = "[TOOL_CALLS]hello <s> " + "café 日本 " * 20
    matcher, token_ids = compile_grammar(trie, f'start: "{text}"'), []
    while (token_id := matcher.compute_logit_bias().index(200)) != end_id:
        assert matcher.consume_token(token_id)
        token_ids.append(token_id)
    reply, completion = (Detokenizer(tmp_path).stream(continues) for continues in (False, True))
    assert "".join(map(reply.push, token_ids)) == text
    assert completion.push(marker_id) == ""
