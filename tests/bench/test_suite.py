import shlex
import sys
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from benchmarks.suite.__main__ import suite
from benchmarks.suite.contestants import FLAGS, INT4, INT4_INT8_KV, INT8, OURS, Peer, read_peers
from benchmarks.suite.page import BEGIN, END, read_page, targets_table, write_page
from benchmarks.suite.result import Entrant, Measurement
from benchmarks.suite.rows import ROWS
from benchmarks.suite.servers import Servers
from kvgrove.bench.errors import BenchError
from kvgrove.cli.main import serve
from tests.bench.scripted_server import COMMAND

PEERS = {
    "a|b": Entrant("", False),
    "slow": Entrant("", False),
    "q8": Entrant("", True),
    "q4": Entrant("", False, int4=True),
}


def measured(scenario, figures, peers=PEERS):
    return Measurement(
        day="",
        cpu="",
        cores=2,
        model="",
        data="",
        quick=False,
        seed=0,
        repeats=1,
        peers=peers,
        busy_while_idle=[],
        figures={scenario: figures},
        each_repeat={},
    )


def verdicts(scenario, figures, peers=PEERS):
    """Against, ratio, target and result, for each of the scenario's aims."""
    lines = targets_table({"row": measured(scenario, figures, peers)}).splitlines()
    return [line[:-2].split(" | ")[4:] for line in lines if f"`{scenario}`" in line]


def test_each_figure_is_set_against_the_best_peer_of_its_kind():
    rates = {OURS: (90, 10), INT8: (150, 20), "a|b": (50, 5), "slow": (10, 11), "q8": (60, 25)}
    rates |= {INT4: (160, 45), "q4": (70, 30)}
    names = ("prefill_tokens_per_second", "decode_tokens_per_second")
    figures = {name: dict(zip(names, values, strict=True)) for name, values in rates.items()}
    assert verdicts("cold-512", figures) == [
        [r"50 (a\|b)", "**1.80**", "≥ 1.2", "met"],
        ["11 (slow)", "**0.91**", "≥ 1", "**missed**"],
        ["60 (q8)", "**2.50**", "≥ 2.5", "met"],
        ["25 (q8)", "**0.80**", "≥ 1", "**missed**"],
        ["30 (q4)", "**1.50**", "≥ 1.4", "met"],
    ]


def test_the_best_latency_is_the_lowest_and_nothing_unmeasured_is_met():
    figures = {name: {"ttft_p50_ms": ms} for name, ms in [(OURS, 8), ("a|b", 20), ("slow", 10)]}
    turns, *_, first_token = verdicts("agents", figures)
    assert turns[-1] == "not measured"
    assert first_token == ["10 (slow)", "**0.80**", "≤ 0.7", "**missed**"]
    assert verdicts("agents", figures, peers={})[-1][-1] == "no 16-bit peer"


@pytest.mark.parametrize(
    ("tokens", "result"), [(26, "**missed**"), (30, "met"), (34, "**missed**")]
)
def test_a_share_can_be_too_large(tokens, result):
    rates = {"weight 1": 10, "weight 3": tokens}
    figures = {name: {"total_tokens_per_second": rate} for name, rate in rates.items()}
    assert verdicts("fair-shares", figures)[0][-1] == result


def test_only_what_stands_between_the_markers_is_rewritten(tmp_path):
    page = tmp_path / "page.md"
    page.write_bytes(f"before\r\n{BEGIN}\r\nstale\r\n{END}\r\nafter".encode("utf-8-sig"))
    for seconds in (12.5, 3.25):
        write_page(page, {"start": measured("start", {OURS: {"start_seconds": seconds}})}, {})
    assert read_page(page) == ("before\n", "\nafter")
    assert [word in page.read_text() for word in ("stale", "12.5", "3.25")] == [False, False, True]
    assert read_page(Path(__file__).parents[2] / "docs/performance.md")[0]


def test_every_contestants_flags_exist():
    for flags in FLAGS.values():
        serve.make_context("serve", list(flags))


def test_a_peer_enters_only_its_rows(tmp_path):
    file = tmp_path / "peers.toml"
    file.write_bytes('["a.b"]\r\nurl = "http://x"\r\nrows = ["cold"]\r\n'.encode("utf-8-sig"))
    peers = read_peers(file, ["c=serve --port={port}"], ["cold"])
    assert ROWS["cold"].contestants("cold", peers) == [OURS, INT8, INT4, "a.b", "c"]
    assert ROWS["agents"].contestants("agents", peers) == [OURS, INT8, INT4, INT4_INT8_KV, "c"]
    assert ROWS["fair"].contestants("fair", peers) == [OURS]


@pytest.mark.parametrize(
    ("file", "text", "reason"),
    [
        ("peers.toml", "[a]", "either a url or a command"),
        ("peers.toml", "[a]\ncommand = 'serve'", "{port}"),
        ("peers.toml", "[a]\ncommand = 'serve \"{port}'", "quotation"),
        ("peers.toml", "[a]\nurl = 'nowhere'", "not a URL"),
        ("peers.toml", "[a]\nurl = 'http://x'\nrows = ['stall']", "not 'stall'"),
        ("peers.toml", "[a]\nuri = 'http://x'", "uri"),
        ("peers.toml", "[kvgrove]\nurl = 'http://x'", "taken"),
        ("peers.toml", "[a", "not valid TOML"),
        ("performance.md", "# Mine", "no place for the tables"),
        ("performance.json", "[]", "Move it away"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(tmp_path, file, text, reason):
    (tmp_path / "peers.toml").touch()
    (tmp_path / file).write_text(text)
    flags = ["--model", tmp_path, "--out", tmp_path, "--peers", tmp_path / "peers.toml"]
    result = CliRunner().invoke(suite, list(map(str, flags)), catch_exceptions=False)
    assert result.exit_code == 1
    assert reason in result.stderr
    assert (tmp_path / file).read_text() == text


def test_a_peer_is_started_and_stopped_with_its_children(tmp_path):
    peers = {"a": Peer(command=shlex.join(["sh", "-c", f"{COMMAND}; true"]))}
    servers = Servers(tmp_path, peers, tmp_path, print)
    try:
        server = servers.get("a")
        (child,) = psutil.Process(server.process.pid).children()
        server.target.prepare((), None, None)
    finally:
        servers.keep_only(())
    assert (server.target.model, server.admin_key) == ("listed-model", None)
    assert server.process.poll() is not None
    assert not is_alive(child)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_peer_that_dies_is_reported_with_its_last_words(tmp_path):
    command = shlex.join([sys.executable, "-c", "raise SystemExit('no such model')"])
    with pytest.raises(BenchError, match=r"a exited with 1.*\nno such model"):
        Servers(tmp_path, {"a": Peer(command=command)}, tmp_path, print).get("a")
