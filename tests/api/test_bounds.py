"""What a tenant can make the gateway hold or compute without the model."""

import asyncio
import json
from contextlib import ExitStack

import pytest

from kvgrove.api.http.tenant_shares import ManagementCalls
from kvgrove.gateway.limits import Limits
from kvgrove.gateway.refusal import Refusal
from kvgrove.prompts.errors import PromptError
from kvgrove.prompts.renderer import Renderer
from kvgrove.prompts.templates import template
from tests.api.calls import HELLO, bearer, chat, complete, error_of, events, ok
from tests.api.test_delivery import own_tenant, rig, shared_rig  # noqa: F401
from tests.serving import wait_until

# ruff: noqa: F811 (the imported fixtures)

COUNTING_ROUTES = {"/v1/messages/count_tokens": "messages", "/v1/responses/input_tokens": "input"}
CHAT_ROUTES = {
    "/v1/chat/completions": "messages",
    "/v1/messages": "messages",
    "/v1/responses": "input",
}


def post_text(http, path, text):
    field = (COUNTING_ROUTES | CHAT_ROUTES)[path]
    body = {"model": "tiny", field: [{"role": "user", "content": text}]}
    return http.post(path, json=body if path in COUNTING_ROUTES else body | {"max_tokens": 1})


@pytest.mark.parametrize("path", COUNTING_ROUTES)
@pytest.mark.parametrize(
    "quota",
    ["requests_per_minute", "tokens_per_minute", "max_concurrent_requests", "monthly_token_budget"],
)
def test_a_tenant_with_a_quota_of_zero_cannot_count(http, server, path, quota):
    http.headers.update(bearer(server.new_tenant(**{quota: 0})))
    error_of(post_text(http, path, "Hello"), 429)


@pytest.mark.parametrize("path", COUNTING_ROUTES)
def test_counting_takes_a_request_and_no_tokens(http, server, path):
    config = {"requests_per_minute": 2, "max_concurrent_requests": 1, "monthly_token_budget": 5}
    http.headers.update(bearer(server.new_tenant(**config)))
    assert ok(post_text(http, path, "Hello"))["input_tokens"] > 5
    assert ok(post_text(http, path, "~" * 9000))["input_tokens"] > 9000  # past the context
    assert "requests_per_minute" in error_of(post_text(http, path, "Hello"), 429)["message"]


def test_counting_needs_a_free_slot(rig, own_tenant):
    own_tenant(max_concurrent_requests=1)
    with rig.serving() as http, rig.paused(), rig.posted(n=1):
        rig.records(1, "running")
        for path in COUNTING_ROUTES:
            error = error_of(post_text(http, path, "Hello"), 429)
            assert "max_concurrent_requests" in error["message"]
    rig.drain()


@pytest.mark.parametrize("path", [*COUNTING_ROUTES, *CHAT_ROUTES])
def test_text_far_past_the_context_is_refused_with_little_tokenising(rig, monkeypatch, path):
    text, tokenised_chars = Renderer.text, []

    def counting_text(renderer, prompt):
        tokenised_chars.append(len(prompt))
        return text(renderer, prompt)

    monkeypatch.setattr(Renderer, "text", counting_text)
    # As in real vocabularies, one token may be a very long run of spaces.
    monkeypatch.setattr(rig.renderer, "max_token_bytes", 10_000)
    with rig.serving() as http:
        reply = post_text(http, path, " " * 8_000_000)
        assert (reply.status_code, reply.json()["error"]["code"]) == (
            400,
            "context_length_exceeded",
        )
        assert not tokenised_chars
        assert post_text(http, path, "🙂~" * 300_000).status_code == 400
        assert 0 < sum(tokenised_chars) < 20_000


def test_a_large_body_that_is_refused_takes_a_request(http, server):
    http.headers.update(bearer(server.new_tenant(requests_per_minute=2)))
    error_of(complete(http, "~" * 60_000), 400)
    ok(complete(http, ignored=" " * 2_000_000))
    error_of(complete(http, "~" * 100_000), 400)
    error_of(complete(http, "~" * 100_000), 429)


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/warmup", *CHAT_ROUTES, *COUNTING_ROUTES])
def test_a_large_body_is_decoded_only_if_a_request_is_left(http, server, path):
    http.headers.update(bearer(server.new_tenant(requests_per_minute=1)))
    malformed = "{" + " " * 100_000
    assert [http.post(path, content=malformed).status_code for _ in range(2)] == [400, 429]


def test_an_end_users_refused_retries_take_no_requests_of_its_tenant(http, server):
    config = {"requests_per_minute": 1, "end_user_quota": {"requests_per_minute": 0}}
    http.headers.update(bearer(server.new_tenant(**config)))
    error_of(complete(http, user="ada", ignored=" " * 100_000), 429)
    ok(complete(http))


def test_a_schema_is_compiled_only_if_a_request_is_left(http, server):
    http.headers.update(bearer(server.new_tenant(requests_per_minute=1)))
    schema = {"name": "x", "strict": True, "schema": {"$ref": "#/$defs/missing"}}
    unenforceable = {"type": "json_schema", "json_schema": schema}
    assert [chat(http, response_format=unenforceable).status_code for _ in range(2)] == [400, 429]


def test_a_compiled_schema_takes_a_request_though_its_prompt_is_too_large(http, server):
    http.headers.update(bearer(server.new_tenant(requests_per_minute=1, tokens_per_minute=5)))
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "integer"}}}
    error_of(chat(http, response_format=schema), 400)
    error_of(complete(http, "a", max_tokens=1), 429)


def test_a_whole_reply_past_the_limit_is_refused_before_any_work(http):
    for reply in (
        chat(http, n=128, logprobs=True, top_logprobs=20, max_tokens=196),
        complete(http, ["a", "b"], n=64, logprobs=20, max_tokens=10**9),
    ):
        error = error_of(reply, 400)
        assert error["param"] == "max_tokens"
        assert "524288. Lower it to 195" in error["message"]
    error = error_of(complete(http, ["a"] * 8, n=128, max_tokens=4000), 400)
    assert "2097152. Lower it to 2048" in error["message"]
    assert ok(http.get("/v1/usage"))["data"] == []


def test_the_limit_on_a_whole_reply_caps_a_default_and_spares_streams(rig):
    wanted = {"n": 2, "logprobs": True, "top_logprobs": 4, "ignore_eos": True}
    with rig.serving(reply_logprobs=100, echoed_chars=9) as http:
        reply = chat(http, **wanted, max_tokens=None)
        assert ok(reply)["usage"]["completion_tokens"] == 20
        assert reply.headers["x-max-tokens-clamped-to"] == "10"
        ok(chat(http, **wanted, max_tokens=10))
        error_of(chat(http, **wanted, max_tokens=11), 400)
        assert "error" not in events(chat(http, **wanted, max_tokens=11, stream=True).text)[-1]

        body = {"model": "tiny", "input": HELLO, "top_logprobs": 4, "max_output_tokens": 21}
        error = error_of(http.post("/v1/responses", json=body | {"stream": True}), 400)
        assert error["param"] == "max_output_tokens"
        assert error_of(complete(http, "Hello", n=2, echo=True), 400)["param"] == "echo"


def test_unread_replies_count_against_their_tenant_until_they_are_read(rig, own_tenant):
    large = {"n": 8, "max_tokens": 100, "logprobs": 20}
    with rig.serving(unread_reply_bytes=200_000) as http, ExitStack() as stack:
        unread = stack.enter_context(rig.posted(**large)).getresponse()
        for reply in (complete(http), http.get("/v1/usage")):
            assert "have yet to read" in error_of(reply, 503)["message"]
        ok(http.get("/v1/usage", headers=bearer(rig.other_key)))

        assert json.load(unread)["usage"]["completion_tokens"] == 800
        wait_until(lambda: complete(http).status_code == 200, "the tenant's room to be free")


@pytest.mark.parametrize("part", ["a.", '"a" . ', "'#'."])
def test_a_script_with_an_endless_dotted_key_is_refused(http, part):
    error = error_of(http.post("/v1/warmup", content=part * 5000 + "a = 1"), 400)
    assert "dotted key of more than 32 parts" in error["message"]
    dots = "a." * 100
    script = f'name = "dots" # {dots}\n[[prompts]]\nsystem = """\n{dots}"""'
    ok(http.post("/v1/warmup", content=script))


def test_a_template_that_takes_too_long_is_stopped(monkeypatch):
    source = "{% for a in messages %}{% for b in messages %}{% endfor %}{{ a.content }}{% endfor %}"
    quadratic = template.ChatTemplate(source, {}, [])
    monkeypatch.setattr(template, "RENDER_SECONDS", 0.01)
    with pytest.raises(PromptError, match="seconds to render"):
        quadratic.render(HELLO * 16_384)


def test_a_tenants_management_calls_wait_only_for_its_own():
    async def scenario():
        calls = ManagementCalls(Limits(running_management_calls=2, open_management_calls=3))
        started, gate = [], asyncio.Event()

        async def app(scope, _receive, _send):
            await calls.enter(scope, scope["tenant"])
            started.append(scope["tenant"])
            await gate.wait()

        def call(tenant):
            return calls.releasing(app)({"state": {}, "tenant": tenant}, None, None)

        tasks = [asyncio.create_task(call(tenant)) for tenant in "aaab"]
        await asyncio.sleep(0)
        assert started == [*"aab"]
        with pytest.raises(Refusal, match="3 calls waiting"):
            await call("a")
        gate.set()
        await asyncio.gather(*tasks, call("a"))
        assert started == [*"aabaa"]

    asyncio.run(scenario())
