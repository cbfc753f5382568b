import httpx
import pytest

from tests.api.calls import bearer
from tests.manual.serving import serve_examples


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    with serve_examples(tiny_model, tmp_path_factory.mktemp("manual")) as server:
        yield server


@pytest.fixture(scope="module")
def admin(server):
    with httpx.Client(base_url=server.url, headers=bearer(server.admin_key), timeout=120) as client:
        yield client
