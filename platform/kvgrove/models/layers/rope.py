"""The rotary position embedding of an attention layer. `models/rotary.py` computes its angles."""

from dataclasses import dataclass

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


@dataclass(frozen=True)
class Rope:
    head_dim: int
    theta: float | None  # None for a layer without positions, whose angles are all zero
    scaling: LinearScaling | Llama3Scaling | None = None
