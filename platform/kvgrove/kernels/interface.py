"""What a back end provides. `reference` defines the meaning of each operation.

Shapes: T tokens in the step, packed with no padding; S sequences; H query heads; KH KV heads;
D head size. Activations are contiguous tensors of `Backend.activation_dtype`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvgrove.kernels.formats import DENSE, FP8, Fp8KV, KVFormat, WeightFormat
from kvgrove.kernels.ops import Op, Value, WriteKV
from kvgrove.kernels.transfers import Download, upload

Linear = Callable[[Tensor], Tensor]  # [T, in] -> [T, out]; T may be 0


@dataclass(frozen=True)
class KVShape:
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    page_tokens: int
    format: KVFormat = DENSE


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
    """The step's rotation angles. Element i of a head rotates with element i + D/2."""

    cos: Tensor  # [T, D/2], float32
    sin: Tensor


@dataclass(frozen=True)
class HeadNorm:
    """RMS norm over each query and key head, before the rotation."""

    query_weight: Tensor  # [D], from Backend.vector
    key_weight: Tensor
    eps: float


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
    def attend(self, layer: int, queries: Tensor, scale: float) -> Tensor:
        """Causal attention over each sequence's pages, with scores times `scale`: [T, H D].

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
    def move(
        self, sources: NDArray[np.int64], targets: NDArray[np.int64], rotation: Rotary
    ) -> None:
        """Copy slots in every layer, and rotate the keys. No slot is both a source and a target.

        `rotation` has a row of angles for each layer.
        """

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


@dataclass(frozen=True)
class Weights:
    """A model's loaded weights, by the names that its operations give."""

    tables: Mapping[str, Vocabulary]
    matrices: Mapping[str, Linear]
    vectors: Mapping[str, Tensor]

    def head_norm(self, op: WriteKV) -> HeadNorm | None:
        if op.head_norm is None:
            return None
        query_weight, key_weight, eps = op.head_norm
        return HeadNorm(self.vectors[query_weight], self.vectors[key_weight], eps)


@dataclass(frozen=True, slots=True)
class StepInputs:
    """What operations read of a step, beside their input values. Tensors are on the device."""

    token_ids: Tensor  # [T]
    rotaries: Sequence[Rotary]  # one for each kind of RoPE that the model has
    attention: Attention
    sample_rows: Tensor | None  # None for all rows


# Takes the `StepInputs` and then the input tensors, and returns the output tensors.
Launch = Callable[..., Sequence[Tensor]]


class Backend(ABC):
    """Weights arrive as host tensors of any float type; the back end keeps its own copy."""

    name: str
    device: torch.device
    dtype: torch.dtype  # of dense matrices and dense KV
    activation_dtype: torch.dtype

    def vector(self, weight: Tensor) -> Tensor:
        """A norm's weight, as the other operations take it."""
        return weight.to(self.dtype).to(self.device, self.activation_dtype, copy=True)

    def kv_dtype(self, shape: KVShape) -> torch.dtype:
        return FP8 if isinstance(shape.format, Fp8KV) else self.dtype

    def page_bytes(self, shape: KVShape) -> int:
        values = 2 * shape.layers * shape.kv_heads * shape.head_dim * shape.page_tokens
        return values * self.kv_dtype(shape).itemsize

    @abstractmethod
    def linear(self, weight: Tensor, bias: Tensor | None, format: WeightFormat = DENSE) -> Linear:
        """x -> x weight^T + bias, for a weight [out, in]."""

    @abstractmethod
    def gated_linear(
        self, weight: Tensor, bias: Tensor | None, format: WeightFormat = DENSE
    ) -> Linear:
        """x -> silu(gate) * up, where `linear` of the same weight gives [gate, up]."""

    @abstractmethod
    def vocabulary(self, weight: Tensor, format: WeightFormat = DENSE) -> Vocabulary: ...

    @abstractmethod
    def add_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        """Add `update` to `residual` in place, and return the RMS norm of the sum."""

    def can_fuse(self, op: Op, weights: Weights) -> bool:
        """Whether `fuse` takes this operation."""
        return False

    def fuse(
        self,
        run: Sequence[Op],
        weights: Weights,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
    ) -> Launch:
        """One call for consecutive operations, over this back end's own pool.

        Operations that work in place change the tensors of `inputs`.
        """
        raise NotImplementedError

    @abstractmethod
    def kv_pool(self, shape: KVShape, pages: int) -> KVPool: ...
