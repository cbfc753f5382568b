"""How the recurrent kernels find a sequence's state in the pool's pages. See `StateBatch`."""

from typing import Any

import triton
import triton.language as tl

from kvgrove.kernels.state import RecurrentState, StateBatch
from kvgrove.kernels.triton.device import dynamic_range

# The batch's arrays vary in alignment, and a layer's place must not choose a compiled kernel.
UNSPECIALIZED = [*StateBatch._fields, "table_pages", "first_unit", "units_per_page"]
_SEARCHED_SEQUENCES = tl.constexpr(128)


def state_arguments(state: RecurrentState, layer: int) -> dict[str, Any]:
    """The arguments that every recurrent kernel takes."""
    batch, place = state.on_device, state.places[layer]
    return batch._asdict() | {
        "memory": state.memory,
        "page_stride": state.memory.stride(0),
        "table_pages": batch.tables.shape[1],
        "first_unit": place.first_unit,
        "units_per_page": place.units_per_page,
    }


@triton.jit  # type: ignore[untyped-decorator]
def unit_offsets(
    table: tl.tensor,
    unit: tl.tensor,
    units_per_page: tl.tensor,
    page_stride: tl.tensor,
    UNIT_VALUES: tl.constexpr,
) -> tl.tensor:
    """Where units start in the pool's memory. `unit` includes the layer's `first_unit`."""
    page = tl.load(table + unit // units_per_page).to(tl.int64)
    return page * page_stride + unit % units_per_page * UNIT_VALUES


@triton.jit  # type: ignore[untyped-decorator]
def run_stop(
    run: tl.tensor, commit: tl.tensor, save_stops: tl.tensor, commit_stop: tl.tensor, end: tl.tensor
) -> tl.tensor:
    """Where a run of a sequence's rows stops.

    One run leads up to each save, and has that save's index. The next, `commit`, leads up to the
    commit, and the last is the draft.
    """
    stop = tl.where(run == commit, commit_stop, end)
    if run < commit:
        stop = tl.load(save_stops + run)
    return stop


@triton.jit  # type: ignore[untyped-decorator]
def find_tile(
    query_starts: tl.tensor,
    sequences: tl.tensor,
    index: tl.tensor,
    LEAST_ROWS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The sequence that has a tile, and the tile's number there. Past the last, `sequences`.

    Each sequence of at least `LEAST_ROWS` is cut into tiles, which are counted over the step.
    """
    sequence = tl.full([], 0, tl.int32)
    earlier_tiles = tl.full([], 0, tl.int32)
    seen_tiles = tl.full([], 0, tl.int32)
    for first in dynamic_range(0, sequences, _SEARCHED_SEQUENCES):
        each = first + tl.arange(0, _SEARCHED_SEQUENCES)
        exists = each < sequences
        starts = tl.load(query_starts + each, mask=exists, other=0)
        rows = tl.load(query_starts + each + 1, mask=exists, other=0) - starts
        tiles = tl.where(rows >= LEAST_ROWS, (rows - 1) // TILE_ROWS + 1, 0)
        is_earlier = exists & (seen_tiles + tl.cumsum(tiles, 0) <= index)
        sequence += tl.sum(is_earlier.to(tl.int32))
        earlier_tiles += tl.sum(tl.where(is_earlier, tiles, 0))
        seen_tiles += tl.sum(tiles)
    return sequence, index - earlier_tiles
