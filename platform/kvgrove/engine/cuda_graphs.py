"""Steps that only decode, replayed from CUDA graphs: one launch in place of hundreds.

A graph has a fixed number of rows and reads fixed buffers. A step takes the smallest that holds it,
and the rows left over compute a token of their own on a scratch page.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from kvgrove.engine.packing import pack
from kvgrove.engine.plan import Chunk, ChunkState, page_table
from kvgrove.errors import StartError
from kvgrove.kernels.interface import Backend, Batch, FixedAttention
from kvgrove.kernels.kv_cache import KVCache
from kvgrove.kernels.state import RecurrentState
from kvgrove.kernels.transfers import upload_into
from kvgrove.models.decoder import Decoder
from kvgrove_radix.tree.state import StateSize

Work = Callable[[], None]
# Returns what launches the same kernels again, on the same memory. It may run the work first.
Recorder = Callable[[Work], Work]

# Past this, launches are a small part of a step.
MAX_GRAPH_ROWS = 512
_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, MAX_GRAPH_ROWS, 32))


def bucket_sizes(most_sequences: int) -> list[int]:
    largest = min(most_sequences, MAX_GRAPH_ROWS)
    return [*(size for size in _SIZES if size < largest), largest]


def scratch_chunk(tokens: int, page: int, page_tokens: int, size: StateSize | None) -> Chunk:
    """A new sequence that samples, and has all its KV and state on one page."""
    pages = -(-tokens // page_tokens)
    state = None
    if size is not None:
        recurrent_table = page_table([page] * size.recurrent_pages)
        state = ChunkState(recurrent_table, page_table([page] * pages * size.block_pages), 0)
    return Chunk(0, 0, [0] * tokens, page_table([page] * pages), samples=True, state=state)


def recorder_for(backend: Backend) -> Recorder | None:
    """Only the triton kernels leave all of a batch's shape to device memory."""
    is_capturable = backend.device.type == "cuda" and backend.name == "triton"
    return _CudaRecorder() if is_capturable else None


class _CudaRecorder:
    """Its graphs share one memory pool, so they must run one at a time and leave nothing in it."""

    def __init__(self) -> None:
        self._memory = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def __call__(self, work: Work) -> Work:
        # What a first run sets up (kernels, cuBLAS's workspace, NCCL's links) cannot be captured.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            work()
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread polls events meanwhile, which the default mode forbids.
        with torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
            work()
        return graph.replay


class _Graph(NamedTuple):
    attention: list[FixedAttention]
    state: RecurrentState | None
    launch: Work


class DecodeGraphs:
    """Every rank must build it at the same point, since the graphs hold collectives."""

    def __init__(
        self,
        decoder: Decoder,
        pool: KVCache,
        record: Recorder,
        sizes: Sequence[int],
        *,
        page_tokens: int,
        table_pages: int,
        scratch_page: int,
    ) -> None:
        device, rows = decoder.backend.device, max(sizes)
        self.replays = 0
        self._decoder = decoder.over(pool.layout)
        self._pool = pool
        state_size = pool.layout.state_size()
        self._padding = scratch_chunk(1, scratch_page, page_tokens, state_size)
        self._padding.samples = False
        self._token_ids = torch.zeros(rows, dtype=torch.int64, device=device)
        self._positions = torch.zeros(rows, dtype=torch.int32, device=device)
        self._logits = torch.empty(
            (rows, decoder.config.vocab_size), dtype=torch.float32, device=device
        )
        self._graphs: dict[int, _Graph] = {}
        # The smaller graphs then fit in the memory that the largest has taken.
        for size in sorted(sizes, reverse=True):
            if (attention := pool.fixed_attention(size, table_pages)) is not None:
                batch = pack([self._padding] * size, page_tokens, state_size).batch
                pool.load(attention, batch)
                state = pool.recurrent_state(batch)
                if state is not None:
                    state.load(state.batch)  # allocates outside the graph
                try:
                    launch = record(partial(self._decode, size, attention, state))
                except RuntimeError as error:
                    raise StartError(
                        f"Capturing a CUDA graph for {size} sequences failed: {error}\n"
                        "--enforce-eager runs without graphs."
                    ) from error
                self._graphs[size] = _Graph(attention, state, launch)
        self._sizes = sorted(self._graphs)

    def padded(self, chunks: list[Chunk]) -> list[Chunk] | None:
        """The step filled up to a graph's size, or None if no graph can run it."""
        bucket = bisect_left(self._sizes, len(chunks))
        if bucket == len(self._sizes) or not all(map(_only_decodes, chunks)):
            return None
        return chunks + [self._padding] * (self._sizes[bucket] - len(chunks))

    def replay(self, token_ids: Tensor, batch: Batch) -> Tensor:
        """Run a padded step. The logits last until the next replay, in the device's order."""
        rows = len(token_ids)
        attention, state, launch = self._graphs[rows]
        self._token_ids[:rows].copy_(token_ids)
        upload_into(self._positions[:rows], batch.positions)
        self._pool.load(attention, batch)
        if state is not None and batch.state is not None:
            state.load(batch.state)
        launch()
        self.replays += 1
        return self._logits[:rows]

    @torch.inference_mode()
    def _decode(
        self, rows: int, attention: list[FixedAttention], state: RecurrentState | None
    ) -> None:
        token_ids, positions = self._token_ids[:rows], self._positions[:rows]
        self._logits[:rows].copy_(self._decoder.run(token_ids, positions, attention, None, state))


def _only_decodes(chunk: Chunk) -> bool:
    saves = chunk.state is not None and bool(chunk.state.saves)
    return chunk.samples and len(chunk.token_ids) == 1 and not chunk.draft and not saves
