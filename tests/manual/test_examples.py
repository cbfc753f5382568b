"""Each page's commands and snippets run, in order, against a real server."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import httpx
import pytest

from tests.api.calls import bearer
from tests.manual.pages import PAGES, ROOT, needs_only_the_server, runnable
from tests.manual.serving import serve_examples

VLLM_PAGE = ROOT / "docs/vllm.md"
# These start a second worker, or many commands.
SLOW = {"docs/replicas.md", "docs/tenants.md", "docs/warmup.md"}
# The server is running already. test_pages.py checks what `kvgrove serve` is given.
PRELUDE = f"""set -eu -o pipefail
curl() {{ command curl --silent --show-error --fail-with-body --noproxy '*' "$@"; }}
kvgrove() {{ [ "$1" = serve ] || {shlex.quote(sys.executable)} -m kvgrove "$@"; }}
"""


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    with serve_examples(tiny_model, tmp_path_factory.mktemp("manual")) as server:
        yield server


@pytest.fixture(scope="module")
def admin(server):
    with httpx.Client(base_url=server.url, headers=bearer(server.admin_key), timeout=120) as client:
        yield client


@pytest.fixture
def reader(page, server, admin, tmp_path):
    """The variables of someone who has followed the README, in a folder with the example files."""
    shutil.copytree(ROOT / "configs/warmup", tmp_path, dirs_exist_ok=True)
    makes_acme = any('"name": "acme"' in block.text for block in runnable(page))
    first_key = server.wait_for_log(r"Default tenant's key: +(\S+)\n")[1]
    key = first_key if makes_acme else server.new_tenant("acme")
    body = {"model": "local", "prompt": "Some traffic to report on", "max_tokens": 1}
    admin.post("/v1/completions", json=body, headers=bearer(key)).raise_for_status()
    yield {
        **{name: text for name, text in os.environ.items() if not name.startswith("KVGROVE_")},
        "KVGROVE_URL": server.url,
        "KVGROVE_ADMIN_KEY": server.admin_key,
        "KVGROVE_DATA_DIR": str(server.log_path.with_name("data")),
        "API_KEY": key,
    }
    admin.delete("/admin/tenants/acme").raise_for_status()


def run_shell(script, place, **options):
    done = subprocess.run(
        ["bash", "-c", PRELUDE + script], capture_output=True, text=True, **options
    )
    assert done.returncode == 0, f"{place}\n{done.stdout}{done.stderr}"
    return done.stdout


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.acceptance] if page in SLOW else [])
        for page in PAGES
        if any(block.language in ("sh", "python") for block in runnable(page))
    ],
)
def test_a_page_runs(page, server, admin, reader, tmp_path):
    names = {}
    for block in runnable(page):
        assert needs_only_the_server(block), block.place
        text = block.aimed_at(server.url, reader["API_KEY"])
        if block.language == "python":
            exec(compile(text, block.place, "exec"), names)
        elif block.language == "sh":
            if "$KEY_ID" in text:
                reader["KEY_ID"] = admin.get("/admin/tenants/acme/keys").json()["data"][0]["id"]
            run_shell(text, block.place, env=reader, cwd=tmp_path)
        elif file := re.match(r"# (\S+\.toml)\n", text):
            (tmp_path / file[1]).write_text(text)


def test_the_first_start_prints_a_call_that_works_and_the_console(server):
    assert "Hello." in run_shell(server.wait_for_log(r"\ncurl .*\n")[0], "the banner")
    assert f"{server.url}/console" in server.log()


def test_the_metrics_said_to_have_vllms_names_are_exported(admin):
    rows = re.findall(r"^\| (?:Gauges|Counters|Histograms) .*", VLLM_PAGE.read_text(), re.MULTILINE)
    exported = re.findall(r"# TYPE kvgrove_(\w+)", admin.get("/metrics").text)
    assert set() < set(re.findall(r"`(\w+)`", " ".join(rows))) <= set(exported)
