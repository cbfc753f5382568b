import itertools
import json
import socket
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import httpx
import pytest
from click.testing import CliRunner

from benchmarks.simulators.disaggregation import Mix
from kvgrove.bench import fair
from kvgrove.bench.cli import bench
from kvgrove.bench.workloads import WORKLOADS
from tests.api.calls import bearer
from tests.bench.scripted_server import scripted_server
from tests.kernels.backends import needs_triton
from tests.serving import serve


@pytest.fixture
def run(tiny_model):
    def invoke(*flags):
        flags = ["--quick", "--tokenizer", tiny_model, *flags]
        return CliRunner().invoke(bench, list(map(str, flags)), catch_exceptions=False)

    return invoke


def first_lines(server):
    return [body["messages"][0]["content"].splitlines()[0] for _, body in server.chats()]


def test_targets_alternate_and_see_the_same_fresh_prompts(run):
    seen = []
    with scripted_server(seen=seen) as a, scripted_server(seen=seen) as b:
        targets = ["--target", f"[/a]={a.url}", "--target", f"b={b.url}/v1/"]
        workloads = [name for name in WORKLOADS if name not in ("copy", "prose")]
        result = run(*workloads, *targets, "--repeats", 2, "--json")
    report = json.loads(result.stdout)
    assert sorted(map(str, a.chats())) == sorted(map(str, b.chats()))
    assert len(set(first_lines(a))) == 1 + 2 * (3 + 1 + 2 + 1 + 1 + 7)
    lines = [(url, body["messages"][0]["content"]) for url, _, _, body in seen if body]
    first_to_see = {line: url for url, line in reversed(lines)}
    leaders = [first_to_see[line] for _, line in lines]
    assert [url for url, _ in itertools.groupby(leaders)] == [a.url, b.url]
    for _, body in a.chats():
        assert (body["model"], body["temperature"], body["ignore_eos"]) == ("listed-model", 0, True)

    assert list(report["scenarios"]) == [
        "agents",
        "chat",
        "cold-128",
        "cold-1000",
        "fanout",
        "repeat",
        "stall",
    ]
    fanout = report["scenarios"]["fanout"]
    counts = [fanout["figures"]["b"][f"{kind}_tokens"] for kind in ("cached", "computed", "output")]
    assert counts == [8 * 30, 8 * 70, 8 * 32]
    assert fanout["ratios"]["output_tokens_per_second"]["peer"] == "b"
    assert "[/a] / best other" in result.stderr
    assert f"Client CPU: {report['cpu']}" in result.stderr


@pytest.mark.parametrize(("flags", "distinct"), [([], 6), (["--seed", 7], 3)])
def test_only_a_seed_repeats_an_earlier_runs_prompts(run, flags, distinct):
    with scripted_server() as server:
        for _ in range(2):
            assert "prefill tokens per second" in run("cold", "--url", server.url, *flags).stdout
    assert len(set(first_lines(server))) == distinct


def test_each_tenant_has_its_key_and_peers_never_see_the_admins(run):
    keys = ["--api-key", "a", "--api-key", "b", "--api-key", "c\r\n", "--admin-key", "root"]
    with scripted_server() as server:
        assert run("agents", "--url", server.url, *keys).exit_code == 0
    owners = {(key, body["messages"][0]["content"]) for key, body in server.chats()[1:]}
    assert sorted(key for key, _ in owners) == ["a", "b", "c"]
    assert "root" not in {key for _, _, key, _ in server.seen}


def test_a_refused_key_is_explained(run):
    with scripted_server(key="right") as server:
        result = run("--url", server.url, "--api-key", "wrong")
    assert result.exit_code == 1
    assert all(part in result.stderr for part in ("HTTP 401", "Unknown key", "--api-key"))


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--url {url}", "server at {url} did not answer"),
        ("--url {url} --data {tmp}", "airline_wiki.md"),
        ("--url {url} --data {tmp}/absent", "does not exist"),
        ("--url {url} --tokenizer {tmp}", "no tokenizer.json"),
        ("--url {url} --tokenizer {tmp}/absent", "is not a folder"),
        ("--url {url} --api-key é", "--api-key"),
        ("--url {url} --target a={url}", "not both"),
        ("--url {url}x", "not a URL"),
        ("intake --url {url} --admin-key k", "two kvgrove servers"),
        ("intake --target a={url} --target b={url}", "--admin-key"),
        ("intake cold --target a={url} --target b={url} --admin-key k", "runs alone"),
        ("neighbour --url {url}", "--admin-key"),
        ("dedup --target a={url} --target b={url} --admin-key k", "one kvgrove server"),
        ("mixed --url {url}", "--admin-key"),
        ("fair --target a={url} --target b={url} --admin-key k", "one kvgrove server"),
        ("tree chat", "runs alone"),
        ("chat --url {url} --questions {tmp}", "is a directory"),
        ("--url nowhere", "not a URL"),
        ("--target {url}", "NAME=URL"),
        ("--target a={url} --target a={url}", "named 'a'"),
    ],
)
def test_bad_input_is_explained(run, tmp_path, flags, reason):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        places = {"url": f"http://127.0.0.1:{deaf.getsockname()[1]}", "tmp": tmp_path}
        result = run(*(flag.format(**places) for flag in flags.split()))
    assert result.exit_code != 0
    assert reason.format(**places) in result.stderr


def test_the_client_does_not_import_torch():
    code = "import sys, kvgrove.bench.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.fixture(scope="module")
def shared_server(tiny_model, tmp_path_factory):
    with serve(tiny_model, tmp_path_factory.mktemp("bench"), "--kv-cache-tokens", 8192) as server:
        yield server


@pytest.fixture
def kvgrove(shared_server):
    """Workloads leave tenants behind, which would keep their fair shares of the pool."""
    shared_server.restore()
    return shared_server


def test_intake_uses_every_key_and_gives_neither_side_a_cache_hit(run, kvgrove):
    def requests_by_tenant():
        reply = httpx.get(
            f"{kvgrove.url}/admin/usage?group_by=tenant&start=2000-01-01",
            headers=bearer(kvgrove.admin_key),
        )
        return Counter({row["tenant_name"]: row["requests"] for row in reply.json()["data"]})

    before = requests_by_tenant()
    targets = ["--target", f"many={kvgrove.url}", "--target", f"one={kvgrove.url}"]
    result = run("intake", *targets, "--tenants", 30, "--admin-key", kvgrove.admin_key, "--json")
    assert result.exit_code == 0, result.stderr
    one, *many = [count for _, count in (requests_by_tenant() - before).most_common()]
    assert (one, sum(many), len(many)) == (30 + 50, 30 + 50, 30)
    summary = json.loads(result.stdout)["scenarios"]["intake"]
    many, one = summary["figures"].values()
    assert many["cached_tokens"] == one["cached_tokens"] == 0
    ratio = many["median_request_ms"] / one["median_request_ms"]
    assert summary["ratios"]["median_request_ms"] == {"ratio": ratio, "peer": "one"}


@pytest.mark.parametrize(("workload", "names"), [("intake", "ab"), ("neighbour", "a")])
def test_the_admin_key_is_never_shown_to_another_kind_of_server(run, workload, names):
    with scripted_server() as server:
        targets = [f"--target={name}={server.url}" for name in names]
        assert "not kvgrove" in run(workload, *targets, "--admin-key", "root").stderr
    assert {key for _, _, key, _ in server.seen} == {""}


def test_kvgrove_serves_the_shared_prefixes_from_its_cache(run, kvgrove):
    refused = run("--url", kvgrove.url, "--admin-key", "wrong")
    result = run("--url", kvgrove.url, "--admin-key", kvgrove.admin_key, "--json")
    assert "Check --admin-key" in refused.stderr
    assert result.exit_code == 0, result.stderr
    scenarios = json.loads(result.stdout)["scenarios"]
    figures = {name: summary["figures"]["server"] for name, summary in scenarios.items()}
    assert figures["agents"]["requests"] == 12
    assert 3000 <= figures["agents"]["computed_tokens"] < 4500
    assert 990 <= figures["cold-1000"]["computed_tokens"] < 1050
    assert figures["fanout"]["cached_tokens"] >= 8000
    repeat = figures["repeat"]
    assert repeat["cached_tokens"] >= repeat["prompt_tokens"] / 2 - 1 >= 490
    assert repeat["computed_tokens"] >= 490
    ratio = repeat["repeated_ttft_ms"] / repeat["uncached_ttft_ms"]
    assert repeat["repeated_to_uncached_ttft"] == pytest.approx(ratio)


def figures_of(result):
    assert result.exit_code == 0, result.stderr
    return {name: each["figures"] for name, each in json.loads(result.stdout)["scenarios"].items()}


def test_neighbour_tells_the_policies_apart_and_leaves_the_server_as_it_was(run, kvgrove):
    with httpx.Client(
        base_url=kvgrove.url, headers=bearer(kvgrove.admin_key), timeout=120
    ) as admin:
        before = admin.get("/admin/cache").json()
        flags = ["--url", kvgrove.url, "--admin-key", kvgrove.admin_key, "--weight", 8, "--json"]
        figures = figures_of(run("neighbour", *flags))
        after = admin.get("/admin/cache").json()
    rates = {setting: each["hit_rate"] for setting, each in figures["neighbour"].items()}
    assert rates.pop("lru") == 0
    assert set(rates) == {"weighted_lru 8", "hard_partition", "adaptive", "elastic"}
    assert min(rates.values()) > 0.99
    assert figures["neighbour-absent"]["elastic"]["busy_share_of_pool"] > 0.99
    for field in ("policy", "sources"):
        assert after[field] == before[field]
    assert after["tenants"].keys() == before["tenants"].keys()


def test_dedup_blends_what_exact_computes(run, kvgrove):
    flags = ["--url", kvgrove.url, "--admin-key", kvgrove.admin_key, "--json"]
    figures = figures_of(
        run("dedup", *flags, "--recompute-fraction=0.1", "--recompute-fraction=0.5")
    )
    exact, little, much = figures["dedup-repeated"].values()
    assert exact["requests"] == 2 < figures["dedup-all"]["exact"]["requests"]
    assert exact["blended_tokens"] == 0 < much["blended_tokens"] < little["blended_tokens"]
    assert little["blended_tokens"] > 500  # of both responses


def test_mixed_gives_every_contestant_the_same_uncached_requests(run, kvgrove):
    targets = ["--target", f"a={kvgrove.url}", "--target", f"b={kvgrove.url}"]
    figures = figures_of(run("mixed", *targets, "--admin-key", kvgrove.admin_key, "--json"))
    capacity = figures["mixed-capacity"]["a"]
    assert list(figures["mixed"]) == ["a", "b", "fixed batches"]
    for name, each in figures["mixed"].items():
        assert each["prompt_tokens"] == capacity["prompt_tokens"]
        assert each["cached_tokens"] < 0.1 * each["prompt_tokens"]
        assert each["arrivals_a_second"] == pytest.approx(0.9 * capacity["turns_per_second"])
        short, long = (figures[f"mixed-{kind}"][name] for kind in ("short", "long"))
        assert (short["requests"], long["requests"]) == (12, 3)
        inside = "requests_inside_goal"
        assert each[inside] == short[inside] + long[inside]


def test_fair_counts_the_tokens_that_were_computed(run, kvgrove, monkeypatch):
    monkeypatch.setattr(fair, "_BUSY", [replace(each, open_requests=2) for each in fair._BUSY])
    monkeypatch.setattr(fair, "_PAUSES", (0, 0))
    flags = ["--url", kvgrove.url, "--admin-key", kvgrove.admin_key, "--json"]
    figures = figures_of(run("fair", *flags))
    alone, flooded = figures["fair-light"].values()
    assert flooded["ttft_bound_ms"] == pytest.approx(alone["ttft_p95_ms"] + 2 * 250)
    heavy = figures["fair-shares"]["weight 3"]
    tokens = heavy["computed_tokens"] + heavy["output_tokens"]
    assert heavy["total_tokens_per_second"] == pytest.approx(tokens / heavy["seconds"])
    assert heavy["cached_tokens"] > 0


@needs_triton
def test_step_reports_the_hosts_time_for_each_size(run, monkeypatch):
    monkeypatch.setattr("benchmarks.simulators.step._QUICK_SEQUENCES", (2, 8))
    monkeypatch.setattr("benchmarks.simulators.step._VARIED_SEQUENCES", 2)
    monkeypatch.setattr("benchmarks.simulators.step._LONG_TOKENS", 8192)
    figures = json.loads(run("step", "--json").stdout)["scenarios"]["step"]["figures"]
    varied = [f"2 sequences, {each}" for each in ("one long", "all long", "penalties")]
    assert list(figures) == ["2 sequences", *varied, "8 sequences"]
    assert figures["8 sequences"]["sequence_us"] == pytest.approx(
        figures["8 sequences"]["step_ms"] * 1000 / 8
    )


def test_drafts_sets_earlier_replies_against_the_context_alone(run):
    figures = figures_of(run("drafts", "--json"))
    both, context = figures["drafts-agents-free"].values()
    assert both["decoded_tokens"] == context["decoded_tokens"] > both["accepted_tokens"]
    assert both["accepted_tokens"] > context["accepted_tokens"] > 0
    crowded, _ = figures["drafts-agents-8"].values()
    assert crowded["rejected_tokens"] < both["rejected_tokens"]


def test_tree_sets_a_large_pool_against_a_small_one(run, monkeypatch):
    monkeypatch.setattr("benchmarks.simulators.tree.POLICIES", ["lru"])
    monkeypatch.setattr("benchmarks.simulators.tree._ROUNDS", 1)
    summary = json.loads(run("tree", "--json").stdout)["scenarios"]["tree-lru"]
    large, small = (summary["figures"][f"{size} leaves"] for size in ("10,000", "100"))
    for step in ("match_us", "evict_us", "insert_us"):
        assert summary["ratios"][step]["ratio"] == large[step] / small[step]


def test_fleet_sets_the_router_against_round_robin_and_one_pool(run, monkeypatch):
    long_prompts = Mix(20.0, 1.0, (3000, 4000))
    monkeypatch.setattr("benchmarks.simulators.fleet._QUICK_FLEET", (4, 60))
    monkeypatch.setattr("benchmarks.simulators.disaggregation._QUICK_SECONDS", 0.3)
    monkeypatch.setattr("benchmarks.simulators.disaggregation._MIXES", {"long": long_prompts})
    scenarios = json.loads(run("fleet", "--seed", "1", "--json").stdout)["scenarios"]
    summary = scenarios["fleet-elastic"]
    routed, in_turn, one = (
        summary["figures"][name] for name in ("cache_aware", "round_robin", "one pool")
    )
    assert routed["prompt_tokens"] == in_turn["prompt_tokens"] == one["prompt_tokens"]
    assert min(one["hit_rate"], routed["hit_rate"]) > in_turn["hit_rate"] + 0.1
    assert in_turn["most_to_mean_requests"] < 1.02
    assert routed["hashing_us"] != 0 == one["routing_us"]

    together, split = (
        scenarios["prefill-long"]["figures"][n] for n in ("together", "one prefills")
    )
    assert together["requests"] == split["requests"]
    assert together["moved_tokens"] == 0 < split["moved_tokens"] < split["computed_prompt_tokens"]


@pytest.mark.parametrize("name", ["tree", "step", "drafts", "fleet"])
def test_outside_a_checkout_a_simulator_asks_for_the_repository(run, monkeypatch, tmp_path, name):
    monkeypatch.setattr("kvgrove.bench.cli._CHECKOUT", tmp_path)
    result = run(name)
    assert result.exit_code == 1
    assert f"`kvgrove bench {name}` needs kvgrove's repository" in result.stderr
