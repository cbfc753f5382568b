"""One real server for all the API's tests. Each test finds it restored, and is a new tenant."""

import uuid

import httpx
import openai
import pytest

from tests.api.calls import bearer
from tests.scripted import SCRIPTED
from tests.serving import serve


@pytest.fixture(scope="session")
def server(tiny_model, tmp_path_factory):
    flags = ["--dtype", "float32", "--kv-cache-tokens", "16384"]
    flags += ["--allowed-origins", '["https://app.example"]']
    names = ["--served-model-name", "tiny", "/models/org/tiny", "gpt-*"]
    with serve(tiny_model, tmp_path_factory.mktemp("api"), *flags, *names, env=SCRIPTED) as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture(scope="session")
def _http(server):
    with httpx.Client(base_url=server.url, timeout=120) as client:
        yield client


@pytest.fixture(scope="session")
def admin(server):
    with httpx.Client(base_url=server.url, headers=bearer(server.admin_key), timeout=120) as client:
        yield client


@pytest.fixture(autouse=True)
def _restored_server(request):
    """With earlier tests' tenants in the pool, a new one's fair share could be a few pages."""
    if "server" in request.fixturenames:
        request.getfixturevalue("server").restore()


@pytest.fixture
def key(admin):
    name = f"test-{uuid.uuid4()}"
    return admin.post("/admin/tenants", json={"name": name}).json()["api_key"]


@pytest.fixture
def http(_http, key):
    _http.headers.update(bearer(key))
    return _http


@pytest.fixture
def sdk(server, key):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0) as client:
        yield client
