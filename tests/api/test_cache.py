"""Shares, tuning and pressure, on a server of their own whose pool is small."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import httpx
import pytest

from kvgrove_radix.policies import POLICIES
from tests.api.calls import HELLO, bearer, cached_tokens, chat, complete, error_of, ok, token_ids
from tests.scraping import scrape
from tests.serving import serve, wait_until

POOL_TOKENS = 1024
RESERVE, CAP = "cache_reserved_tokens", "cache_max_tokens"
_seeds = count()


@pytest.fixture(autouse=True)
def _same_prompts_in_any_order(monkeypatch):
    monkeypatch.setitem(globals(), "_seeds", count(1000))


@pytest.fixture(scope="module")
def small_server(tiny_model, tmp_path_factory):
    flags = ["--dtype", "float32", "--kv-cache-tokens", POOL_TOKENS, "--served-model-name", "tiny"]
    with serve(tiny_model, tmp_path_factory.mktemp("cache"), *flags) as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture(scope="module")
def client(small_server):
    with httpx.Client(base_url=small_server.url, timeout=120) as client:
        yield client


class Holder:
    """Sends with one key, through the shared client."""

    def __init__(self, client, key, **headers):
        self._client, self._key, self._headers = client, key, {**bearer(key), **headers}

    def __getattr__(self, method):
        return lambda path, **more: getattr(self._client, method)(
            path, headers=self._headers, **more
        )

    def in_session(self, session_id):
        return Holder(self._client, self._key, **{"x-session-id": session_id})


@pytest.fixture
def admin(small_server, client):
    small_server.restore()
    return Holder(client, small_server.admin_key)


@pytest.fixture
def tenant(client, admin):
    def create(name, **fields):
        created = admin.post("/admin/tenants", json={"name": name, **fields}).raise_for_status()
        return Holder(client, created.json()["api_key"])

    return create


def fresh(tokens):
    """A prompt whose first token no other has."""
    seed = next(_seeds)
    return [3 + seed % 200, *token_ids(tokens - 1, seed)]


def hit(http, prompt):
    return cached_tokens(complete(http, prompt, max_tokens=1))


def flood(http, tokens):
    for _ in range(tokens // 256):
        hit(http, fresh(256))


def tune(admin, **changes):
    return ok(admin.patch("/admin/cache", json=changes))


@pytest.mark.parametrize(
    ("policy", "kept"), [("lru", 0), ("hard_partition", 255), ("elastic", 255)]
)
def test_a_reserve_keeps_a_quiet_tenants_prefix_from_a_busy_one(admin, tenant, policy, kept):
    quiet, busy, prefix = tenant("quiet"), tenant("busy"), fresh(256)
    tune(admin, policy=policy, tenants={"quiet": {RESERVE: 320}})
    hit(quiet, prefix)
    flood(busy, 1280)
    assert hit(quiet, prefix) == kept

    report = ok(admin.get("/admin/cache", params={"tenant": "quiet"}))["tenants"]
    assert report.keys() == {"quiet"}
    assert report["quiet"]["evicted_by"] == ({} if kept else {"busy": 256})
    assert report["quiet"]["hit_rate"] == kept / 512
    own = quiet.get("/v1/cache")
    assert (ok(own)["evicted_tokens"], ok(own)["hit_tokens"]) == (0 if kept else 256, kept)
    assert [each["cause"] for each in ok(own)["misses"]] == ([] if kept else ["evicted"])
    assert "busy" not in own.text


def test_under_weighted_lru_the_hit_rate_rises_with_the_weight(admin, tenant):
    quiet, busy, hits = tenant("quiet"), tenant("busy"), []
    for weight in (1, 2, 4):
        tune(admin, policy="weighted_lru", tenants={"quiet": {"weight": weight}})
        ok(admin.delete("/admin/cache"))
        hits.append(0)
        hit(quiet, prefix := fresh(256))
        for busy_tokens in (1024, 1792):
            flood(busy, busy_tokens)
            hits[-1] += hit(quiet, prefix)
    assert hits[0] < hits[1] < hits[2] == 2 * 255


@pytest.mark.parametrize(("policy", "busy_tokens"), [("elastic", 1024), ("hard_partition", 512)])
def test_only_elastic_lends_an_unused_reserve(admin, tenant, policy, busy_tokens):
    tenant("absent", cache_reserved_tokens=512)
    tune(admin, policy=policy)
    flood(tenant("busy"), 1280)
    absent, busy = ok(admin.get("/admin/cache"))["tenants"].values()
    assert (absent["reserved_tokens"], busy["cached_tokens"]) == (512, busy_tokens)


def test_a_change_flushes_nothing_and_shows_its_source_and_version(admin, tenant):
    admin.post("/admin/plans", json={"name": "pro", "weight": 2, CAP: 512}).raise_for_status()
    acme, prompt = tenant("acme", plan="pro"), fresh(256)
    hit(acme, prompt)
    before = ok(admin.get("/admin/cache"))
    changes = {"policy": "lru", "tenants": {"acme": {CAP: "unlimited"}}}
    after = tune(admin, **changes, if_version=before["version"])

    assert (before["sources"]["policy"], after["sources"]["policy"]) == ("default", "rest")
    assert (after["policy"], after["version"]) == ("lru", before["version"] + 1)
    shown = after["tenants"]["acme"]
    assert [(shown[field], shown["sources"][field]) for field in (CAP, "weight", RESERVE)] == [
        (None, "tenant"),
        (2, "plan"),
        (0, "default"),
    ]
    stale = admin.patch("/admin/cache", json={"policy": None, "if_version": before["version"]})
    assert error_of(stale, 409)["code"] == "conflict"
    (last,) = ok(admin.get("/admin/cache/versions?limit=1"))["data"]
    assert [each["after"] for each in last["changes"]] == [{"policy": "lru"}, {CAP: "unlimited"}]

    back = ok(admin.post("/admin/cache/revert", json={"version": before["version"]}))
    assert back == {**before, "version": before["version"] + 2}
    assert hit(acme, prompt) == 255
    log = ok(admin.get("/admin/audit?target=cache&limit=2"))["data"]
    assert [entry["action"] for entry in log] == ["cache.revert", "cache.update"]


def test_a_bad_change_is_refused_by_field(admin, tenant):
    tenant("a")
    for changes, param, advice in [
        ({"policy": "fifo"}, "policy", "'hard_partition'"),
        ({"eviction_policy": "lru"}, "eviction_policy", "`policy`"),
        ({"max_pinned_fraction": 2}, "max_pinned_fraction", "<= 1"),
        ({"tenants": ["a"]}, "tenants", "object"),
        ({"tenants": {"a": None}}, "tenants.a", "object"),
        ({"tenants": {"b": {}}}, "tenants", "'b'"),
        ({"tenants": {"a": {"weight": 0}}}, "tenants.a.weight", ">= 0.001"),
        ({"tenants": {"a": {"reserved_tokens": 1}}}, "tenants.a.reserved_tokens", f"`{RESERVE}`"),
        ({"tenants": {"a": {"suspended": True}}}, "tenants.a.suspended", "not a field"),
        ({"tenants": {"a": {RESERVE: 2000}}}, RESERVE, "2000 over all tenants"),
    ]:
        error = error_of(admin.patch("/admin/cache", json=changes), 400)
        assert (error["param"], advice in error["message"]) == (param, True), error
    assert error_of(admin.post("/admin/cache/revert", json={"version": 9999}), 400)
    assert error_of(admin.get("/admin/cache?tenant=b"), 404)


def test_live_changes_under_load_fail_no_request_and_change_no_answer(admin, tenant):
    callers, prompts = [tenant(name) for name in "abc"], [fresh(150) for _ in range(4)]
    answers = [ok(complete(callers[0], prompt))["choices"] for prompt in prompts]
    served, done = [], threading.Event()

    def load(caller):
        while not done.is_set():
            for prompt, answer in zip(prompts, answers, strict=True):
                assert ok(complete(caller, prompt))["choices"] == answer
                served.append(1)

    with ThreadPoolExecutor(3) as pool:
        loads = [pool.submit(load, callers[n].in_session("s" * n)) for n in range(3)]
        try:
            for step, policy in enumerate([*POLICIES, "lru"]):
                shares = {"weight": 1 + step, RESERVE: (192, 384)[step % 2], CAP: 384 + 16 * step}
                tune(admin, policy=policy, tenants={"ab"[step % 3 % 2]: shares})
                wanted = len(served) + 2
                wait_until(
                    lambda n=wanted: len(served) >= n or any(each.done() for each in loads), "load"
                )
        finally:
            done.set()
    for each in loads:
        each.result()


@pytest.mark.parametrize(
    ("policy", "own", "cause"),
    [
        ("lru", {CAP: 260}, "`cache_max_tokens` of 260 in whole pages"),
        ("hard_partition", {RESERVE: 256}, "its partition"),
        ("hard_partition", {}, "tenants without `cache_reserved_tokens`"),
    ],
)
def test_a_cap_or_a_partition_limits_the_context(admin, tenant, policy, own, cause):
    tenant("other", cache_reserved_tokens=768)
    tune(admin, policy=policy)
    http = tenant("limited", **own)
    error = error_of(complete(http, fresh(400), stream=True), 400)
    assert error["code"] == "context_length_exceeded"
    assert all(words in error["message"] for words in ("is 256 tokens", "has 400 tokens", cause))
    usage = ok(complete(http, fresh(250), max_tokens=1000, ignore_eos=True))["usage"]
    assert usage["total_tokens"] == ok(http.get("/v1/cache"))["context_tokens"] == 256


def test_a_prompt_that_used_reserves_leave_no_room_for_is_refused_before_its_stream(tenant):
    owner, borrower = tenant("owner", cache_reserved_tokens=768), tenant("borrower")
    hit(borrower, fresh(400))
    flood(owner, 768)
    error = error_of(complete(borrower, fresh(400), stream=True), 400)
    assert (error["code"], "now 256 tokens" in error["message"]) == (
        "context_length_exceeded",
        True,
    )
    assert "owner" not in json.dumps(error)
    assert hit(borrower, fresh(10)) == 0


def test_pins_outlast_a_purge_and_narrow_the_context_of_others(admin, tenant):
    owner, other = tenant("owner"), tenant("other")
    script = {"name": "pinned", "prompts": [{"system": "Be brief and kind. " * 8, "pin": True}]}
    owner.post("/v1/warmup", json=script).raise_for_status()
    ok(admin.delete("/admin/cache"))
    room_tokens = POOL_TOKENS - ok(owner.get("/v1/cache"))["pinned_tokens"]
    error = error_of(complete(other, fresh(room_tokens + 1), stream=True), 400)
    assert f"now {room_tokens} tokens" in error["message"]
    assert hit(other, fresh(room_tokens - 1)) == 0


def test_a_published_prompt_takes_the_room_of_the_one_that_it_replaces(admin, tenant):
    def publish(system):
        prompts = [{"system": system, "publish": True}]
        return admin.post("/admin/warmup", json={"name": "policy", "prompts": prompts})

    ok(publish("q" * 300))
    ok(chat(tenant("a"), messages=[{"role": "system", "content": "q" * 300}, *HELLO]))
    ok(publish("x" * 300))
    admin.delete("/admin/warmup/policy").raise_for_status()
    assert ok(admin.get("/admin/cache"))["published"]["cached_tokens"] == 0


def test_a_parent_that_idles_through_eight_forks_hits_until_its_time_is_up(admin, tenant):
    agent, busy = tenant("agent", weight=1.2), tenant("busy")  # its leases just fit its share
    session, system = agent.in_session("run"), fresh(64)
    hit(session, parent := system + fresh(192))
    hit(agent, unleased := fresh(64))
    for _ in range(8):
        hit(session, system + fresh(32))
        flood(busy, 256)
    assert hit(session, [*parent, 5]) == 256
    assert hit(agent, unleased) <= 32

    ok(agent.delete("/v1/cache"))
    hit(session, parent)
    assert scrape(admin).keys() >= {("cache_sessions", "agent"), ("cache_leased_tokens", "agent")}
    ok(agent.patch("/v1/sessions/run", json={"ttl_seconds": 0.001}))
    wait_until(lambda: not ok(agent.get("/v1/sessions"))["data"], "the session's end")
    own = ok(agent.get("/v1/cache"))
    assert (own["cached_tokens"], own["expired_tokens"]) == (0, 256)
    wait_until(lambda: scrape(admin)["cache_expired_tokens_total", "agent"] == 256, "the metric")
