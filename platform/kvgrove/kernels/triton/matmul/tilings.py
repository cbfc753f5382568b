"""The tiles of the matmul kernel, by encoding and number of rows. They were tuned on an H100."""

from math import inf
from typing import NamedTuple

import torch

from kvgrove.kernels.triton.device import count_processors, has_ample_shared_memory
from kvgrove.kernels.triton.matmul.matrix import Matrix

_MIN_SPLIT_STEPS = 4
_MOST_SPLITS = 8


class Tiling(NamedTuple):
    """One compiled form of the kernel."""

    rows: int  # of the input
    channels: int  # rows of the weight
    inputs: int
    warps: int
    stages: int
    can_split: bool = False


class ExpertPlan(NamedTuple):
    """How a layer of experts runs a step of some size."""

    gate_up: Tiling
    down: Tiling
    sorts: bool
    most_mean_rows: float = inf  # of an expert

    def serves(self, tokens: int, mean_rows: float) -> bool:
        return mean_rows <= self.most_mean_rows if self.sorts else tokens <= self.gate_up.rows


# No tensor cores, so the operands live in registers.
_FLOAT32 = Tiling(16, 64, 128, 8, 1)


def for_linear(matrix: Matrix) -> tuple[Tiling, ...]:
    """From that for the fewest rows to that for the most."""
    if matrix.dtype == torch.float32:
        return (_FLOAT32._replace(can_split=True),)
    return (
        Tiling(16, 64, 128, 4, 4, True),
        Tiling(64, 64, 128, 4, 3, True),
        Tiling(128, 128, 128, 8, 3 if has_ample_shared_memory() else 2),
    )


def count_splits(matrix: Matrix, tiling: Tiling, rows: int) -> int:
    """Split-K: with few rows, a matrix of few channels would leave multiprocessors idle."""
    if not tiling.can_split:
        return 1
    tiles = -(-matrix.channels // tiling.channels) * -(-rows // tiling.rows)
    wanted = most_split_tiles(matrix.device) // tiles
    return max(min(wanted, _MOST_SPLITS, matrix.inputs // (_MIN_SPLIT_STEPS * tiling.inputs)), 1)


def most_split_tiles(device: torch.device) -> int:
    return 3 * count_processors(device)


def for_experts(gate_ups: Matrix, downs: Matrix) -> tuple[ExpertPlan, ...]:
    """A step takes the first that serves it."""
    if downs.dtype == torch.float32:
        return ExpertPlan(_FLOAT32, _FLOAT32, False), ExpertPlan(_FLOAT32, _FLOAT32, True)
    few, some = Tiling(16, 64, 128, 4, 4), Tiling(32, 64, 128, 4, 4)
    many = Tiling(128, 128, 128, 8, 3) if has_ample_shared_memory() else Tiling(64, 64, 128, 4, 3)
    return (
        ExpertPlan(few, few, False),
        ExpertPlan(some, some, True, 32),
        ExpertPlan(many, many, True),
    )
