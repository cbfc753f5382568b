"""One rank's forward pass as a list of operations, with the weights and the state that they use.

Layers describe themselves by calling a `Graph`. Checking, loading, sharding, sizing and planning
all read it, so a model is defined once. Imports no torch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from kvgrove.kernels import ops
from kvgrove.kernels.ops import GLU, Activation, Op, Routing, Value
from kvgrove.models.layers.rope import Rope
from kvgrove.models.weights.declarations import (
    ExpertWeights,
    Indices,
    Matrix,
    Part,
    Projection,
    RMSNorm,
    Runs,
    Section,
    Split,
    Vector,
)


@dataclass(frozen=True)
class KVGroup:
    """What the attention layers of a KV cache group share. Head counts are the whole model's."""

    heads: Split
    kv_heads: Split
    head_dim: int
    rotary_dim: int
    window: int | None


class KVLayer(NamedTuple):
    name: str  # of the attention layer that writes it
    rope: Rope


class HeadNorms(NamedTuple):
    query: RMSNorm
    key: RMSNorm
    norms_values: bool = False  # with no weight


@dataclass(frozen=True, kw_only=True)
class ScanHeads:
    """The heads of an `ops.Scan` and the weights of their decay. Counts are the whole model's."""

    keys: Split
    values: Split
    key_dim: int
    value_dim: int
    a_log: Vector
    dt_bias: Vector


class Graph:
    """Each method appends operations, records the weights that they name, and returns a result."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.ops: list[Op] = []
        # The weights by the names in the operations, each with the part that the rank holds.
        self.tables: dict[str, Part] = {}
        self.matrices: dict[str, Matrix] = {}
        self.vectors: dict[str, tuple[Vector, Indices]] = {}
        self.experts: dict[str, tuple[ExpertWeights, range]] = {}
        self.splits: dict[Split, None] = {}  # an ordered set
        self.kv_groups: dict[KVGroup, list[KVLayer]] = {}
        self.ropes: list[Rope] = []
        self.recurrent_layers: list[ops.StateUnits] = []  # the rank's part of each one's state

    def embed(self, table: str, vocab_size: int, width: int) -> Value:
        self._declare_table(table, vocab_size, width)
        return self._append(ops.Embed((), Value(width), table))

    def logits(self, x: Value, table: str, vocab_size: int) -> Value:
        self._declare_table(table, vocab_size, x.width)
        return self._append(ops.Logits((x,), Value(vocab_size, is_float32=True), table))

    def norm(self, x: Value, norm: RMSNorm, update: Value | None = None) -> Value:
        """The norm of x. An update is first added to x, in place."""
        inputs = (x,) if update is None else (x, update)
        weight = self._declare_vector(norm.weight)
        return self._append(ops.AddNorm(inputs, Value(x.width), weight, norm.eps))

    def norm_columns(self, x: Value, start: int, norm: RMSNorm) -> Value:
        """Norms the columns from `start` in place, as one vector with the other ranks' parts."""
        weight = self._declare_vector(norm.weight)
        return self._append(ops.NormColumns((x,), x, start, weight, norm.eps, self.size > 1))

    def norm_groups(self, x: Value, group_size: int, norm: RMSNorm) -> Value:
        weight = self._declare_vector(norm.weight)
        return self._append(ops.NormGroups((x,), x, group_size, weight, norm.eps))

    def add(self, x: Value, update: Value) -> Value:
        return self._append(ops.Add((x, update), x))

    def scale(self, x: Value, factor: float | Vector) -> Value:
        if isinstance(factor, Vector):
            return self._append(ops.Scale((x,), x, self._declare_vector(factor)))
        return x if factor == 1 else self._append(ops.Scale((x,), x, factor))

    def soft_cap(self, x: Value, cap: float | None) -> Value:
        return self._append(ops.SoftCap((x,), x, cap)) if cap else x

    def gate(self, x: Value, gate: Value, activation: Activation) -> Value:
        return self._append(ops.Gate((x, gate), x, activation))

    def slice(self, x: Value, start: int, width: int) -> Value:
        return self._append(ops.Slice((x,), Value(width), start))

    def all_reduce(self, partial: Value) -> Value:
        return partial if self.size == 1 else self._append(ops.AllReduce((partial,), partial))

    def column_parallel(
        self,
        x: Value,
        projections: Sequence[Projection],
        *,
        glu: GLU | None = None,
        is_float32: bool = False,
    ) -> Value:
        """The rank's outputs of the projections, side by side, from one matmul.

        With `glu`, those outputs are a gate and an up, and the result is their gated product.
        """
        parts = tuple(
            Part(each, self._kept(each, each.outputs), range(each.inputs), each.has_bias)
            for each in projections
        )
        width = sum(len(part.rows) for part in parts)
        return self._matmul(x, Matrix(parts, glu, is_float32), width // 2 if glu else width)

    def row_parallel(self, x: Value, projection: Projection) -> Value:
        """The rank's term of a projection, of whose inputs x is its part. See `all_reduce`."""
        columns = self.indices(projection.split, projection.inputs)
        adds_bias = projection.has_bias and self.rank == 0
        part = Part(projection, range(projection.outputs), columns, adds_bias)
        return self._matmul(x, Matrix((part,)), projection.outputs)

    def route(
        self,
        logits: Value,
        routing: Routing,
        selection_bias: Vector | None,
        expert_scales: Vector | None,
    ) -> Value:
        bias = self._declare_vector(selection_bias) if selection_bias else None
        scales = self._declare_vector(expert_scales) if expert_scales else None
        routes = Value(2 * routing.top_k, is_float32=True)
        return self._append(ops.Route((logits,), routes, routing, bias, scales))

    def routed_experts(self, x: Value, routes: Value, weights: ExpertWeights) -> Value:
        """The rank's term of the result. Each rank holds whole experts."""
        split = Split(weights.count, f"{weights.count} experts")
        self.experts[weights.name] = weights, self.indices(split, weights.count)
        return self._append(ops.Experts((x, routes), Value(x.width), weights.name))

    def attention(
        self,
        qkv: Value,
        group: KVGroup,
        layer: KVLayer,
        scale: float,
        head_norms: HeadNorms | None,
        sinks: Vector | None,
    ) -> Value:
        """Stores the keys and values in a new layer of the group, and attends to that layer.

        If the group has the layer already, qkv is only queries, and they attend to its KV.
        """
        layers = self.kv_groups.setdefault(group, [])
        stores = layer not in layers
        if stores:
            layers.append(layer)
        if layer.rope not in self.ropes:
            self.ropes.append(layer.rope)
        norms = None
        if head_norms is not None:
            query, key, norms_values = head_norms
            weights = self._declare_vector(query.weight), self._declare_vector(key.weight)
            norms = ops.HeadNorms(*weights, query.eps, norms_values)
        group_index, index = list(self.kv_groups).index(group), layers.index(layer)
        width = len(group.heads.units_of(self.rank, self.size)) * group.head_dim
        rope = self.ropes.index(layer.rope)
        stored_in = index if stores else None
        queries = self._append(
            ops.WriteKV((qkv,), Value(width), group_index, stored_in, rope, norms)
        )
        sink_name = self._declare_vector(sinks) if sinks else None
        attend = ops.Attend((queries,), Value(width), group_index, index, scale, sink_name)
        return self._append(attend)

    def convolve(
        self, x: Value, weight: Vector, bias: Vector | None, activation: Activation
    ) -> Value:
        assert weight.taps is not None
        names = self._declare_vector(weight), self._declare_vector(bias) if bias else None
        layer = len(self.recurrent_layers)
        op = ops.Convolve((x,), Value(x.width), layer, weight.taps, *names, activation)
        return self._append(op)

    def delta_rule(self, qkv: Value, ba: Value, heads: ScanHeads) -> Value:
        return self._append(ops.DeltaRule((qkv, ba), **self._scan_fields(heads)))

    def mamba2(
        self, cbx: Value, dt: Value, heads: ScanHeads, skip: Vector, dt_limits: tuple[float, float]
    ) -> Value:
        fields, skip_name = self._scan_fields(heads), self._declare_vector(skip)
        return self._append(ops.Mamba2((cbx, dt), **fields, skip=skip_name, dt_limits=dt_limits))

    def indices(self, split: Split, length: int) -> range:
        """The rank's part of a dimension of this length."""
        self.splits[split] = None
        return split.indices_of(self.rank, self.size, length)

    def ops_for_kv(self) -> list[Op]:
        """What a step that samples no token must run."""
        stop = max(
            index + 1
            for index, op in enumerate(self.ops)
            if isinstance(op, ops.Recurrence)
            or (isinstance(op, ops.WriteKV) and op.layer is not None)
        )
        return self.ops[:stop]

    def ops_for_logits(self) -> list[Op]:
        """All operations. After the last that reads other rows, they run for sampled rows alone."""
        stop = max(
            index + 1
            for index, op in enumerate(self.ops)
            if isinstance(op, ops.Attend | ops.Recurrence)
        )
        selections: list[Op] = []
        tail: list[Op] = []
        sampled: dict[Value, Value] = {}
        for op in self.ops[stop:]:
            for value in op.inputs:
                if value not in sampled:
                    sampled[value] = replace(value, is_sampled=True)
                    selections.append(ops.SelectRows((value,), sampled[value]))
            output = sampled.setdefault(op.output, replace(op.output, is_sampled=True))
            inputs = tuple(sampled[value] for value in op.inputs)
            tail.append(replace(op, inputs=inputs, output=output))
        return [*self.ops[:stop], *selections, *tail]

    def _append(self, op: Op) -> Value:
        self.ops.append(op)
        if isinstance(op, ops.Recurrence):
            self.recurrent_layers.append(op.units)
        return op.output

    def _matmul(self, x: Value, matrix: Matrix, width: int) -> Value:
        first = matrix.parts[0].projection
        name = f"{first.name}[{first.sections[0].start}]" if first.sections else first.name
        self.matrices[name] = matrix
        return self._append(ops.Matmul((x,), Value(width, is_float32=matrix.is_float32), name))

    def _declare_vector(self, vector: Vector) -> str:
        name = vector.name or repr(vector)
        kept = self._kept(vector, vector.size)
        if (taps := vector.taps) is not None:
            runs = kept.ranges if isinstance(kept, Runs) else (kept,)
            by_tap = (
                range(run.start * taps + tap, run.stop * taps, taps)
                for tap in range(taps)
                for run in runs
            )
            kept = Runs(tuple(by_tap))
        self.vectors[name] = vector, kept
        return name

    def _kept(self, weight: Projection | Vector, length: int) -> Indices:
        """The rank's part of a projection's outputs, or of a vector."""
        if not weight.sections:
            return self.indices(weight.split, length)
        runs = tuple(run for section in weight.sections for run in self._runs_of(section))
        return runs[0] if len(runs) == 1 else Runs(runs)

    def _runs_of(self, section: Section) -> Iterator[range]:
        return section.ranges_of(self.indices(section.split, section.size * section.repeats))

    def _scan_fields(self, heads: ScanHeads) -> dict[str, Any]:
        value_heads = len(self.indices(heads.values, heads.values.units))
        return {
            "output": Value(value_heads * heads.value_dim),
            "layer": len(self.recurrent_layers),
            "key_heads": len(self.indices(heads.keys, heads.keys.units)),
            "value_heads": value_heads,
            "key_dim": heads.key_dim,
            "value_dim": heads.value_dim,
            "a_log": self._declare_vector(heads.a_log),
            "dt_bias": self._declare_vector(heads.dt_bias),
        }

    def _declare_table(self, name: str, vocab_size: int, width: int) -> None:
        """Every rank has as many rows, apart from the last."""
        count = -(-vocab_size // self.size)
        rows = range(vocab_size)[self.rank * count : (self.rank + 1) * count]
        self.tables[name] = Part(Projection(name, width, vocab_size), rows, range(width), False)
