import os

import httpx
import pytest
from click.testing import CliRunner

from kvgrove.cli.main import main
from tests.serving import serve


@pytest.fixture
def kvgrove(monkeypatch, tmp_path):
    """Runs a command in `tmp_path`, and checks its exit status."""
    for name in [name for name in os.environ if name.startswith("KVGROVE_")]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0, input=None, **env):
        words = [str(word) for word in words]
        result = CliRunner().invoke(main, words, input=input, env=env, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture(scope="session")
def server(tiny_model, tmp_path_factory):
    flags = ("--device", "cpu", "--kv-cache-tokens", "1K")
    with serve(tiny_model, tmp_path_factory.mktemp("commands"), *flags) as server:
        yield server


@pytest.fixture
def api(server):
    """A client of the admin routes. Each test finds the server restored."""
    server.restore()
    with server.admin_client() as client:
        yield client


@pytest.fixture
def admin(kvgrove, server, api, monkeypatch):
    """Like `kvgrove`, pointed at the server."""
    monkeypatch.setenv("KVGROVE_URL", server.url)
    monkeypatch.setenv("KVGROVE_ADMIN_KEY", server.admin_key)
    return kvgrove


@pytest.fixture
def status_with(server):
    def status(key):
        headers = {"Authorization": f"Bearer {key}"}
        return httpx.get(f"{server.url}/v1/models", headers=headers, timeout=60).status_code

    return status
