"""Causes each `miss_reason` that one replica can have, and reads it back."""

import httpx
import pytest

from tests.api.calls import bearer, chat, complete, ok, token_ids
from tests.scraping import scrape
from tests.serving import serve, wait_until

POLICY = "Please answer each question with one short sentence, or say that you do not know. " * 3
TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"Tells the {name}."}}
    for name in ("weather", "time", "date")
]


def turns(*texts, system=POLICY):
    roles = ["system", *["user", "assistant"] * len(texts)]
    return [{"role": r, "content": t} for r, t in zip(roles, [system, *texts], strict=False)]


def record(http, reply):
    ok(reply)
    return ok(http.get(f"/v1/requests/{reply.headers['x-request-id']}"))


def ask(http, messages, **fields):
    return record(http, chat(http, messages=messages, max_tokens=1, **fields))["cache"]


def verdict(http, messages, **fields):
    cache = ask(http, messages, **fields)
    return cache["miss_reason"], cache["diverged_at"]


def become(server, http, **config):
    http.headers.update(bearer(server.new_tenant(**config)))


def test_first_seen_and_none(http):
    assert verdict(http, turns("Rain?")) == ("first_seen", None)
    assert verdict(http, turns("Rain?", "No.", "Snow?")) == ("none", None)
    assert verdict(http, turns("Who are you?")) == ("first_seen", None)
    assert ok(http.get("/v1/cache"))["misses"] == []


def test_system_changed_at_the_token_of_the_clock(http):
    first = ask(http, turns("Rain?", system=f"It is 10:41. {POLICY}"))
    cache = ask(http, turns("Rain?", system=f"It is 10:47. {POLICY}"))
    assert (cache["miss_reason"], cache["diverged_at"]) == ("system_changed", "messages[0]")
    assert 0 < cache["diverged_at_token"] == cache["cached_tokens"] < 16
    assert first["computed_tokens"] - 30 < cache["lost_tokens"] <= cache["computed_tokens"]


def test_messages_changed(http):
    ask(http, turns("Rain?", "No.", "Snow?"))
    assert verdict(http, turns("Rain?", "Yes.", "Snow?")) == ("messages_changed", "messages[2]")


def test_tools_changed_is_ranked_with_its_remedy_and_counted(admin, http):
    before = scrape(admin)
    ask(http, turns("Rain?", "No.", "Snow?"), tools=TOOLS)
    ask(http, turns("Rain?", "Yes.", "Snow?"), tools=TOOLS)
    cache = ask(http, turns("Rain?", "Yes.", "Snow?"), tools=[TOOLS[0], TOOLS[2], TOOLS[1]])
    assert (cache["miss_reason"], cache["diverged_at"]) == ("tools_changed", "tools[1]")

    report, after = ok(http.get("/v1/cache")), scrape(admin)
    worst, other = report["misses"]
    assert (worst["cause"], other["cause"]) == ("tools_reordered", "messages_changed")
    assert worst["remedy"].startswith("same tools in another order: turn on canonical_tools")
    assert (worst["requests"], worst["lost_tokens"]) == (1, cache["lost_tokens"])
    sets = report["repeats"]["tool_sets"]
    assert (sets["count"], sets["reused_tokens"] > sets["recomputed_tokens"] > 0) == (2, True)
    for series, growth in [
        (("cache_lost_tokens_total", "tools_reordered"), cache["lost_tokens"]),
        (("cache_miss_requests_total", "tools_changed"), 1),
        (("repeated_segments_total", "tool_set"), 2),
        (("repeated_segment_tokens_total", "tool_set", "reused"), sets["reused_tokens"]),
    ]:
        assert after[series] - before[series] == growth


def test_canonical_tools_make_one_prefix_and_show_in_the_record(server, http):
    become(server, http, canonical_tools=True)
    ask(http, turns("Rain?"), tools=TOOLS)
    again = record(http, chat(http, messages=turns("Rain?"), tools=[*TOOLS[1:], TOOLS[0]]))
    assert again["canonical_tools"]
    assert (again["cache"]["miss_reason"], again["cache"]["computed_tokens"]) == ("none", 1)


@pytest.mark.parametrize("reuse", ["exact", "blend"])
def test_a_response_behind_another_prefix_is_recomputed_or_blended(server, http, reuse):
    become(server, http, tool_response_reuse=reuse)
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    for question in ("Rain?", "Snow?"):
        messages = [
            *turns(question),
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "A grey and windy day. " * 8},
        ]
        result = record(http, chat(http, messages=messages, tools=TOOLS, max_tokens=1))
    cache, repeats = result["cache"], ok(http.get("/v1/cache"))["repeats"]["tool_responses"]
    parts = (cache[f"{part}_tokens"] for part in ("cached", "blended", "computed"))
    assert sum(parts) == result["prompt_tokens"]
    assert (repeats["count"], repeats["reused_tokens"]) == (1, 0)
    assert repeats["blended_tokens"] == cache["blended_tokens"]
    assert (repeats["blended_tokens"] > repeats["recomputed_tokens"]) == (reuse == "blend")


def test_another_tenants_prompts_explain_nothing(server, http):
    ask(http, turns("Rain?"), tools=TOOLS)
    become(server, http)
    assert verdict(http, turns("Rain?"), tools=TOOLS[::-1]) == ("first_seen", None)
    assert ok(http.get("/v1/cache"))["repeats"]["tool_sets"]["count"] == 0


def test_evicted(server, http):
    become(server, http, cache_max_tokens=256)
    for seed in (0, 1, 2, 0):
        reply = complete(http, token_ids(200, seed), max_tokens=1)
    cache = record(http, reply)["cache"]
    assert (cache["miss_reason"], cache["lost_tokens"]) == ("evicted", 199)


def test_expired(server, http):
    become(server, http, session_ttl_seconds=1)
    http.headers["x-session-id"] = "brief"
    try:
        ask(http, turns("Rain?"))
    finally:
        del http.headers["x-session-id"]
    wait_until(lambda: not ok(http.get("/v1/sessions"))["data"], "the session to expire")
    assert verdict(http, turns("Rain?", "No.", "Snow?")) == ("expired", "messages[0]")


def test_purged(http):
    ask(http, turns("Rain?"))
    ok(http.delete("/v1/cache"))
    assert verdict(http, turns("Rain?")) == ("purged", "messages[0]")


def test_not_stored(http):
    ask(http, turns("Rain?"), cache_store=False)
    assert verdict(http, turns("Rain?")) == ("not_stored", "messages[0]")


def test_cache_off(tiny_model, tmp_path):
    flags = [
        "--no-enable-prefix-caching",
        "--kv-cache-tokens",
        "4096",
        "--served-model-name",
        "tiny",
    ]
    with (
        serve(tiny_model, tmp_path, *flags) as server,
        httpx.Client(base_url=server.url, headers=bearer(server.new_tenant()), timeout=120) as http,
    ):
        assert [verdict(http, turns("Rain?"))[0] for _ in range(2)] == ["cache_off"] * 2
