import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import httpx
import openai
import pytest

from tests.api.calls import bearer, cached_tokens, complete, error_of, events, ok, token_ids
from tests.serving import serve


def all_pages(admin, path, **query):
    items, page = [], {"next_cursor": ""}
    while page["next_cursor"] is not None:
        page = ok(admin.get(path, params={"limit": 20, "cursor": page["next_cursor"], **query}))
        items += page["data"]
    return items


def nested(levels):
    return {"a": nested(levels - 1)} if levels else 0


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
    assert created.headers["cache-control"] == "no-store"
    assert tenant in all_pages(admin, "/admin/tenants")
    again = admin.post("/admin/tenants", json={"name": name})
    assert name in error_of(again, 409)["message"]
    assert again.headers["x-should-retry"] == "false"


@pytest.mark.parametrize(
    ("fields", "param", "advice"),
    [
        ({"name": None}, "name", "Expected `str`"),
        ({"name": "a/b"}, "name", "no slashes"),
        ({"name": "a\0"}, "name", "no control characters"),
        ({"plan": "a\0"}, "plan", "none named"),
        ({"request_per_min": None}, "request_per_min", "`requests_per_minute`"),
        ({"SUSPENDED ": True}, "SUSPENDED ", "`suspended`"),
        ({"zzz": 1}, "zzz", "Use name, plan"),
        ({"end_user_quota": {"tokens": 1}}, "end_user_quota.tokens", "`tokens_per_minute`"),
        ({"tokens_per_minute": -1}, "tokens_per_minute", ">= 0"),
        ({"tokens_per_minute": 10**30}, "tokens_per_minute", "not valid"),
        ({"tokens_per_minute": "none"}, "tokens_per_minute", "'unlimited'"),
        ({"on_overflow": "cut"}, "on_overflow", "'clamp', 'refuse'"),
        ({"metadata": {"a": "é" * 8189}}, "metadata", "16386 bytes"),
        ({"metadata": nested(17)}, "metadata", "16 levels"),
    ],
)
def test_a_bad_tenant_is_refused_by_field(admin, fields, param, advice):
    error = error_of(admin.post("/admin/tenants", json={"name": "refused", **fields}), 400)
    assert error["param"] == param
    assert param in error["message"]
    assert advice in error["message"]
    assert "refused" in error_of(admin.get("/admin/tenants/refused"), 404)["message"]


@pytest.mark.parametrize(
    ("content", "status", "problem"),
    [
        (b"", 400, "`name` is required"),
        (b"[]", 400, "JSON object"),
        (b'{"name": "\xff"}', 400, "not valid JSON"),
        (b'{"name": "a", "input_price": NaN}', 400, "not valid JSON"),
        pytest.param(b'{"metadata":' + b"[" * 100_000, 400, "nested", id="deep"),
        pytest.param(b'{"metadata":{"a":' + b"9" * 9000 + b"}}", 400, "range", id="digits"),
        pytest.param(b" " * 300_000, 413, "262144 bytes", id="long"),
    ],
)
def test_a_bad_body_is_explained(admin, content, status, problem):
    assert problem in error_of(admin.post("/admin/tenants", content=content), status)["message"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_is_read_as_editors_save_it(admin, encoding):
    fields = {"name": encoding, "metadata": nested(16)}
    content = json.dumps(fields, indent=1).replace("\n", "\r\n").encode(encoding)
    assert admin.post("/admin/tenants", content=content).json()["metadata"] == nested(16)


@pytest.mark.parametrize("query", ["limit=0", "limit=x", "limit=1&limit=2", "limt=1", "cursor=%00"])
def test_a_bad_query_is_refused(admin, query):
    assert error_of(admin.get(f"/admin/tenants?{query}"), 400)["param"] == query.split("=")[0]


def test_concurrent_retries_share_one_tenant_and_one_key(admin, http):
    def create(name):
        return admin.post("/admin/tenants", json={"name": name}, headers={"Idempotency-Key": "s-1"})

    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(create, ["retried"] * 8))
    assert {(reply.status_code, reply.text) for reply in replies} == {(201, replies[0].text)}
    assert ok(http.get("/v1/models", headers=bearer(replies[0].json()["api_key"])))
    assert error_of(create("another"), 409)["code"] == "idempotency_key_reused"


def test_changes_to_a_plan_or_a_tenant_hold_from_the_next_request(admin, http):
    admin.post("/admin/plans", json={"name": "trial", "requests_per_minute": 50})
    tenant = admin.post("/admin/tenants", json={"name": "tried", "plan": "trial"}).json()
    http.headers.update(bearer(tenant["api_key"]))

    def limit_after(path, value):
        shown = ok(admin.patch(path, json={"requests_per_minute": value}))
        assert shown["own"] == ({} if value is None else {"requests_per_minute": value})
        return complete(http).headers.get("x-ratelimit-limit-requests")

    assert (tenant["plan"], tenant["requests_per_minute"], tenant["own"]) == ("trial", 50, {})
    assert limit_after("/admin/plans/trial", 60) == "60"
    assert limit_after("/admin/tenants/tried", 70) == "70"
    assert limit_after("/admin/tenants/tried", "unlimited") is None
    assert limit_after("/admin/tenants/tried", None) == "60"
    assert error_of(admin.delete("/admin/plans/trial"), 409)["code"] == "conflict"
    ok(admin.patch("/admin/tenants/tried", json={"plan": None}))
    assert admin.delete("/admin/plans/trial").status_code == 204
    assert len(all_pages(admin, "/admin/audit", target="trial")) == 3


def test_usage_outlasts_suspension_and_deletion(server, admin, http):
    http.headers.update(bearer(server.new_tenant("leaving")))
    request_id = complete(http).headers["x-request-id"]
    tenant = ok(admin.patch("/admin/tenants/leaving", json={"suspended": True}))
    assert error_of(complete(http), 403)["code"] == "tenant_suspended"
    assert len(ok(http.get("/v1/usage"))["data"]) == 1
    ok(admin.patch("/admin/tenants/leaving", json={"suspended": False}))
    assert ok(http.get(f"/v1/requests/{request_id}"))

    assert admin.delete("/admin/tenants/leaving").status_code == 204
    assert error_of(complete(http), 401)
    assert error_of(admin.delete("/admin/tenants/leaving"), 404)
    assert tenant["id"] in admin.get("/admin/usage").text
    http.headers.update(bearer(server.new_tenant("leaving")))
    assert ok(http.get("/v1/usage"))["data"] == []
    assert cached_tokens(complete(http)) == 0


def test_deleting_a_tenant_ends_its_stream(server, admin, http):
    http.headers.update(bearer(server.new_tenant("streaming")))
    body = {"model": "tiny", "prompt": "Hi", "max_tokens": 4000, "ignore_eos": True, "stream": True}
    with http.stream("POST", "/v1/completions", json=body) as reply:
        assert admin.delete("/admin/tenants/streaming").status_code == 204
        assert "error" in events(reply.read().decode())[-1]


@pytest.mark.parametrize("quota", [{"requests_per_minute": 1}, {"monthly_token_budget": 50}])
def test_rotation_does_not_renew_a_keys_quota(server, admin, http, quota):
    name = f"rotating-{next(iter(quota))}"
    server.new_tenant(name)
    path = f"/admin/tenants/{name}/keys"
    old = admin.post(path, json={"name": "ci", "quota": quota}).json()
    http.headers.update(bearer(old["api_key"]))
    ok(complete(http, token_ids(30), max_tokens=1))

    new = ok(admin.post(f"{path}/{old['id']}/rotate"))
    assert error_of(complete(http), 401)
    http.headers.update(bearer(secret := new.pop("api_key")))
    assert error_of(complete(http, token_ids(30, seed=1), max_tokens=1), 429)
    assert new["hint"] == f"kvg-...{secret[-4:]}"
    assert new in all_pages(admin, path)
    ok(admin.patch(f"{path}/{old['id']}", json={"quota": None}))
    ok(complete(http))
    assert admin.delete(f"{path}/{old['id']}").status_code == 204
    assert error_of(complete(http), 401)


def test_a_server_on_postgresql_guards_its_last_key_and_outlasts_an_outage(
    tiny_model, tmp_path, postgres
):
    flags = ["--database-url", postgres.new_database(), "--served-model-name", "tiny"]
    with (
        serve(tiny_model, tmp_path, *flags, env={"KVGROVE_ADMIN_KEY": ""}) as server,
        httpx.Client(base_url=server.url, headers=bearer(server.admin_key), timeout=120) as admin,
        httpx.Client(base_url=server.url, headers=bearer(server.new_tenant()), timeout=120) as http,
    ):
        with postgres.stopped():
            ok(complete(http))
            ok(admin.get("/admin/cache"))
            refused = admin.post("/admin/tenants", json={"name": "late"})
            assert error_of(refused, 503)["code"] == "database_unavailable"
        assert admin.post("/admin/tenants", json={"name": "late"}).status_code == 201

        assert "force=true" in error_of(admin.delete("/admin/keys/admin"), 409)["message"]
        assert admin.delete("/admin/keys/admin?force=true").status_code == 204
        assert error_of(admin.get("/admin/keys"), 401)


def test_the_cache_report_adds_up_and_names_tenants(server, admin, http):
    server.new_tenant("idle")
    http.headers.update(bearer(server.new_tenant("busy")))
    ok(complete(http, token_ids(160), max_tokens=1))
    cache = ok(admin.get("/admin/cache"))

    assert (cache["policy"], cache["capacity_tokens"], cache["held_tokens"]) == (
        "elastic",
        16384,
        0,
    )
    assert cache["free_tokens"] + cache["cached_tokens"] == 16384
    busy, idle = cache["tenants"]["busy"], cache["tenants"]["idle"]
    assert (busy["cached_tokens"], busy["held_tokens"], busy["prompt_tokens"]) == (160, 0, 160)
    assert (idle["cached_tokens"], idle["held_tokens"], idle["hit_rate"]) == (0, 0, 0)
    owners = [*cache["tenants"].values(), cache["published"]]
    assert sum(each["cached_tokens"] for each in owners) == cache["cached_tokens"]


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


def test_a_query_that_a_route_would_ignore_is_refused_and_changes_nothing(admin):
    tenant, plan = "/admin/tenants/queried", "/admin/plans/queried"
    for kind in ("tenants", "plans"):
        admin.post(f"/admin/{kind}", json={"name": "queried"}).raise_for_status()
    key = f"{tenant}/keys/{ok(admin.get(f'{tenant}/keys'))['data'][0]['id']}"
    log = ok(admin.get("/admin/audit"))

    calls = [(method, path) for method in ("GET", "PATCH", "DELETE") for path in (tenant, plan)]
    calls += [("POST", f"{tenant}/keys"), ("POST", f"{key}/rotate"), ("DELETE", key)]
    for method, path in [*calls, ("GET", "/admin/cache")]:
        reply = admin.request(method, path, params={"grace_seconds": 3600})
        assert error_of(reply, 400)["param"] == "grace_seconds"
    assert ok(admin.get("/admin/audit")) == log


def test_a_grace_period_is_not_said_to_outlast_the_key(admin, server):
    server.new_tenant("expiring")
    keys = "/admin/tenants/expiring/keys"
    key = ok(admin.get(keys))["data"][0]
    body = {"grace_seconds": 7 * 86400, "expires_at": key["created_at"] + 86400}
    rotated = ok(admin.post(f"{keys}/{key['id']}/rotate", json=body))
    assert rotated["grace_ends_at"] == body["expires_at"]
