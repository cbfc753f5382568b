"""History prefill, on real engines under a template that drops reasoning."""

import asyncio
import shutil

import pytest

from kvgrove.worker.loading import load_engine
from tests.cluster.in_process import A, Launcher, site, until
from tests.prompts.chats import THINKING
from tests.scripted import _follow_scripts, say
from tests.serving import PATIENCE_SECONDS

ANSWER = "It will stay dry until the evening."
REASONED = f"Clear sky.</think>{ANSWER}"
AGAIN = {"role": "user", "content": "And tomorrow?"}


class ScriptedLauncher(Launcher):
    async def open(self, settings, dedicated):
        self.attach_to = load_engine(settings, process_rows=_follow_scripts(settings.model_folder))
        return await super().open(settings, dedicated)


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("history") / "model")
    (folder / "chat_template.jinja").write_text(THINKING)
    return folder


def sited(replicas=1, **settings):
    def decorate(test):
        def run(model, tmp_path):
            async def scenario():
                opened = site(model, tmp_path, replicas, launcher=ScriptedLauncher(), **settings)
                async with asyncio.timeout(PATIENCE_SECONDS), opened as s:
                    await test(s, await s.tenant("acme"))

            asyncio.run(scenario())

        return run

    return decorate


def question(reply=REASONED):
    return [{"role": "user", "content": f"Rain?{say(reply)}"}]


def second_turn():
    return [*question(), {"role": "assistant", "content": ANSWER}, AGAIN]


async def ask(s, tenant, messages, **fields):
    return await s.complete(tenant, messages, **{"max_tokens": 100, "ignore_eos": False, **fields})


async def pause(s):
    await until(lambda: not s.gateway.history.tasks)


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
