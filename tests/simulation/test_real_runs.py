"""Models with state on real replicas, beside their replay and behind the router."""

import asyncio
import io
import random

import pytest

from kvgrove.simulation.replay import Replay, Traffic
from kvgrove.simulation.traces.files import read_trace
from kvgrove.simulation.traces.lines import numbered_lines
from tests.api.calls import token_ids
from tests.cluster.in_process import site
from tests.models.twins import make_twin, save_twin
from tests.serving import PATIENCE_SECONDS

WORDS = ("the", "cache", "keeps", "a", "prefix", "for", "each", "tenant", "hello", "world")


@pytest.fixture(scope="module", params=["qwen3.5", "gpt-oss"])
def twin(request, tmp_path_factory):
    return save_twin(make_twin(request.param), tmp_path_factory.mktemp("twin"))


def on_two_replicas(model, folder, scenario):
    async def run():
        async with (
            asyncio.timeout(PATIENCE_SECONDS),
            site(model, folder, enable_history_prefill=False) as s,
        ):
            return await scenario(s, await s.tenant("acme"))

    return asyncio.run(run())


def test_a_replay_finds_the_replica_and_the_hit_that_each_request_had(twin, tmp_path):
    async def scenario(s, acme):
        chance = random.Random(0)
        system = {"role": "system", "content": " ".join(chance.choices(WORDS, k=30))}
        conversations = [[system] for _ in range(4)]
        for _ in range(12):
            messages = chance.choice(conversations)
            messages.append({"role": "user", "content": " ".join(chance.choices(WORDS, k=5))})
            await s.complete(acme, messages, max_tokens=4)
            messages.append({"role": "assistant", "content": "Yes."})
            document = token_ids(150, seed=chance.randrange(4))
            await s.complete(acme, document + token_ids(20, seed=chance.random()))
        export = await s.call("GET", "/admin/cache/trace")
        return export.content, (await s.get("/admin/cache"))["tenants"]["acme"]

    export, report = on_two_replicas(twin, tmp_path, scenario)
    trace = read_trace(numbered_lines(io.BytesIO(export)))
    replay = Replay(Traffic.of(trace), trace.capacity_tokens, trace.rules)
    replay.run()
    assert trace.server.state is not None
    assert report["hit_tokens"] > 0
    assert report["evicted_tokens"] > 0
    assert [(f"shared-{each.replica}", each.hit_tokens) for each in replay.served] == [
        (request.replica, request.cached_tokens) for request in trace.requests
    ]


def test_the_router_counts_a_match_only_up_to_a_snapshot(twin, tmp_path):
    async def scenario(s, acme):
        prompt = token_ids(160, seed=1)
        longer = await s.complete(acme, prompt)
        shorter = await s.complete(acme, prompt[:50])
        return longer, shorter, await s.complete(acme, prompt[:120])

    longer, shorter, between = on_two_replicas(twin, tmp_path, scenario)
    assert longer["replica"] != shorter["replica"] == between["replica"]
    assert between["cache"]["cached_tokens"] == 49
