"""Small steps, replayed from CUDA graphs: one launch in place of hundreds.

A graph has a fixed number of tokens and reads fixed buffers. A step takes the smallest that holds
it, and the rows left over compute tokens of their own on a scratch page.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from kvgrove.engine.packing import Packed, pack
from kvgrove.engine.plan import Chunk, ChunkState, page_table
from kvgrove.errors import StartError
from kvgrove.kernels.interface import Backend, FixedAttention, FixedStep
from kvgrove.kernels.kv_cache import KVCache
from kvgrove.kernels.page_tables import TableStore
from kvgrove.kernels.state import FixedRecurrentState
from kvgrove.kernels.step_buffer import StepBuffer
from kvgrove.models.decoder import Decoder
from kvgrove_radix.tree.state import StateSize

Work = Callable[[], None]
# Returns what launches the same kernels again, on the same memory. It may run the work first.
Recorder = Callable[[Work], Work]

# Past this, launches are a small part of a step.
MAX_GRAPH_TOKENS = 512
_DECODE_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 512, 32))
_MIXED_SIZES = (4, 8, 16, 24, 32, 48, *range(64, 512, 32))
# The logits of so many rows cost next to nothing. A larger size has a graph for as few.
_FEW_ROWS = 32
_MOST_SAVES = 32
_MOST_TABLE_CHANGES = 512  # entries. More go in an upload of their own
_PADDING_ID = -1  # no request has it


class Bucket(NamedTuple):
    """The steps that one graph runs."""

    tokens: int  # with padding
    sampled_rows: int  # at most. A step has no more chunks either, without padding
    only_decodes: bool = False  # each chunk is one token, and samples

    @property
    def saves(self) -> int:
        """The most snapshots of recurrent state that a step may write."""
        return min(self.tokens, _MOST_SAVES)


def buckets_for(step_tokens: int, sequences: int, sampled_rows: int) -> list[Bucket]:
    """The graphs of an engine whose steps have at most so many of each."""
    most_tokens = min(step_tokens, MAX_GRAPH_TOKENS)
    decode_sizes = _up_to(min(sequences, most_tokens), _DECODE_SIZES)
    buckets = [Bucket(size, size, only_decodes=True) for size in decode_sizes]
    for size in _up_to(most_tokens, _MIXED_SIZES):
        buckets.append(Bucket(size, min(size, max(sequences, sampled_rows))))
        for rows in (sequences, _FEW_ROWS):
            if _FEW_ROWS <= rows < buckets[-1].sampled_rows - _FEW_ROWS:
                buckets.append(Bucket(size, rows))
    return buckets


def _up_to(largest: int, sizes: Iterable[int]) -> list[int]:
    return [*(size for size in sizes if size < largest), largest]


def scratch_chunk(tokens: int, page: int, page_tokens: int, size: StateSize | None) -> Chunk:
    """A new sequence that samples, and has all its KV and state on one page."""
    pages = -(-tokens // page_tokens)
    state = None
    if size is not None:
        recurrent_table = page_table([page] * size.recurrent_pages)
        state = ChunkState(recurrent_table, page_table([page] * pages * size.block_pages), 0)
    table = page_table([page] * pages)
    return Chunk(_PADDING_ID, 0, [0] * tokens, table, samples=True, state=state)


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


class GraphInputs:
    """All that one graph reads of a step, with the changes to the page tables. It is one upload."""

    def __init__(
        self,
        bucket: Bucket,
        pool: KVCache,
        tables: TableStore,
        buffer: StepBuffer,
        attention: list[FixedAttention],
        state: FixedRecurrentState | None,
    ) -> None:
        self.bucket = bucket
        self._pool = pool
        self._tables = tables
        self._buffer = buffer
        self._attention = attention
        self._state = state
        self._token_ids = buffer.reserve(bucket.tokens, torch.int64)
        self._positions = buffer.reserve(bucket.tokens)
        self._sample_rows = buffer.reserve(bucket.sampled_rows, torch.int64)
        self._awaiting_rows = buffer.reserve(bucket.sampled_rows, torch.int64)
        self._awaited_rows = buffer.reserve(bucket.sampled_rows, torch.int64)
        self._changed_entries = buffer.reserve(_MOST_TABLE_CHANGES, torch.int64)
        self._changed_pages = buffer.reserve(_MOST_TABLE_CHANGES)

    def load(self, step: Packed) -> tuple[Tensor, Tensor, Tensor]:
        """Upload a padded step, which must then run.

        Returns its `token_ids`, `awaiting_rows` and `awaited_rows` on the device.
        """
        tables = self._tables
        if tables.changed_entries > _MOST_TABLE_CHANGES:
            tables.upload()
        entries, pages = tables.take_changes()
        self._changed_entries.write(entries, then=tables.on_host.size)  # the spare entry
        self._changed_pages.write(pages)
        self._token_ids.write(step.token_ids)
        self._positions.write(step.batch.positions)
        self._sample_rows.write(step.sample_rows)
        self._awaiting_rows.write(step.awaiting_rows)
        self._awaited_rows.write(step.awaited_rows)
        self._pool.load(self._attention, step.batch)
        if self._state is not None and step.batch.state is not None:
            self._state.load(step.batch.state)
        self._buffer.upload()
        awaited = len(step.awaited_rows)
        rows = self._awaiting_rows.first(awaited), self._awaited_rows.first(awaited)
        return self._token_ids.on_device, *rows

    def run(self, decoder: Decoder) -> Tensor:
        """The logits of `bucket.sampled_rows` rows. Those that sample come first."""
        changes = self._changed_entries.on_device, self._changed_pages.on_device
        self._tables.on_device.index_copy_(0, *changes)
        token_ids, positions = self._token_ids.on_device, self._positions.on_device
        sample_rows = None if self.bucket.only_decodes else self._sample_rows.on_device
        return decoder.run(token_ids, positions, self._attention, sample_rows, self._state)


class StepGraphs:
    """Every rank must build it at the same point, since the graphs hold collectives."""

    def __init__(
        self,
        decoder: Decoder,
        pool: KVCache,
        tables: TableStore,
        record: Recorder,
        buckets: Sequence[Bucket],
        scratch_page: int,
    ) -> None:
        """`tables` must have a row for the padding, and be wide enough for the largest bucket."""
        self.replays = 0
        layout, device = pool.layout, decoder.backend.device
        self._pool = pool
        self._tables = tables
        self._scratch_page = scratch_page
        most_tokens = max(bucket.tokens for bucket in buckets)
        state_size = layout.state_size()
        self._padding = scratch_chunk(most_tokens, scratch_page, layout.page_tokens, state_size)
        self._padding.samples = False
        self._one_padding_token = replace(self._padding, token_ids=[0])
        logits_shape = (max(bucket.sampled_rows for bucket in buckets), decoder.config.vocab_size)
        self._logits = torch.empty(logits_shape, dtype=torch.float32, device=device)
        self._inputs: dict[Bucket, GraphInputs] = {}
        self._launches: dict[Bucket, Work] = {}
        # The smaller graphs then fit in the memory that the largest has taken.
        for bucket in sorted(buckets, reverse=True):
            if (inputs := self._inputs_for(bucket, StepBuffer(device))) is None:
                continue
            padding = self.padded([], bucket)
            step = pack(padding, layout.page_tokens, state_size, tables)
            tables.upload()  # a recorder need not run the work
            inputs.load(step)
            try:
                launch = record(partial(_run, inputs, decoder.over(layout), self._logits))
            except RuntimeError as error:
                raise StartError(
                    f"Capturing a CUDA graph for {bucket.tokens} tokens failed: {error}\n"
                    "--enforce-eager runs without graphs."
                ) from error
            self._inputs[bucket] = inputs
            self._launches[bucket] = launch
        self._mixed = sorted(bucket for bucket in self._inputs if not bucket.only_decodes)
        self._decoding = sorted(bucket for bucket in self._inputs if bucket.only_decodes)

    def bucket_for(self, chunks: list[Chunk]) -> Bucket | None:
        """The smallest that holds the step, if any does."""
        others = [x for x in chunks if x.draft or len(x.token_ids) > 1 or not x.samples]
        decodes = len(chunks) - len(others)
        drafted = sum(len(chunk.draft) for chunk in others)
        tokens = decodes + sum(len(chunk.token_ids) for chunk in others) + drafted
        sampled = decodes + sum(chunk.samples for chunk in others)
        saves = 0
        if self._padding.state is not None:
            saves = sum([len(chunk.state.saves) for chunk in chunks if chunk.state])
        rows = max(len(chunks), sampled + drafted)
        buckets = self._decoding if tokens == sampled else self._mixed
        for bucket in buckets[bisect_left(buckets, (tokens,)) :]:
            if rows <= bucket.sampled_rows and saves <= bucket.saves:
                return bucket
        return None

    def padded(self, chunks: list[Chunk], bucket: Bucket) -> list[Chunk]:
        """The step with as many tokens as its bucket."""
        if bucket.only_decodes:
            return chunks + [self._one_padding_token] * (bucket.tokens - len(chunks))
        missing = bucket.tokens - sum([len(each.token_ids) + len(each.draft) for each in chunks])
        return [*chunks, replace(self._padding, token_ids=[0] * missing)] if missing else chunks

    def load(self, bucket: Bucket, step: Packed) -> tuple[Tensor, Tensor, Tensor]:
        """`GraphInputs.load`. The caller may change the token ids until the replay."""
        return self._inputs[bucket].load(step)

    def replay(self, bucket: Bucket) -> Tensor:
        """`GraphInputs.run`. The logits last until the next replay, in the device's order."""
        self._launches[bucket]()
        self.replays += 1
        return self._logits

    def _inputs_for(self, bucket: Bucket, buffer: StepBuffer) -> GraphInputs | None:
        """None if the back end's attention cannot be replayed."""
        pool = self._pool
        stored_sequences, table_pages = self._tables.on_host.shape
        sequences, most_rows = bucket.tokens, 1
        if not bucket.only_decodes:  # the padding is one more sequence
            sequences = min(bucket.sampled_rows + 1, bucket.tokens, stored_sequences)
            most_rows = bucket.tokens
        step = FixedStep(bucket.tokens, sequences, most_rows, table_pages, buffer, self._tables)
        if (attention := pool.fixed_attention(step)) is None:
            return None
        state = pool.fixed_state(step, bucket.saves, self._scratch_page)
        return GraphInputs(bucket, pool, self._tables, buffer, attention, state)


@torch.inference_mode()
def _run(inputs: GraphInputs, decoder: Decoder, logits: Tensor) -> None:
    logits[: inputs.bucket.sampled_rows].copy_(inputs.run(decoder))
