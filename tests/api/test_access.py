"""Walks every route. The OpenAPI document lists them, as it is built from the app's own table."""

import re
import uuid

import httpx
import pytest

from tests.api.calls import bearer, cached_tokens, complete, error_of, ok, token_ids

PUBLIC = {"/live", "/health", "/schema"}


@pytest.fixture(scope="module")
def anyone(server):
    with httpx.Client(base_url=server.url, timeout=120) as client:
        yield client


@pytest.fixture(scope="module")
def routes(anyone):
    paths = ok(anyone.get("/schema"))["paths"]
    found = [(method.upper(), path) for path in paths.keys() - PUBLIC for method in paths[path]]
    assert {("GET", "/metrics"), ("POST", "/v1/completions"), ("GET", "/admin/audit")} < {*found}
    return sorted(found)


def call(client, method, path, headers, value="nobody"):
    return client.request(method, re.sub(r"{\w+}", value, path), headers=headers)


def scope_for(method, path):
    if path == "/admin/cache/trace" or (method == "DELETE" and "/sessions/" in path):
        return "operate"
    if method == "GET" or path == "/admin/cache/simulate":
        return "read"
    return "provision" if re.match("/admin/(tenants|plans|keys)", path) else "operate"


def test_no_route_answers_without_a_valid_key(anyone, routes, key):
    headers = [b"", b"Bearer", b"Bearer wrong", b"Basic " + key.encode(), b"Bearer \xff"]
    for method, path in routes:
        for sent in [{}, *({"Authorization": header} for header in headers)]:
            error = error_of(call(anyone, method, path, sent), 401)
            assert error["code"] == "invalid_api_key", (method, path)
        for other in ("HEAD", "OPTIONS"):
            assert call(anyone, other, path, {}).status_code in (401, 405), (other, path)


def test_tenants_and_admins_keep_to_their_own_routes(server, anyone, routes, key):
    for method, path in routes:
        other_kind = server.admin_key if path.startswith("/v1/") else key
        error = error_of(call(anyone, method, path, bearer(other_kind)), 403)
        assert error["code"] == "forbidden", (method, path)


@pytest.mark.parametrize("scope", ["read", "provision", "operate"])
def test_a_scope_opens_its_routes_and_no_others(admin, anyone, routes, scope):
    created = admin.post("/admin/keys", json={"name": f"only-{scope}", "scopes": [scope]}).json()
    for method, path in routes:
        if not path.startswith("/v1/"):
            reply = call(anyone, method, path, bearer(created["api_key"]))
            if scope_for(method, path) in ("read", scope):
                assert reply.status_code in (200, 400, 404), (method, path)
            else:
                assert error_of(reply, 403)["code"] == "insufficient_scope", (method, path)


def tenant_scopes_for(method, path):
    if (method, path) == ("POST", "/v1/warmup"):
        return ["cache", "inference"]
    sections = {
        **dict.fromkeys(["chat", "completions", "messages", "responses", "models"], "inference"),
        **dict.fromkeys(["usage", "requests"], "usage"),
        **dict.fromkeys(["cache", "sessions", "warmup"], "cache"),
    }
    return [sections[path.split("/")[2]]]


@pytest.mark.parametrize("scope", ["inference", "usage", "cache", "adapters"])
def test_a_tenants_scope_opens_its_routes_and_no_others(server, admin, anyone, routes, scope):
    server.new_tenant("scoped")
    created = admin.post("/admin/tenants/scoped/keys", json={"scopes": [scope]}).json()
    paths = ok(anyone.get("/schema"))["paths"]
    for method, path in routes:
        if not path.startswith("/v1/"):
            continue
        needed = tenant_scopes_for(method, path)
        assert paths[path][method.lower()]["security"][0] == {"tenant_key": needed}
        reply = call(anyone, method, path, bearer(created["api_key"]))
        if missing := [each for each in needed if each != scope]:
            error = error_of(reply, 403)
            assert error["code"] == "insufficient_scope", (method, path)
            assert f"`{missing[0]}`" in error["message"]
            assert (error["type"] == "permission_error") == path.startswith("/v1/messages")
        else:
            assert reply.status_code in (200, 400, 404), (method, path)


def test_no_admin_route_ignores_a_query_parameter(server, admin, routes):
    server.new_tenant("asked")
    for method, path in routes:
        if path.startswith("/admin/"):
            reply = call(admin, method, f"{path}?stray=1", {}, "asked")
            assert error_of(reply, 400)["param"] == "stray", (method, path)


def test_a_suspended_tenant_reads_its_usage_and_nothing_else(server, anyone, routes):
    headers = bearer(server.new_tenant(suspended=True))
    for method, path in routes:
        if path == "/v1/usage":
            ok(call(anyone, method, path, headers))
        elif path.startswith("/v1/"):
            assert error_of(call(anyone, method, path, headers), 403)["code"] == "tenant_suspended"


def test_no_route_shows_or_changes_what_is_another_tenants(server, admin, routes, http, key):
    name = f"victim-{uuid.uuid4()}"
    victim = admin.post("/admin/tenants", json={"name": name}).json()
    (victim_key,) = ok(admin.get(f"/admin/tenants/{name}/keys"))["data"]
    prompt = token_ids(100, seed=77)

    def victims_view():
        http.headers.update(bearer(victim["api_key"]))
        return ok(http.get(f"/v1/requests/{request_id}")), ok(http.get("/v1/usage"))["data"]

    http.headers.update(bearer(victim["api_key"]))
    request_id = complete(http, prompt).headers["x-request-id"]
    before = victims_view()
    assert len(before[1]) == 1

    http.headers.update(bearer(key))
    private = [request_id, name, victim["id"], victim_key["id"]]
    for method, path in routes:
        for value in private:
            reply = call(http, method, path, {}, value)
            if "{" in path:
                assert reply.status_code in (403, 404), (method, path)
            else:
                assert not any(each in reply.text for each in private), (method, path)
    assert ok(http.get("/v1/usage", params={"group_by": "tenant,key"}))["data"] == []
    assert error_of(http.get("/v1/usage", params={"tenant": name}), 400)
    assert cached_tokens(complete(http, prompt, cache_salt=victim["id"])) == 0
    assert cached_tokens(complete(http, prompt)) == 0

    assert victims_view() == before
    assert cached_tokens(complete(http, prompt)) == 99
