"""The format in which `--quantization` stores each weight."""

from collections.abc import Sequence
from itertools import takewhile

from kvgrove.kernels.formats import INT8, Int4, WeightFormat
from kvgrove.models.graph import Graph
from kvgrove.models.weights.declarations import Part, Projection
from kvgrove.models.weights.sensitivity import Sensitivity


class Precision:
    """Gives each weight its format. Every format but int4 is the same for all of them."""

    def __init__(self, requested: WeightFormat, graph: Graph) -> None:
        self._requested = requested
        self._is_sensitive = Sensitivity(graph).is_sensitive

    def of_table(self, gives_logits: bool) -> WeightFormat:
        return INT8 if gives_logits and isinstance(self._requested, Int4) else self._requested

    def of_projection(self, projection: Projection) -> WeightFormat:
        if isinstance(self._requested, Int4) and self._is_sensitive(projection):
            return INT8
        return self._requested

    def of_stack(self, parts: Sequence[Part]) -> WeightFormat:
        """The sensitive parts of a stack are its last, as in queries, keys and values."""
        if not isinstance(self._requested, Int4):
            return self._requested
        last = list(takewhile(lambda part: self._is_sensitive(part.projection), reversed(parts)))
        if len(last) == len(parts):
            return INT8
        return Int4(int8_rows=sum(len(part.rows) for part in last))
