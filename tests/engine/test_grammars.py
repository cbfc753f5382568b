import math
import os
import re
import signal

import pytest

from kvgrove.engine.detokenizer import Detokenizer
from kvgrove.engine.grammar_messages import Setup
from kvgrove.engine.grammar_process import CACHED_GRAMMARS, GrammarCache, model_trie
from kvgrove.guidance import compile_grammar
from kvgrove.protocol import Grammar, Purge
from tests.engine.driving import Driver
from tests.vocabularies import STYLES, save_tokenizer


def grammar(source):
    return Grammar(source.encode(), f"start: {source}")


PATIENCE = "kvgrove.engine.engine._PATIENCE_SECONDS"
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
            driver.drain()
    finally:
        child.send_signal(signal.SIGCONT)
    driver.drain()
    reply = driver.replies[late]
    if fate == "stuck":
        assert "stopped answering" in reply.finish.error
    elif fate == "cancelled":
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


def test_a_crash_of_the_grammar_process_spares_plain_sequences_and_later_ones(driver):
    lost = driver.submit([5], **DIGITS)
    while not driver.replies[lost].token_ids:
        driver.step()
    plain = driver.submit([6])
    driver.engine._grammars._process._child.kill()
    driver.drain()
    assert "crashed" in driver.replies[lost].finish.error
    assert driver.replies[plain].finish.reason == "length"
    assert driver.one([5], **DIGITS).finish.reason == "stop"


def test_the_cache_is_per_tenant_and_the_largest_holder_yields():
    cache, kept = GrammarCache(), grammar("kept")
    cache.add("quiet", kept, "matcher")
    assert cache.get("other", kept) is None
    for number in range(CACHED_GRAMMARS):
        cache.add("busy", grammar(str(number)), "matcher")
    assert cache.get("busy", grammar("0")) is None
    assert cache.get("busy", grammar("1")) == cache.get("quiet", kept) == "matcher"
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
