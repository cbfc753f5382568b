"""Tokens a second with and without speculation, under overlap, at Qwen3-8B's shape."""

import dataclasses
import time

from msgspec.structs import replace

from kvgrove.protocol import EngineSettings, Sampling, Submit
from kvgrove.worker.loading import load_engine
from tests.gpu.trial import LONG, SERVING_DTYPE, random_prompt
from tests.kernels.backends import DEVICE, ON_GPU

pytestmark = LONG

BATCHES, OUTPUT_TOKENS = ((1, 32, 256), 48) if ON_GPU else ((2,), 6)
PROMPT_TOKENS = 16
REPEATED_TOKEN = 10
# A random model copies nothing. A bias makes it repeat a token, and so much heat makes it never.
REPLIES = {
    "never repeat": Sampling(max_tokens=OUTPUT_TOKENS, temperature=1e6, ignore_eos=True),
    "only repeat": Sampling(
        max_tokens=(2 if ON_GPU else 1) * OUTPUT_TOKENS, logit_bias={REPEATED_TOKEN: 1e4}
    ),
}


def generate(engine, sequences, sampling):
    """The replies, and their tokens a second from when each has its first, run as a worker does."""
    engine.replies.purge(None)
    replies = [[] for _ in range(sequences)]
    for index in range(sequences):
        prompt = [*random_prompt(3 + index, PROMPT_TOKENS), *[REPEATED_TOKEN] * 4]
        engine.submit(Submit(index, "tenant", prompt, replace(sampling, seed=index)))

    def step():
        while rest_seconds := engine.rest_seconds:
            time.sleep(rest_seconds)
        for output in engine.step():
            replies[output.sequence_id] += output.token_ids

    while not all(replies):
        step()
    began, first_tokens = time.perf_counter(), sum(map(len, replies))
    while engine.has_work:
        step()
    return replies, (sum(map(len, replies)) - first_tokens) / (time.perf_counter() - began)


def test_decode_with_and_without_drafts(report, large_model):
    settings = EngineSettings(
        model_folder=str(large_model),
        device=str(DEVICE),
        kernels="triton",
        dtype=SERVING_DTYPE,
        async_scheduling=True,
        kv_cache_tokens=65536 if ON_GPU else 1024,
    )
    engine = load_engine(settings)
    scheduler = engine.scheduler
    for name, sampling in REPLIES.items():
        for sequences in BATCHES:
            rates = []
            for speculates in (False, True):
                scheduler.limits = dataclasses.replace(scheduler.limits, speculates=speculates)
                replies, rate = generate(engine, sequences, sampling)
                rates.append(rate)
                assert all(len(reply) == sampling.max_tokens for reply in replies)
                if sampling.logit_bias:
                    assert {token for reply in replies for token in reply} == {REPEATED_TOKEN}
            plain, drafted = rates
            figures = f"{drafted:,.0f} tokens a second against {plain:,.0f} without"
            target = None if sampling.logit_bias else 0.98
            title = f"Speculation, batch of {sequences}, replies that {name}"
            report(title, figures, drafted / plain, target)
