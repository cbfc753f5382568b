"""The rotary position embedding of an attention layer. `models/rotary.py` computes its angles."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct

from kvgrove.models.folder.files import Count, Positive


class LinearScaling(Struct, frozen=True):
    factor: Positive


class Llama3Scaling(Struct, frozen=True):
    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Count

    def __post_init__(self) -> None:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must be greater than low_freq_factor")


class YarnScaling(Struct, frozen=True):
    factor: Positive
    original_max_position_embeddings: Count
    attention_factor: Positive | None = None
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True

    def amplitude(self) -> float:
        """The factor of the cosines and sines."""

        def growth(weight: float) -> float:
            return 0.1 * weight * math.log(max(self.factor, 1)) + 1

        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return growth(self.mscale) / growth(self.mscale_all_dim)
        return growth(1)


class QueryScaling(NamedTuple):
    """Queries are multiplied by 1 + beta * ln(1 + position // trained_tokens)."""

    beta: float
    trained_tokens: int


@dataclass(frozen=True)
class Rope:
    rotary_dim: int  # the elements of a head past these do not rotate
    theta: float | None  # None for a layer without positions, whose angles are all zero
    scaling: LinearScaling | Llama3Scaling | YarnScaling | None = None
    moving_pairs: int | None = None  # if set, the angles of all later pairs are zero
    query_scaling: QueryScaling | None = None
