import json
import random
import uuid

import pytest

from tests.api.calls import bearer, cached_tokens, chat, complete, error_of, events, ok, token_ids
from tests.serving import wait_until

PROPERTIES = {"b": {"type": "integer", "maximum": 10**30}, "a": {"type": "string"}}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"properties": PROPERTIES}}}
    for name in ("track", "refund")
]
CALL = {"id": "call_1", "type": "function", "function": {"name": "track", "arguments": "{}"}}


def user(text):
    return {"role": "user", "content": text}


_OPENINGS = random.Random(0)


def policy(sentences=8):
    return f"{uuid.UUID(int=_OPENINGS.getrandbits(128))}" + " The old green tree rests." * sentences


def warm(client, *prompts, name="script", route="/v1/warmup", **options):
    return client.post(route, json={"name": name, "prompts": prompts}, **options)


def ask(http, prompt, *turns):
    messages = [
        {"role": "system", "content": prompt["system"]},
        *prompt.get("messages", []),
        *turns,
    ]
    fields = {name: prompt[name] for name in ("tools", "cache_salt") if name in prompt}
    return chat(http, messages=messages, max_tokens=1, **fields)


@pytest.fixture(autouse=True)
def _same_policies_in_any_order():
    _OPENINGS.seed(0)


@pytest.fixture
def tenant(server, http):
    """Makes one, and has `http` use its key."""

    def make(**fields):
        name = f"warm-{uuid.uuid4()}"
        http.headers.update(bearer(server.new_tenant(name, **fields)))
        return name

    return make


@pytest.fixture
def pool(admin):
    return lambda name: ok(admin.get("/admin/cache"))["tenants"][name]


@pytest.fixture
def operator(admin):
    name = f"script-{uuid.uuid4()}"
    return lambda *prompts: warm(admin, *prompts, name=name, route="/admin/warmup")


@pytest.mark.parametrize(
    ("fields", "turns"),
    [
        ({}, [user("\n\nWhere is it?")]),
        ({"cache_salt": "pepper"}, [user("Hi")]),
        ({"tools": TOOLS}, [user(" 7")]),
        ({"messages": [user("One"), {"role": "assistant", "content": "Two"}]}, [user("")]),
        ({"messages": [user("One")]}, []),
        (
            {
                "tools": TOOLS,
                "messages": [user("One"), {"role": "assistant", "tool_calls": [CALL]}],
            },
            [{"role": "tool", "tool_call_id": "call_1", "content": "[]"}],
        ),
    ],
)
def test_the_first_request_finds_the_whole_warmed_prefix(tenant, http, fields, turns):
    tenant()
    prompt = {"system": policy(), **fields}
    (state,) = ok(warm(http, prompt))["prompts"]
    assert (state["state"], state["computed_tokens"]) == ("warm", state["tokens"])
    reply = ask(http, prompt, *turns)
    assert cached_tokens(reply) == state["tokens"] > ok(reply)["usage"]["prompt_tokens"] - 35
    record = ok(http.get(f"/v1/requests/{reply.headers['x-request-id']}"))
    assert record["cache"]["miss_reason"] == "none"


def test_a_request_that_differs_from_the_warmup_is_told_where(tenant, http):
    tenant()
    ok(warm(http, prompt := {"system": policy(), "tools": TOOLS}))
    reply = ask(http, {**prompt, "tools": TOOLS[::-1]}, user("Hi"))
    record = ok(http.get(f"/v1/requests/{reply.headers['x-request-id']}"))
    assert record["cache"]["miss_reason"] == "tools_changed"


@pytest.mark.parametrize("config", [{"canonical_tools": True}, {"tool_response_reuse": "blend"}])
def test_a_warmup_follows_its_tenants_settings(admin, tenant, http, operator, pool, config):
    name, prompt = tenant(), {"system": policy(), "tools": TOOLS}
    script = ok(operator({**prompt, "tenants": [name], "pin": True}))
    before = pool(name)
    ok(admin.patch(f"/admin/tenants/{name}", json=config))
    wait_until(lambda: pool(name)["prompt_tokens"] > before["prompt_tokens"], "the rerun")
    route = f"/admin/warmup/{script['name']}"
    wait_until(lambda: ok(admin.get(route))["state"] == "warm", "its end")
    (state,) = ok(admin.get(route))["prompts"]
    assert cached_tokens(ask(http, prompt, user("Hi"))) == state["tokens"]
    assert 0 <= pool(name)["pinned_tokens"] - state["tokens"] < 16


def test_ten_tenants_share_one_published_copy_and_nothing_after_it(tenant, http, operator, pool):
    prompt = {"system": policy(40)}
    (state,) = ok(operator({**prompt, "publish": True, "pin": True}))["prompts"]
    assert state["tokens"] > 300
    question = user("The same long question, which each tenant asks as the others do.")
    for _ in range(10):
        name = tenant()
        reply = ask(http, prompt, question)
        assert cached_tokens(reply) == state["tokens"]
        own_tokens = ok(reply)["usage"]["prompt_tokens"] - state["tokens"] // 16 * 16
        assert pool(name)["cached_tokens"] == -(-own_tokens // 16) * 16 < 100


def test_a_pin_survives_pressure_and_purges_until_it_is_deleted(tenant, http, pool):
    name, pinned, loose = tenant(cache_max_tokens=1024), {"system": policy()}, {"system": policy()}
    state, _ = ok(warm(http, {**pinned, "pin": True}, loose))["prompts"]
    for seed in range(3):
        ok(complete(http, token_ids(700, seed), max_tokens=1))
    assert cached_tokens(ask(http, loose, user("Hi"))) <= 16
    ok(http.delete("/v1/cache"))
    assert cached_tokens(ask(http, pinned, user("Hi"))) == state["tokens"]

    assert http.delete("/v1/warmup/script").status_code == 204
    assert pool(name)["pinned_tokens"] == 0
    assert ok(http.get("/v1/warmup"))["data"] == []
    error_of(http.delete("/v1/warmup/script"), 404)


def test_a_plans_prompt_follows_its_tenants(admin, http, tenant, operator, pool):
    admin.post("/admin/plans", json={"name": "pro"}).raise_for_status()
    prompt = {"system": policy(), "plans": ["pro"], "pin": True}
    script = ok(operator(prompt))
    assert [(each["plan"], each["state"]) for each in script["prompts"]] == [("pro", "waiting")]

    def warm_for(*names):
        def prompts():
            state = ok(admin.get(f"/admin/warmup/{script['name']}"))
            found = {each["tenant"]: each for each in state["prompts"]}
            return state["state"] == "warm" and found.keys() == set(names) and found

        return wait_until(prompts, "the plan's tenants to be warm")

    first = tenant(plan="pro")
    before = warm_for(first)[first]
    assert cached_tokens(ask(http, prompt, user("Hi"))) == before["computed_tokens"] > 0
    second = tenant()
    assert cached_tokens(ask(http, prompt, user("Hi"))) == 0
    ok(admin.patch(f"/admin/tenants/{second}", json={"plan": "pro"}))
    assert warm_for(first, second)[first] == before  # a rerun would have computed less
    assert pool(first)["pinned_tokens"] == pool(second)["pinned_tokens"] > 0

    ok(admin.patch(f"/admin/tenants/{first}", json={"plan": None}))
    warm_for(second)
    assert pool(first)["pinned_tokens"] == 0 < pool(second)["pinned_tokens"]
    assert len(ok(operator({**prompt, "tenants": [first, second]}))["prompts"]) == 2


def test_only_the_operator_names_plans_and_only_those_that_exist(http, operator):
    prompt = {"system": policy(), "plans": ["typo"]}
    assert "no such plan" in error_of(operator(prompt), 400)["message"]
    assert "for the operator" in error_of(warm(http, prompt), 400)["message"]
    assert "needs either" in error_of(operator({**prompt, "publish": True}), 400)["message"]


def test_a_script_can_be_sent_again_after_one_of_its_tenants_is_deleted(
    admin, http, tenant, operator
):
    gone, kept = tenant(), tenant()
    prompt = {"system": policy(), "tenants": [gone, kept], "pin": True}
    ok(operator(prompt))
    admin.delete(f"/admin/tenants/{gone}").raise_for_status()
    prompt["system"] = policy()
    script = ok(operator(prompt))
    prompts = {each["tenant"]: each for each in script["prompts"]}
    assert (script["state"], prompts[gone]["state"]) == ("warm", "skipped")
    assert cached_tokens(ask(http, prompt, user("Hi"))) == prompts[kept]["tokens"]


def test_a_refused_pin_has_the_numbers_and_leaves_the_old_script(tenant, http, pool):
    name, old = tenant(cache_max_pinned_tokens=256), {"system": policy(), "pin": True}
    before, pinned_tokens = ok(warm(http, old)), pool(name)["pinned_tokens"]
    small, large = ({"system": policy(count), "pin": True} for count in (1, 40))
    error = error_of(warm(http, small, large), 409)
    assert error["param"] == "prompts[1]"
    wanted, left = (int(word) for word in error["message"].split() if word.isdecimal())
    assert wanted > 256 > left > 0
    after = ok(http.get("/v1/warmup/script"))
    assert (after["state"], after["prompts"][0]["tokens"]) == (
        "warm",
        before["prompts"][0]["tokens"],
    )
    assert pool(name)["pinned_tokens"] == pinned_tokens

    (state,) = ok(warm(http, small))["prompts"]
    assert 0 <= pool(name)["pinned_tokens"] - state["tokens"] < 16


def test_unlimited_lifts_the_default_pin_limit_and_null_brings_it_back(admin, tenant, http, pool):
    name, prompts = tenant(), [{"system": policy(180), "pin": True} for _ in range(2)]
    default_tokens = 16384 // 2 * 3 // 8

    def set_limit(value):
        ok(admin.patch(f"/admin/tenants/{name}", json={"cache_max_pinned_tokens": value}))

    error_of(warm(http, *prompts), 409)
    set_limit("unlimited")
    ok(warm(http, *prompts))
    assert pool(name)["pinned_tokens"] > default_tokens
    set_limit(None)
    assert pool(name)["pinned_tokens"] <= default_tokens
    wait_until(lambda: ok(http.get("/v1/warmup/script"))["state"] == "failed", "the rerun")
    set_limit("unlimited")
    wait_until(lambda: pool(name)["pinned_tokens"] > default_tokens, "the pins to come back")


def test_a_shortened_pin_says_so_until_its_script_runs_again(admin, tenant, http):
    tenant()
    prompts = [{"system": policy(), "pin": False}, {"system": policy(40), "pin": True}]
    ok(warm(http, *prompts))
    try:
        ok(admin.patch("/admin/cache", json={"max_pinned_fraction": 0.02}))
    finally:
        ok(admin.patch("/admin/cache", json={"max_pinned_fraction": None}))
    (script,) = ok(http.get("/v1/warmup"))["data"]
    assert script == ok(http.get("/v1/warmup/script"))
    assert script["state"] == "shortened"
    assert [each["state"] for each in script["prompts"]] == ["warm", "shortened"]

    ok(warm(http, *prompts))
    assert ok(http.get("/v1/warmup/script"))["state"] == "warm"


def test_a_prompt_past_the_tenants_share_is_refused_with_the_numbers(tenant, http, operator):
    name = tenant(cache_max_tokens=64)
    error = error_of(operator({"system": policy(), "tenants": [name]}), 400)
    assert error["code"] == "context_length_exceeded"
    assert (
        f"prompts[0] for {name!r}: This tenant's maximum context length is 64" in error["message"]
    )


def test_a_tenant_pays_for_its_own_warmup_and_the_operator_for_the_rest(
    admin, tenant, http, operator
):
    def idle_engine():
        stats = ok(admin.get("/admin/cache"))
        return None if stats["running_sequences"] or stats["waiting_sequences"] else stats

    def books():
        forward_tokens = wait_until(idle_engine, "earlier tests' requests")["forward_tokens"]
        total = ok(admin.get("/admin/usage", params={"start": "2000-01-01"}))["total"]
        used = sum(total[f"{kind}_tokens"] for kind in ("computed", "output", "overhead"))
        return used - total["sampled_choices"], forward_tokens

    name, before = tenant(monthly_token_budget=200), books()
    (own,) = ok(warm(http, {"system": policy()}))["prompts"]
    (given,) = ok(operator({"system": policy(40), "tenants": [name]}))["prompts"]
    total = ok(http.get("/v1/usage", params={"start": "2000-01-01"}))["total"]
    assert (total["requests"], total["quota_tokens"]) == (1, own["tokens"])
    computed = own["computed_tokens"] + given["computed_tokens"]
    assert books() == (before[0] + computed, before[1] + computed)

    assert error_of(warm(http, {"system": policy()}, name="more"), 429)
    assert [each["name"] for each in ok(http.get("/v1/warmup"))["data"]] == ["script"]


def test_scripts_are_their_owners_and_go_with_their_tenant(admin, tenant, http, operator):
    first, prompt = tenant(), {"system": policy()}
    ok(warm(http, prompt))
    second = tenant()
    script = ok(operator({"system": policy(), "tenants": [first, second]}))
    assert ok(http.get("/v1/warmup"))["data"] == []
    for method in ("GET", "DELETE"):
        for name in ("script", script["name"], "%00"):
            error_of(http.request(method, f"/v1/warmup/{name}"), 404)
    assert cached_tokens(ask(http, prompt, user("Hi"))) < 16
    assert ok(admin.get("/admin/warmup/script", params={"tenant": first}))["state"] == "warm"

    route = f"/admin/warmup/{script['name']}"
    admin.delete(f"/admin/tenants/{first}").raise_for_status()
    wait_until(lambda: [p["tenant"] for p in ok(admin.get(route))["prompts"]] == [second], "one")
    admin.delete(f"/admin/tenants/{second}").raise_for_status()
    wait_until(lambda: admin.get(route).status_code == 404, "none")


def test_a_toml_body_is_run_with_progress(http):
    text = f'\ufeffname = "toml"\r\n\r\n[[prompts]]\r\nsystem = "{policy()}"\r\n'
    reply = http.post("/v1/warmup?stream=true", content=text.encode())
    *progress, last = events(f"{reply.text}data: [DONE]")
    assert [event["state"] for event in progress] == ["waiting", "running", "warm"]
    assert last == ok(http.get("/v1/warmup/toml"))


def test_a_tenant_has_a_bounded_number_of_scripts(http):
    for count in range(16):
        ok(warm(http, {"system": "Hi"}, name=f"n{count}"))
    assert "the limit is 16" in error_of(warm(http, {"system": "Hi"}), 409)["message"]
    ok(warm(http, {"system": "Hello"}, name="n0"))


def body(**prompt):
    return json.dumps({"name": "bad", "prompts": [prompt]})


@pytest.mark.parametrize(
    ("content", "status", "reason"),
    [
        ("", 400, "`name` is required"),
        ("{", 400, "not valid JSON"),
        ("name = ", 400, "not valid TOML"),
        (b"name = '\xff'", 400, "UTF-8"),
        ('{"name": "a/b", "prompts": [{"system": "x"}]}', 400, "cannot be a `name`"),
        ('name = "x"\nprompts = []', 400, "`prompts` is not valid"),
        ('name = "x"\npin = true', 400, "under [[prompts]]"),
        ('name = "x"\n[[prompts]]\nchat_template_kwargs.day = 2026-01-01', 400, "a date"),
        (body(), 400, "is empty"),
        (body(sytem="x"), 400, "The nearest is `system`"),
        (body(system=1), 400, "`prompts[0].system` is not valid"),
        (body(system_file="policy.md"), 400, "opens none"),
        (body(messages=[{"role": "user", "content_file": "policy.md"}]), 400, "opens none"),
        (body(messages=[{"role": "robot", "content": "x"}]), 400, "`messages[0].role`"),
        (body(messages=[{"role": [], "tool_calls": [1]}]), 400, "`messages[0].role`"),
        (body(system="x", tools=[{"name": "flat"}]), 400, "tools[0]"),
        (body(system="x", publish=True), 400, "for the operator"),
        (body(system="x", tenants=["other"]), 400, "for the operator"),
        (body(system="x", cache_salt="s" * 2000), 400, "cache_salt"),
        (body(system="word " * 9000), 400, "maximum context length"),
        (body(system="x" * 2**20), 413, "the limit is 1048576"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_script_is_explained_and_not_stored(http, content, status, reason):
    assert reason in error_of(http.post("/v1/warmup", content=content), status)["message"]
    assert ok(http.get("/v1/warmup"))["data"] == []


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({}, "needs either"),
        ({"tenants": ["nobody"]}, "no such tenant"),
        ({"tenants": [""]}, "empty name"),
        ({"tenants": [str(count) for count in range(257)]}, "the limit is 256"),
        ({"publish": True, "cache_salt": "s"}, "every salt"),
    ],
)
def test_the_operator_must_say_whose_cache_is_meant(operator, fields, reason):
    assert reason in error_of(operator({"system": "x", **fields}), 400)["message"]
