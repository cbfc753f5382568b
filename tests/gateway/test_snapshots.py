"""A hybrid twin behind the whole gateway, under a template that drops reasoning."""

import os
from pathlib import Path

import pytest

from kvgrove.prompts.prefix import common_length
from tests.api.dialects import CONVERSATIONS, PATHS
from tests.cluster import in_process
from tests.gateway.scripted_sites import ask, pause, sited
from tests.models.twins import make_twin, save_twin
from tests.prompts.chats import THINKING
from tests.scripted import say

POOL_TOKENS = 16384
TOOLS = [{"type": "function", "function": {"name": "sky"}}]
ANSWER = "It will stay dry until the evening."
QUESTION = {"role": "user", "content": "Rain?" + say(f"Clear sky.\n</think>\n\n{ANSWER}")}
REPLY = {"role": "assistant", "content": ANSWER}
AGAIN = {"role": "user", "content": "And tomorrow?"}
REAL_TEMPLATES = [
    pytest.param(name, marks=pytest.mark.acceptance) for name in ("Qwen3.5-4B", "Qwen-Qwen3-0.6B")
]


@pytest.fixture(scope="module", params=["own", *REAL_TEMPLATES])
def model(request, tmp_path_factory):
    path = Path(os.environ.get("KVGROVE_TEST_TEMPLATES", "templates"), f"{request.param}.jinja")
    if request.param != "own" and not path.is_file():
        pytest.skip(f"NOT CHECKED: there is no {path}. Set KVGROVE_TEST_TEMPLATES.")
    folder = save_twin(make_twin("qwen3.5"), tmp_path_factory.mktemp("hybrid"))
    template = THINKING if request.param == "own" else path.read_text()
    (folder / "chat_template.jinja").write_text(template)
    return folder


@pytest.fixture(autouse=True)
def _large_pool(monkeypatch):
    monkeypatch.setattr(in_process, "POOL_TOKENS", POOL_TOKENS)


def user(text):
    return {"role": "user", "content": text}


def system(text):
    return {"role": "system", "content": text}


def prompts(s):
    submits = s.workers["shared-0"].submits
    return [each.prompt for each in submits if not each.urgency.is_background]


def shared_tokens(s):
    """What the last two prompts have in common."""
    return common_length(*prompts(s)[-2:])


async def send(s, tenant, dialect, **body):
    """The record's `cache`."""
    body |= {"model": "tiny", "max_tokens": 1}
    reply = await s.call("POST", PATHS[dialect], body, tenant)
    return (await s.get(f"/v1/requests/{reply.headers['x-request-id']}", tenant))["cache"]


@sited(enable_history_prefill=False)
async def test_a_system_prompt_of_any_length_hits_whole_on_its_second_use(s, acme):
    for dialect, words in zip(CONVERSATIONS, (1, 9, 130), strict=True):
        policy = f"{dialect} " * words
        for question in ("Rain?", "Snow?"):
            bodies = {
                "chat": {"messages": [system(policy), user(question)]},
                "messages": {"system": policy, "messages": [user(question)]},
                "responses": {"instructions": policy, "input": question, "store": False},
            }
            use = await send(s, acme, dialect, **bodies[dialect])
        assert use["cached_tokens"] == shared_tokens(s)
        assert policy.strip() in s.gateway.state.model.renderer.decode(
            prompts(s)[-1][: use["cached_tokens"]]
        )


@sited(enable_history_prefill=False)
async def test_a_marked_block_hits_though_its_message_goes_on_otherwise(s, acme):
    text = "A long report. " * 10
    marked = {"text": text, "cache_control": {"type": "ephemeral"}, "prompt_cache_breakpoint": {}}
    for dialect in CONVERSATIONS:
        field, kind = ("input", "input_text") if dialect == "responses" else ("messages", "text")
        for question in ("Rain?", "Snow?"):
            blocks = [marked | {"type": kind}, {"type": kind, "text": question}]
            use = await send(s, acme, dialect, cache_salt=dialect, **{field: [user(blocks)]})
        assert len(text) // 4 < shared_tokens(s) - 1 <= use["cached_tokens"]


@sited(enable_history_prefill=False)
async def test_a_next_turn_computes_only_what_is_new_though_reasoning_is_dropped(s, acme):
    await ask(s, acme, [QUESTION])
    second = await ask(s, acme, [QUESTION, REPLY, AGAIN])
    assert 0 <= shared_tokens(s) - second["cache"]["cached_tokens"] <= 1

    turns = [QUESTION, REPLY, AGAIN]
    await ask(s, acme, turns, tools=TOOLS, max_tokens=1)
    for number in "12":
        call = {"id": number, "type": "function", "function": {"name": "sky", "arguments": "{}"}}
        turns += [{"role": "assistant", "tool_calls": [call], "reasoning": "Look outside."}]
        turns += [{"role": "tool", "tool_call_id": number, "content": "Grey, and windy."}]
        looped = await ask(s, acme, turns, tools=TOOLS, max_tokens=1)
        # In this vocabulary, `<think>` is several tokens, which a loop keeps and a question drops.
        assert 0 <= shared_tokens(s) - looped["cache"]["cached_tokens"] <= len("<think>\n")
    asked = await ask(s, acme, [*turns, REPLY, user("Thanks.")], tools=TOOLS, max_tokens=1)
    assert 0 <= shared_tokens(s) - asked["cache"]["cached_tokens"] <= 1
    assert shared_tokens(s) < len(prompts(s)[-2]) - 20


@sited()
async def test_a_turn_after_a_pause_resumes_at_its_new_message(s, acme):
    first = await ask(s, acme, [QUESTION], session="chat")
    reply = REPLY | {"content": first["reply"]["choices"][0]["message"]["content"]}
    await pause(s)
    second = await ask(s, acme, [QUESTION, reply, AGAIN], session="chat")
    computed = prompts(s)[-1][second["cache"]["cached_tokens"] :]
    assert s.gateway.state.model.renderer.decode(computed).startswith("\nAnd tomorrow?")


@sited(enable_history_prefill=False)
async def test_a_warmup_serves_the_first_request(s, acme):
    await s.call("POST", "/v1/warmup", in_process.script("Be brief", pin=True), acme)
    first = await ask(s, acme, in_process.chat("Be brief"), max_tokens=1)
    assert first["cache"]["cached_tokens"] == len(prompts(s)[0])


@sited(enable_history_prefill=False)
async def test_a_match_without_a_snapshot_is_explained_and_snapshots_are_reported(s, acme):
    await s.complete(acme, in_process.A)
    branch = await s.complete(acme, [*in_process.A[:64], 7, 8, 9])
    assert branch["cache"]["miss_reason"] == "no_snapshot"
    missing = {"matched_tokens": 64, "resumed_tokens": 0, "cause": "never_made"}
    assert branch["cache"]["missing_snapshot"] == missing

    own = await s.get("/v1/cache", acme)
    assert [each["cause"] for each in own["misses"]] == ["snapshot_never_made"]
    assert own["prefill_amplification"] == (100 + 67) / (100 + 3)
    overview = await s.get("/admin/overview")
    assert overview["total"]["prefill_amplification"] == own["prefill_amplification"]
    (owner,) = (await s.get("/admin/cache/tree"))["owners"]
    snapshots = [each for each in owner["nodes"] if each["snapshot_position"] is not None]
    assert sorted(each["snapshot_position"] for each in snapshots) == [64, 66, 68, 99, 101]
    assert own["snapshots"] == owner["snapshots"] == len(snapshots)
    tokens = sum(each["tokens"] for each in snapshots)
    assert own["snapshot_tokens"] == owner["snapshot_tokens"] == tokens
    assert sum(each["tokens"] for each in owner["nodes"]) == own["cached_tokens"]
    assert 'kvgrove_cache_snapshots{tenant="acme"} 5.0' in (await s.call("GET", "/metrics")).text


@sited(enable_history_prefill=False)
async def test_limits_count_the_state_and_blending_is_refused(s, acme):
    async def refusal(method, path, body, tenant=None):
        return (await s.call(method, path, body, tenant, status=400)).json()["error"]["message"]

    blend = {"tool_response_reuse": "blend"}
    for method, path, body in [
        ("PATCH", "/admin/tenants/acme", blend),
        ("POST", "/admin/tenants", blend | {"name": "other"}),
        ("POST", "/admin/plans", blend | {"name": "gold"}),
    ]:
        assert "recurrent state" in await refusal(method, path, body)
    reserve = {"cache_reserved_tokens": POOL_TOKENS - 16}
    assert "margin" in await refusal("PATCH", "/admin/tenants/acme", reserve)

    state = s.fleet.info.state
    cap = {"cache_max_tokens": 64 + 16 * state.recurrent_pages}
    await s.call("PATCH", "/admin/tenants/acme", cap)
    assert (await s.get("/v1/cache", acme))["context_tokens"] == 64
    assert (await s.complete(acme, in_process.A[:62]))["output_tokens"] == 2
    body = {"model": "tiny", "prompt": in_process.A[:64]}
    assert "less a sequence's state" in await refusal("POST", "/v1/completions", body, acme)


@sited(enable_history_prefill=False)
async def test_a_tenant_that_was_set_to_blend_before_is_served_exactly(s, acme):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(s.store.tenants._reserves, "_blending_obstacle", lambda: "")
        await s.call("PATCH", "/admin/tenants/acme", {"tool_response_reuse": "blend"})
    await s.call("PATCH", "/admin/tenants/acme", {"cache_reserved_tokens": 32})
    await ask(s, acme, [QUESTION], max_tokens=1)
    assert not s.workers["shared-0"].submits[-1].caching.blends
