"""How a checkpoint's config says that its linear layers are quantised. Imports no torch."""

import re
from dataclasses import dataclass
from enum import Enum
from fnmatch import fnmatchcase
from typing import NamedTuple

REGEX_PREFIX = "re:"


class Method(Enum):
    """The convention that names and packs the quantised tensors."""

    NONE = "none"
    FP8 = "fp8"
    COMPRESSED_TENSORS = "compressed-tensors"
    MODELOPT = "modelopt"
    MXFP4 = "mxfp4"
    AWQ = "awq"
    GPTQ = "gptq"  # stores each zero point less one
    GPTQ_V2 = "gptq_v2"


class Tile(NamedTuple):
    """The weights that share a scale. None stands for all of the rows or all of the columns."""

    rows: int | None
    columns: int | None

    def grid(self, shape: tuple[int, int]) -> tuple[int, int]:
        """How many tiles cover a matrix, down and across."""
        outputs, inputs = shape
        return -(-outputs // (self.rows or outputs)), -(-inputs // (self.columns or inputs))


PER_TENSOR = Tile(None, None)
PER_CHANNEL = Tile(1, None)


@dataclass(frozen=True)
class Scheme:
    name: str  # for people: "NVFP4"
    bits: int
    tile: Tile
    tile_bytes: int  # of a scale with its zero point, on a GPU
    has_fp8_inputs: bool = False  # the config declares that activations are quantised to FP8

    def row_bytes(self, inputs: int) -> int:
        """What a loaded row takes. Each row has its own copy of a tile's scale."""
        _, groups = self.tile.grid((1, inputs))
        return inputs * self.bits // 8 + groups * self.tile_bytes


NVFP4 = Scheme("NVFP4", 4, Tile(1, 16), 1)
MXFP4 = Scheme("MXFP4", 4, Tile(1, 32), 1)
MXFP8 = Scheme("MXFP8", 8, Tile(1, 32), 1)
# What `--quantization` makes of 16-bit weights on a GPU.
ROUNDED_INT8 = Scheme("int8", 8, Tile(1, 128), 4)
ROUNDED_INT4 = Scheme("int4", 4, Tile(1, 64), 4)


class Rule(NamedTuple):
    """The scheme of the layers that a pattern matches, which is None if they are not quantised.

    A pattern is a regular expression after "re:", or else a glob for whole parts of a dotted name.
    """

    pattern: str
    scheme: Scheme | None

    def matches(self, layer: str) -> bool:
        if self.pattern.startswith(REGEX_PREFIX):
            return re.match(self.pattern.removeprefix(REGEX_PREFIX), layer) is not None
        parts = f".{self.pattern.strip('.')}."
        return fnmatchcase(f".{layer}.", f"*{parts}*") if "*" in parts else parts in f".{layer}."


@dataclass(frozen=True)
class QuantizationConfig:
    """The rules serve estimates, and say which layers have FP8 activations.

    The loader sees from a layer's tensors how its weights are quantised.
    """

    method: Method = Method.NONE
    rules: tuple[Rule, ...] = ()  # the first that matches a layer decides
    has_fp8_kv_scales: bool = True  # false if any stored KV scales are those of another type

    @property
    def schemes(self) -> list[Scheme]:
        return list(dict.fromkeys(rule.scheme for rule in self.rules if rule.scheme))

    @property
    def names(self) -> tuple[str, ...]:
        """For people: ("FP8", "NVFP4")."""
        return tuple(dict.fromkeys(scheme.name for scheme in self.schemes))

    def scheme_of(self, layer: str) -> Scheme | None:
        return next((rule.scheme for rule in self.rules if rule.matches(layer)), None)
