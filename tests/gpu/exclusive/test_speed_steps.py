"""Benchmarks of small steps at Qwen3-8B's shape: the first token after a hit, and host time."""

from itertools import count
from statistics import median

import pytest

from kvgrove.protocol import EngineSettings, Sampling, Submit
from kvgrove.worker.loading import load_engine
from tests.gpu.exclusive.timing import wall_seconds
from tests.gpu.trial import LONG, PAGE_TOKENS, SERVING_DTYPE, random_prompt
from tests.kernels.backends import DEVICE, ON_GPU

pytestmark = LONG

HIT_TOKENS, NEW_TOKENS, DECODES, SEQUENCES = (4000, 20, 8, 256) if ON_GPU else (32, 5, 1, 2)
STEPS, REPEATS = (32, 9) if ON_GPU else (2, 1)


class Client:
    def __init__(self, engine):
        self.engine = engine
        self._ids = count(10)

    def submit(self, prefix, new_tokens, max_tokens, **options):
        sequence_id = next(self._ids)
        prompt = prefix + random_prompt(sequence_id, new_tokens)
        sampling = Sampling(max_tokens=max_tokens, ignore_eos=True, seed=sequence_id, **options)
        self.engine.submit(Submit(sequence_id, "tenant", prompt, sampling))
        return sequence_id

    def first_output(self, sequence_id):
        while True:
            for output in self.engine.step():
                if output.sequence_id == sequence_id:
                    return output

    def first_token_seconds(self, prefix):
        """From the submission of a prompt that has NEW_TOKENS behind a cached prefix."""
        outputs = []
        taken = wall_seconds(
            lambda: outputs.append(self.first_output(self.submit(prefix, NEW_TOKENS, 1)))
        )
        assert outputs[0].finish.cached_tokens == len(prefix)
        return taken

    def step_seconds(self):
        return wall_seconds(lambda: [self.engine.step() for _ in range(STEPS)]) / STEPS

    def end(self, sequence_ids):
        for sequence_id in sequence_ids:
            self.engine.cancel(sequence_id)
        while self.engine.has_work:
            self.engine.step()


@pytest.fixture
def client(large_model):
    settings = EngineSettings(
        model_folder=str(large_model),
        device=str(DEVICE),
        kernels="triton",
        dtype=SERVING_DTYPE,
        kv_cache_tokens=65536 if ON_GPU else 1024,
    )
    return Client(load_engine(settings))


def test_the_first_token_after_a_hit_and_host_time(report, client):
    engine, prefix = client.engine, random_prompt(3, HIT_TOKENS)
    stream = client.submit(prefix, 1, 500)
    client.first_output(stream)
    client.step_seconds()
    decode = client.step_seconds()
    client.end([stream])

    hit = median(client.first_token_seconds(prefix) for _ in range(REPEATS))
    name = f"First token of {NEW_TOKENS} new ones after a {HIT_TOKENS:,}-token hit"
    figures = f"{hit * 1e3:.2f} ms against {decode * 1e3:.2f} for a decode step"
    report(name, figures, hit / decode, 2, at_most=True)

    # Each measurement begins on an idle device, so it leaves out the step that is under way.
    streams = [client.submit(prefix, 1, 500) for _ in range(DECODES)]
    client.first_output(streams[-1])
    hit = median(client.first_token_seconds(prefix) for _ in range(REPEATS))
    report(
        f"{name}, beside {DECODES} decodes", f"{hit * 1e3:.2f} ms", hit / decode, 2, at_most=True
    )
    client.end(streams)

    options = {"top_p": 0.9, "repetition_penalty": 1.1, "frequency_penalty": 0.1}
    streams = [client.submit(prefix, 1 + n % PAGE_TOKENS, 100, **options) for n in range(SEQUENCES)]
    client.first_output(streams[-1])
    steps, replays = engine.steps, engine.runner.graphs.replays if ON_GPU else 0
    # Under overlap, a step that finds the one before it done waits for nothing.
    host = sum(wall_seconds(engine.step) for _ in range(STEPS))
    launched = engine.steps - steps  # a call that has to wait for a draft's result launches nothing
    assert not ON_GPU or engine.runner.graphs.replays == replays + launched
    host /= launched
    figures = f"{host * 1e3:.2f} ms of a {client.step_seconds() * 1e3:.2f} ms step, against 2"
    report(
        f"Host time, {SEQUENCES} sequences with penalties", figures, host / 2e-3, 1, at_most=True
    )
    client.end(streams)
