"""What a back end provides. `reference` defines the meaning of each operation.

Shapes: T tokens in the step, packed with no padding; S sequences; H query heads; KH KV heads;
D head size. Activations are contiguous tensors of `Backend.activation_dtype`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvgrove.kernels.formats import DENSE, FP8, Fp8KV, Int8KV, KVFormat, WeightFormat
from kvgrove.kernels.functions import norm_groups, run_experts
from kvgrove.kernels.ops import GLU, Activation, NormGroups, Op, Recurrence, Value, WriteKV
from kvgrove.kernels.packed import Packed
from kvgrove.kernels.page_layout import int8_dim, int8_head_bytes
from kvgrove.kernels.page_memory import PageMemory
from kvgrove.kernels.page_tables import ListedTables, PageTables, TableStore
from kvgrove.kernels.recurrence import run_recurrence
from kvgrove.kernels.state import HostStateBatch, RecurrentState
from kvgrove.kernels.step_buffer import StepBuffer

Weight = Tensor | Packed  # [out, in], on the host
Linear = Callable[[Tensor], Tensor]  # [T, in] -> [T, out]; T may be 0
ExpertLayer = Callable[[Tensor, Tensor], Tensor]  # as `ops.Experts`


@dataclass(frozen=True)
class KVShape:
    """A KV cache group: attention layers that are alike, and so share a pool and a step's plan."""

    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    page_tokens: int
    format: KVFormat = DENSE
    window: int | None = None  # a query sees this many tokens, its own included
    unrotated_dim: int = 0  # RoPE leaves so many elements at the end of each head alone

    @property
    def rotary_pairs(self) -> int:
        return (self.head_dim - self.unrotated_dim) // 2

    @property
    def key_dim(self) -> int:
        """The elements of a stored key."""
        return int8_dim(self.head_dim) if isinstance(self.format, Int8KV) else self.head_dim

    def of_layers(self, layers: range) -> "KVShape":
        kept, format = slice(layers.start, layers.stop), self.format
        if isinstance(format, Fp8KV):
            format = Fp8KV(format.key_scales[kept], format.value_scales[kept])
        elif isinstance(format, Int8KV):
            format = Int8KV(format.key_smoothing[kept])
        return replace(self, layers=len(layers), format=format)


@dataclass(frozen=True)
class Batch:
    """Where a step's tokens sit. Sequence s has the rows query_starts[s]:query_starts[s + 1].

    Those rows are the last tokens of its context. The arrays are on the host and stay valid only
    until the next step. A page table's entries past its context are arbitrary valid page numbers.
    """

    query_starts: NDArray[np.int32]  # [S + 1]
    context_tokens: NDArray[np.int32]  # [S], this step's tokens included
    tables: PageTables
    positions: NDArray[np.int32]  # [T]
    slots: NDArray[np.int64]  # [T], page * page_tokens + offset in the page
    # For each page of a window block (`StateSize`): the same rows, with a sequence's positions
    # counted from the first block that it reads.
    windows: tuple["Batch", ...] = ()
    state: HostStateBatch | None = None  # for a model with recurrent layers

    @property
    def page_tables(self) -> NDArray[np.int32]:
        """[S, pages], contiguous."""
        return self.tables.by_sequence

    @classmethod
    def pack(cls, chunks: Sequence[tuple[int, int, Sequence[int]]], page_tokens: int) -> "Batch":
        """Lay out chunks given as (first position, token count, page table)."""
        starts = np.array([start for start, _, _ in chunks], np.int32)
        counts = np.array([count for _, count, _ in chunks], np.int32)
        page_tables = np.zeros((len(chunks), max(len(pages) for _, _, pages in chunks)), np.int32)
        for row, (_, _, pages) in zip(page_tables, chunks, strict=True):
            row[: len(pages)] = pages
        return cls.from_tables(starts, counts, ListedTables(page_tables), page_tokens)

    @classmethod
    def from_tables(
        cls,
        starts: NDArray[np.int32],
        counts: NDArray[np.int32],
        tables: PageTables,
        page_tokens: int,
    ) -> "Batch":
        query_starts = np.zeros(len(counts) + 1, np.int32)
        counts.cumsum(out=query_starts[1:])
        positions, rows = starts, tables.rows
        if (counts != 1).any():
            rows = rows.repeat(counts)
            offsets = (starts - query_starts[:-1]).repeat(counts)
            positions = np.arange(len(rows), dtype=np.int32) + offsets
        columns, in_page = np.divmod(positions, page_tokens)
        slots = tables.pages[rows, columns].astype(np.int64) * page_tokens + in_page
        return cls(query_starts, starts + counts, tables, positions, slots)


@dataclass(frozen=True)
class FixedStep:
    """The batches that one CUDA graph runs, and where it reads them."""

    tokens: int  # exactly
    sequences: int  # at most
    most_rows: int  # of one sequence
    table_pages: int  # that a context may fill
    buffer: StepBuffer
    store: TableStore | None = None  # it has the page tables, or else they go in the buffer

    def check(self, batch: Batch, page_tokens: int) -> None:
        """Raise unless the batch is one of those."""
        tokens, sequences = len(batch.positions), len(batch.context_tokens)
        rows = int(np.diff(batch.query_starts).max())
        pages = -(-int(batch.context_tokens.max()) // page_tokens)
        fits = sequences <= self.sequences and rows <= self.most_rows and pages <= self.table_pages
        if tokens != self.tokens or not fits:
            raise ValueError(
                f"expected {self.tokens} tokens in up to {self.sequences} sequences, each with up "
                f"to {self.most_rows} rows and {self.table_pages} pages; got {tokens} in "
                f"{sequences}, with {rows} rows and {pages} pages"
            )


@dataclass(frozen=True)
class Rotary:
    """The step's rotation angles for P pairs. Element i of a head rotates with element i + P."""

    cos: Tensor  # [T, P], float32
    sin: Tensor
    query_scales: Tensor | None = None  # [T], float32: a factor for each token's queries


@dataclass(frozen=True)
class HeadNorm:
    """RMS norm over each query and key head, before the rotation."""

    query_weight: Tensor  # [D], from Backend.vector
    key_weight: Tensor
    eps: float
    norms_values: bool = False  # with no weight


class Attention(ABC):
    """One step's view of a pool, shared by all its layers."""

    @abstractmethod
    def rotate_and_write(
        self, layer: int | None, qkv: Tensor, rotary: Rotary, norm: HeadNorm | None
    ) -> Tensor:
        """Store the keys and values of qkv [T, (H + 2 KH) D] and return the queries [T, H, D].

        May overwrite qkv. With no layer, qkv is only queries [T, H D] and nothing is stored.
        """

    @abstractmethod
    def attend(
        self, layer: int, queries: Tensor, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        """Causal attention over each sequence's pages, with scores times `scale`: [T, H D].

        `sinks` [H] are scores that take part in each softmax and have no value.
        Slots past a context hold leftovers of any kind, NaN included, and have no effect.
        """


class FixedAttention(Attention):
    """For the batches of a `FixedStep`.

    What `rotate_and_write` and `attend` launch can be captured in a CUDA graph: it depends on the
    batch only through device buffers that never move.
    """

    @abstractmethod
    def load(self, batch: Batch) -> None:
        """Write the batch to the step's buffer, for the caller to upload. Rows may share a slot."""


class KVPool(ABC):
    """Some layers' keys and values, in a part of each page that the back end lays out."""

    shape: KVShape

    @abstractmethod
    def arrangement(self) -> str:
        """Text that differs whenever a value has another type or place within a page."""

    @abstractmethod
    def move(
        self, sources: NDArray[np.int64], targets: NDArray[np.int64], rotation: Rotary
    ) -> None:
        """Copy slots in every layer, and rotate the keys. No slot is both a source and a target.

        `rotation` has a row of angles for each layer.
        """

    @abstractmethod
    def attention(self, batch: Batch) -> Attention: ...

    def fixed_attention(self, step: FixedStep) -> FixedAttention | None:
        """None if it is no gain."""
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
    experts: Mapping[str, ExpertLayer]

    def head_norm(self, op: WriteKV) -> HeadNorm | None:
        if (norms := op.head_norms) is None:
            return None
        query_weight = self.vectors[norms.query_weight]
        key_weight = self.vectors[norms.key_weight]
        return HeadNorm(query_weight, key_weight, norms.eps, norms.norms_values)

    def scalar(self, factor: float | str) -> float:
        return float(self.vectors[factor]) if isinstance(factor, str) else factor

    def optional_vector(self, name: str | None) -> Tensor | None:
        return None if name is None else self.vectors[name]


@dataclass(frozen=True, slots=True)
class StepInputs:
    """What operations read of a step, beside their input values. Tensors are on the device."""

    token_ids: Tensor  # [T]
    rotaries: Sequence[Rotary]  # one for each kind of RoPE that the model has
    attention: Sequence[Attention]  # one for each pool of the KV cache
    sample_rows: Tensor | None  # None for all rows
    state: RecurrentState | None = None  # None if the model has no recurrent operation


# Takes the `StepInputs` and then the input tensors, and returns the output tensors.
Launch = Callable[..., Sequence[Tensor]]


class Backend(ABC):
    """Weights arrive on the host, packed or of any float type. The back end keeps its own copy."""

    name: str
    device: torch.device
    dtype: torch.dtype  # of dense matrices and dense KV
    activation_dtype: torch.dtype
    # Set once a loaded operation depends on a value on the host, which a CUDA graph cannot hold.
    waits_for_device = False

    def vector(self, weight: Tensor) -> Tensor:
        """A norm's weight or the like, as the other operations take it."""
        return weight.to(self.device, torch.float32, copy=True)

    def kv_dtype(self, shape: KVShape) -> torch.dtype:
        if isinstance(shape.format, Int8KV):
            return torch.int8
        return FP8 if isinstance(shape.format, Fp8KV) else self.dtype

    def page_bytes(self, shape: KVShape) -> int:
        heads = shape.layers * shape.kv_heads * shape.page_tokens
        if isinstance(shape.format, Int8KV):
            return heads * int8_head_bytes(shape.head_dim)
        return heads * 2 * shape.head_dim * self.kv_dtype(shape).itemsize

    @abstractmethod
    def linear(self, weight: Weight, bias: Tensor | None, format: WeightFormat = DENSE) -> Linear:
        """x -> x weight^T + bias. A packed weight stays packed, whatever `format` is."""

    @abstractmethod
    def gated_linear(
        self,
        weight: Weight,
        bias: Tensor | None,
        format: WeightFormat = DENSE,
        glu: GLU = Activation.SILU,
    ) -> Linear:
        """x -> glu(gate, up), where `linear` of the same weight gives [gate, up]."""

    def experts(
        self,
        gate_ups: Sequence[Linear],
        downs: Sequence[Linear],
        first_expert: int,
        self_gate: Activation | None = None,
    ) -> ExpertLayer:
        """The experts from the index `first_expert` on. Routes to any other expert add nothing.

        With `self_gate`, the result of a gate_up is multiplied by this activation of itself.
        """
        self.waits_for_device = True
        return partial(run_experts, gate_ups, downs, first_expert, self_gate)

    @abstractmethod
    def vocabulary(self, weight: Weight, format: WeightFormat = DENSE) -> Vocabulary:
        """A packed one need only give logits."""

    @abstractmethod
    def add_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        """Add `update` to `residual` in place, and return the RMS norm of the sum."""

    def norm_groups(self, op: NormGroups, weight: Tensor) -> Callable[[Tensor], Tensor]:
        return lambda x: norm_groups(x, op.group_size, weight, op.eps)

    def recurrence(self, op: Recurrence, vectors: Mapping[str, Tensor]) -> Callable[..., Tensor]:
        """The operation as a function of the step's `RecurrentState` and its input tensors."""
        self.waits_for_device = True
        return partial(run_recurrence, op, vectors)

    def can_fuse(self, op: Op, weights: Weights) -> bool:
        """Whether `fuse` takes this operation."""
        return False

    def fused_length(self, run: Sequence[Op]) -> int:
        """How many of the first of these operations one call takes. `can_fuse` holds for each."""
        return len(run)

    def fuse(
        self,
        run: Sequence[Op],
        weights: Weights,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        dead: Container[Value] = (),
    ) -> Launch:
        """One call for consecutive operations, over this back end's own pool.

        Operations that work in place change the tensors of `inputs`. Nothing reads the `dead`
        values after the call, so their tensors need not be changed.
        """
        raise NotImplementedError

    def page_memory(self, pages: int, page_bytes: int) -> PageMemory:
        return PageMemory(torch.empty((pages, page_bytes), dtype=torch.uint8, device=self.device))

    @abstractmethod
    def kv_pool(self, shape: KVShape, memory: Tensor) -> KVPool:
        """A pool in uint8 [pages, `page_bytes(shape)`], which are columns of a `page_memory`."""
