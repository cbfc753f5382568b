import threading

import pytest

from kvgrove.bench.client import Target
from kvgrove.bench.errors import BenchError
from kvgrove.bench.workloads import Request
from tests.bench.scripted_server import delta, scripted_server, usage

ROLE, WORD, EMPTY = delta(role="assistant", content=""), delta(content="a"), delta(content="")


def chat(script, timeout_seconds=60):
    with scripted_server(script) as server:
        target = Target("peer", server.url, timeout_seconds)
        return target.chat(Request([{"role": "user", "content": "hi"}], output_tokens=3))


@pytest.mark.parametrize(
    ("chunks", "token_chunks"),
    [
        ([ROLE, WORD, WORD, WORD, delta("length")], 3),
        ([ROLE, EMPTY, WORD, delta("length", content="a")], 3),
        ([delta(role="assistant", content=None), WORD, WORD, delta("length")], 2),
        ([delta(role="assistant", content="a"), WORD, WORD, delta("length")], 3),
        ([ROLE, delta(reasoning="a"), delta("length", reasoning="aa")], 2),
        ([ROLE, delta("length")], 1),
    ],
)
def test_only_chunks_with_tokens_are_timed_and_usage_gives_the_counts(chunks, token_chunks):
    reply = chat(lambda body: [*chunks, usage(3)])
    assert len(reply.token_seconds) == token_chunks
    assert (reply.prompt_tokens, reply.cached_tokens, reply.output_tokens) == (100, None, 3)


@pytest.mark.parametrize(
    ("chunks", "reason"),
    [
        ([ROLE, WORD, delta("stop"), usage(1)], "1 output tokens of 3.*ignore_eos"),
        ([ROLE, WORD, delta("length")], "no usage"),
        ([ROLE, WORD], "without a finish_reason"),
        ([ROLE, {"error": {"message": "worker died"}}], "worker died"),
        (["words"], "unexpected reply"),
    ],
)
def test_a_reply_that_would_falsify_the_figures_fails(chunks, reason):
    with pytest.raises(BenchError, match=f"peer at .*{reason}"):
        chat(lambda body: chunks)


def test_a_silent_server_times_out():
    released = threading.Event()
    try:
        with pytest.raises(BenchError, match="timed out"):
            chat(lambda body: [released.wait()], timeout_seconds=0.05)
    finally:
        released.set()
