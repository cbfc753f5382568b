"""A conversation shaped like Claude Code's, and what it meets when the server is busy."""

import itertools
import json
import re
from contextlib import contextmanager

import anthropic
import httpx
import psutil
import pytest

from tests.api.anthropic.asking import (
    MARKER,
    assistant,
    client,
    create,
    error_of,
    events,
    prompt_tokens,
    result,
    text,
    user,
)
from tests.api.calls import HELLO, bearer, ok
from tests.scripted import SCRIPTED, say
from tests.serving import serve
from tests.tiny import make_model

CONTEXT_TOKENS = 10_000
SESSION = "0b7c3c1e-5f6d-4a52-9d0e-2f1b8a6c4d3e"
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
TOOLS = [{"name": f"t{n}", "description": f"Job {n}.", "input_schema": SCHEMA} for n in range(40)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("coding-agent")
    model = make_model(folder / "model", max_position_embeddings=CONTEXT_TOKENS)
    flags = ["--served-model-name", "tiny", "claude-*", "--kv-cache-tokens", "32768"]
    with serve(model, folder, *flags, "--max-queued-requests", "2", env=SCRIPTED) as server:
        yield server
        assert "Traceback" not in server.log()


@contextmanager
def tenant_of(server):
    key = server.new_tenant()
    with (
        client(server, key) as sdk,
        httpx.Client(base_url=server.url, headers=bearer(key), timeout=240) as http,
    ):
        yield sdk, http


def calling(*names):
    calls = ({"name": name, "arguments": {"path": "a.py"}} for name in names)
    return "\n".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls)


class Agent:
    """Resends its history, with a new first line and with its marker on the newest block."""

    _requests = itertools.count()

    def __init__(self, sdk, model, instructions, tools):
        self._sdk, self._model, self._instructions, self._tools = sdk, model, instructions, tools
        self.history = []
        self.last_prompt_tokens = 0

    def send(self, *blocks):
        billing = f"x-anthropic-billing-header: cc_version=2.1.0; cch={next(self._requests):05x};"
        with self._sdk.beta.messages.stream(
            model=self._model,
            max_tokens=32_000,
            system=[text(billing), text("You write code. "), text(self._instructions, **MARKER)],
            tools=self._tools,
            messages=[*self.history, user(*blocks[:-1], blocks[-1] | MARKER)],
            thinking={"type": "adaptive"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            metadata={"user_id": json.dumps({"device_id": "d", "session_id": SESSION})},
            betas=["claude-code-20250219"],
            extra_headers={"x-claude-code-session-id": SESSION},
        ) as stream:
            reply = stream.get_final_message()
        assert reply.model == self._model
        assert reply.usage.cache_read_input_tokens >= self.last_prompt_tokens
        self.last_prompt_tokens = prompt_tokens(reply.usage)
        self.history += [user(*blocks), assistant(*reply.content)]
        return reply

    def answer(self, reply, content):
        assert reply.stop_reason == "tool_use"
        calls = [block for block in reply.content if block.type == "tool_use"]
        return self.send(*(result(content, call.id) for call in calls))


def test_each_turn_of_a_coding_agent_reads_all_of_the_last_from_the_cache(server):
    with tenant_of(server) as (sdk, http):
        main = Agent(sdk, "claude-opus-4-6", "Work in /repo.", TOOLS)
        plan = say("Reading.\n" + calling("t1", "t2"), calling("t39"), calling("t3"))
        first = main.send(text("<system-reminder>No tasks.</system-reminder>"), text(f"Go.{plan}"))
        assert [block.type for block in first.content] == ["text", "tool_use", "tool_use"]
        assert first.content[2].input == {"path": "a.py"}
        title = Agent(sdk, "claude-haiku-4-5", "Name the topic.", []).send(text(say("A fix")))
        assert (title.content[0].text, title.stop_reason) == ("A fix", "end_turn")
        delegation = main.answer(first, "def f(): ...")

        subagent = Agent(sdk, "claude-sonnet-4-6", "Only search.", TOOLS[:5])
        report = subagent.answer(subagent.send(text(say(calling("t4"), "In a.py"))), "a.py:1")
        reading = main.answer(delegation, report.content[0].text)

        with pytest.raises(anthropic.BadRequestError) as raised:
            main.answer(reading, "~" * CONTEXT_TOKENS)
        sentence = r"prompt is too long: (\d+) tokens > (\d+) maximum"
        tokens, most = map(
            int, re.fullmatch(sentence, raised.value.body["error"]["message"]).groups()
        )
        assert tokens > most == CONTEXT_TOKENS - 1
        cut_short = result("Too large.", reading.content[0].id, is_error=True)
        summary = main.send(cut_short, text(f"Sum this up.{say('We read a.py.')}"))

        compacted = Agent(sdk, "claude-sonnet-4-6", "Work in /repo.", TOOLS)
        last = compacted.send(text(summary.content[0].text), text(say("Done.")))
        bare = sdk.messages.count_tokens(
            model="tiny", system="You write code. Work in /repo.", tools=TOOLS, messages=[user()]
        )
        closing = ok(
            http.post("/v1/messages/count_tokens", json={"model": "tiny", "messages": [user()]})
        )
        assert last.content[0].text == "Done."
        assert last.usage.cache_read_input_tokens >= bare.input_tokens - closing["input_tokens"]
        assert [each["id"] for each in ok(http.get("/v1/sessions"))["data"]] == [SESSION]


def test_thinking_comes_apart_from_the_answer(server):
    with tenant_of(server) as (sdk, _):
        agent = Agent(sdk, "tiny", "Think.", [])
        thinking, answer = agent.send(text(say("<think>Hmm.</think>Yes."))).content
        assert (thinking.thinking, answer.text) == ("Hmm.", "Yes.")


@contextmanager
def worker_paused(server):
    """This stands in for a long queue, without a race."""
    children = psutil.Process(server.process.pid).children()
    for child in children:
        child.suspend()
    try:
        yield
    finally:
        for child in children:
            child.resume()


def test_a_busy_server_sends_pings_then_529_and_can_fail_in_mid_stream(server):
    ask = {"model": "tiny", "max_tokens": 4, "messages": HELLO, "stream": True}
    with tenant_of(server) as (_, http):
        ok(create(http))
        with worker_paused(server), http.stream("POST", "/v1/messages", json=ask) as waiting:
            lines = waiting.iter_lines()
            assert [next(lines) for _ in range(3)] == ["event: ping", 'data: {"type":"ping"}', ""]

            full = create(http)
            assert error_of(full, 529, "overloaded_error")["code"] == "queue_full"
            assert full.headers["retry-after"] == "1"

            request_id = waiting.headers["request-id"]
            http.delete(f"/admin/requests/{request_id}", headers=bearer(server.admin_key))
            (failure,) = events("".join(f"{line}\n" for line in lines))
    assert (failure["type"], failure["request_id"]) == ("error", request_id)
    assert failure["error"]["code"] == "request_cancelled"
