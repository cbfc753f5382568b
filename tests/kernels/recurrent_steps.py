"""Recurrent operations, their weights and their steps, for tests of kernels."""

import math
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from kvgrove.kernels import ops
from kvgrove.kernels.ops import Activation, Value
from kvgrove.kernels.page_layout import StatePlace
from kvgrove.kernels.state import RecurrentState, StateBatch
from tests.kernels.stepping import random


def convolution(width, taps, bias, activation):
    return ops.Convolve((Value(width),), Value(width), 0, taps, "weight", bias, activation)


def scan(kind, key_heads, heads, key_dim, value_dim, *extra):
    qkv = Value(2 * key_heads * key_dim + heads * value_dim)
    gates = Value(2 * heads if kind is ops.DeltaRule else heads)
    shape = key_heads, heads, key_dim, value_dim
    return kind((qkv, gates), Value(heads * value_dim), 0, *shape, "a_log", "dt_bias", *extra)


OPS = {
    "convolution": convolution(264, 4, "bias", Activation.SILU),
    "long-convolution": convolution(32, 7, None, Activation.IDENTITY),
    "delta-rule": scan(ops.DeltaRule, 1, 2, 12, 20),
    "mamba2": scan(ops.Mamba2, 2, 2, 6, 10, "skip", (0.05, 0.4)),
}
REAL_SIZES = {
    "qwen": scan(ops.DeltaRule, 2, 4, 128, 128),
    "nemotron": scan(ops.Mamba2, 2, 4, 128, 80, "skip", (0.0, math.inf)),
}


class Chunk(NamedTuple):
    rows: int
    is_fresh: bool = False
    saves: tuple[int, ...] = ()  # each after so many of its rows
    draft: int = 0  # so many of its last rows


def weights_of(op):
    if isinstance(op, ops.Convolve):
        width = op.output.width
        return {"weight": random(op.taps * width, seed=1) / 2, "bias": random(width, seed=2)}
    a_log, dt_bias, skip = random(3, op.value_heads, seed=3)
    return {"a_log": a_log - 1, "dt_bias": dt_bias - 1, "skip": skip}


def scattered_state(op, chunks, device):
    """On shuffled pages of NaN, which the layer shares with others. Its first unit is not 0."""
    count, values = op.units
    place = StatePlace(count, values, first_unit=5, units_per_page=3)
    starts = [0, *accumulate(chunk.rows for chunk in chunks)]
    save_stops = [at + row for at, each in zip(starts, chunks, strict=False) for row in each.saves]
    pages = (len(chunks) + len(save_stops)) * place.table_pages
    tables = np.random.default_rng(0).permutation(pages).reshape(-1, place.table_pages)
    arrays = StateBatch(
        query_starts=starts,
        is_fresh=[chunk.is_fresh for chunk in chunks],
        commit_stops=[stop - each.draft for stop, each in zip(starts[1:], chunks, strict=True)],
        tables=tables[: len(chunks)],
        save_starts=[0, *accumulate(len(chunk.saves) for chunk in chunks)],
        save_stops=save_stops,
        save_tables=tables[len(chunks) :],
    )
    memory = torch.full((pages, -(-3 * values // 16) * 16 + 16), torch.nan, device=device)[:, :-8]
    return RecurrentState(memory, [place], StateBatch(*(np.array(x, np.int32) for x in arrays)))
