"""What a back end provides. `reference` defines the meaning of each operation.

Shapes: T tokens in the step, packed with no padding; S sequences; H query heads; KH KV heads;
D head size. Activations are contiguous tensors of `Backend.activation_dtype`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvgrove.kernels.transfers import Download, upload

Linear = Callable[[Tensor], Tensor]  # [T, in] -> [T, out]; T may be 0

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0


@dataclass(frozen=True, eq=False)
class KVScales:
    """An fp8 pool stores x as the e4m3 nearest to x / scale, saturating at FP8_MAX."""

    keys: Tensor  # [layers, KH], float32, positive, on the host
    values: Tensor

    def __repr__(self) -> str:
        return f"KVScales({self.keys.tolist()}, {self.values.tolist()})"


@dataclass(frozen=True)
class KVShape:
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    page_tokens: int
    fp8_scales: KVScales | None = None  # without them, KV has the type of the weights


@dataclass(frozen=True)
class Batch:
    """Where a step's tokens sit. Sequence s has the rows query_starts[s]:query_starts[s + 1].

    Those rows are the last tokens of its context. The arrays are on the host and stay valid only
    until the next step. A page table's entries past its context are arbitrary valid page numbers.
    """

    query_starts: NDArray[np.int32]  # [S + 1]
    context_tokens: NDArray[np.int32]  # [S], this step's tokens included
    page_tables: NDArray[np.int32]  # [S, pages], contiguous
    positions: NDArray[np.int32]  # [T]
    slots: NDArray[np.int64]  # [T], page * page_tokens + offset in the page

    @classmethod
    def pack(cls, chunks: Sequence[tuple[int, int, Sequence[int]]], page_tokens: int) -> "Batch":
        """Lay out chunks given as (first position, token count, page table)."""
        starts = np.array([start for start, _, _ in chunks], np.int32)
        counts = np.array([count for _, count, _ in chunks], np.int32)
        page_tables = np.zeros((len(chunks), max(len(pages) for _, _, pages in chunks)), np.int32)
        for row, (_, _, pages) in zip(page_tables, chunks, strict=True):
            row[: len(pages)] = pages
        return cls.from_tables(starts, counts, page_tables, page_tokens)

    @classmethod
    def from_tables(
        cls,
        starts: NDArray[np.int32],
        counts: NDArray[np.int32],
        page_tables: NDArray[np.int32],
        page_tokens: int,
    ) -> "Batch":
        query_starts = np.zeros(len(counts) + 1, np.int32)
        np.cumsum(counts, out=query_starts[1:])
        owners = np.repeat(np.arange(len(counts)), counts)
        positions = np.arange(len(owners), dtype=np.int32) + (starts - query_starts[:-1])[owners]
        pages_of_rows = page_tables[owners, positions // page_tokens].astype(np.int64)
        slots = pages_of_rows * page_tokens + positions % page_tokens
        return cls(query_starts, starts + counts, page_tables, positions, slots)

    def check_decodes(self, rows: int, table_pages: int) -> None:
        """Raise unless it fits a `FixedAttention` of this size."""
        sequences, pages = self.page_tables.shape
        if not sequences == len(self.positions) == rows or pages > table_pages:
            raise ValueError(
                f"expected {rows} sequences of one token and up to {table_pages} pages, got "
                f"{sequences} with {len(self.positions)} tokens and {pages} pages"
            )


@dataclass(frozen=True)
class Rotary:
    """The step's rotation angles. Element i of a head turns with element i + D/2."""

    cos: Tensor  # [T, D/2], float32
    sin: Tensor


@dataclass(frozen=True)
class HeadNorm:
    """RMS norm over each query and key head, before the rotation."""

    query_weight: Tensor  # [D], from Backend.vector
    key_weight: Tensor
    eps: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    head_norm: HeadNorm | None
    attention_output: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


class Attention(ABC):
    """One step's view of the pool, shared by all layers."""

    @abstractmethod
    def rotate_and_write(
        self, layer: int, qkv: Tensor, rotary: Rotary, norm: HeadNorm | None
    ) -> Tensor:
        """Store the keys and values of qkv [T, (H + 2 KH) D] and return the queries [T, H, D].

        May overwrite qkv.
        """

    @abstractmethod
    def attend(self, layer: int, queries: Tensor) -> Tensor:
        """Causal attention over each sequence's pages, scaled by 1/sqrt(D): [T, H D].

        Slots past a context hold other requests' leftovers, NaN included, and have no effect.
        """


class FixedAttention(Attention):
    """For steps of a fixed number of sequences with one token each.

    What `rotate_and_write` and `attend` launch can be captured in a CUDA graph: it depends on the
    batch only through device buffers that never move.
    """

    @abstractmethod
    def load(self, batch: Batch) -> None:
        """Refill the buffers, outside the graph and before the step. Rows may share a slot."""


class KVPool(ABC):
    """Pages of keys and values, in a layout that only the back end knows."""

    shape: KVShape

    @abstractmethod
    def _paged(self) -> Tensor:
        """All its memory as uint8: [parts, pages, bytes of one part of a page]."""

    @abstractmethod
    def _arrangement(self) -> str:
        """Text that differs whenever a value has another type or place within a page."""

    @property
    def page_format(self) -> str:
        """Pools can take each other's pages only if this is equal."""
        described = repr((self.shape, self._arrangement()))
        return blake2b(described.encode(), digest_size=16).hexdigest()

    @property
    def page_bytes(self) -> int:
        return self._paged()[:, 0].numel()

    @torch.inference_mode()
    def export_pages(self, pages: list[int]) -> Callable[[], memoryview]:
        """Launch a copy of whole pages, which work that is launched later cannot change.

        What it returns waits for the copy, in any thread, and gives the pages one after another.
        """
        paged = self._paged()
        download = Download(torch.stack([paged[:, page] for page in pages]).flatten())
        # Pinned memory is scarce, and comes in powers of two.
        return lambda: (download.result().copy() if paged.is_cuda else download.result()).data

    @torch.inference_mode()
    def import_pages(self, pages: list[int], data: memoryview) -> None:
        """Launch the filling of pages with what `export_pages` gave for as many."""
        paged = self._paged()
        values = upload(np.frombuffer(data, np.uint8), paged.device)
        for page, value in zip(pages, values.view(len(pages), len(paged), -1), strict=True):
            paged[:, page] = value

    @abstractmethod
    def copy_page(self, source: int, target: int, tokens: int) -> None:
        """Start the page `target` with the first tokens of `source`, which may be the same page."""

    @abstractmethod
    def move(self, sources: NDArray[np.int64], targets: NDArray[np.int64], turn: Rotary) -> None:
        """Copy slots in every layer, and turn the keys by one row of angles. None is in both."""

    @abstractmethod
    def attention(self, batch: Batch) -> Attention: ...

    def prepare(self) -> bool:
        """Do a few milliseconds of what would slow a later step. False if there is nothing."""
        return False

    def fixed_attention(self, rows: int, table_pages: int) -> FixedAttention | None:
        """For batches of `rows` sequences of at most `table_pages` pages; None if it is no gain."""
        return None


class Vocabulary(ABC):
    """A [vocabulary, hidden] matrix, stored once even where it is both embedding and output."""

    @abstractmethod
    def embed(self, token_ids: Tensor) -> Tensor:
        """[T] int64 -> [T, hidden], a new tensor."""

    @abstractmethod
    def logits(self, x: Tensor) -> Tensor:
        """[T, hidden] -> [T, vocabulary], float32."""


class FusedLayers(ABC):
    """All that `Decoder.run` does after the embedding, as one operation."""

    @abstractmethod
    def serves(self, attention: Attention) -> bool:
        """Not if it is over another back end's pool."""

    @abstractmethod
    def run(
        self, residual: Tensor, rotary: Rotary, attention: Attention, sample_rows: Tensor | None
    ) -> Tensor:
        """The logits. It overwrites `residual`, the embedded tokens [T, hidden]."""


class Backend(ABC):
    """Weights arrive as host tensors of any float type; the back end keeps its own copy."""

    name: str
    device: torch.device
    dtype: torch.dtype  # of matrices, and of KV that is not fp8
    activation_dtype: torch.dtype

    def vector(self, weight: Tensor) -> Tensor:
        """A norm's weight, as the other operations take it."""
        return weight.to(self.dtype).to(self.device, self.activation_dtype, copy=True)

    def kv_dtype(self, shape: KVShape) -> torch.dtype:
        return self.dtype if shape.fp8_scales is None else FP8

    def page_bytes(self, shape: KVShape) -> int:
        values = 2 * shape.layers * shape.kv_heads * shape.head_dim * shape.page_tokens
        return values * self.kv_dtype(shape).itemsize

    @abstractmethod
    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """x -> x weight^T + bias, for a weight [out, in]."""

    @abstractmethod
    def gated_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """x -> silu(gate) * up, where `linear` of the same weight gives [gate, up]."""

    @abstractmethod
    def vocabulary(self, weight: Tensor) -> Vocabulary: ...

    @abstractmethod
    def add_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        """Add `update` to `residual` in place, and return the RMS norm of the sum."""

    def fuse(
        self, layers: Sequence[Layer], final_norm: Tensor, output: Vocabulary, eps: float
    ) -> FusedLayers | None:
        """For matrices just as this back end made them. None if it is no gain."""
        return None

    @abstractmethod
    def kv_pool(self, shape: KVShape, pages: int) -> KVPool: ...
