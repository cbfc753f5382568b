"""The tiles of the matmul kernel, by encoding and number of rows."""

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
# By the weight's bits, for up to 16, 32 and 64 rows and then for any number. With few rows, a
# program's stages hold enough bytes to cover the memory's latency.
_TILINGS = {
    16: (
        Tiling(16, 64, 128, 4, 4),
        Tiling(32, 64, 128, 4, 4),
        Tiling(64, 128, 64, 4, 4),
        Tiling(128, 256, 64, 8, 4),
    ),
    8: (
        Tiling(16, 64, 128, 4, 6),
        Tiling(32, 64, 128, 4, 4),
        Tiling(64, 128, 128, 4, 3),
        Tiling(128, 128, 128, 8, 4),
    ),
    4: (
        Tiling(16, 64, 128, 4, 6),
        Tiling(32, 64, 128, 4, 4),
        Tiling(64, 128, 128, 4, 4),
        Tiling(128, 128, 128, 8, 4),
    ),
}
_SMALL_SHARED_BYTES = 84 * 1024  # leaves room for the scales


def for_linear(matrix: Matrix) -> tuple[Tiling, ...]:
    """From that for the fewest rows to that for the most."""
    if matrix.dtype == torch.float32:
        return (_FLOAT32._replace(can_split=True),)
    return tuple(each._replace(can_split=each.rows <= 64) for each in _tilings_of(matrix))


def for_experts(gate_ups: Matrix, downs: Matrix) -> tuple[ExpertPlan, ...]:
    """A step takes the first that serves it."""
    if downs.dtype == torch.float32:
        return ExpertPlan(_FLOAT32, _FLOAT32, False), ExpertPlan(_FLOAT32, _FLOAT32, True)
    few, some, more, many = zip(_tilings_of(gate_ups), _tilings_of(downs), strict=True)
    # Routes are uneven, so a tile has room for more than an expert's mean share.
    return (
        ExpertPlan(*few, sorts=False),
        ExpertPlan(*some, sorts=True, most_mean_rows=20),
        ExpertPlan(*more, sorts=True, most_mean_rows=64),
        ExpertPlan(*many, sorts=True),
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


def _tilings_of(matrix: Matrix) -> tuple[Tiling, ...]:
    tilings = _TILINGS[matrix.weight_bits]
    if has_ample_shared_memory():
        return tilings
    return tuple(_shrink(each, matrix.weight_bits) for each in tilings)


def _shrink(tiling: Tiling, weight_bits: int) -> Tiling:
    """For a GPU with 99 KiB of shared memory, which buffers every stage but one."""
    channels = min(tiling.channels, 128)
    stage_bytes = tiling.inputs * (2 * tiling.rows + channels * weight_bits // 8)
    # There, a widened tile may pass through shared memory on its way to the tensor cores.
    widened_bytes = 2 * channels * tiling.inputs if weight_bits < 16 else 0
    stages = min(tiling.stages, 1 + (_SMALL_SHARED_BYTES - widened_bytes) // stage_bytes)
    warps = 8 if channels == 128 else tiling.warps
    return tiling._replace(channels=channels, warps=warps, stages=stages)
