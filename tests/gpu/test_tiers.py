"""The host tier through the whole engine, in a pool so small that every request evicts others."""

from random import Random

import pytest

from kvgrove.kernels import page_transfers
from kvgrove.protocol import Caching, Sampling, Submit
from tests.gpu.trial import (
    DENSE_MODEL,
    EXPERT_MODEL,
    PAGE_TOKENS,
    TOLERANCES,
    Reply,
    Trial,
    random_prompt,
)
from tests.kernels.backends import ON_GPU
from tests.tiny import VOCAB_SIZE

TENANTS, TOKENS, ROUNDS = (8, 500, 5) if ON_GPU else (6, 100, 3)


@pytest.mark.parametrize(
    ("name", "overlaps", "is_direct", "staging_share"),
    [(DENSE_MODEL, True, True, 1), (DENSE_MODEL, False, False, 0), (EXPERT_MODEL, True, True, 0.1)],
)
def test_restored_prompts_have_their_logprobs_under_churn_and_cancels(
    folder_of, monkeypatch, name, overlaps, is_direct, staging_share
):
    monkeypatch.setattr(page_transfers, "LEAST_DIRECT_BYTES", 0 if is_direct else 2**30)
    monkeypatch.setattr(page_transfers, "STAGING_SHARE", staging_share)
    trial, random = Trial(folder_of(name, "float32"), "float32"), Random(0)
    engine = trial.start(
        kv_cache_tokens=TENANTS // 2 * (TOKENS + 3 * PAGE_TOKENS),
        kernels="triton" if ON_GPU else "reference",
        host_cache_gb=0.5,
        async_scheduling=overlaps,
        max_session_wait_seconds=0,
    )
    monkeypatch.setattr(engine.tiers.restorer, "_is_faster", lambda *_: True)
    prompts = [random_prompt(10 + index, TOKENS) for index in range(TENANTS)]
    sampling = Sampling(max_tokens=3, temperature=0, ignore_eos=True, top_logprobs=VOCAB_SIZE)
    replies, restored_ids = [], set()
    for _ in range(ROUNDS):
        for tenant in random.sample(range(TENANTS), TENANTS):
            caching = Caching(snapshots=(TOKENS - 1,))
            engine.submit(Submit(len(replies), str(tenant), prompts[tenant], sampling, caching))
            replies.append(Reply(prompts[tenant]))
        while engine.has_work:
            waited = [each for each in engine.scheduler.running if each.restoring]
            for output in engine.step():
                reply = replies[output.sequence_id]
                reply.tokens += output.token_ids
                reply.logprobs += [
                    {each.token_id: each.logprob for each in at.top} for at in output.logprobs
                ]
                reply.finish = output.finish
            for sequence in waited:  # on a GPU its uploads are now in flight
                if sequence.id not in restored_ids and len(restored_ids) % 3 == 0:
                    engine.cancel(sequence.id)
                restored_ids.add(sequence.id)

    finished = [reply for reply in replies if reply.finish.reason == "length"]
    assert len(finished) < len(replies)
    assert any(replies[each].finish.cached_tokens > TOKENS / 2 for each in restored_ids)
    assert engine.stats(0).tiers["host"].restored_tokens >= TOKENS - PAGE_TOKENS
    assert trial.reference.errors(finished).max() < TOLERANCES["float32"]
    assert engine.stats(0).held_tokens == 0
