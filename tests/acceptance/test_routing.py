"""`kvgrove bench agents` on four replicas, against one pool of the same total size."""

import json

import httpx
import pytest
from click.testing import CliRunner

from kvgrove.bench.cli import bench
from tests.api.calls import bearer, ok
from tests.serving import PATIENCE_SECONDS, serve
from tests.tiny import make_model

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(1800)]

REPLICAS = 4
# For each replica. A tight one holds a system prompt and about one conversation.
POOL_TOKENS = {"roomy": 16384, "tight": 5120}


def run_agents(model, folder, *flags):
    """The hit rate on a new server, and the tokens that it evicted."""
    folder.mkdir()
    with serve(model, folder, "--dtype", "float32", *flags) as server:
        options = ["--url", server.url, "--admin-key", server.admin_key, "--tokenizer", str(model)]
        result = CliRunner().invoke(bench, ["agents", *options, "--seed", "1", "--json"])
        assert result.exit_code == 0, result.output
        asked = {"headers": bearer(server.admin_key), "timeout": PATIENCE_SECONDS}
        tenants = ok(httpx.get(f"{server.url}/admin/cache", **asked))["tenants"].values()
    figures = json.loads(result.stdout)["scenarios"]["agents"]["figures"]["server"]
    hit_rate = figures["cached_tokens"] / figures["prompt_tokens"]
    return hit_rate, sum(each["evicted_tokens"] for each in tenants)


def check_hit_rate(folder, pool, workers):
    model, tokens = make_model(folder / "model", max_position_embeddings=8192), POOL_TOKENS[pool]
    four = ("--replicas", REPLICAS, "--kv-cache-tokens", tokens, *workers.flags)
    one, evicted_tokens = run_agents(model, folder / "one", "--kv-cache-tokens", REPLICAS * tokens)
    routed, _ = run_agents(model, folder / "routed", *four)
    workers.stop()
    in_turn, _ = run_agents(model, folder / "in-turn", *four, "--routing-policy", "round_robin")
    print(f"\n{pool}: one pool {one:.1%}, cache_aware {routed:.1%}, round_robin {in_turn:.1%}")
    assert (evicted_tokens > 0) == (pool == "tight")
    assert routed > one - 0.03
    assert routed > in_turn


@pytest.mark.parametrize("pool", POOL_TOKENS)
def test_four_replicas_hit_within_three_points_of_one_pool(tmp_path, pool, workers, capsys):
    with capsys.disabled():
        check_hit_rate(tmp_path, pool, workers)
