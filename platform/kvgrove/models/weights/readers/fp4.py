"""e2m1 weights, two in a byte.

MXFP4 has a power of two for each 32. NVFP4 has an e4m3 scale for each 16, and one for the tensor.
"""

from collections.abc import Callable

from torch import Tensor

from kvgrove.kernels.packed import Element, Packed
from kvgrove.models.weights.files import EXPONENT_TYPES
from kvgrove.models.weights.readers.stored_matrix import StoredMatrix

_BLOCK_COLUMNS = 32


def find_blocks(matrix: StoredMatrix) -> Callable[[], Packed]:
    """gpt-oss's MXFP4."""
    outputs, inputs = matrix.shape
    groups, remainder = divmod(inputs, _BLOCK_COLUMNS)
    if remainder:
        raise matrix.unreadable(f"its {inputs} inputs are no multiple of {_BLOCK_COLUMNS}")
    blocks = matrix.claim("blocks", (outputs, groups, _BLOCK_COLUMNS // 2), ("U8",))
    scales = matrix.claim("scales", (outputs, groups), EXPONENT_TYPES)
    return lambda: Packed(Element.FP4, blocks.read().flatten(1), scales.read(), _BLOCK_COLUMNS)


def find_modelopt(matrix: StoredMatrix) -> Callable[[], Packed]:
    return _find(matrix, "weight", "weight_scale_2", lambda scale: scale)


def find_compressed(matrix: StoredMatrix) -> Callable[[], Packed]:
    """compressed-tensors divides by the tensor's scale."""
    return _find(matrix, "weight_packed", "weight_global_scale", Tensor.reciprocal)


def _find(
    matrix: StoredMatrix, suffix: str, tensor_suffix: str, as_factor: Callable[[Tensor], Tensor]
) -> Callable[[], Packed]:
    outputs, inputs = matrix.shape
    if inputs % 2:
        raise matrix.unreadable(f"its {inputs} inputs do not fill whole bytes")
    codes = matrix.claim(suffix, (outputs, inputs // 2), ("U8",))
    scale_type = matrix.claim("weight_scale", None, ("F8_E4M3", *EXPONENT_TYPES)).dtype
    scales = matrix.find_scales("weight_scale", (scale_type,))
    tensor_scale = matrix.find_scales(tensor_suffix) if scale_type == "F8_E4M3" else None
    if tensor_scale and tensor_scale.grid[1] > 1:
        raise matrix.unreadable(f"its {tensor_suffix} has several values for a row")

    def read() -> Packed:
        row_scales = as_factor(tensor_scale.read()[:, 0].float()) if tensor_scale else None
        return Packed(Element.FP4, codes.read(), scales.read(), scales.group_size, None, row_scales)

    return read
