import subprocess
import sys
from urllib.parse import quote

import httpx
import openai
import pytest

from tests.api.calls import bearer, complete, error_of, ok, token_ids

TENANT_ROUTES = [
    ("POST", "/v1/chat/completions"),
    ("POST", "/v1/completions"),
    ("GET", "/v1/models"),
    ("GET", "/v1/models/tiny"),
    ("GET", "/v1/requests/req_0"),
]
ADMIN_ROUTES = [
    ("POST", "/admin/tenants"),
    ("GET", "/admin/tenants"),
    ("GET", "/admin/tenants/a"),
    ("GET", "/admin/cache"),
]


@pytest.mark.parametrize(("method", "path"), TENANT_ROUTES + ADMIN_ROUTES)
def test_every_route_needs_its_own_kind_of_key(server, http, key, method, path):
    for header in (b"", b"Bearer", b"Bearer wrong", b"Basic " + key.encode(), b"Bearer \xff"):
        reply = http.request(method, path, headers={"Authorization": header})
        assert error_of(reply, 401)["code"] == "invalid_api_key"
    other_kind = key if path.startswith("/admin") else server.admin_key
    assert (
        "admin key"
        in error_of(http.request(method, path, headers=bearer(other_kind)), 403)["message"]
    )


@pytest.mark.parametrize("path", ["/live", "/health"])
def test_probes_need_no_key(server, path):
    assert httpx.get(server.url + path).status_code == 200
    assert httpx.head(server.url + path).status_code == 200


@pytest.mark.parametrize("name", ["acme", "Café Zürich & Co. 你好", "100%41 ?#{x}", "x" * 128])
def test_a_new_tenant_is_served_at_once_and_its_key_is_shown_once(admin, http, name):
    created = admin.post("/admin/tenants", json={"name": name})
    tenant = created.json()
    http.headers.update(bearer(tenant.pop("api_key")))

    assert (created.status_code, tenant["name"]) == (201, name)
    assert ok(complete(http))["choices"]
    assert ok(admin.get(f"/admin/tenants/{quote(name)}")) == tenant
    assert tenant in ok(admin.get("/admin/tenants"))["data"]
    again = admin.post("/admin/tenants", json={"name": name})
    assert name in error_of(again, 409)["message"]
    assert again.headers["x-should-retry"] == "false"


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({}, "name"),
        ({"name": 7}, "name"),
        ({"name": "refused", "wéight": None}, "wéight"),
        ({"name": "a/b"}, "name"),
        ({"name": "refused", "requests_per_minute": 5}, "requests_per_minute"),
    ],
)
def test_a_bad_tenant_is_refused_by_field(admin, body, param):
    error = error_of(admin.post("/admin/tenants", json=body), 400)
    assert error["param"] == param
    assert param in error["message"]
    assert "refused" in error_of(admin.get("/admin/tenants/refused"), 404)["message"]


def test_the_cache_report_adds_up_and_names_tenants(server, admin, http):
    server.new_tenant("idle")
    http.headers.update(bearer(server.new_tenant("busy")))
    ok(complete(http, token_ids(160), max_tokens=1))
    cache = ok(admin.get("/admin/cache"))

    assert (cache["policy"], cache["capacity_tokens"], cache["held_tokens"]) == ("lru", 16384, 0)
    assert cache["free_tokens"] + cache["cached_tokens"] == 16384
    assert cache["tenants"]["busy"] == {"cached_tokens": 160, "held_tokens": 0}
    assert cache["tenants"]["idle"] == {"cached_tokens": 0, "held_tokens": 0}
    assert sum(t["cached_tokens"] for t in cache["tenants"].values()) == cache["cached_tokens"]


def test_models_are_listed_by_plain_name_and_found_by_any(sdk, http):
    assert [model.id for model in sdk.models.list()] == ["tiny", "/models/org/tiny"]
    for name in ("tiny", "/models/org/tiny", "gpt-4o", "gpt-é/%41"):
        assert sdk.models.retrieve(name).id == name
        assert ok(complete(http, model=name))["model"] == name
    assert ok(http.get("/v1/models/gpt-a/b"))["max_model_len"] == 4096
    with pytest.raises(openai.NotFoundError, match=r"'other' does not exist.*'tiny'"):
        sdk.models.retrieve("other")


def test_the_gateway_does_not_import_torch():
    code = "import sys, kvgrove.api.app; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
