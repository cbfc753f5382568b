"""The scopes of tenants' keys. test_access.py has the scope of each route."""

import pytest

from tests.api.calls import bearer, complete, error_of, ok

KEYS = "/admin/tenants/acme/keys"


@pytest.fixture
def new_key(server, admin):
    server.new_tenant("acme")
    return lambda **fields: admin.post(KEYS, json=fields).raise_for_status().json()


def respond(http, key, **fields):
    body = {"model": "tiny", "input": "Hello", "max_output_tokens": 16, **fields}
    return http.post("/v1/responses", json=body, headers=bearer(key["api_key"]))


def test_scopes_default_to_all_and_outlast_other_changes(admin, http, new_key):
    key = new_key()
    assert key["scopes"] == ["inference", "usage", "cache", "adapters"]
    path = f"{KEYS}/{key['id']}"
    ok(admin.patch(path, json={"scopes": ["cache", "usage", "cache"]}))
    assert ok(admin.patch(path, json={"name": "billing"}))["scopes"] == ["usage", "cache"]
    rotated = ok(admin.post(f"{path}/rotate", json={"grace_seconds": 600}))
    for secret in (key["api_key"], rotated["api_key"]):
        http.headers.update(bearer(secret))
        error_of(complete(http), 403)
        error_of(http.patch(path, json={"scopes": ["inference"]}), 403)
        ok(http.get("/v1/usage"))


def test_scopes_that_are_empty_or_unknown_are_refused(admin, new_key):
    path = f"{KEYS}/{new_key()['id']}"
    for scopes in ([], ["operate"], "usage", None):
        for reply in (
            admin.post(KEYS, json={"scopes": scopes}),
            admin.patch(path, json={"scopes": scopes}),
        ):
            assert error_of(reply, 400)["param"].startswith("scopes")


def test_an_inference_key_reaches_only_the_responses_that_it_made(admin, http, new_key):
    maker, other = new_key(scopes=["inference"]), new_key(scopes=["inference"])
    made = ok(respond(http, maker))
    path = f"/v1/responses/{made['id']}"
    reference = [{"type": "item_reference", "id": made["output"][0]["id"]}]
    reference.append({"role": "user", "content": "And?"})

    def statuses(key):
        http.headers.update(bearer(key["api_key"]))
        counted = {"input": "And?", "previous_response_id": made["id"]}
        replies = [
            http.get(path),
            http.get(f"{path}/input_items"),
            http.post("/v1/responses/input_tokens", json=counted),
            respond(http, key, previous_response_id=made["id"]),
            respond(http, key, input=reference),
        ]
        return {reply.status_code for reply in replies}

    assert statuses(other) == {404}
    assert "`cache`" in error_of(http.delete(path), 404)["message"]
    assert statuses(new_key(scopes=["inference", "cache"])) == {200}
    assert statuses(ok(admin.post(f"{KEYS}/{maker['id']}/rotate", json={}))) == {200}
    ok(http.delete(path))
