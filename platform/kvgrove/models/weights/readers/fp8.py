"""e4m3 weights with a scale for the tensor, for each row, or for each group or block."""

from collections.abc import Callable

import torch

from kvgrove.kernels.packed import Element, Packed
from kvgrove.models.weights.files import EXPONENT_TYPES, FLOAT_TYPES
from kvgrove.models.weights.readers.stored_matrix import StoredMatrix


def find(matrix: StoredMatrix) -> Callable[[], Packed]:
    codes = matrix.claim("weight", matrix.shape, ("F8_E4M3",))
    # Despite its name, weight_scale_inv multiplies the weights too.
    suffix = "weight_scale_inv" if matrix.peek("weight_scale_inv") else "weight_scale"
    scales = matrix.find_scales(suffix, FLOAT_TYPES + EXPONENT_TYPES)
    matrix.claim_if_zero("weight_zero_point", ("F8_E4M3", "I8"))
    scheme = matrix.checkpoint.quantization.scheme_of(matrix.name)
    return lambda: Packed(
        Element.FP8,
        codes.read().view(torch.uint8),
        scales.read(),
        scales.group_size,
        allows_fp8_inputs=scheme is not None and scheme.has_fp8_inputs,
    )
