"""Finds the rows that a program of a grouped matmul multiplies, and by which expert.

`routes` is float32 [T, 2 top_k], as `ops.Route` gives it. Route r is choice r % top_k of token
r // top_k. A token chooses an expert at most once.

If all of a step's tokens fit one tile, each program reads the routes itself. Otherwise one launch
first lists each expert's routes.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgrove.kernels.triton import launch_order
from kvgrove.kernels.triton.device import dynamic_range

CHOICES_AT_ONCE = tl.constexpr(8)
_TOKENS_AT_ONCE = 1024


class Routes(NamedTuple):
    """A step's routes, for the experts that this rank holds."""

    routes: Tensor
    held: range
    order: Tensor | None = None  # int32 [experts, T]: each expert's routes, by token
    counts: Tensor | None = None  # int32 [experts]

    @property
    def tokens(self) -> int:
        return len(self.routes)

    @property
    def top_k(self) -> int:
        return self.routes.shape[1] // 2

    def most_tiles(self, tile_rows: int) -> int:
        """The tiles of rows that these routes can need, whichever experts they name."""
        count = self.tokens * self.top_k
        chosen = min(len(self.held), count)
        if self.order is None:
            return chosen
        return (count + chosen * (tile_rows - 1)) // tile_rows  # each last tile may have one row

    def sort(self) -> "Routes":
        experts = len(self.held)
        order = self.routes.new_empty((experts, self.tokens), dtype=torch.int32)
        counts = self.routes.new_empty(experts, dtype=torch.int32)
        _sort_routes[(experts,)](
            self.routes,
            order,
            counts,
            self.tokens,
            self.top_k,
            self.held.start,
            TOKENS=_TOKENS_AT_ONCE,
            **launch_order.options(),
            num_warps=16,
            enable_fp_fusion=True,
        )
        return self._replace(order=order, counts=counts)


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["routes", "tokens", "top_k", "first_expert"]
)
def _sort_routes(
    routes: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    top_k: tl.tensor,
    first_expert: tl.tensor,
    TOKENS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program for each expert. Each has room for all the tokens, so none waits for another."""
    launch_order.follow(EARLY)
    expert = tl.program_id(0)
    count = tl.full([], 0, tl.int32)
    for first in dynamic_range(0, tokens, TOKENS):
        route = _routes_to(
            routes, first + tl.arange(0, TOKENS), tokens, top_k, first_expert + expert
        )
        is_own = (route >= 0).to(tl.int32)
        places = expert * tokens + count + tl.cumsum(is_own, 0) - 1
        tl.store(order + places, route, mask=route >= 0)
        count += tl.sum(is_own, 0)
    tl.store(counts + expert, count)


@triton.jit  # type: ignore[untyped-decorator]
def find_sorted_tile(
    order: tl.tensor,
    counts: tl.tensor,
    tile: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    PADDED_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tile's expert, its rows' routes (-1 for none), and whether it has any."""
    every = tl.arange(0, PADDED_EXPERTS)
    tiles = (tl.load(counts + every, mask=every < experts, other=0) + ROWS - 1) // ROWS
    is_earlier = tl.cumsum(tiles, 0) <= tile
    # One reduction gives both the earlier experts and their tiles.
    earlier = tl.sum(tl.where(is_earlier, tiles * (2 * PADDED_EXPERTS) + 1, 0), 0)
    expert = earlier % (2 * PADDED_EXPERTS)
    place = (tile - earlier // (2 * PADDED_EXPERTS)) * ROWS + tl.arange(0, ROWS)
    has_rows = expert < experts
    count = tl.load(counts + expert, mask=has_rows, other=0)
    return expert, tl.load(order + expert * tokens + place, mask=place < count, other=-1), has_rows


@triton.jit  # type: ignore[untyped-decorator]
def find_unsorted_tile(
    routes: tl.tensor,
    tile: tl.tensor,
    tokens: tl.tensor,
    top_k: tl.tensor,
    first_expert: tl.tensor,
    experts: tl.tensor,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """As `find_sorted_tile`, where row t is token t.

    There is a tile for each expert. If routes are fewer, there is one for each route, and that of
    an expert's first route does the work.
    """
    is_by_route = tokens * top_k < experts
    chosen = tl.load(routes + tile + tile // top_k * top_k, mask=is_by_route, other=0.0)
    expert = tl.where(is_by_route, chosen.to(tl.int32) - first_expert, tile)
    route = _routes_to(routes, tl.arange(0, ROWS), tokens, top_k, first_expert + expert)
    first_route = tl.min(tl.where(route >= 0, route, tokens * top_k), 0)
    has_rows = tl.where(is_by_route, first_route == tile, first_route < tokens * top_k)
    return expert, route, has_rows & (expert >= 0) & (expert < experts)


@triton.jit  # type: ignore[untyped-decorator]
def _routes_to(
    routes: tl.tensor, token: tl.tensor, tokens: tl.tensor, top_k: tl.tensor, expert: tl.tensor
) -> tl.tensor:
    """Each token's route to the expert, or -1."""
    found = tl.full([token.shape[0], CHOICES_AT_ONCE], -1, tl.int32)
    for first in dynamic_range(0, top_k, CHOICES_AT_ONCE):
        choice = first + tl.arange(0, CHOICES_AT_ONCE)[None, :]
        mask = (token[:, None] < tokens) & (choice < top_k)
        chosen = tl.load(routes + token[:, None] * 2 * top_k + choice, mask=mask, other=-1.0)
        found = tl.where(chosen == expert.to(tl.float32), token[:, None] * top_k + choice, found)
    return tl.max(found, 1)
