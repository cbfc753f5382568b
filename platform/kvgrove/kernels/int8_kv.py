"""What `--kv-cache-dtype int8` means, in plain torch.

Each head of each token has a scale for its key and one for its value, so a page depends on nothing
but its own tokens. A few elements of a model's keys are far larger than the rest. So a key is first
divided by fixed factors (`Int8KV.key_smoothing`), and then gets the Hadamard rotation of int8.py.
Queries are multiplied by the same factors and get the same rotation, which leaves scores unchanged.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvgrove.kernels import int8

LEAST_VALUE_PEAK = 2.0**-20  # gives a value of zeros a scale


def round_keys(smoothed: Tensor) -> tuple[Tensor, Tensor]:
    """[..., D] -> int8 [..., whole blocks], and the float32 scales [...]."""
    integers, scales = int8.quantize(smoothed.flatten(0, -2))
    heads = smoothed.shape[:-1]
    return integers.to(torch.int8).view(*heads, -1), scales.view(heads)


def restore_keys(integers: Tensor, scales: Tensor, head_dim: int) -> Tensor:
    """Undoes `round_keys`, in float32."""
    unrotated = int8.rotate(integers.flatten(0, -2).float()).view(integers.shape)
    return unrotated[..., :head_dim] * (scales[..., None] / int8.BLOCK_INPUTS)


def round_values(values: Tensor) -> tuple[Tensor, Tensor]:
    """As `round_keys`, with no rotation."""
    padded = pad(values.float(), (0, -values.shape[-1] % int8.BLOCK_INPUTS))
    scales = padded.abs().amax(-1).clamp_min(LEAST_VALUE_PEAK) / 127
    return (padded / scales[..., None]).round_().to(torch.int8), scales
