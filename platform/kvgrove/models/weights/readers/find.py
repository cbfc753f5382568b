"""Chooses the reader of a matrix. Finding checks and claims its tensors, and reads none of them."""

from collections.abc import Callable

from kvgrove.kernels.interface import Weight
from kvgrove.models.weights.checkpoint import Checkpoint


def find_matrix(checkpoint: Checkpoint, name: str, shape: tuple[int, int]) -> Callable[[], Weight]:
    """The reader of the linear layer `name`, whose weight is [outputs, inputs]."""
    return checkpoint.claim(f"{name}.weight", shape).read


def find_fused_matrices(
    checkpoint: Checkpoint, name: str, shape: tuple[int, int, int], is_transposed: bool
) -> Callable[[int], Weight]:
    """The reader of one expert's matrix from the tensor `name`: [experts, outputs, inputs].

    `is_transposed` says whether a dense tensor has its last two dimensions swapped.
    """
    experts, outputs, inputs = shape
    if is_transposed:
        stored = checkpoint.claim(name, (experts, inputs, outputs))
        return lambda expert: stored.read()[expert].T
    stored = checkpoint.claim(name, shape)
    return lambda expert: stored.read()[expert]
