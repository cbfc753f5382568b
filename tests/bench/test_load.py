"""The workloads whose requests depend on time or on each other."""

import threading
from collections import Counter
from dataclasses import replace

import pytest

from kvgrove.bench import mixed
from kvgrove.bench.client import Reply
from kvgrove.bench.driver import alternate
from kvgrove.bench.errors import BenchError
from kvgrove.bench.material import Ruler, generate
from kvgrove.bench.workloads import Script, stall
from tests.vocabularies import save_tokenizer


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    save_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    ruler = Ruler(str(folder))
    return Script(generate(ruler), ruler, quick=False, seed=0, repeat=0)


@pytest.fixture(scope="module")
def arrivals(script):
    return mixed.traffic(script)


class FakeTarget:
    name = "fake"

    def __init__(self, answer):
        self._answer = answer

    def chat(self, request, on_decoding=None):
        self._answer(request, on_decoding)
        return Reply(100, 0, request.output_tokens, [1.0], 2.0)


def test_stalls_prompts_arrive_while_all_four_streams_decode(script):
    (scenario,) = stall(script)
    decoding, seen, prompts_done = [], [], threading.Event()

    def answer(request, on_decoding):
        if on_decoding:
            decoding.append(request)
            on_decoding()
            assert prompts_done.wait(60)
        else:
            seen.append((len(decoding), script.ruler.count(request.messages[0]["content"])))
            if len(seen) == 3:
                prompts_done.set()

    (run,) = alternate([[scenario]], [FakeTarget(answer)])
    assert seen == [(4, 6000)] * 3
    assert sorted(reply.output_tokens for reply in run.replies) == [1] * 3 + [200] * 4


def test_a_stream_that_fails_ends_the_run(script):
    def answer(request, on_decoding):
        if on_decoding:
            raise BenchError("refused")

    with pytest.raises(BenchError, match="refused"):
        list(alternate([stall(script)], [FakeTarget(answer)]))


def test_mixed_is_a_fifth_long_and_follows_its_seed(script, arrivals):
    def size(request):
        prompt_tokens = sum(script.ruler.count(each["content"]) for each in request.messages)
        return prompt_tokens, request.output_tokens

    assert Counter(size(each.request) for each in arrivals) == {(100, 5): 32, (2000, 300): 8}
    assert len({each.request.messages[0]["content"][:12] for each in arrivals}) == 40
    quick = replace(script, quick=True)
    assert mixed.traffic(quick) == mixed.traffic(quick) != mixed.traffic(replace(quick, seed=1))


def test_arrivals_do_not_wait_for_replies(arrivals):
    all_open = threading.Barrier(len(arrivals), timeout=60)
    _, replies = mixed.send(FakeTarget(lambda *_: all_open.wait()), arrivals, "salt", 0.01)
    assert [each.output_tokens for each in replies] == [a.request.output_tokens for a in arrivals]


def test_a_batch_waits_for_its_last_arrival_and_for_the_batch_before(arrivals):
    events, batch_open = [], threading.Barrier(8, timeout=60)

    def answer(request, on_decoding):
        events.append("sent")
        batch_open.wait()
        events.append("answered")

    _, replies = mixed.send(FakeTarget(answer), arrivals, "salt", 0.1, batch=8)
    assert events == (["sent"] * 8 + ["answered"] * 8) * 5
    waited_seconds = 0.1 * (arrivals[7].moment - arrivals[0].moment)
    assert replies[0].token_seconds[0] >= 1.0 + waited_seconds
    assert replies[0].finish_seconds >= 2.0 + waited_seconds


@pytest.mark.parametrize(
    ("first", "last", "is_met"), [(1.0, 2.0, True), (1.1, 1.2, False), (0.1, 2.1, False)]
)
def test_a_goal_bounds_the_first_token_and_the_last(first, last, is_met):
    assert mixed.Goal(1.0, 0.25).is_met(Reply(100, 0, 5, [first], last)) == is_met
