"""What was set over REST, after a restart with other flags and less memory."""

import httpx
import pytest

from tests.api.calls import bearer, ok
from tests.serving import serve

pytestmark = pytest.mark.acceptance


def test_settings_outlast_a_restart_and_reserves_shrink_with_the_pool(tiny_model, tmp_path):
    def call(server, method, **options):
        url = f"{server.url}/admin/cache"
        return ok(
            httpx.request(method, url, headers=bearer(server.admin_key), timeout=120, **options)
        )

    with serve(tiny_model, tmp_path, "--kv-cache-tokens", 2048) as server:
        server.new_tenant("a", cache_reserved_tokens=1536)
        server.new_tenant("b", cache_reserved_tokens=512)
        call(server, "PATCH", json={"policy": "hard_partition"})

    with serve(
        tiny_model, tmp_path, "--kv-cache-tokens", 1024, "--eviction-policy", "lru"
    ) as server:
        assert "Tenants reserve 2048 tokens, and the KV pool holds 1024" in server.log()
        cache = call(server, "GET")
        assert (cache["policy"], cache["sources"]["policy"]) == ("hard_partition", "rest")
        assert [each["limit_tokens"] for each in cache["tenants"].values()] == [768, 256]
        cache = call(server, "PATCH", json={"policy": None})
        assert (cache["policy"], cache["sources"]["policy"]) == ("lru", "flag")
