import json
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.api.calls import (
    GREEDY,
    bearer,
    cached_tokens,
    chat,
    complete,
    error_of,
    events,
    ok,
    token_ids,
)
from tests.serving import wait_until

ENDLESS = {**GREEDY, "prompt": [5, 6, 7], "max_tokens": 4000, "n": 8, "stream": True}


@pytest.fixture
def tenant(server, http):
    def become(**config):
        http.headers.update(bearer(server.new_tenant(**config)))
        return http

    return become


def record_of(http, reply):
    path = f"/v1/requests/{reply.headers['x-request-id']}"
    return wait_until(lambda: (found := ok(http.get(path)))["cache"] and found, "the account")


def test_of_ten_at_once_one_fits_the_minute(tenant):
    http = tenant(tokens_per_minute=100, requests_per_minute=2)
    with ThreadPoolExecutor(10) as pool:
        replies = list(pool.map(lambda seed: complete(http, token_ids(60, seed)), range(10)))
    served, *refused = sorted(replies, key=lambda reply: reply.status_code)

    # The buckets refill in real time, between the charge and the headers too.
    assert 32 <= int(served.headers["x-ratelimit-remaining-tokens"]) <= 35
    assert 28 < float(served.headers["x-ratelimit-reset-requests"].removesuffix("s")) <= 30
    for reply in refused:
        assert error_of(reply, 429)["code"] == "rate_limit_exceeded"
        assert 0 < int(reply.headers["retry-after"]) <= 22
        assert reply.headers["x-ratelimit-remaining-requests"] == "1"


def test_waiting_as_told_is_enough(tenant):
    http = tenant(tokens_per_minute=4000)
    ok(complete(http, token_ids(3990)))
    while (reply := complete(http, token_ids(60))).status_code == 200:
        pass
    time.sleep(int(reply.headers["retry-after-ms"]) / 1000)
    ok(complete(http, token_ids(60)))


@pytest.mark.parametrize("max_tokens", [32_000, None])
def test_a_large_max_tokens_runs_and_a_prompt_past_the_limit_gets_400(tenant, max_tokens):
    http = tenant(tokens_per_minute=1000)
    error = error_of(complete(http, token_ids(1001)), 400)
    assert all(number in error["message"] for number in ("1001", "1000"))
    ok(chat(http, max_tokens=max_tokens, logit_bias={"2": 100}))


@pytest.mark.parametrize("n", [1, 3])
def test_a_budget_ends_a_reply_on_its_last_token(tenant, n):
    http = tenant(monthly_token_budget=400)
    reply = complete(http, token_ids(100), max_tokens=1000, n=n)
    assert ok(reply)["usage"]["total_tokens"] == 400
    assert [choice["finish_reason"] for choice in reply.json()["choices"]] == ["length"] * n
    assert record_of(http, reply)["cut_by_budget"]

    refused = complete(http)
    assert error_of(refused, 429)["code"] == "insufficient_quota"
    assert refused.headers["x-should-retry"] == "false"


@pytest.mark.parametrize("ending", ["revoked", "rotated"])
def test_a_lowered_budget_ends_a_reply_whose_key_no_longer_works(tenant, admin, ending):
    http = tenant(name=ending)
    path = f"/admin/tenants/{ending}"
    key_path = f"{path}/keys/{ok(admin.get(f'{path}/keys'))['data'][0]['id']}"
    spent = {"monthly_token_budget": 1}
    with http.stream("POST", "/v1/completions", json=ENDLESS) as reply:
        if ending == "revoked":
            admin.delete(key_path).raise_for_status()
            ok(admin.patch(path, json=spent))
        else:
            admin.post(f"{key_path}/rotate", json={}).raise_for_status()
            ok(admin.patch(key_path, json={"quota": spent}))
        reply.read()
    assert ok(admin.get(f"{path}/usage"))["total"]["output_tokens"] < 32_000


def test_a_cached_prompt_is_reserved_at_its_discount(tenant):
    http = tenant(monthly_token_budget=1200, cached_token_discount=0.9)
    ok(complete(http, token_ids(1000)))
    error_of(complete(http, token_ids(1000, seed=1)), 429)
    assert cached_tokens(complete(http, token_ids(1000))) == 999


def test_both_apis_share_one_meter_for_each_end_user(tenant):
    http = tenant(end_user_quota={"requests_per_minute": 1})
    ok(chat(http, user="a"))
    assert "end user" in error_of(complete(http, safety_identifier="a"), 429)["message"]
    ok(complete(http, user="b"))


def test_concurrency_one_is_free_again_at_once_after_any_ending(tenant):
    http = tenant(max_concurrent_requests=1)
    for _ in range(5):
        with http.stream("POST", "/v1/completions", json=ENDLESS):
            error_of(complete(http), 429)
        ok(complete(http))
        late = complete(http, **{**ENDLESS, "stream": False}, deadline_seconds=0.05)
        assert error_of(late, 504)["code"] == "deadline_exceeded"
        ok(complete(http))
        error_of(complete(http, temperature=9), 400)
        ok(complete(http))


def test_a_disconnect_is_charged_for_what_ran(tenant):
    http = tenant(monthly_token_budget=40_000, tokens_per_minute=10**6)
    with http.stream("POST", "/v1/completions", json=ENDLESS) as reply:
        lines = reply.iter_lines()
        for _ in range(40):
            next(lines)
    record = record_of(http, reply)
    assert record["status"] == "cancelled"
    assert 0 < record["output_tokens"] < 32_000
    left = 40_000 - 3 - record["output_tokens"]
    assert f'"remaining":{left},' in http.get("/v1/usage").text


def test_overflow_is_clamped_and_told_or_refused_with_the_numbers(tenant):
    http = tenant()
    reply = complete(http, token_ids(3900), max_tokens=300)
    assert ok(reply)["usage"]["completion_tokens"] == 196
    assert reply.headers["x-max-tokens-clamped-to"] == "196"
    assert record_of(http, reply)["max_tokens_clamped_to"] == 196

    error = error_of(complete(tenant(on_overflow="refuse"), token_ids(3900), max_tokens=300), 400)
    assert error["code"] == "context_length_exceeded"
    assert all(number in error["message"] for number in ("4096", "3900", "300"))


def test_a_request_can_pin_the_checkpoint(http):
    fingerprint = ok(chat(http))["system_fingerprint"]
    chunks = events(complete(http, stream=True, system_fingerprint=fingerprint).text)
    assert {chunk["system_fingerprint"] for chunk in chunks} == {fingerprint}
    assert fingerprint in error_of(chat(http, system_fingerprint="other"), 412)["message"]


def test_the_operator_lists_and_cancels_open_work(http, admin):
    with http.stream("POST", "/v1/completions", json=ENDLESS) as reply:
        request_id = reply.headers["x-request-id"]
        assert request_id in [each["id"] for each in ok(admin.get("/admin/requests"))["data"]]
        error_of(admin.get("/admin/requests?tenant=other"), 400)
        error_of(admin.delete(f"/admin/requests/{request_id}?dry_run=true"), 400)
        assert admin.delete(f"/admin/requests/{request_id}").status_code == 204
        assert events(reply.read().decode())[-1]["error"]["code"] == "request_cancelled"
    error_of(admin.delete(f"/admin/requests/{request_id}"), 404)
    assert request_id in admin.get("/admin/audit").text


@pytest.mark.parametrize("value", ["soon", "0", "-1", "nan"])
def test_a_bad_deadline_header_is_named(http, value):
    reply = http.post("/v1/completions", json=ENDLESS, headers={"x-deadline-seconds": value})
    assert error_of(reply, 400)["param"] == "x-deadline-seconds"


@pytest.mark.parametrize("item", [b"[]", b'""', b"5"])
def test_a_body_of_too_many_values_is_refused_undecoded(http, item):
    body = b'{"model":"tiny","prompt":[%b]}' % b",".join([item] * 3_000_000)
    assert "more than" in error_of(http.post("/v1/completions", content=body), 413)["message"]


def test_brackets_and_quotes_in_text_are_not_nesting(http):
    ok(complete(http, ignored=['\\"[{' * 50_000 + "\\", "[" * 100_000]))


@pytest.mark.parametrize("path", ["/v1/completions", "/admin/tenants"])
def test_a_refused_client_that_closes_its_connection_gets_the_answer(server, key, path):
    headers = bearer(server.admin_key if path.startswith("/admin") else key)
    request = urllib.request.Request(server.url + path, b" " * 20_000_000, headers)
    with pytest.raises(urllib.error.HTTPError) as caught:
        urllib.request.urlopen(request, timeout=60)
    assert json.load(caught.value)["error"]["code"] == "body_too_large"


def test_a_key_has_its_own_limit_and_a_change_holds_at_once(tenant, admin):
    http = tenant(name="changing", requests_per_minute=1)
    ok(complete(http))
    error_of(complete(http), 429)
    ok(admin.patch("/admin/tenants/changing", json={"requests_per_minute": 100}))
    ok(complete(http))

    key = admin.post("/admin/tenants/changing/keys", json={"quota": {"requests_per_minute": 1}})
    http.headers.update(bearer(key.json()["api_key"]))
    assert complete(http).headers["x-ratelimit-limit-requests"] == "1"
    assert "This key" in error_of(complete(http), 429)["message"]
