"""A prefill replica and a decode replica, as two worker processes on one device."""

import asyncio
from contextlib import asynccontextmanager
from pathlib import Path

from msgspec.structs import replace

from kvgrove.cluster.dispatch import Route
from kvgrove.cluster.fleet import Fleet
from kvgrove.cluster.local import LocalLauncher
from kvgrove.models.folder.identity import CheckpointHash
from kvgrove.protocol import Caching, Sampling
from tests.gpu.trial import (
    DENSE_MODEL,
    LONG,
    OUTPUT_TOKENS,
    PROMPT_TOKENS,
    SERVING_DTYPE,
    TOLERANCES,
    Reply,
    Trial,
    random_prompt,
)
from tests.tiny import VOCAB_SIZE

pytestmark = LONG


@asynccontextmanager
async def split_fleet(settings):
    changes = {"replicas": 2, "prefill_replicas": 1, "min_remote_prefill_tokens": 16}
    settings = replace(settings, hash_key=b"tests", hang_seconds=600, **changes)
    fleet = Fleet(LocalLauncher(), settings, CheckpointHash(Path(settings.model_folder)).result)
    await fleet.start()
    try:
        fleet.supervise()
        await fleet.ready()
        yield fleet
    finally:
        await fleet.close()


async def complete(fleet, prompt, max_tokens=OUTPUT_TOKENS, only=None):
    reply, route, ended = Reply(prompt), Route(), asyncio.Event()

    def sink(output):
        reply.tokens += output.token_ids
        reply.logprobs += [{e.token_id: e.logprob for e in at.top} for at in output.logprobs]
        reply.finish = output.finish
        if output.finish is not None:
            ended.set()

    greedy = {"temperature": 0, "ignore_eos": True, "top_logprobs": VOCAB_SIZE}
    fleet.plan_route(route, "tenant", Caching(), prompt)
    fleet.submit(
        tenant_id="tenant",
        caching=Caching(),
        prompt=prompt,
        sampling=Sampling(max_tokens=max_tokens, **greedy),
        continues_prompt=True,
        sink=sink,
        route=route,
        only=only,
    )
    await ended.wait()
    assert reply.finish.reason == "length", reply.finish.error
    return reply


def test_replies_from_moved_kv_are_the_references(folder_of):
    trial = Trial(folder_of(DENSE_MODEL, SERVING_DTYPE), SERVING_DTYPE)
    prompts = [random_prompt(10 + index, PROMPT_TOKENS - 5 * index) for index in range(2)]

    async def run():
        async with split_fleet(trial.settings()) as fleet:
            replies = await asyncio.gather(*(complete(fleet, prompt) for prompt in prompts))
            assert fleet.handoffs.outcomes == {"completed": len(prompts)}
            assert fleet.handoffs.moved_tokens == sum(len(prompt) - 1 for prompt in prompts)
            assert (await fleet.stats()).held_tokens == 0
            return replies

    assert trial.reference.errors(asyncio.run(run())).max() < TOLERANCES[SERVING_DTYPE]
