"""How weights and KV are stored. A format is a value that a back end is given, not a back end."""

from dataclasses import dataclass

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
INT4_ROW_MULTIPLE = 32  # a weight can change from 4 bits to 8 only after whole runs of so many


@dataclass(frozen=True)
class Dense:
    """Each number in the back end's `dtype`."""


@dataclass(frozen=True)
class Float32:
    """Weights and results in float32, whatever the back end's `dtype` is. Routers use it."""


@dataclass(frozen=True)
class Int8:
    """Weights that are rotated and rounded as they load. `kernels/int8.py` defines the result."""

    def int4_rows(self, rows: int) -> int:
        """How many of a weight's first rows are stored in 4 bits."""
        return 0


@dataclass(frozen=True)
class Int4(Int8):
    """int8 weights that are rounded again, to 4 bits. `kernels/int4.py` defines the result."""

    int8_rows: int = 0  # at least so many of the last rows stay at 8 bits. Not for a gated weight

    def int4_rows(self, rows: int) -> int:
        if not self.int8_rows:
            return rows
        return max(rows - self.int8_rows, 0) // INT4_ROW_MULTIPLE * INT4_ROW_MULTIPLE


@dataclass(frozen=True, eq=False)
class Fp8KV:
    """KV in which x is stored as the e4m3 nearest to x / scale, saturating at FP8_MAX."""

    key_scales: Tensor  # [layers, KH], float32, positive, on the host
    value_scales: Tensor

    def __repr__(self) -> str:
        return f"Fp8KV({self.key_scales.tolist()}, {self.value_scales.tolist()})"

    def stacked_scales(self) -> Tensor:
        """[2, layers, KH]: of the keys, then of the values."""
        return torch.stack((self.key_scales, self.value_scales))


@dataclass(frozen=True, eq=False)
class Int8KV:
    """KV in 8-bit integers, with scales for each token. `kernels/int8_kv.py` defines it."""

    # [layers, KH, D], float32 powers of two, on the host. Two elements that rotate together have
    # the same one.
    key_smoothing: Tensor

    def __repr__(self) -> str:
        return f"Int8KV({self.key_smoothing.tolist()})"


WeightFormat = Dense | Float32 | Int8  # for a weight that the checkpoint has not packed
KVFormat = Dense | Fp8KV | Int8KV

DENSE = Dense()
FLOAT32 = Float32()
INT8 = Int8()
INT4 = Int4()
