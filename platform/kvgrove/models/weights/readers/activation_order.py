"""GPTQ's activation order, in which a tensor names the group of each column."""

from collections.abc import Callable

import torch

from kvgrove.kernels.packed import Packed
from kvgrove.models.weights.readers.stored_matrix import StoredMatrix

_UNSET = -1


def find_order(matrix: StoredMatrix, suffix: str) -> Callable[[Packed], Packed]:
    """The function that brings each group's columns together, if they are apart."""
    if matrix.peek(suffix) is None:
        return lambda weight: weight
    stored = matrix.claim(suffix, matrix.shape[1:], ("I32", "I64"))

    def in_order(weight: Packed) -> Packed:
        groups = stored.read().long()
        columns = torch.arange(len(groups))
        if torch.equal(groups, columns // weight.group_size) or (groups == _UNSET).all():
            return weight
        if groups.min() < 0 or groups.max() >= weight.scales.shape[1]:
            raise matrix.unreadable(f"its {suffix} names a group that has no scale")
        return weight.regroup(columns, groups, columns)

    return in_order
