"""What an FP8 matmul (W8A8) means, in plain torch.

Each token's inputs are rounded to e4m3 with a scale of their own, so a row's result does not depend
on its batch. One scale serves the whole row, even for weights with block scales: e4m3 keeps its
full precision down to 1/28,672 of the row's largest value.
"""

from torch import Tensor

from kvgrove.kernels.formats import FP8, FP8_MAX
from kvgrove.kernels.packed import Packed

LEAST_PEAK = 2.0**-64  # gives a row of zeros a scale


def round_inputs(x: Tensor) -> Tensor:
    """Float32 [T, in]: the values that stand in for x."""
    peaks = x.float().abs().amax(1, keepdim=True).clamp_min(LEAST_PEAK)
    codes = (x * peaks.new_tensor(FP8_MAX).div(peaks)).to(FP8)
    return codes.float() * (peaks / FP8_MAX)


def multiply(x: Tensor, weight: Packed) -> Tensor:
    """[T, in] -> float32 [T, out]."""
    return round_inputs(x) @ weight.dequantize().T
