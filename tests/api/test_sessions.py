"""Sessions and purges."""

import json
import uuid
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import quote

import pytest

from tests.api.calls import GREEDY, bearer, cached_tokens, complete, error_of, ok, token_ids
from tests.serving import wait_until

PROMPT = token_ids(64)


@pytest.fixture
def name():
    return f"test-{uuid.uuid4()}"


@pytest.fixture
def key(admin, name):
    return admin.post("/admin/tenants", json={"name": name}).json()["api_key"]


def hit(http, prompt, session_id="", header="x-session-id"):
    body = {**GREEDY, "prompt": prompt, "max_tokens": 1}
    return cached_tokens(
        http.post("/v1/completions", json=body, headers={header: session_id.encode()})
    )


def test_sessions_of_any_id_are_paged_shown_extended_and_closed(server, http, admin, name):
    ids = sorted(["plain", "a/b", "/a//b/", "会话 é", "100%41?#", "x" * 256, "sessions/x"])
    for number, each in enumerate(ids):
        hit(http, [3 + number] * 32, each, ("x-session-id", "x-claude-code-session-id")[number % 2])
    ok(complete(http, prompt_cache_key="only a hint"))

    listed, page = [], {"next_cursor": ""}
    while page["next_cursor"] is not None:
        page = ok(http.get("/v1/sessions", params={"limit": 2, "cursor": page["next_cursor"]}))
        listed += [session["id"] for session in page["data"]]
    assert listed == ids
    of_tenant = f"/admin/tenants/{name}/sessions"
    assert [session["id"] for session in ok(admin.get(of_tenant))["data"]] == ids

    stranger = bearer(server.new_tenant())
    for number, each in enumerate(ids):
        path = f"/v1/sessions/{quote(each, safe='/' * (number % 2))}"
        for method in ("GET", "PATCH", "DELETE"):
            error_of(http.request(method, path, headers=stranger), 404)
        session = ok(http.get(path))
        assert (session["id"], session["requests"], session["own_tokens"]) == (each, 1, 32)
        assert ok(http.patch(path, json={"ttl_seconds": 86400}))["expires_in_seconds"] > 80000
        closed = http.delete(path) if number < 4 else admin.delete(f"{of_tenant}/{quote(each)}")
        assert ok(closed) == {"purged_tokens": 32}
        error_of(http.get(path), 404)


def test_an_extension_is_held_to_the_tenants_longest_lease(http):
    hit(http, PROMPT, "s")
    for seconds, problem in [(86401, "at most 86400"), (0, "> 0"), ("1h", "Expected")]:
        error = error_of(http.patch("/v1/sessions/s", json={"ttl_seconds": seconds}), 400)
        assert (error["param"], problem in error["message"]) == ("ttl_seconds", True)
    assert ok(http.patch("/v1/sessions/s"))["expires_in_seconds"] == pytest.approx(1200)


def test_closing_a_session_keeps_what_another_uses(http):
    hit(http, [*PROMPT, *[5] * 32], "a")
    hit(http, [*PROMPT, *[6] * 32], "b")
    assert ok(http.post("/v1/cache/purge", json={"session_id": "a"})) == {"purged_tokens": 32}
    assert (hit(http, [*PROMPT, *[5] * 32]), hit(http, [*PROMPT, *[6] * 32])) == (64, 95)


def test_a_purge_reaches_as_far_as_it_was_asked_and_is_audited(server, http, admin, key, name):
    other = server.new_tenant()

    def hits():
        found = []
        for each in (other, key):
            http.headers.update(bearer(each))
            found.append(hit(http, PROMPT))
        return found

    hits()
    for purge in (
        lambda: http.delete("/v1/cache"),
        lambda: http.post("/v1/cache/purge"),
        lambda: admin.delete("/admin/cache", params={"tenant": name}),
        lambda: admin.post("/admin/cache/purge", json={"tenant": name}),
    ):
        assert (ok(purge()), hits()) == ({"purged_tokens": 64}, [63, 0])
    log = ok(admin.get("/admin/audit", params={"target": name}))["data"]
    assert [entry["action"] for entry in log].count("cache.purge") == 4

    for slip, status in [
        (admin.delete("/admin/cache?tenant="), 400),
        (admin.delete("/admin/cache?session_id=s"), 400),
        (admin.request("DELETE", "/admin/cache", json={"tenant": "nobody"}), 400),
        (admin.post("/admin/cache/purge", json={"tenant": None}), 400),
        (admin.post("/admin/cache/purge", json={"tenant": "nobody"}), 404),
        (http.delete("/v1/cache?session_id=none"), 404),
        (http.post("/v1/cache/purge", json={"tenant": name}), 400),
    ]:
        error_of(slip, status)
    assert hits() == [63, 63]
    ok(admin.delete("/admin/cache"))
    assert hits() == [0, 0]


@pytest.mark.parametrize(
    ("purge", "kept_tokens"), [("/v1/cache", 0), ("/v1/sessions/s", 0), ("/v1/sessions/other", 63)]
)
def test_a_request_that_is_being_uploaded_brings_nothing_back(
    server, http, admin, key, name, purge, kept_tokens
):
    hit(http, PROMPT, "s")
    hit(http, [5] * 16, "other")
    body = json.dumps({**GREEDY, "prompt": PROMPT}).encode()
    with closing(HTTPConnection(server.url.removeprefix("http://"), timeout=120)) as connection:
        headers = {**bearer(key), "x-session-id": "s", "content-length": str(len(body))}
        connection.request("POST", "/v1/completions", body[:10], headers)

        def is_uploading():
            requests = ok(admin.get("/admin/requests"))["data"]
            return (name, "reading") in [(each["tenant"], each["stage"]) for each in requests]

        wait_until(is_uploading, "the upload")
        ok(http.delete(purge))
        connection.send(body[10:])
        assert connection.getresponse().status == 200
    assert http.get("/v1/sessions/s").status_code == (200 if kept_tokens else 404)
    assert hit(http, PROMPT) == kept_tokens
