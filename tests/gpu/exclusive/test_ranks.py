"""Two ranks in a worker process, on two GPUs over NCCL or on a CPU over gloo."""

import msgspec
import pytest
import torch

from kvgrove.protocol import Event, Ready, StatsQuery
from kvgrove.system.framing import FrameSplitter, frame
from kvgrove.worker.process import WorkerProcess
from tests.gpu.trial import LONG, PROMPT_TOKENS, SERVING_DTYPE, Trial, random_prompt, save_model
from tests.kernels.backends import ON_GPU

pytestmark = [
    *LONG,
    pytest.mark.skipif(
        ON_GPU and torch.cuda.device_count() < 2, reason="NOT CHECKED: two ranks need two GPUs"
    ),
]

# With one KV head, both ranks hold it.
CASES = [("float32", 8, 1, 128), (SERVING_DTYPE, 32, 8, 128)] if ON_GPU else [("float32", 2, 1, 16)]


class Worker:
    """Behaves as an engine does, over the worker's socket."""

    def __init__(self, process, settings):
        self._socket = process.socket
        self._socket.settimeout(240)  # a stuck collective would wait for ever
        self._splitter, self._submits, self._open = FrameSplitter(), [], 0
        self._socket.sendall(frame(settings))
        (ready,) = self._receive()
        assert isinstance(ready, Ready), ready
        self.info = ready.info

    @property
    def has_work(self):
        return self._open > 0

    def submit(self, submit):
        self._submits.append(submit)
        self._open += 1

    def step(self):
        if self._submits:
            self._socket.sendall(frame(self._submits))
            self._submits = []
        outputs = self._receive()
        self._open -= sum(output.finish is not None for output in outputs)
        return outputs

    def stats(self, query_id):
        self._socket.sendall(frame([StatsQuery(query_id)]))
        (stats,) = self._receive()
        return stats

    def _receive(self):
        events = []
        while not events:
            data = self._socket.recv(1 << 20)
            assert data, "the worker died"
            for body in self._splitter.feed(data):
                events += msgspec.msgpack.decode(body, type=list[Event])
        return events


@pytest.fixture
def process():
    process = WorkerProcess()
    yield process
    process.kill()
    process.socket.close()


@pytest.mark.parametrize(("dtype", "heads", "kv_heads", "head_dim"), CASES)
def test_two_ranks_match_the_reference(process, tmp_path, dtype, heads, kv_heads, head_dim):
    trial = Trial(save_model(tmp_path, "qwen2", heads, kv_heads, head_dim), dtype)
    worker = Worker(process, trial.settings(tensor_parallel_size=2, async_scheduling=True))
    assert worker.info.tensor_parallel_size == 2
    prompts = [random_prompt(10, PROMPT_TOKENS), random_prompt(11, 1), random_prompt(12, 17)]
    trial.run(worker, prompts, stagger=2)
    (again,) = trial.run(worker, prompts[:1])
    assert again.finish.cached_tokens == PROMPT_TOKENS - 1
