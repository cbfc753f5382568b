"""A GPU's runner with no GPU: it prepares every array that kernels would read, and runs none."""

from types import SimpleNamespace
from typing import Any, cast
from unittest.mock import patch

import torch
from torch import Tensor

from kvgrove.engine.cuda_graphs import MAX_GRAPH_TOKENS, StepGraphs, buckets_for
from kvgrove.engine.runner import Runner
from kvgrove.engine.sampling import triton_sampler
from kvgrove.engine.scheduling.scheduler import Limits
from kvgrove.kernels.interface import Attention, Batch, FixedAttention, FixedStep, KVPool, KVShape
from kvgrove.kernels.kv_cache import KVCache
from kvgrove.kernels.page_tables import TableStore
from kvgrove.kernels.reference import ReferenceBackend, ReferencePool
from kvgrove.kernels.triton.tiles import Cutter, Tiling
from kvgrove.kernels.triton.work_list import FixedWorkList
from kvgrove.models.decoder import Decoder
from kvgrove.models.group import Group

VOCAB = 128_256
PAGE_TOKENS = 16
_CPU = torch.device("cpu")
# The heads of an 8B model. Their size and the layers play no part on the host.
_SHAPE = KVShape(layers=1, heads=32, kv_heads=8, head_dim=2, page_tokens=PAGE_TOKENS)
_CUTTER = Cutter(_SHAPE, Tiling(16, 64, 4, 3, 128, 50), Tiling(128, 64, 8, 3, 256, 33))


class _Pool(ReferencePool):
    def attention(self, batch: Batch) -> Attention:
        return cast(Attention, _CUTTER.cut(batch))

    def fixed_attention(self, step: FixedStep) -> FixedAttention:
        return cast(FixedAttention, FixedWorkList(_CUTTER, step))


class _Backend(ReferenceBackend):
    def kv_pool(self, shape: KVShape, memory: Tensor) -> KVPool:
        return _Pool(shape, memory, self.dtype)


class _SamplingKernels:
    def __init__(self, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed % 2**64)

    def launch(self, logits: Tensor, table: Any, uploaded: Tensor, ids: Tensor, _: Any) -> None:
        ids.random_(VOCAB, generator=self._generator)


def free_runner(limits: Limits, context_tokens: int, pages: int, seed: int) -> Runner:
    backend, sequences = _Backend(_CPU, torch.float16), limits.running_sequences
    logits = torch.empty(limits.sampled_rows, 1)
    model = SimpleNamespace(backend=backend, group=Group(), config=SimpleNamespace(vocab_size=1))
    model.over = lambda layout: model
    model.run = lambda token_ids, positions, attention, rows, state: logits[: len(rows)]
    decoder = cast(Decoder, model)

    pool = KVCache(backend, [_SHAPE], pages + 1)
    tables = TableStore(sequences + 1, (context_tokens + MAX_GRAPH_TOKENS) // PAGE_TOKENS, _CPU)
    buckets = buckets_for(limits.step_tokens, sequences, limits.sampled_rows)
    graphs = StepGraphs(decoder, pool, tables, lambda work: lambda: None, buckets, pages)
    with patch.object(triton_sampler, "SamplingKernels", lambda *_: _SamplingKernels(seed)):
        sampler = triton_sampler.TritonSampler(_CPU, VOCAB, sequences)
    return Runner(decoder, pool, PAGE_TOKENS, graphs, tables, sampler=sampler)
