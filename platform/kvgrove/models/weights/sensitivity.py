"""Which weights `--quantization int4` leaves at 8 bits. Imports no torch.

A few matrices cause most of the error that rounding adds to a model's predictions: the keys' and
values', the output's, those of the first and the last layers, and the early down projections, which
make the model's largest activations. The choice depends only on the config, and not on the rank.
"""

import re

from kvgrove.models.graph import Graph
from kvgrove.models.weights.declarations import Projection

_LAYER = re.compile(r"\blayers\.(\d+)\.")
_SMALL_ATTENTION_WEIGHTS = 2**20  # a model this narrow loses more, and saves little here


class Sensitivity:
    def __init__(self, graph: Graph) -> None:
        names = [each.parts[0].projection.name for each in graph.matrices.values()]
        self._num_layers = len({found[1] for name in names if (found := _LAYER.search(name))})

    def is_sensitive(self, projection: Projection) -> bool:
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
