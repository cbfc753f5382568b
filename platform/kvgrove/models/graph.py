"""One rank's forward pass as a list of operations, with the weights and the state that they use.

Layers describe themselves by calling a `Graph`. Checking, loading, sharding, sizing and planning
all read it, so a model is defined once. Imports no torch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvgrove.kernels import ops
from kvgrove.kernels.ops import Op, Value
from kvgrove.models.layers.rope import Rope
from kvgrove.models.weights.declarations import Matrix, Part, Projection, RMSNorm, Split


@dataclass(frozen=True)
class KVLayer:
    """The state of one attention layer. Head counts are the whole model's."""

    heads: Split
    kv_heads: Split
    head_dim: int
    rope: Rope
    window: int | None


class Graph:
    """Each method appends operations, records the weights that they name, and returns a result."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.ops: list[Op] = []
        self.parts: dict[str, Part] = {}  # every weight, by its name in the checkpoint
        self.tables: list[str] = []
        self.vectors: list[str] = []
        self.matrices: dict[str, Matrix] = {}
        self.splits: dict[Split, None] = {}  # an ordered set
        self.kv_layers: list[KVLayer] = []
        self.ropes: list[Rope] = []

    def embed(self, table: str, vocab_size: int, hidden_size: int) -> Value:
        self._declare_table(table, vocab_size, hidden_size)
        return self._append(ops.Embed((), Value(hidden_size), table))

    def logits(self, x: Value, table: str, vocab_size: int) -> Value:
        self._declare_table(table, vocab_size, x.width)
        return self._append(ops.Logits((x,), Value(vocab_size), table))

    def add_norm(self, x: Value, update: Value | None, norm: RMSNorm) -> Value:
        """The norm of x. An update is first added to x, in place."""
        inputs = (x,) if update is None else (x, update)
        weight = self._declare_norm(norm)
        return self._append(ops.AddNorm(inputs, Value(x.width), weight, norm.eps))

    def scale(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self._append(ops.Scale((x,), x, factor))

    def column_parallel(
        self, x: Value, projections: Sequence[Projection], *, gated: bool = False
    ) -> Value:
        """The rank's outputs of the projections, side by side, from one matmul.

        If gated, the projections are a gate and an up, and the result is silu(gate) * up.
        """
        weights, biases, width = [], [], 0
        for each in projections:
            kept = self._indices(each.split, each.outputs)
            width += len(kept)
            weight = Part((each.outputs, each.inputs), kept)
            weights.append(self._declare(f"{each.name}.weight", weight))
            if each.has_bias:
                biases.append(self._declare(f"{each.name}.bias", Part((each.outputs,), kept)))
        matrix = Matrix(tuple(weights), tuple(biases), gated)
        return self._matmul(x, matrix, width // 2 if gated else width)

    def row_parallel(self, x: Value, projection: Projection) -> Value:
        """The whole result of a projection, of whose inputs x is the rank's part."""
        name, outputs, inputs = projection.name, projection.outputs, projection.inputs
        kept = self._indices(projection.split, inputs)
        weight = self._declare(f"{name}.weight", Part((outputs, inputs), kept, dim=1))
        biases: tuple[str, ...] = ()
        if projection.has_bias:
            # The ranks' results are summed, so only the first adds the bias.
            bias_part = Part((outputs,), range(outputs if self.rank == 0 else 0))
            bias = self._declare(f"{name}.bias", bias_part)
            biases = (bias,) if self.rank == 0 else ()
        partial = self._matmul(x, Matrix((weight,), biases, is_gated=False), outputs)
        return partial if self.size == 1 else self._append(ops.AllReduce((partial,), partial))

    def attention(
        self, qkv: Value, state: KVLayer, scale: float, head_norms: tuple[RMSNorm, RMSNorm] | None
    ) -> Value:
        """Stores the keys and values in a new layer of the pool, and attends to that layer."""
        layer = len(self.kv_layers)
        self.kv_layers.append(state)
        if state.rope not in self.ropes:
            self.ropes.append(state.rope)
        head_norm = None
        if head_norms is not None:
            query_norm, key_norm = head_norms
            head_norm = (self._declare_norm(query_norm), self._declare_norm(key_norm), key_norm.eps)
        width = len(state.heads.units_of(self.rank, self.size)) * state.head_dim
        rope = self.ropes.index(state.rope)
        queries = self._append(ops.WriteKV((qkv,), Value(width), layer, rope, head_norm))
        return self._append(ops.Attend((queries,), Value(width), layer, scale))

    def token_ids(self, vocab_size: int) -> range:
        """The rank's part of a vocabulary. All are equally long, so the last may pass its end."""
        count = -(-vocab_size // self.size)
        return range(self.rank * count, (self.rank + 1) * count)

    def ops_for_kv(self) -> list[Op]:
        """What a step that samples no token must run."""
        return self.ops[: self._last_index(ops.WriteKV) + 1]

    def ops_for_logits(self) -> list[Op]:
        """All operations. After the last attention, they run for the sampled rows alone."""
        stop = self._last_index(ops.Attend) + 1
        selections: list[Op] = []
        tail: list[Op] = []
        sampled: dict[Value, Value] = {}
        for op in self.ops[stop:]:
            for value in op.inputs:
                if value not in sampled:
                    sampled[value] = Value(value.width, is_sampled=True)
                    selections.append(ops.SelectRows((value,), sampled[value]))
            output = sampled.setdefault(op.output, Value(op.output.width, is_sampled=True))
            inputs = tuple(sampled[value] for value in op.inputs)
            tail.append(replace(op, inputs=inputs, output=output))
        return [*self.ops[:stop], *selections, *tail]

    def _last_index(self, kind: type[Op]) -> int:
        return max(index for index, op in enumerate(self.ops) if isinstance(op, kind))

    def _append(self, op: Op) -> Value:
        self.ops.append(op)
        return op.output

    def _matmul(self, x: Value, matrix: Matrix, width: int) -> Value:
        name = matrix.weights[0]
        self.matrices[name] = matrix
        return self._append(ops.Matmul((x,), Value(width), name))

    def _indices(self, split: Split, length: int) -> range:
        self.splits[split] = None
        return split.indices_of(self.rank, self.size, length)

    def _declare(self, name: str, part: Part) -> str:
        self.parts[name] = part
        return name

    def _declare_norm(self, norm: RMSNorm) -> str:
        name = self._declare(f"{norm.name}.weight", Part((norm.size,), range(norm.size)))
        self.vectors.append(name)
        return name

    def _declare_table(self, name: str, vocab_size: int, hidden_size: int) -> None:
        token_ids = self.token_ids(vocab_size)
        kept = range(vocab_size)[token_ids.start : token_ids.stop]
        self.tables.append(self._declare(name, Part((vocab_size, hidden_size), kept)))
