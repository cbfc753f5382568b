import itertools
import json
import socket
import subprocess
import sys
from collections import Counter

import httpx
import pytest
from click.testing import CliRunner

from kvgrove.bench.cli import bench
from tests.api.calls import bearer
from tests.bench.scripted_server import scripted_server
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
        result = run(*targets, "--repeats", 2, "--json")
    report = json.loads(result.stdout)
    assert sorted(map(str, a.chats())) == sorted(map(str, b.chats()))
    assert len(set(first_lines(a))) == 1 + 2 * (3 + 2 + 1 + 1)
    lines = [(url, body["messages"][0]["content"]) for url, _, _, body in seen if body]
    first_to_see = {line: url for url, line in reversed(lines)}
    leaders = [first_to_see[line] for _, line in lines]
    assert [url for url, _ in itertools.groupby(leaders)] == [a.url, b.url]
    for _, body in a.chats():
        assert (body["model"], body["temperature"], body["ignore_eos"]) == ("listed-model", 0, True)

    assert list(report["scenarios"]) == ["agents", "cold-128", "cold-1000", "fanout", "repeat"]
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
def kvgrove(tiny_model, tmp_path_factory):
    with serve(tiny_model, tmp_path_factory.mktemp("bench")) as server:
        yield server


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


def test_intake_never_shows_the_admin_key_to_another_kind_of_server(run):
    with scripted_server() as server:
        targets = ["--target", f"a={server.url}", "--target", f"b={server.url}"]
        assert "not kvgrove" in run("intake", *targets, "--admin-key", "root").stderr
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
