"""Rotary position angles, in float32 whatever the model's type."""

import math

import torch
from torch import Tensor

from kvgrove.kernels.interface import Rotary
from kvgrove.models.layers.rope import LinearScaling, Llama3Scaling, Rope, YarnScaling


def frequencies(rope: Rope) -> Tensor:
    """Radians per position for each pair that rotates: [rotary_dim / 2].

    The roundings are those of transformers. One unit in the last place of a frequency would grow
    to a visible angle over a long context.
    """
    if rope.theta is None:
        return torch.zeros(rope.rotary_dim // 2)
    exponents = torch.arange(0, rope.rotary_dim, 2, dtype=torch.float32) / rope.rotary_dim
    unscaled: Tensor = 1.0 / rope.theta**exponents
    if rope.moving_pairs is not None:
        unscaled[rope.moving_pairs :] = 0
    match rope.scaling:
        case None:
            return unscaled
        case LinearScaling(factor):
            return unscaled / factor
        case Llama3Scaling(factor, low, high, trained_tokens):
            # Pairs that rotated often within the trained context keep their speed, those that
            # rotated seldom slow down by the factor, and the rest are a blend.
            rotations = trained_tokens / (2 * math.pi / unscaled)
            kept = ((rotations - low) / (high - low)).clamp(0, 1)
            blend: Tensor = (1 - kept) * unscaled / factor + kept * unscaled
            return blend
        case YarnScaling() as yarn:
            kept = 1 - _yarn_ramp(yarn, rope.rotary_dim, rope.theta)
            slowed = 1.0 / (yarn.factor * rope.theta**exponents)
            return torch.add(slowed * (1 - kept), unscaled * kept)


def _yarn_ramp(yarn: YarnScaling, rotary_dim: int, theta: float) -> Tensor:
    """0 for pairs that rotate `beta_fast` times in the trained context, and 1 at `beta_slow`."""

    def pair_with(rotations: float) -> float:
        wavelengths = yarn.original_max_position_embeddings / (rotations * 2 * math.pi)
        return rotary_dim * math.log(wavelengths) / (2 * math.log(theta))

    first, last = pair_with(yarn.beta_fast), pair_with(yarn.beta_slow)
    if yarn.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rotary_dim - 1)
    pairs = torch.arange(rotary_dim // 2, dtype=torch.float32)
    return ((pairs - first) / (last - first or 0.001)).clamp(0, 1)


class RotaryEmbedding:
    def __init__(self, rope: Rope, device: torch.device) -> None:
        self._frequencies = frequencies(rope).to(device)
        self._factor = rope.scaling.amplitude() if isinstance(rope.scaling, YarnScaling) else 1.0
        self._query_scaling = rope.query_scaling

    def at(self, positions: Tensor) -> Rotary:
        positions = positions.to(self._frequencies)
        angles = torch.outer(positions, self._frequencies)
        cos, sin = angles.cos(), angles.sin()
        if self._factor != 1:
            cos *= self._factor
            sin *= self._factor
        if self._query_scaling is None:
            return Rotary(cos, sin)
        beta, trained_tokens = self._query_scaling
        return Rotary(cos, sin, 1 + beta * (1 + (positions / trained_tokens).floor()).log())
