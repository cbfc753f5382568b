import re

import pytest

from kvgrove.engine.detokenizer import Detokenizer
from kvgrove.engine.scheduling.step_times import StepFeatures, StepTimes
from kvgrove.engine.speculation.ngrams import NgramMatch
from kvgrove.protocol import Grammar
from kvgrove.reply_parser.shape import ReplyShape
from tests.engine.driving import Driver

THEN_DIGITS = Grammar(b"digits", 'start: t /[0-9]{5}/\nt[lazy]: /(?s:.*)/ "</think>"')


def thinking(tokens):
    return ReplyShape(reasoning="open", thinking_token_budget=tokens)


@pytest.fixture(scope="module")
def shared_driver(tiny_model):
    return Driver(tiny_model, dtype="float32")


@pytest.fixture
def driver(shared_driver):
    return shared_driver.restored()


@pytest.fixture(scope="module")
def shared_overlapping(tiny_model):
    return Driver(tiny_model, dtype="float32", async_scheduling=True)


@pytest.fixture
def overlapping(shared_overlapping):
    return shared_overlapping.restored()


def token_of(model, text):
    (token_id,) = Detokenizer(model).encode(text)
    return token_id


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("grammar", [None, THEN_DIGITS])
@pytest.mark.parametrize("budget", [0, 1, 9])
def test_reasoning_is_closed_at_the_budget(
    tiny_model, driver, overlapping, overlaps, grammar, budget
):
    driver = overlapping if overlaps else driver
    bias = {token_of(tiny_model, "~"): 100.0}
    reply = driver.one([5], reply=thinking(budget), grammar=grammar, logit_bias=bias, max_tokens=30)
    assert re.fullmatch("~" * budget + "</think>" + (r"\d{5}" if grammar else "~+"), reply.text)


@pytest.mark.parametrize("grammar", [None, THEN_DIGITS])
def test_a_draft_does_not_carry_reasoning_past_the_budget(tiny_model, monkeypatch, grammar):
    driver = Driver(tiny_model, enable_speculation=True)
    token_id = token_of(tiny_model, "~")
    monkeypatch.setattr(NgramMatch, "predict", lambda _, tokens, most: [(token_id, 0.9)] * most)
    monkeypatch.setattr(StepTimes, "costs", StepFeatures(step=0.01))
    monkeypatch.setattr("kvgrove.engine.step_sampler.MASK_SECONDS", 60)
    for budget in range(6, 12):
        options = {"grammar": grammar, "logit_bias": {token_id: 100.0}, "max_tokens": 40}
        reply = driver.one([5], reply=thinking(budget), **options)
        assert reply.text.startswith("~" * budget + "</think>")
    assert driver.engine.stats(0).accepted_tokens > 20


def test_a_stop_that_begins_like_the_closing_tag_does_not_hold_it_up(tiny_model, driver):
    stop = ("</tool_call>",)
    shape = ReplyShape(reasoning="open", thinking_token_budget=2, stop=stop)
    bias = {token_of(tiny_model, "~"): 100.0}
    reply = driver.one([5], reply=shape, stop=stop, logit_bias=bias, max_tokens=30)
    assert re.fullmatch("~~</think>~+", reply.text)


def test_a_character_is_completed_before_the_reasoning_is_closed(tiny_model, driver):
    accents = Grammar(b"accents", 'start: t "!"\nt[lazy]: /ñ*/ "</think>"')
    lead_byte = Detokenizer(tiny_model).encode("ñ")[0]
    reply = driver.one(
        [5], reply=thinking(3), grammar=accents, logit_bias={lead_byte: 100.0}, max_tokens=30
    )
    assert reply.text == "ññ</think>!"
