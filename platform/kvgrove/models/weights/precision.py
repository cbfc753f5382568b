"""Which weights `--quantization int4` leaves at 8 bits.

A few matrices cause most of the error that rounding adds to a model's predictions: the keys' and
values', the output's, those of the first and the last layers, and the early down projections, which
make the model's largest activations. The choice depends only on the config, and not on the rank.
"""

import re
from collections.abc import Sequence
from itertools import takewhile

from kvgrove.kernels.formats import INT8, Int4, WeightFormat
from kvgrove.models.graph import Graph
from kvgrove.models.weights.declarations import Part, Projection

_LAYER = re.compile(r"\blayers\.(\d+)\.")
_SMALL_ATTENTION_WEIGHTS = 2**20  # a model this narrow loses more, and saves little here


class Precision:
    """Gives each weight its format. Every format but int4 is the same for all of them."""

    def __init__(self, requested: WeightFormat, graph: Graph) -> None:
        self._requested = requested
        names = [each.parts[0].projection.name for each in graph.matrices.values()]
        self._num_layers = len({found[1] for name in names if (found := _LAYER.search(name))})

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

    def _is_sensitive(self, projection: Projection) -> bool:
        if (found := _LAYER.search(projection.name)) is None:
            return True
        layer, layers = int(found[1]), self._num_layers
        role = projection.name.rpartition(".")[2]
        if role in ("k_proj", "v_proj"):
            return True
        if role in ("q_proj", "o_proj"):
            return projection.inputs * projection.outputs < _SMALL_ATTENTION_WEIGHTS
        if role == "down_proj" and layer < layers // 8:
            return True
        return layer < (layers + 12) // 32 or layers - layer <= (layers + 4) // 16
