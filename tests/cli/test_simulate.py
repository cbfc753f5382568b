import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from kvgrove.cli.main import main
from kvgrove.simulation.traces.files import trace_lines
from kvgrove_radix.rules import Rules
from tests.simulation.traces import neighbours, token_trace

ROWS = [
    {"timestamp": 0, "input_length": 1000, "output_length": 5, "hash_ids": [2**70, 1]},
    {"timestamp": 9, "input_length": 1024, "output_length": 5, "hash_ids": [2, 3]},
    {"timestamp": 4, "input_length": 1000, "output_length": 5, "hash_ids": [2**70, 1]},
]
MOONCAKE = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
EXPORT = b"".join(trace_lines(token_trace(*neighbours(), capacity_tokens=128, rules=Rules("lru"))))
HEADER = b'{"format": "kvgrove-trace", "version": 1, "page_tokens": 4, "capacity_tokens": 64}\n'
POOL = ("--capacity-tokens", "1536")


@pytest.fixture
def simulate(tmp_path):
    def run(data, *options):
        (path := tmp_path / "trace.jsonl").write_bytes(data)
        return CliRunner().invoke(main, ["simulate", str(path), *options], catch_exceptions=False)

    return run


def parsed(result):
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize(("policy", "hit_tokens"), [("lru", 512), ("optimal", 1000)])
def test_the_hit_rate_is_the_share_of_prompt_tokens_found(simulate, policy, hit_tokens):
    result = parsed(simulate(MOONCAKE, *POOL, "--policy", policy, "--json"))
    assert (result["policy"], result["hit_rate"]) == (policy, hit_tokens / 3024)


def test_a_file_as_windows_saves_it_reads_the_same(simulate):
    saved = b"\xef\xbb\xbf\r\n" + MOONCAKE.replace(b"\n", b"\r\n\r\n").rstrip()
    assert parsed(simulate(saved, *POOL, "--json")) == parsed(simulate(MOONCAKE, *POOL, "--json"))


def test_the_block_size_is_an_option(simulate):
    rows = b'{"input_length": 40, "hash_ids": [1, 2, 3]}\n' * 2
    assert parsed(simulate(rows, *POOL, "--block-size", "16", "--json"))["hit_rate"] == 0.5
    assert "line 1: 3 hash ids do not make an input_length of 40" in simulate(rows, *POOL).output


def test_an_export_brings_its_pool_and_rules(simulate):
    reserve = ["--policy", "elastic", "--set", "quiet.cache_reserved_tokens=40"]
    result = parsed(simulate(EXPORT, *reserve, "--set", "*.cache_max_tokens=unlimited", "--json"))
    quiet = result["tenants"]["quiet"]
    assert (result["capacity_tokens"], quiet["hit_rate_now"]) == (128, 0)
    assert quiet["hit_rate"] == 160 / 198


@pytest.mark.parametrize("memory", ["--host-cache-tokens", "--disk-cache-tokens"])
def test_a_tier_can_be_tried(simulate, memory):
    quiet = parsed(simulate(EXPORT, memory, "4096", "--json"))["tenants"]["quiet"]
    assert (quiet["hit_rate_now"], quiet["hit_rate"]) == (0, 160 / 198)


def test_more_replicas_can_be_tried(simulate):
    result = parsed(simulate(EXPORT, "--replicas", "4", "--json"))
    assert (result["replicas"], result["prefill_amplification"]) == (4, 1)
    assert result["prefill_amplification_now"] > 1


def test_a_recommendation_can_be_given_back_as_a_setting(simulate, tmp_path):
    advice = parsed(simulate(EXPORT, "--recommend", "--json"))["recommendation"]
    (path := tmp_path / "setting.json").write_text(json.dumps(advice["setting"]), "utf-8-sig")
    result = parsed(simulate(EXPORT, "--setting", str(path), "--json"))
    assert result["hit_rate"] == advice["hit_rate"] > result["hit_rate_now"]


def test_the_table_has_each_tenant_the_curve_and_the_advice(simulate):
    output = simulate(EXPORT, "--ceiling", "--curve", "--recommend").output
    rows = [line.split() for line in output.splitlines()]
    assert ["quiet", "6", "198", "0.00%", "0.00%", "0.00%", "80.81%", "5.21"] in rows
    assert ["512", "9.23%", "1.00"] in rows
    assert "Recommended, for PATCH /admin/cache: {" in output


def test_a_files_words_cannot_act_on_the_terminal(simulate):
    output = simulate(b'{"hash_ids": [1], "tenant": "a\\u001b[2J\\nb"}', *POOL).output
    assert '"a\\u001b[2J\\nb"' in output


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"\n", "the file is empty"),
        (MOONCAKE + b"\n{", "line 5: Input data was truncated"),
        (MOONCAKE + b'{"input_length": 5}', "line 4: Object missing required field `hash_ids`"),
        (b'{"hash_ids": [1.5]}', "line 1: Expected `int | str`, got `float` - at `$.hash_ids[0]`"),
        (b'{"hash_ids": [], "input_length": -1}', "line 1: Expected `int` >= 0"),
        (b"[1, 2]", "line 1: Expected `object`, got `array`"),
        (b'{"hash_ids": ["\xff"]}', "line 1: "),
        (b'{"x": ' + b"[" * 100_000, "line 1: "),
        (MOONCAKE.decode().encode("utf-16"), "save it as UTF-8"),
        (b"x" * (2**24 + 1), "line 1 is longer than 16,777,216 bytes"),
        (HEADER.replace(b": 1,", b": 2,"), "has version 2, and this release reads version 1"),
        (HEADER.replace(b"}", b', "setting": {"policy": "mru"}}'), "line 1: Invalid enum value"),
        (HEADER.replace(b"}", b', "server": {"replicas": 0}}'), "at `$.server.replicas`"),
        (HEADER + b'{"type": "block", "id": 0, "hashes": "AAAA"}', "line 2: `hashes` must have"),
        (
            HEADER + b'{"type": "request", "tenant": "a", "prompt_tokens": 1, "blocks": [7]}',
            "line 2: no earlier line has block 7",
        ),
        (
            HEADER + b'{"type": "request", "tenant": "a", "prompt_tokens": 1, "blocks": []}',
            "line 2: `uncomputed_tokens` (0), `prompt_tokens` (1) and the tokens in `blocks` (0)",
        ),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value[:30],
)
def test_a_bad_file_is_refused_with_the_line_and_the_cause(simulate, data, words):
    result = simulate(data, *POOL)
    assert result.exit_code == 1
    assert "trace.jsonl" in result.output
    assert words in result.output


@pytest.mark.parametrize(
    ("data", "options", "words"),
    [
        (MOONCAKE, [], "give --capacity-tokens"),
        (EXPORT, ["--block-size", "512"], "This trace has pages of 4 tokens"),
        (EXPORT, ["--set", "quite.weight=2"], 'no tenant named "quite". The nearest is "quiet"'),
        (EXPORT, ["--set", "quiet.wieght=2"], "The fields are weight, "),
        (EXPORT, ["--set", "quiet.weight=0"], "Expected `float` >= 0.001"),
        (EXPORT, ["--set", "quiet.weight=two"], "Expected a number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_option_is_refused_with_the_cause(simulate, data, options, words):
    result = simulate(data, *options)
    assert result.exit_code == 2
    assert words in result.output


def test_it_reads_standard_input_and_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "kvgrove", "simulate", "-", *POOL]
    done = subprocess.run([*command, "--json"], input=MOONCAKE, capture_output=True, check=True)
    assert json.loads(done.stdout)["requests"] == 3
    modules = {line.rpartition(b"|")[2].strip() for line in done.stderr.splitlines()}
    assert b"click" in modules
    assert b"torch" not in modules
