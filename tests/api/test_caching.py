from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.api.calls import bearer, cached_tokens, complete, error_of, ok, token_ids


def test_a_prompt_is_cached_to_the_token_and_only_for_its_tenant(server, http):
    prompt = token_ids(2003)
    diverging = [*prompt[:1001], 1, *prompt[1002:]]
    cold, warm = complete(http, prompt), complete(http, prompt)

    assert (cached_tokens(cold), cached_tokens(warm)) == (0, 2002)
    assert ok(cold)["choices"] == ok(warm)["choices"]
    assert cached_tokens(complete(http, diverging)) == 1001
    http.headers.update(bearer(server.new_tenant()))
    assert cached_tokens(complete(http, prompt)) == 0


def test_a_salt_narrows_the_namespace(server, http):
    prompt, salts = token_ids(100), ["", "bc", "c", "盐"]
    assert [cached_tokens(complete(http, prompt, cache_salt=s)) for s in salts] == [0] * 4
    assert [cached_tokens(complete(http, prompt, cache_salt=s)) for s in salts] == [99] * 4

    for name, salt in (("a", "bc"), ("ab", "c")):
        http.headers.update(bearer(server.new_tenant(name)))
        assert cached_tokens(complete(http, prompt, cache_salt=salt)) == 0


def test_a_prefix_in_flight_is_shared_within_a_tenant_only(server, http, key):
    body = {"model": "tiny", "prompt": token_ids(1500), "max_tokens": 1}
    other = server.new_tenant()

    def send(key):
        return cached_tokens(http.post("/v1/completions", json=body, headers=bearer(key)))

    with ThreadPoolExecutor(3) as pool:
        *mine, others = pool.map(send, [key, key, other])
    assert (sorted(mine), others) == ([0, 1499], 0)


@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.parametrize("cache_store", [False, True])
def test_many_choices_cost_no_more_overhead_than_is_billed(http, cache_store, max_tokens):
    fields = {"n": 128, "cache_store": cache_store, "max_tokens": max_tokens}
    assert len(ok(complete(http, token_ids(1000), **fields))["choices"]) == 128
    usage = ok(http.get("/v1/usage"))["total"]
    assert (usage["computed_tokens"], usage["output_tokens"]) == (1000, 128 * max_tokens)
    assert usage["overhead_tokens"] == 127 * max_tokens


def test_a_record_splits_the_time_and_holds_no_text(server, http):
    prompt = "A secret about the quick brown fox. " * 10
    complete(http, prompt)
    reply = complete(http, prompt, n=2)
    path = f"/v1/requests/{reply.headers['x-request-id']}"
    record, prompt_tokens = ok(http.get(path)), ok(reply)["usage"]["prompt_tokens"]

    assert (record["status"], record["output_tokens"]) == ("completed", 16)
    cache = record["cache"]
    assert (cache["cached_tokens"], cache["computed_tokens"]) == (prompt_tokens - 1, 1)
    assert list(record["timings"]) == [
        "prepare_ms",
        "queue_ms",
        "prefill_ms",
        "output_ms",
        "session_wait_ms",
    ]
    assert record["timings"].pop("session_wait_ms") == 0
    assert all(milliseconds > 0 for milliseconds in record["timings"].values())
    assert "secret" not in str(record)
    assert error_of(http.get(path, headers=bearer(server.new_tenant())), 404)["code"] == "not_found"
