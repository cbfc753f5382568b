import os
import subprocess
import sys
from importlib.metadata import version

import pytest
from click.testing import CliRunner

from kvgrove.cli.main import main
from kvgrove.settings import DEFAULT_MODEL, Settings


@pytest.fixture
def invoke(monkeypatch):
    """Runs the command up to the point where it would serve, and keeps its settings."""
    for name in [name for name in os.environ if name.startswith("KVGROVE_")]:
        monkeypatch.delenv(name)

    def run(line, **env):
        started = []
        monkeypatch.setattr(
            "kvgrove.server.process.run", lambda settings, key: started.append(settings)
        )
        result = CliRunner().invoke(main, line, env=env, catch_exceptions=False)
        result.settings = started[0] if started else None
        return result

    return run


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {"model": DEFAULT_MODEL}),
        ("my_model", {"model": "my_model"}),
        ("--model m --port 0", {"model": "m", "port": 0}),
        ("m --max_model_len=8K", {"model": "m", "max_model_len": 8192}),
        ("--max-model-len -1", {}),
        ("--no-enable-prefix-caching", {"enable_prefix_caching": False}),
        ("--served-model-name a b_c --port 1", {"served_model_name": ("a", "b_c"), "port": 1}),
        ("--served_model_name a 'gpt-*'", {"served_model_name": ("a", "gpt-*")}),
        ("--served-model-name a --served-model-name=b", {"served_model_name": ("a", "b")}),
        ("--served-model-name=a m", {"model": "m", "served_model_name": ("a",)}),
        ("m --served-model-name a o/b", {"model": "m", "served_model_name": ("a", "o/b")}),
    ],
)
def test_flags_mean_what_they_do_in_vllm(invoke, line, expected):
    assert invoke(f"serve {line}").settings == Settings(**expected)


def test_only_flags_that_were_given_beat_the_other_sources(invoke, tmp_path):
    file = tmp_path / "site.toml"
    file.write_text("enable_prefix_caching = false\nenable_chunked_prefill = false\nport = 1")
    result = invoke(f"serve --config {file} --enable-chunked-prefill", KVGROVE_MODEL="m")
    assert result.settings == Settings(model="m", port=1, enable_prefix_caching=False)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a --model b", "Two models were given: a and b"),
        ("--served-model-name chat org/model", "Give the model first"),
        ("--port 70000", "--port is not valid: 70000 is not in the range 0<=x<=65535"),
        ("--max-model-length 5", "--max-model-len"),
        ("--config absent.toml", "Cannot read absent.toml"),
    ],
)
def test_a_mistake_is_explained_and_nothing_starts(invoke, line, message):
    result = invoke(f"serve {line}")
    assert result.exit_code != 0
    assert result.settings is None
    assert message in result.stderr


def test_an_unknown_flag_gets_the_nearest_one_and_the_page_on_vllm(invoke):
    result = invoke("serve --max-num-queued-reqs 5")
    assert (result.exit_code, result.settings) == (2, None)
    assert "--max-queued-requests" in result.output
    assert "docs/reference/vllm.md" in result.output


def test_a_misspelt_variable_is_pointed_out(invoke):
    assert "Did you mean KVGROVE_PORT?" in invoke("serve", KVGROVE_PROT="1").stderr


def test_bench_is_mounted(invoke):
    assert "bench" in invoke("--help").stdout
    assert "kvgrove bench [OPTIONS]" in invoke("bench --help").stdout


@pytest.mark.parametrize(
    ("line", "shown"),
    [("--help", "serve"), ("--version", version("kvgrove")), ("serve --help", "--kv-cache-tokens")],
)
def test_help_imports_nothing_slow_and_nothing_from_the_current_folder(tmp_path, line, shown):
    (tmp_path / "click.py").write_text("raise SystemExit('the wrong click')")
    command = [sys.executable, "-X", "importtime", "-m", "kvgrove", *line.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {row.rpartition("|")[2].strip() for row in result.stderr.splitlines()}
    assert shown in result.stdout
    assert "kvgrove.cli.main" in imported
    assert not imported & {"torch", "litestar", "sqlalchemy", "huggingface_hub", "httpx", "rich"}
