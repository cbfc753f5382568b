"""Chooses the reader of a matrix. Finding checks and claims its tensors, and reads no weights."""

from collections.abc import Callable

from kvgrove.errors import StartError
from kvgrove.kernels.interface import Weight
from kvgrove.models.weights.readers import awq, compressed_integers, fp4, fp8, gptq
from kvgrove.models.weights.readers.stored_matrix import StoredMatrix
from kvgrove.models.weights.schemes import Method

Reader = Callable[[StoredMatrix], Callable[[], Weight]]

# By the suffix and the type of the tensor that has the codes. These layouts describe themselves.
_READERS: dict[tuple[str, str], Reader] = {
    ("weight", "F8_E4M3"): fp8.find,
    ("weight", "I8"): compressed_integers.find_bytes,
    ("weight_packed", "I32"): compressed_integers.find_words,
    ("weight", "U8"): fp4.find_modelopt,
    ("weight_packed", "U8"): fp4.find_compressed,
    ("blocks", "U8"): fp4.find_blocks,
}
# These share their tensors' names, so only the config tells them apart.
_QWEIGHT_READERS: dict[Method, Reader] = {
    Method.AWQ: awq.find,
    Method.GPTQ: gptq.find,
    Method.GPTQ_V2: gptq.find,
}


def find_matrix(matrix: StoredMatrix) -> Callable[[], Weight]:
    """The function that reads it. A layer that the checkpoint left unquantised stays so."""
    method = matrix.checkpoint.quantization.method
    for suffix in ("weight", "weight_packed", "qweight", "blocks"):
        if (codes := matrix.peek(suffix)) is None:
            continue
        is_qweight = suffix == "qweight"
        reader = _QWEIGHT_READERS.get(method) if is_qweight else _READERS.get((suffix, codes.dtype))
        if method is Method.NONE and (reader or is_qweight):
            raise StartError(
                f"The weight {codes.name} in {codes.path} has the type {codes.dtype}, but neither "
                "config.json nor hf_quant_config.json says how it is quantised."
            )
        if reader:
            return reader(matrix)
    return matrix.claim("weight", matrix.shape).read
