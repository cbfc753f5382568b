import math
import os
import re
import signal
from types import SimpleNamespace

import pytest

from kvgrove.engine.detokenizer import Detokenizer
from kvgrove.engine.grammar.client import Grammars, _Process
from kvgrove.engine.grammar.messages import Setup
from kvgrove.engine.grammar.process import CACHED_GRAMMARS, GrammarCache, model_trie
from kvgrove.guidance import compile_grammar
from kvgrove.protocol import Grammar, Purge
from tests.engine.driving import Driver
from tests.vocabularies import STYLES, save_tokenizer


def grammar(source):
    return Grammar(source.encode(), f"start: {source}")


PATIENCE = "kvgrove.engine.grammar.client._PATIENCE_SECONDS"
DIGITS = {"grammar": grammar('"<" /[0-9]{60}/ ">"'), "max_tokens": 80, "temperature": 1.0}


@pytest.fixture(scope="module")
def driver(tiny_model):
    return Driver(tiny_model, kv_cache_tokens=160, dtype="float32")


def test_a_mask_survives_preemption(driver):
    prompts = [[10 + index] * 10 for index in range(4)]
    alone = [driver.one(prompt, **DIGITS).text for prompt in prompts]
    together = driver.batch(prompts, **DIGITS)
    assert driver.engine.stats(0).preemptions > 0
    assert [reply.text for reply in together] == alone
    assert all(re.fullmatch(r"<\d{60}>", text) for text in alone)
    assert {reply.finish.reason for reply in together} == {"stop"}


def test_others_run_while_a_grammar_is_not_ready_and_it_can_be_cancelled(driver):
    driver.one([5], **DIGITS)
    child = driver.engine._grammars._process._child
    child.send_signal(signal.SIGSTOP)
    try:
        late, cancelled = driver.submit([5], **DIGITS), driver.submit([5], **DIGITS)
        plain = driver.submit([6])
        driver.engine.cancel(cancelled)
        while driver.replies[plain].finish is None:
            driver.step()
        assert driver.replies[cancelled].finish.reason == "cancelled"
    finally:
        child.send_signal(signal.SIGCONT)
    driver.drain()
    assert driver.replies[late].finish.reason == "stop"


@pytest.mark.parametrize(
    ("overlaps", "fate"),
    [
        (False, "resumes"),
        *((True, fate) for fate in ("resumes", "cancelled", "preempted", "stuck")),
    ],
)
def test_a_late_mask_holds_up_only_its_own_sequence(driver, monkeypatch, overlaps, fate):
    engine = driver.engine
    monkeypatch.setattr(engine, "_overlaps", overlaps)
    monkeypatch.setattr(PATIENCE, math.inf)
    expected, preemptions = driver.one([5], **DIGITS).text, engine.stats(0).preemptions
    plain = driver.submit([6] * 100, max_tokens=59 if fate == "preempted" else 20, ignore_eos=True)
    late = driver.submit([5], **DIGITS)
    while engine._compiling:
        engine._queue_compiled()
    child = engine._grammars._process._child
    child.send_signal(signal.SIGSTOP)
    os.waitpid(child.pid, os.WUNTRACED)
    try:
        while driver.replies[plain].finish is None:
            driver.step()
        assert len(driver.replies[late].token_ids) == 1
        assert (engine.stats(0).preemptions > preemptions) == (fate == "preempted")
        if fate == "cancelled":
            engine.cancel(late)
        if fate == "stuck":
            monkeypatch.setattr(PATIENCE, -1)
            engine._grammars.exchange()
            monkeypatch.setattr(PATIENCE, math.inf)
            assert child.poll() is not None
    finally:
        child.send_signal(signal.SIGCONT)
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


def test_replies_go_on_unchanged_when_the_grammar_process_dies(driver):
    expected = driver.one([5], **DIGITS).text
    guided = [driver.submit([5], tenant, **DIGITS) for tenant in "ab"]
    while not all(len(driver.replies[each].token_ids) > 3 for each in guided):
        driver.step()
    driver.engine._grammars._process._child.kill()
    plain = driver.submit([6])
    driver.drain()
    assert [driver.replies[each].text for each in guided] == [expected] * 2
    assert driver.replies[plain].finish.reason == "length"


def test_a_grammar_that_kills_the_process_fails_only_its_own_tenant(driver, monkeypatch):
    expected, send = driver.one([5], **DIGITS).text, _Process.send
    deadly = grammar('"deadly"')

    def send_or_die(process, message):
        orders = message if isinstance(message, list) else []
        if any(getattr(order, "grammar", None) == deadly for order in orders):
            if not process.is_ready:
                process.connection.poll(None)
            process._child.kill()
            process._child.wait()
        send(process, message)

    monkeypatch.setattr(_Process, "send", send_or_die)
    neighbours = [driver.submit([5], tenant, **DIGITS) for tenant in "bc"]
    while not all(driver.replies[each].token_ids for each in neighbours):
        driver.step()
    culprit = driver.submit([5], "a", grammar=deadly)
    driver.drain()
    assert "crashed" in driver.replies[culprit].finish.error
    assert [driver.replies[each].text for each in neighbours] == [expected] * 2


def test_a_tenant_whose_masks_are_late_is_not_waited_for_again(monkeypatch):
    grammars, waits = Grammars(Setup("", 0, ())), []
    clock = [0.0]

    def receive(seconds):
        waits.append(seconds)
        clock[0] += seconds
        return False

    monkeypatch.setattr(
        "kvgrove.engine.grammar.client.time", SimpleNamespace(monotonic=lambda: clock[0])
    )
    monkeypatch.setattr(grammars, "exchange", lambda: None)
    monkeypatch.setattr(grammars, "_receive", receive)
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
    trie = model_trie(Setup(str(tmp_path), tokenizer.get_vocab_size() + 7, (end_id,)))
    text = "[TOOL_CALLS]hello <s> " + "café 日本 " * 20
    matcher, token_ids = compile_grammar(trie, f'start: "{text}"'), []
    while (token_id := matcher.compute_logit_bias().index(200)) != end_id:
        assert matcher.consume_token(token_id)
        token_ids.append(token_id)
    reply, completion = (Detokenizer(tmp_path).stream(continues) for continues in (False, True))
    assert "".join(map(reply.push, token_ids)) == text
    assert completion.push(marker_id) == ""
