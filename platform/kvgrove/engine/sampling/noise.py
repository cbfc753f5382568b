"""Random numbers that depend on a seed and a position alone, and are the same on every device.

They come from SplitMix64 (Steele, Lea and Flood, 2014), whose nth value needs none before it. So
the host makes one key for a row, and the device makes the row.
"""

from array import array
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_Words = TypeVar("_Words", NDArray[np.int64], Tensor)

# torch multiplies only signed words, which wrap to the same bits.
_STRIDE = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def stream_keys(seeds: Sequence[int], positions: Sequence[int]) -> NDArray[np.int64]:
    words = np.frombuffer(array("Q", seeds), np.int64)
    return _mixed(_mixed(words) + np.array(positions, np.int64) * _STRIDE)


def exponential_noise(keys: Tensor, count: int) -> Tensor:
    """The first values of each key's stream, with a mean of 1: [keys, count], float32, positive."""
    words = _mixed(keys[:, None] + torch.arange(1, count + 1, device=keys.device) * _STRIDE)
    # In float32, one value in 2^24 would come out as zero and win a race with any weight.
    uniform = words.double().mul_(2.0**-64).add_(0.5)
    return uniform.log_().neg_().float().clamp_(min=1e-20)


def _mixed(words: _Words) -> _Words:
    """Without the generator's last shift, which leaves the high bits as they are."""
    for bits, factor in _ROUNDS:
        words = (words ^ ((words >> bits) & ((1 << 64 - bits) - 1))) * factor
    return words
