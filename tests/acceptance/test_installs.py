"""What is committed, installed each way into a fresh environment, serves from elsewhere."""

import os
import re
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import httpx
import pytest
from openai import OpenAI

from tests import serving
from tests.api.calls import bearer

pytestmark = pytest.mark.acceptance

CHECKOUT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", folder)
    # Of this environment it borrows torch alone, which is large. pip installs all the rest.
    (packages,) = folder.glob("lib/*/site-packages")
    torch = distribution("torch")
    for name in {file.parts[0] for file in torch.files} - {".."}:
        (packages / name).symlink_to(torch.locate_file(name))
    return folder / "bin/python"


def install_and_chat(python, source, model, tmp_path, monkeypatch, **env):
    """Returns the server's log."""
    monkeypatch.delenv("PYTHONPATH", raising=False)  # which could name a checkout
    run(python, "-m", "pip", "uninstall", "--yes", "kvgrove")
    install = [python, "-m", "pip", "install", "--no-compile", source]
    run(*install, env={**os.environ, **env}, cwd=tmp_path)
    monkeypatch.setattr(sys, "executable", str(python))
    with serving.serve(model, tmp_path) as server:
        client = OpenAI(base_url=f"{server.url}/v1", api_key=server.new_tenant())
        messages = [{"role": "user", "content": "Hello"}]
        reply = client.chat.completions.create(model=str(model), messages=messages, max_tokens=4)
        assert reply.usage.completion_tokens > 0
        check_console(server)
        check_migrations(python, tmp_path)
        return server.log()


def committed(folder):
    command = ["git", "ls-tree", "-r", "--name-only", f"HEAD:{folder}"]
    return subprocess.check_output(command, cwd=CHECKOUT, text=True).split()


def check_console(server):
    names = committed("platform/kvgrove/console")
    assert "index.html" in names
    with httpx.Client(base_url=server.url, timeout=serving.PATIENCE_SECONDS) as client:
        assert [name for name in names if client.get(f"/console/{name}").is_error] == []
        assert "<title>" in client.get("/console").text
        overview = client.get("/admin/overview", headers=bearer(server.admin_key)).json()
        assert overview["total"]["requests"] == 1


def check_migrations(python, tmp_path):
    """The server has made its database with every revision that is committed."""
    revisions = re.findall(r"\d{4}", " ".join(committed("migrations/kvgrove_migrations/versions")))
    command = [python.with_name("kvgrove"), "db", "current", "--data-dir", tmp_path / "data"]
    assert max(revisions) in subprocess.check_output(command, cwd=tmp_path, text=True)


@pytest.fixture
def clone(tmp_path):
    run("git", "clone", CHECKOUT, tmp_path / "clone")
    return tmp_path / "clone"


def test_a_wheel_built_from_the_source_package(python, clone, tiny_model, tmp_path, monkeypatch):
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", clone)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    assert "cpu (" in install_and_chat(python, wheel, tiny_model, tmp_path, monkeypatch)


def test_a_git_url(python, tiny_model, tmp_path, monkeypatch):
    url = f"git+{CHECKOUT.as_uri()}"
    assert "cpu (" in install_and_chat(python, url, tiny_model, tmp_path, monkeypatch)


def test_with_no_compiler_it_serves_on_reference(python, clone, tiny_model, tmp_path, monkeypatch):
    missing = dict.fromkeys(("CC", "CXX"), str(tmp_path / "no-compiler"))
    log = install_and_chat(python, clone, tiny_model, tmp_path, monkeypatch, **missing)
    assert "slow reference kernels" in log
