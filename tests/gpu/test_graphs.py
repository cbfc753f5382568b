"""Mixed steps in CUDA graphs, against the same steps launched one kernel at a time."""

from collections import Counter
from random import Random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kvgrove.engine import cuda_graphs as graphs
from kvgrove.engine.plan import Chunk, Plan, page_table
from kvgrove.models.config import read_config
from kvgrove.models.weights.loader import load_decoder
from kvgrove.protocol import EngineSettings
from kvgrove.worker import sizing
from tests.gpu.drawn import QWEN3_5_35B_A3B, QWEN3_8B, DrawnTensor, drawn_model
from tests.gpu.trial import DENSE_MODEL, EXPERT_MODEL, LONG, PAGE_TOKENS
from tests.kernels.backends import ON_GPU, needs_triton, triton_backend
from tests.models.running import Pages

pytestmark = needs_triton

HYBRID = QWEN3_5_35B_A3B | {
    "vocab_size": 512,
    "hidden_size": 64,
    "num_hidden_layers": 4 if ON_GPU else 2,
    "full_attention_interval": 2,
    "head_dim": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128 if ON_GPU else 16,
    "linear_value_head_dim": 128 if ON_GPU else 16,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
SEQUENCES, STEPS, CHUNK_TOKENS = (70, 24, [2, 5, 20, 90]) if ON_GPU else (3, 4, [2, 9])
STEP_TOKENS = 512 if ON_GPU else 32
CONTEXT_TOKENS = 480 if ON_GPU else 48


def mixed_plans(layout, free):
    """Decodes, drafts, chunks that sample or do not, and snapshots from within chunks."""
    rng = Random(0)
    starts = {Pages(layout, CONTEXT_TOKENS, free): 0 for _ in range(SEQUENCES)}
    for step in range(STEPS):
        chunks, budget = [], STEP_TOKENS
        for pages in rng.sample(list(starts), rng.randint(1, SEQUENCES)):
            tokens = rng.choice(CHUNK_TOKENS) if step % 4 != 2 and rng.random() < 0.5 else 1
            if tokens > budget or starts[pages] + tokens > CONTEXT_TOKENS:
                continue
            budget -= tokens
            token_ids, start, kind = rng.choices(range(384), k=tokens), starts[pages], rng.random()
            if tokens > 1 and kind < 0.3:
                chunk = pages.chunk(start, token_ids[:1], draft=token_ids[1:5])
            else:
                saved = Pages(layout, 1, free).recurrent if kind > 0.7 else []
                saves = [(start + rng.randint(1, tokens), saved)] if saved else []
                chunk = pages.chunk(start, token_ids, saves=saves)
                chunk.samples = tokens == 1 or rng.random() < 0.6
            starts[pages] = chunk.stop
            chunks.append(chunk)
        yield Plan([], chunks)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=LONG) for name in (DENSE_MODEL, EXPERT_MODEL, "hybrid")]
)
def test_graphs_leave_the_logits_and_the_pages_of_eager_steps(
    name, folder_of, tmp_path, monkeypatch
):
    if name == "hybrid":
        folder = drawn_model(tmp_path, HYBRID, monkeypatch)
    else:
        folder = folder_of(name, "float32")
    if not ON_GPU:
        monkeypatch.setattr(graphs, "recorder_for", lambda backend: lambda work: work)
    decoder = load_decoder(folder, read_config(folder), triton_backend(torch.float32))
    shapes = decoder.kv_shapes(PAGE_TOKENS)
    limits = {"max_num_seqs": SEQUENCES, "max_num_batched_tokens": STEP_TOKENS}
    both = [
        EngineSettings(model_folder="", enforce_eager=eager, **limits) for eager in (False, True)
    ]
    layout, free = sizing.page_layout(both[0], decoder, shapes), list(range(2**20, 0, -1))
    plans, pages = list(mixed_plans(layout, free)), free[-1]
    runners = [sizing.make_runner(settings, decoder, shapes, pages) for settings in both]
    memories = [each.pool.memory.pages[:pages].view(torch.float32) for each in runners]
    for memory in memories:
        memory.fill_(torch.nan)
    for plan in plans:
        for runner in runners:
            runner.forward(plan)
        torch.testing.assert_close(*(each._logits for each in runners), atol=2e-3, rtol=0)
    for actual, expected in zip(*(memory.split(256) for memory in memories), strict=True):
        torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0, equal_nan=True)
    assert runners[0].graphs.replays == STEPS


class Launches(TorchDispatchMode):
    """Counts what torch would run on the device."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        name = operation.overloadpacket.__name__
        if isinstance(result, torch.Tensor) and result.is_meta:
            self.counts[name] += name.endswith("_") or not (operation.is_view or name == "to")
        return result


@pytest.mark.skipif(ON_GPU, reason="it records launches in place of a device")
def test_eight_decodes_and_twenty_new_tokens_are_one_replay(tmp_path, monkeypatch):
    """At Qwen3-8B's shape, on tensors that have no values."""
    from triton.runtime.interpreter import InterpretedFunction

    from kvgrove.kernels.triton.backend import TritonBackend

    launches, replayed = Launches(), []
    monkeypatch.setattr(InterpretedFunction, "run", lambda *_, **__: launches.counts.update("k"))
    monkeypatch.setattr(DrawnTensor, "read", lambda self: torch.empty(self.shape, device="meta"))
    monkeypatch.setattr(
        graphs, "recorder_for", lambda _: lambda work: lambda: replayed.append(work)
    )
    folder = drawn_model(tmp_path, QWEN3_8B, monkeypatch)
    backend = TritonBackend(torch.device("meta"), torch.float16)
    decoder = load_decoder(folder, read_config(folder), backend)
    runner = sizing.make_runner(
        EngineSettings(model_folder=""), decoder, decoder.kv_shapes(PAGE_TOKENS), 4096
    )
    chunks = [
        Chunk(n, 4000, [7] * (20 if n == 8 else 1), page_table(range(300 * n, 300 * n + 252)), True)
        for n in range(9)
    ]
    runner.forward(Plan([], chunks[:8]))
    launches.counts.clear()
    replayed.clear()
    with launches:
        runner.forward(Plan([], chunks))
    assert +launches.counts == {"copy_": 1}  # of the graph's inputs and the new page table
    [work] = replayed
    with launches:
        work()
    assert launches.counts.total() > 5 * QWEN3_8B["num_hidden_layers"]
