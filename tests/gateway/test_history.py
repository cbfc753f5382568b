"""History prefill, on real engines under a template that drops reasoning."""

import os
import shutil
from pathlib import Path

import pytest

from tests.cluster.in_process import A, until
from tests.gateway.scripted_sites import ask, pause, sited
from tests.prompts.chats import THINKING
from tests.scripted import say

ANSWER = "It will stay dry until the evening."
REASONED = f"Clear sky.</think>{ANSWER}"
AGAIN = {"role": "user", "content": "And tomorrow?"}


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("history") / "model")
    (folder / "chat_template.jinja").write_text(THINKING)
    return folder


def question(reply=REASONED):
    return [{"role": "user", "content": f"Rain?{say(reply)}"}]


def second_turn():
    return [*question(), {"role": "assistant", "content": ANSWER}, AGAIN]


def background(s):
    submits = (each for worker in s.workers.values() for each in worker.submits)
    return [each for each in submits if each.urgency.is_background]


def new_message_tokens(s):
    """With the token before its text, which history prefill leaves."""
    text = f"\n{AGAIN['content']}<|im_end|><|im_start|>assistant\n<think>"
    return len(s.gateway.state.model.renderer.text(text))


async def hold_background(s, tenant, **fields):
    """Ask the question, and stop the engine before the first step of its history."""
    worker = s.workers["shared-0"]
    send = worker.send

    def holding(body):
        send(body)
        if len(background(s)) == 1 and worker.submits[-1].urgency.is_background:
            worker.steps_left, worker.send = 0, send

    worker.send = holding
    await ask(s, tenant, question(), **fields)
    await until(lambda: background(s))
    return worker


@sited(replicas=2)
async def test_a_turn_after_a_pause_computes_only_its_new_message_and_nobody_pays(s, acme):
    first = await ask(s, acme, question(), session="chat")
    await pause(s)
    assert [each.urgency.is_background for each in s.workers[first["replica"]].submits][-1]
    second = await ask(s, acme, second_turn(), session="chat", cache_store=False)
    assert second["cache"]["computed_tokens"] == new_message_tokens(s)
    assert second["cache"]["miss_reason"] == "none"

    own = await s.get("/v1/cache", acme)
    assert own["prompt_tokens"] == first["prompt_tokens"] + second["prompt_tokens"]
    assert own["hit_tokens"] == second["cache"]["cached_tokens"]
    assert (await s.get("/v1/sessions/chat", acme))["requests"] == 2
    assert len(await s.billed("acme")) == 2
    (overhead,) = await s.billed("/operator")
    assert overhead["overhead_tokens"] > 0 == overhead["quota_tokens"]
    assert sum(row["requests"] for row in (await s.get("/admin/usage"))["data"]) == 2
    metrics = (await s.call("GET", "/metrics")).text
    assert f"kvgrove_history_prefill_tokens_total {overhead['overhead_tokens']}.0" in metrics
    assert 'kvgrove_requests_total{outcome="completed"} 2.0' in metrics


@sited(enable_history_prefill=False)
async def test_without_it_the_reply_is_computed_again(s, acme):
    await ask(s, acme, question())
    await pause(s)
    second = await ask(s, acme, second_turn())
    assert second["cache"]["computed_tokens"] > new_message_tokens(s) + 10
    assert not background(s)


@sited()
async def test_a_tools_result_finds_the_call_as_the_template_spells_it(s, acme):
    tools = [{"type": "function", "function": {"name": "sky"}}]
    messages = question('Hm.</think><tool_call>{"name":"sky","arguments":{}}</tool_call>')
    first = await ask(s, acme, messages, tools=tools)
    (call,) = first["reply"]["choices"][0]["message"]["tool_calls"]
    await pause(s)
    result = {"role": "tool", "tool_call_id": call["id"], "content": AGAIN["content"]}
    turns = [{"role": "assistant", "tool_calls": [call]}, result]
    second = await ask(s, acme, [*messages, *turns], tools=tools)
    assert second["cache"]["computed_tokens"] == new_message_tokens(s)


@sited()
async def test_an_unstored_reply_or_one_of_several_is_left_alone(s, acme):
    await ask(s, acme, question(), cache_store=False)
    await ask(s, acme, question(), n=2)
    await pause(s)
    assert not background(s)


@sited()
async def test_a_reply_that_comes_back_as_it_was_written_needs_nothing(s, acme):
    tools = [{"type": "function", "function": {"name": "sky"}}]
    messages = question('</think><tool_call>{"name": "sky", "arguments": {}}</tool_call>')
    first = await ask(s, acme, messages, tools=tools)
    assert first["reply"]["choices"][0]["finish_reason"] == "tool_calls"
    await pause(s)
    assert not background(s)


@sited()
async def test_a_request_cancels_it_and_it_is_tried_again_afterwards(s, acme):
    worker = await hold_background(s, acme)
    other = s.start(await s.tenant("other"), A)
    await until(lambda: worker.submits[-1].prompt == A)
    assert [each.prompt_tokens for each in worker.engine.scheduler.waiting] == [len(A)]
    worker.steps_left = -1
    await other
    await pause(s)
    assert len(background(s)) == 2
    second = await ask(s, acme, second_turn())
    assert second["cache"]["computed_tokens"] == new_message_tokens(s)


@pytest.mark.parametrize("path", ["/v1/cache", "/v1/sessions/chat"])
@pytest.mark.parametrize("moment", ["waiting", "submitted", "done"])
def test_nothing_of_it_survives_a_purge(model, tmp_path, path, moment):
    async def scenario(s, acme):
        worker = s.workers["shared-0"]
        if moment == "submitted":
            await hold_background(s, acme, session="chat")
        else:
            await ask(s, acme, question(), session="chat")
        if moment == "done":
            await pause(s)
        await s.call("DELETE", path, tenant=acme)
        worker.steps_left = -1
        await pause(s)
        own = await s.get("/v1/cache", acme)
        assert (own["cached_tokens"], own["held_tokens"], own["sessions"]) == (0, 0, 0)

    sited()(scenario)(model, tmp_path)


@sited()
async def test_it_takes_no_page_that_another_tenant_has_leased(s, acme):
    other = await s.tenant("other")
    await s.complete(other, [7 + place % 300 for place in range(950)], session="long")
    await ask(s, acme, question())
    leased_tokens = (await s.get("/v1/cache", other))["leased_tokens"]
    await pause(s)
    assert len(background(s)) == 1
    assert not await s.billed("/operator")
    assert (await s.get("/v1/cache", other))["leased_tokens"] == leased_tokens


@pytest.mark.acceptance
def test_under_qwen3s_template_a_turn_after_a_pause_computes_only_its_message(tiny_model, tmp_path):
    path = Path(os.environ.get("KVGROVE_TEST_TEMPLATES", "templates"), "Qwen-Qwen3-0.6B.jinja")
    if not path.is_file():
        pytest.skip(f"NOT CHECKED: there is no {path}. Set KVGROVE_TEST_TEMPLATES.")
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    shutil.copy(path, folder / "chat_template.jinja")

    async def scenario(s, acme):
        messages = question(f"<think>\nClear sky.\n</think>\n\n{ANSWER}")
        first = await ask(s, acme, messages)
        assert "Clear sky." in first["reply"]["choices"][0]["message"]["reasoning"]
        await pause(s)
        second = await ask(s, acme, [*messages, *second_turn()[1:]])
        computed = s.workers["shared-0"].submits[2].prompt[second["cache"]["cached_tokens"] :]
        text = s.gateway.state.model.renderer.decode(computed)
        assert text == "\nAnd tomorrow?<|im_end|>\n<|im_start|>assistant\n"

    sited()(scenario)(folder, tmp_path)
