import asyncio
from unittest.mock import Mock

import pytest

from kvgrove.gateway.insight.records import Usage
from kvgrove.gateway.preparation.prepare import PreparedPrompt, PreparedRequest
from kvgrove.gateway.refusal import Cause, Refusal
from kvgrove.gateway.stream import OutputStream
from kvgrove.prompts.conversation import Rendered
from kvgrove.protocol import Caching, Finish, Output, Sampling


def whole_choice(reason, **fields):
    """The reply to a prompt of 100 tokens that the worker ends in this way."""
    prompt = PreparedPrompt(Rendered([5] * 100), None, Caching(), "", [Sampling(max_tokens=0)])
    prepared = PreparedRequest(
        model="m",
        prompts=[prompt],
        prompt_param="messages",
        submitted_tokens=100,
        clamped_to_tokens=None,
    )
    worker = Mock()
    counter = Mock(is_settled=False, unfinished_choices=0, shortfall=lambda index, output: None)
    hooks = {"on_token_gap": Mock(), "on_started": Mock(), "on_finished": Mock()}
    stream = OutputStream(worker, prepared, counter, Mock(), caches_prompts=True, **hooks)
    stream.start(Mock())
    counts = {"cached_tokens": 30, "computed_tokens": 70, "output_tokens": 0}
    finish = Finish(reason=reason, queue_ms=0, prefill_ms=0, output_ms=0, **counts, **fields)
    worker.submit.call_args.kwargs["sink"](Output(1, finish=finish))
    return asyncio.run(stream.whole_choices())[0]


def test_a_choice_reports_its_prompt_and_its_stop_string():
    choice = whole_choice("stop", stop_string="END")
    assert (choice.prompt_usage, choice.stop_string) == (Usage(100, 30, 70, 0), "END")
    assert whole_choice("length", stored=False).prompt_usage == Usage(100, 30, 0, 0)


def test_a_prompt_that_finds_no_room_is_too_long():
    with pytest.raises(Refusal, match=r"100 tokens.*room in the cache for 63") as refused:
        whole_choice("no_room", room_tokens=64)
    assert (refused.value.cause, refused.value.most_tokens) == (Cause.TOO_LONG, 63)


def test_a_grammar_that_proves_too_complex_is_the_clients_fault():
    with pytest.raises(Refusal, match="too many states") as refused:
        whole_choice("too_complex", error="too many states")
    assert refused.value.cause is Cause.INVALID_VALUE
