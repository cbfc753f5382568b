"""Random numbers that depend on a seed and a position alone, and are the same on every device.

They come from SplitMix64 (Steele, Lea and Flood, 2014), whose nth value needs none before it. So a
row needs one key, from which the device makes its values.
"""

from array import array
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvgrove.kernels.sampling import NOISE_ROUNDS, NOISE_STRIDE

_Words = TypeVar("_Words", NDArray[np.int64], Tensor)


def stream_keys(seeds: Sequence[int], positions: Sequence[int]) -> NDArray[np.int64]:
    words = np.frombuffer(array("Q", seeds), np.int64)
    return _mixed(_mixed(words) + np.array(positions, np.int64) * NOISE_STRIDE)


def exponential_noise(keys: Tensor, count: int) -> Tensor:
    """The first values of each key's stream, with a mean of 1: [keys, count], float32, positive."""
    words = _mixed(keys[:, None] + torch.arange(1, count + 1, device=keys.device) * NOISE_STRIDE)
    # In float32, one value in 2^24 would come out as zero and win a race with any weight.
    uniform = words.double().mul_(2.0**-64).add_(0.5)
    return uniform.log_().neg_().float().clamp_(min=1e-20)


def _mixed(words: _Words) -> _Words:
    """Without the generator's last shift, which leaves the high bits as they are."""
    for bits, factor in NOISE_ROUNDS:
        words = (words ^ ((words >> bits) & ((1 << 64 - bits) - 1))) * factor
    return words
