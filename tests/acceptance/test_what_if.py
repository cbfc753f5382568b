"""What-if against published figures, and against real runs under every policy."""

import json
import resource
import subprocess
import sys

import httpx
import pytest

from tests.api.calls import bearer, ok
from tests.api.mixed_traffic import FLAGS, TENANTS, Traffic, predicted, really
from tests.serving import serve

pytestmark = pytest.mark.acceptance

# By the pool's tokens, from a replay that shares no code with this one.
MOONCAKE = {
    1_024_000: {"lru": 0.0554, "optimal": 0.260},
    2_560_000: {"lru": 0.1140, "optimal": 0.348},
    5_120_000: {"lru": 0.2157, "optimal": 0.374},
    10_240_000: {"lru": 0.2935, "optimal": 0.374},
}
RESERVES = {"quiet": {"cache_reserved_tokens": 64}, "chatty": {"cache_reserved_tokens": 256}}
SETTINGS = [
    {"policy": "weighted_lru", "tenants": {"quiet": {"weight": 1.5}, "chatty": {"weight": 0.5}}},
    {"policy": "hard_partition", "tenants": RESERVES},
    {"policy": "elastic", "tenants": RESERVES},
    {"policy": "adaptive"},
    {"tenants": {"busy": {"cache_max_tokens": 512}, "chatty": {"max_sessions": 1}}},
]


@pytest.mark.parametrize("policy", ["lru", "optimal"])
@pytest.mark.parametrize("capacity", MOONCAKE)
def test_the_mooncake_trace_gives_the_known_hit_rates(shared_data, capacity, policy):
    path = shared_data / "mooncake" / "conversation_trace.jsonl"
    command = [sys.executable, "-m", "kvgrove", "simulate", path, "--json"]
    command += ["--capacity-tokens", str(capacity), "--policy", policy]
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    hit_rate = json.loads(subprocess.check_output(command))["hit_rate"]
    seconds = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before
    print(f"{policy} at {capacity:,}: {hit_rate:.2%} in {seconds:.1f} CPU seconds")
    assert hit_rate == pytest.approx(MOONCAKE[capacity][policy], abs=0.005)


@pytest.mark.timeout(1200)
def test_predictions_are_within_two_points_under_every_policy(tiny_model, tmp_path):
    with (
        serve(tiny_model, tmp_path, *FLAGS, "--eviction-policy", "lru") as server,
        httpx.Client(base_url=server.url, headers=bearer(server.admin_key), timeout=600) as admin,
    ):
        traffic = Traffic(admin, {name: server.new_tenant(name) for name in TENANTS}, rounds=30)
        print("recorded", traffic.run())
        reports = [ok(admin.post("/admin/cache/simulate", json=each)) for each in SETTINGS]
        advice = reports[0]["recommendation"]
        predictions = [*zip(SETTINGS, map(predicted, reports), strict=True)]
        for setting, rates in [*predictions, (advice["setting"], advice["tenants"])]:
            real = really(admin, traffic, setting)
            print(setting, {name: f"{rates[name]:.2%} / {real[name]:.2%}" for name in TENANTS})
            assert rates == pytest.approx(real, abs=0.02)
