"""Twins whose state comes from a prefill replica, against transformers in float32."""

import asyncio

import pytest

from kvgrove.cluster.dispatch import Route
from kvgrove.protocol import Caching, Sampling
from tests.cluster.in_process import site, until
from tests.cluster.test_prefill_replicas import SPLIT, assert_nothing_is_left, evict, outcomes, pair
from tests.engine.driving import Reply
from tests.families.test_engine import OPTIONS, Twin
from tests.models.running import random_tokens
from tests.serving import PATIENCE_SECONDS

PROMPT = random_tokens(101)
SLOW = [pytest.param(name, marks=pytest.mark.acceptance) for name in ("nemotron-h", "lfm2")]


@pytest.fixture(scope="module", params=["qwen3.5", "gemma4-small", *SLOW])
def twin(request, tmp_path_factory):
    return Twin(request.param, tmp_path_factory.mktemp("twin"))


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.acceptance)])
def run(request, twin, tmp_path, monkeypatch):
    """Runs a scenario on two replicas, with or without overlap."""
    monkeypatch.setattr("kvgrove.engine.transfer.sending.entry_pages", lambda page_bytes: 2)
    engine = SPLIT | {"kv_cache_tokens": 8192, "async_scheduling": request.param}

    async def on_site(scenario):
        async with asyncio.timeout(PATIENCE_SECONDS):
            async with site(twin.folder, tmp_path, engine=engine) as s:
                tenant_id = (await s.tenant("acme"))["id"]
                await scenario(s, lambda *args, **fields: ask(s, twin, tenant_id, *args, **fields))
                await assert_nothing_is_left(s)

    return lambda scenario: asyncio.run(on_site(scenario))


async def ask(s, twin, tenant_id, prompt, choices=1, **caching):
    """Each choice's cached tokens, once its reply has been checked."""
    caching, route, replies = Caching(**caching), Route(), [Reply() for _ in range(choices)]
    s.fleet.plan_route(route, tenant_id, caching, prompt)
    for choice, reply in enumerate(replies):

        def sink(output, reply=reply):
            reply.token_ids += output.token_ids
            reply.logprobs += output.logprobs
            reply.finish = output.finish

        s.fleet.submit(
            tenant_id=tenant_id,
            caching=caching,
            prompt=prompt,
            sampling=Sampling(temperature=0.0, **OPTIONS),
            continues_prompt=True,
            sink=sink,
            choice=choice,
            route=route,
        )
    await until(lambda: all(reply.finish for reply in replies))
    for reply in replies:
        twin.check(prompt, reply)
        assert reply.finish.cached_tokens + reply.finish.computed_tokens == len(prompt)
        assert reply.finish.forward_tokens >= reply.finish.computed_tokens
    return [reply.finish.cached_tokens for reply in replies]


def test_the_state_and_the_named_snapshots_move(run):
    async def scenario(s, ask):
        assert await ask(PROMPT, snapshots=(35, 97)) == [0]
        assert await ask([*PROMPT[:35], 7, 8]) == [35]
        assert await ask([*PROMPT[:97], 7, 8]) == [97]
        assert outcomes(s) == {"completed": 1}
        assert await ask([*PROMPT[:97], *PROMPT[:48]]) == [97]
        assert await ask(PROMPT[1:], 2, snapshots=(95,), store=False, group="one") == [0, 95]
        assert (outcomes(s), s.fleet.handoffs.moved_tokens) == ({"completed": 3}, 100 + 47 + 99)

    run(scenario)


def test_a_snapshot_on_the_prefill_replica_counts_as_cached(run):
    async def scenario(s, ask):
        assert await ask(PROMPT, snapshots=(35, 97)) == [0]
        decode, _ = pair(s)
        (tenant_id,) = {submit.tenant_id for submit in decode.submits}
        await evict(s, decode, {"id": tenant_id})
        assert await ask([*PROMPT[:97], *PROMPT[:48]]) == [97]
        assert outcomes(s) == {"completed": 2}

    run(scenario)


def test_a_state_that_never_comes_is_computed_in_place(run):
    async def scenario(s, ask):
        decode, prefill = pair(s)
        prefill.steps_left = 2
        asking = asyncio.create_task(ask(PROMPT, snapshots=(35, 97)))
        await until(lambda: any(e.handle.tree_tokens for e in decode.engine.scheduler.running))
        prefill.kill()
        assert await asking == [0]
        assert await ask([*PROMPT[:35], 7, 8]) == [35]
        assert outcomes(s) == {"failed": 1}
        await s.restarted("shared-1")

    run(scenario)
