import json

import httpx
import pytest
from click.testing import CliRunner

from kvgrove.cli.main import main
from tests.api.calls import bearer, cached_tokens, chat, complete, error_of, ok, token_ids
from tests.api.mixed_traffic import FLAGS, POOL_TOKENS, TENANTS, Traffic, predicted, really
from tests.serving import serve

SIMULATE = "/admin/cache/simulate"


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("what-if")
    with serve(tiny_model, folder, *FLAGS, "--eviction-policy", "lru") as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture
def admin(server):
    """Each test begins with no tenant, and so with no request in the trace."""
    with httpx.Client(base_url=server.url, headers=bearer(server.admin_key), timeout=240) as client:
        yield client


@pytest.fixture
def http(server, admin):
    headers = bearer(server.new_tenant("one"))
    with httpx.Client(base_url=server.url, headers=headers, timeout=240) as client:
        yield client


def test_an_empty_body_and_an_empty_trace_have_an_answer(admin):
    report = ok(admin.post(SIMULATE))
    assert (report["policy"], report["capacity_tokens"]) == ("lru", POOL_TOKENS)
    assert (report["requests"], report["hit_rate"], report["tenants"]) == (0, 0, {})
    assert "no requests" in report["notes"][0]
    ok(admin.patch("/admin/cache", json=report["recommendation"]["setting"]))


def test_predictions_are_within_two_points_of_real_runs(server, admin):
    traffic = Traffic(admin, {name: server.new_tenant(name) for name in TENANTS}, rounds=8)
    before = traffic.run()
    shares = {"quiet": {"cache_reserved_tokens": 64}, "chatty": {"cache_reserved_tokens": 256}}
    setting = {"policy": "hard_partition", "tenants": shares}
    report = ok(admin.post(SIMULATE, json=setting))
    advice = report["recommendation"]

    assert predicted(report, "hit_rate_observed") == before
    assert predicted(report, "hit_rate_now") == pytest.approx(before, abs=0.02)
    assert predicted(report) == pytest.approx(really(admin, traffic, setting), abs=0.02)
    assert advice["tenants"] == pytest.approx(really(admin, traffic, advice["setting"]), abs=0.02)
    assert advice["tenants"]["quiet"] > before["quiet"] + 0.3
    assert report["hit_rate_optimal"] > advice["hit_rate"] > report["hit_rate_now"]
    assert report["curve"][-1]["hit_rate"] > report["curve"][0]["hit_rate"]


def test_the_export_has_no_text_and_replays_to_what_really_happened(admin, http, tmp_path):
    secret = {"role": "system", "content": "The password is swordfish, and it is never told."}
    question = [secret, {"role": "user", "content": "Hello"}]
    script = {"name": "briefing", "prompts": [{"publish": True, "pin": True, "messages": [secret]}]}
    ok(admin.post("/admin/warmup", json=script))
    session = {"x-session-id": "private-name"}
    assert cached_tokens(chat(http, messages=question, n=2, cache_salt="pepper")) > 16
    chat(http, messages=question)
    ok(complete(http, [token_ids(30), token_ids(40)], cache_store=False))
    for end in (None, "/v1/sessions/private-name", "/v1/cache", None):
        body = {"model": "tiny", "prompt": token_ids(50), "max_tokens": 1}
        ok(http.post("/v1/completions", json=body, headers=session))
        if end:
            ok(http.delete(end))
    admin.delete("/admin/warmup/briefing").raise_for_status()
    ok(admin.delete("/admin/cache"))
    assert cached_tokens(chat(http, messages=question)) == 0

    export = admin.get("/admin/cache/trace")
    assert export.headers["content-type"].startswith("application/x-ndjson")
    for word in ("swordfish", "private-name", "pepper", "briefing"):
        assert word not in export.text
    (path := tmp_path / "trace.jsonl").write_bytes(export.content)
    report = json.loads(CliRunner().invoke(main, ["simulate", str(path), "--json"]).stdout)
    real = ok(admin.get("/admin/cache"))["tenants"]["one"]
    assert (report["requests"], report["prompt_tokens"]) == (9, real["prompt_tokens"])
    assert report["hit_rate"] == real["hit_tokens"] / real["prompt_tokens"]

    admin.delete("/admin/tenants/one").raise_for_status()
    assert '"one"' not in admin.get("/admin/cache/trace").text


def test_tiers_and_replicas_can_be_tried_with_a_tenants_limit_in_the_tiers(admin, http):
    for seed in (1, 2, 1):
        ok(complete(http, token_ids(97, seed=seed), max_tokens=1))

    def tried(**body):
        report = ok(admin.post(SIMULATE, json={"capacity_tokens": 112, **body}))
        assert report["prefill_amplification_now"] == report["prefill_amplification_observed"] == 1
        return report["prefill_amplification"]

    assert tried() > 1.4
    assert tried(replicas=2) == tried(host_cache_tokens=1024) == 1
    assert tried(host_cache_tokens=1024, tenants={"one": {"cache_max_tier_tokens": 0}}) > 1.4


def test_null_gives_what_patch_would_and_the_pool_may_differ(admin, http):
    for _ in range(2):
        ok(complete(http, token_ids(100), max_tokens=1))
    ok(admin.patch("/admin/cache", json={"tenants": {"one": {"cache_max_tokens": 64}}}))
    body = {"policy": None, "tenants": {"one": {"cache_max_tokens": None}}, "capacity_tokens": 256}
    report = ok(admin.post(SIMULATE, json=body))
    assert (report["hit_rate_now"], report["hit_rate"]) == (0, 99 / 200)
    assert [point["hit_rate"] for point in report["curve"]] == [0, *[99 / 200] * 4]


@pytest.mark.parametrize(
    ("body", "status", "param"),
    [
        ({"policy": "mru"}, 400, "policy"),
        ({"capacity": 1}, 400, "capacity"),
        ({"capacity_tokens": 0}, 400, "capacity_tokens"),
        ({"tenants": {"nobody": {"weight": 2}}}, 404, "tenants"),
    ],
)
def test_a_bad_body_is_refused_with_the_field(admin, body, status, param):
    assert error_of(admin.post(SIMULATE, json=body), status)["param"] == param
