"""The shared server allows the origin https://app.example."""

import httpx
import pytest

from tests.api.calls import bearer
from tests.api.dialects import PATHS, body_for

ORIGIN = "https://app.example"
ALLOWED = "access-control-allow-origin"
PREFLIGHT = {
    "origin": ORIGIN,
    "access-control-request-method": "POST",
    "access-control-request-headers": "authorization, x-stainless-os",
}


def cors_headers(reply):
    return [name for name in reply.headers if name.startswith("access-control-")]


def test_a_preflight_needs_an_allowed_origin_and_no_key(server):
    with httpx.Client(base_url=server.url, headers=PREFLIGHT, timeout=120) as page:
        reply = page.options("/v1/chat/completions")
        assert (reply.status_code, reply.headers[ALLOWED]) == (204, ORIGIN)
        assert "x-stainless-os" in reply.headers["access-control-allow-headers"]
        for method in ("OPTIONS", "GET"):
            other = page.request(method, "/v1/models", headers={"origin": f"{ORIGIN}.other"})
            assert ALLOWED not in other.headers


@pytest.mark.parametrize("dialect", PATHS)
def test_a_page_can_read_replies_streams_and_errors(server, http, dialect):
    key = server.new_tenant(requests_per_minute=100, tokens_per_minute=10**6)
    short = {"max_output_tokens" if dialect == "responses" else "max_tokens": 16}
    for sender, fields, status in [
        (key, {}, 200),
        (key, {"stream": True}, 200),
        (key, {"model": "other"}, 404),
        ("wrong", {}, 401),
        (server.new_tenant(requests_per_minute=0), {}, 429),
    ]:
        body = body_for(dialect, **short, **fields)
        reply = http.post(PATHS[dialect], json=body, headers={"origin": ORIGIN, **bearer(sender)})
        assert (reply.status_code, reply.headers[ALLOWED]) == (status, ORIGIN)
        wanted = ("request-id", "ratelimit", "retry")
        sent = {name for name in reply.headers if any(word in name for word in wanted)}
        assert set() < sent <= set(reply.headers["access-control-expose-headers"].split(", "))


@pytest.mark.parametrize("path", ["/admin/tenants", "/console", "/metrics"])
def test_the_operators_routes_allow_no_other_origin(admin, path):
    assert cors_headers(admin.options(path, headers=PREFLIGHT)) == []
    assert cors_headers(admin.get(path, headers={"origin": ORIGIN})) == []
