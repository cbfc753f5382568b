"""The tiers of a worker that has two tensor-parallel ranks, against one rank without a cache."""

import httpx
import pytest

from tests.api.calls import bearer, ok
from tests.cluster.parallel import FLAGS, body
from tests.engine.driving import Driver
from tests.models.running import random_tokens
from tests.models.twins import make_twin, save_twin
from tests.serving import PATIENCE_SECONDS, serve, wait_until

pytestmark = pytest.mark.acceptance

TOKENS, POOL_TOKENS = 81, 1024
A, B, C = (random_tokens(TOKENS, seed) for seed in (1, 2, 3))
SIZES = ("--kv-cache-tokens", POOL_TOKENS, "--host-cache-gb", 0.1, "--disk-cache-gb", 0.1)
TAG_BYTES = 16  # a file ends with the last rank's part of its last page, and then this


@pytest.fixture(params=["dense", "qwen3.5"])
def folder(request, tiny_model, tmp_path):
    if request.param == "dense":
        return tiny_model
    return save_twin(make_twin(request.param), tmp_path / "model")


def test_two_ranks_restore_from_each_tier_through_restarts_damage_and_purges(folder, tmp_path):
    alone = Driver(folder, enable_prefix_caching=False)

    def call(key, method, path, **options):
        url, headers = server.url + path, bearer(key)
        return ok(httpx.request(method, url, headers=headers, timeout=PATIENCE_SECONDS, **options))

    def cached(name, prompt):
        reply = call(keys[name], "POST", "/v1/completions", json=body(prompt, 1, logprobs=0))
        [expected] = alone.one(prompt, max_tokens=1, top_logprobs=0).logprobs
        logprobs = reply["choices"][0]["logprobs"]["token_logprobs"]
        assert logprobs == pytest.approx([expected.chosen.logprob], abs=1e-4)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    def tier(name):
        return call(server.admin_key, "GET", "/admin/cache")["tiers"][name]

    def files():
        return set(tmp_path.glob("data/cache/*/*/*"))

    def persist(name, prompt):
        """Returns the new files."""
        before = files()
        assert cached(name, prompt) == 0
        wait_until(lambda: files() - before, "a file")
        wait_until(lambda: (disk := tier("disk"))["written_tokens"] == disk["cached_tokens"], "all")
        return files() - before

    flags = (*FLAGS[:4], *SIZES, "--tensor-parallel-size", 2)
    with serve(folder, tmp_path, *flags) as server:
        keys = {name: server.new_tenant(name, persist_cache=True) for name in "abc"}
        keys["flood"] = server.new_tenant("flood", weight=100, cache_max_tier_tokens=0)
        persist("a", A)
        damaged, purged = persist("b", B), persist("c", C)
        for seed in range(10, 10 + 2 * POOL_TOKENS // TOKENS):
            call(
                keys["flood"], "POST", "/v1/completions", json=body(random_tokens(TOKENS, seed), 1)
            )
        assert cached("a", A) == TOKENS - 1
        assert tier("host")["restored_tokens"] > 0
        assert tier("disk")["restored_tokens"] == 0
        assert cached("b", A) == 0
        call(keys["c"], "DELETE", "/v1/cache")
        wait_until(lambda: not purged & files(), "the purged files to go")
        assert call(keys["c"], "GET", "/v1/cache")["host_tokens"] == 0

    for path in damaged:
        data = bytearray(path.read_bytes())
        data[-TAG_BYTES - 1] ^= 1
        path.write_bytes(data)
    with serve(folder, tmp_path, *flags) as server:
        assert [cached("a", A), cached("b", B), cached("c", C)] == [TOKENS - 1, 0, 0]
        assert tier("disk")["restored_tokens"] >= TOKENS - 1
        assert tier("disk")["damaged_tokens"] > 0
    assert not any("Traceback" in path.read_text() for path in tmp_path.glob("*.log"))
