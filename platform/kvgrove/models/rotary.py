"""Rotary position angles, in float32 whatever the model's type."""

import math

import torch
from torch import Tensor

from kvgrove.kernels.interface import Rotary
from kvgrove.models.layers.rope import LinearScaling, Llama3Scaling, Rope


def frequencies(rope: Rope) -> Tensor:
    """Radians per position for each pair of a head: [D/2].

    The roundings are those of transformers. One unit in the last place of a frequency would grow
    to a visible angle over a long context.
    """
    if rope.theta is None:
        return torch.zeros(rope.head_dim // 2)
    exponents = torch.arange(0, rope.head_dim, 2, dtype=torch.float32) / rope.head_dim
    unscaled: Tensor = 1.0 / rope.theta**exponents
    match rope.scaling:
        case None:
            return unscaled
        case LinearScaling(factor):
            return unscaled / factor
        case Llama3Scaling(factor, low, high, trained_tokens):
            # Pairs that turned often within the trained context keep their speed, those that
            # turned seldom slow down by the factor, and the rest are a blend.
            turns = trained_tokens / (2 * math.pi / unscaled)
            kept = ((turns - low) / (high - low)).clamp(0, 1)
            blend: Tensor = (1 - kept) * unscaled / factor + kept * unscaled
            return blend


def rotary_at(positions: Tensor, frequencies: Tensor) -> Rotary:
    angles = torch.outer(positions.to(frequencies), frequencies)
    return Rotary(angles.cos(), angles.sin())
