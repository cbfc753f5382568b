import uuid

import httpx
import psutil

from tests.api.calls import bearer, complete, error_of, ok, token_ids
from tests.scraping import scrape
from tests.serving import wait_until


def growth(before, after):
    return {name: value - before.get(name, 0) for name, value in after.items()}


def test_a_read_key_scrapes_and_a_tenants_does_not(http, admin):
    made = admin.post("/admin/keys", json={"name": str(uuid.uuid4()), "scopes": ["read"]})
    reply = admin.get("/metrics", headers=bearer(made.json()["api_key"]))
    assert reply.headers["content-type"] == "text/plain; version=0.0.4; charset=utf-8"
    error_of(http.get("/metrics"), 403)
    error_of(httpx.get(reply.url), 401)


def test_requests_and_rejections_are_counted(server, http, admin):
    wait_until(lambda: not ok(admin.get("/admin/cache"))["running_sequences"], "an idle engine")
    before = scrape(admin)
    for _ in range(2):
        ok(complete(http, token_ids(100), ignore_eos=True))
    error_of(complete(http, temperature=-1), 400)
    error_of(complete(http, token_ids(5000)), 400)
    http.headers.update(bearer(server.new_tenant(requests_per_minute=1)))
    ok(complete(http, [5], max_tokens=1))
    error_of(complete(http), 429)
    http.headers.update(bearer("unknown"))
    error_of(complete(http), 401)
    grown = growth(before, scrape(admin))

    def total(stem):
        return sum(value for name, value in grown.items() if name[0] == stem)

    for cause in ("invalid", "too_long", "quota", "auth"):
        assert grown["request_rejections_total", cause] == 1
    assert total("request_rejections_total") == 4
    assert (total("prompt_tokens_total"), total("generation_tokens_total")) == (201, 17)
    assert (total("prefix_cache_queries_total"), total("prefix_cache_hits_total")) == (201, 99)
    assert total("request_success_total") == total("time_to_first_token_seconds_count") == 3
    assert total("inter_token_latency_seconds_count") == 14
    assert total("forward_tokens_total") == 102 + 14


def test_a_scrape_is_answered_while_the_engine_is_stuck(server, admin):
    before = scrape(admin)
    (worker,) = psutil.Process(server.process.pid).children()
    worker.suspend()
    try:
        assert scrape(admin).keys() == before.keys()
    finally:
        worker.resume()


def test_clients_text_makes_no_series(http, admin):
    ok(complete(http))
    before = scrape(admin).keys()
    for number in range(1000):
        text = f"text-{number}"
        assert http.get(f"/{text}" if number % 2 else f"/v1/sessions/{text}").status_code == 404
        fields = {"user": text, "session_id": text, "prompt_cache_key": text}
        ok(complete(http, [5], model=f"gpt-{text}", max_tokens=1, **fields))
    error_of(complete(http, model="unknown"), 404)
    assert scrape(admin).keys() == before
