import json

import httpx

from tests.api.calls import bearer, chat, complete, error_of, ok, token_ids
from tests.cluster.in_process import POOL_TOKENS, sited, until


def test_the_overview_counts_a_tenants_hits_misses_and_rejections(server, admin, http):
    http.headers.update(bearer(server.new_tenant("watched", requests_per_minute=3)))
    usages = []
    for hour in (10, 10, 11):
        system = {"role": "system", "content": f"It is {hour} o'clock. " + "Be kind. " * 20}
        usages.append(ok(chat(http, messages=[system, {"role": "user", "content": "Hi"}]))["usage"])
    error_of(chat(http), 429)

    alone = ok(admin.get("/admin/overview", params={"tenant": "watched"}))
    total = alone["total"]
    assert ok(admin.get("/admin/overview"))["tenants"]["watched"] == total
    assert (total["requests"], total["rejections"]) == (3, {"quota": 1})
    cached_tokens = sum(each["prompt_tokens_details"]["cached_tokens"] for each in usages)
    assert total["hit_rate"] == cached_tokens / sum(each["prompt_tokens"] for each in usages)
    assert sum(each["requests"] for each in alone["intervals"]) == 3
    assert alone["open_requests"] == {"reading": 0, "preparing": 0, "queued": 0, "running": 0}

    misses = ok(admin.get("/admin/tenants/watched/misses"))["misses"]
    assert misses == ok(http.get("/v1/cache"))["misses"]
    assert total["lost_tokens"] == {"system_changed": misses[0]["lost_tokens"]}
    assert error_of(admin.get("/admin/overview?window_seconds=301"), 400)["param"]
    assert error_of(admin.get("/admin/overview?tenant=nobody"), 404)


def test_the_tree_has_sizes_and_claims_but_no_salt_or_session(server, admin, http):
    http.headers.update(bearer(server.new_tenant("outlined")))
    body = {"model": "tiny", "prompt": token_ids(64), "max_tokens": 1, "cache_salt": "my-salt"}
    ok(http.post("/v1/completions", json=body, headers={"x-session-id": "my-session"}))
    ok(complete(http, token_ids(32, seed=1), max_tokens=1))

    tree = ok(admin.get("/admin/cache/tree", params={"tenant": "outlined"}))
    (owner,) = tree["owners"]
    assert (owner["tenant"], owner["leased_tokens"], owner["idle_tokens"]) == ("outlined", 64, 32)
    assert [(n["tokens"], n["state"]) for n in owner["nodes"]] == [(64, "leased"), (32, "idle")]
    assert tree["free_tokens"] + tree["other_tokens"] + 96 == tree["capacity_tokens"]
    assert "my-" not in json.dumps(tree)
    assert error_of(admin.get("/admin/cache/tree?limit=2001"), 400)["param"] == "limit"


def test_an_admin_key_reads_its_own_scopes(server, admin):
    made = admin.post("/admin/keys", json={"name": "tuner", "scopes": ["operate"]}).json()
    holder = ok(httpx.get(f"{server.url}/admin/me", headers=bearer(made["api_key"])))
    assert holder == {"name": "tuner", "scopes": ["read", "operate"]}


@sited(replicas=1)
async def test_the_tree_counts_a_replica_that_is_down_as_empty_like_the_report(s):
    s.launcher.broken = True
    s.workers["shared-0"].kill()
    await until(lambda: not s.fleet.serving)
    for path in ("/admin/cache", "/admin/cache/tree"):
        pool = await s.get(path)
        assert (pool["capacity_tokens"], pool["free_tokens"]) == (POOL_TOKENS, POOL_TOKENS), path
