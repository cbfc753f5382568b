"""How much of a rank's weights is resident, is read by a step, and is multiplied by a token."""

from typing import NamedTuple

from kvgrove.kernels import ops
from kvgrove.models.graph import Graph
from kvgrove.models.layers.model import EMBEDDING, OUTPUT
from kvgrove.models.sharding import Shard
from kvgrove.models.weights.declarations import Part, Projection
from kvgrove.models.weights.schemes import ROUNDED_INT4, ROUNDED_INT8, Scheme
from kvgrove.models.weights.sensitivity import Sensitivity
from kvgrove.protocol import Quantization


class _Experts(NamedTuple):
    """Those of one layer that the rank holds."""

    values: int
    size_bytes: int
    chosen_share: float  # the chance that a token chooses a given one


class WeightSizes:
    def __init__(self, shard: Shard, value_bytes: int, rounding: Quantization = "none") -> None:
        """`value_bytes` is the size of a weight that is not quantised. `rounding` is the setting
        `--quantization`.
        """
        self._quantization = shard.config.quantization
        self._value_bytes = value_bytes
        self._rounding = rounding
        self._sensitivity = Sensitivity(shard.graph)
        graph, is_tied = shard.graph, shard.config.model.tied_embeddings

        # A step looks up a few rows of an embedding, and multiplies by all of the output matrix.
        output = graph.tables[OUTPUT]
        self.output_values = output.values
        output_bytes = self._table_bytes(output, True) if is_tied else self._bytes_of(output)
        embedding_bytes = sum(
            self._table_bytes(part, is_tied and name == EMBEDDING)
            for name, part in graph.tables.items()
            if name != OUTPUT
        )

        dense_values = sum(len(kept) for vector, kept in graph.vectors.values() if vector.name)
        dense_bytes = dense_values * value_bytes
        for matrix in graph.matrices.values():
            for part in matrix.parts:
                dense_values += part.values
                if matrix.is_float32:
                    dense_bytes += part.values * 4
                else:
                    dense_bytes += self._bytes_of(part, stored_with=matrix.parts[-1].projection)
        self._always_read_bytes = dense_bytes + output_bytes

        self._experts = [
            self._experts_of(graph, *each) for each in experts_per_token(graph).items()
        ]
        routed_values = sum(each.values * each.chosen_share for each in self._experts)
        self.token_values = dense_values + routed_values  # without the output matrix
        self.unchosen_values = round(sum(each.values for each in self._experts) - routed_values)
        self.resident_bytes = (
            embedding_bytes
            + dense_bytes
            + sum(each.size_bytes for each in self._experts)
            + (0 if is_tied else output_bytes)
        )

    def step_bytes(self, tokens: float) -> float:
        """An expert is read if any token chooses it. Tokens are taken to choose at random."""
        return self._always_read_bytes + sum(
            each.size_bytes * (1 - (1 - each.chosen_share) ** tokens) for each in self._experts
        )

    def _bytes_of(self, part: Part, stored_with: Projection | None = None) -> int:
        """Parts that are stacked are all rounded as the last is."""
        is_sensitive = self._sensitivity.is_sensitive(stored_with or part.projection)
        scheme = self._quantization.scheme_of(part.projection.name)
        return self._bytes_in(part, scheme or self._rounded_scheme(is_sensitive))

    def _table_bytes(self, part: Part, gives_logits: bool) -> int:
        """An embedding that the checkpoint has quantised is dequantised as it loads."""
        return self._bytes_in(part, self._rounded_scheme(gives_logits))

    def _rounded_scheme(self, is_sensitive: bool) -> Scheme | None:
        if self._rounding == "none":
            return None
        return ROUNDED_INT4 if self._rounding == "int4" and not is_sensitive else ROUNDED_INT8

    def _bytes_in(self, part: Part, scheme: Scheme | None) -> int:
        if scheme is None:
            return part.values * self._value_bytes
        bias_bytes = self._value_bytes if part.adds_bias else 0
        return len(part.rows) * (scheme.row_bytes(len(part.columns)) + bias_bytes)

    def _experts_of(self, graph: Graph, name: str, top_k: int) -> _Experts:
        """All are taken to be quantised like the first."""
        declared, kept = graph.experts[name]
        bytes_of_one = sum(
            self._bytes_of(Part(each, range(each.outputs), range(each.inputs), each.has_bias))
            for each in declared.projections(0)
        )
        count = len(kept)
        return _Experts(
            count * declared.values_of_one, count * bytes_of_one, top_k / declared.count
        )


def experts_per_token(graph: Graph) -> dict[str, int]:
    """By the name of each layer's experts."""
    top_k = {op.output: op.routing.top_k for op in graph.ops if isinstance(op, ops.Route)}
    return {op.experts: top_k[op.inputs[1]] for op in graph.ops if isinstance(op, ops.Experts)}
