"""A server whose tenant stores all it can on a small disk, which something else then fills."""

import base64
import random

import httpx
import pytest

from tests.api.calls import bearer, ok
from tests.api.responses.asking import ask, user
from tests.serving import serve, wait_until
from tests.tenants.test_disk_space import disk, fill  # noqa: F401

pytestmark = pytest.mark.acceptance


def test_one_tenant_cannot_fill_the_disk_and_can_be_deleted_from_a_full_one(
    tiny_model,
    tmp_path,
    disk,  # noqa: F811
):
    noise = base64.b64encode(random.Random(0).randbytes(4_000_000)).decode()
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": noise}]}
    items = [thought, {"role": "assistant", "content": "Hi"}, user("Hi")]
    flags = ["--data-dir", disk / "data", "--served-model-name", "tiny"]
    with (
        serve(tiny_model, tmp_path, *flags) as server,
        httpx.Client(base_url=server.url, timeout=240) as http,
    ):
        greedy, other = bearer(server.new_tenant("greedy")), bearer(server.new_tenant("other"))
        http.headers.update(greedy)
        stored = [ok(ask(http, input=items)) for _ in range(25)]
        assert all(response["store"] for response in stored)
        http.headers.update(other)
        kept = ok(ask(http))
        assert kept["store"]

        fill(disk)
        assert not ok(ask(http))["store"]
        ok(http.delete(f"/v1/responses/{stored[-1]['id']}", headers=greedy))
        fill(disk)
        deletion = http.delete("/admin/tenants/greedy", headers=bearer(server.admin_key))
        assert deletion.status_code == 204, deletion.text
        database = disk / "data/kvgrove.db"
        wait_until(lambda: database.stat().st_size < 1_000_000, "the database to shrink")
        assert ok(http.get(f"/v1/responses/{kept['id']}")) == kept
