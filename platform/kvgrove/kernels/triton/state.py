"""How the recurrent kernels find a sequence's state in the pool's pages. See `StateBatch`."""

from typing import Any

import triton
import triton.language as tl

from kvgrove.kernels.state import RecurrentState, StateBatch

# The batch's arrays vary in alignment, and a layer's place must not choose a compiled kernel.
UNSPECIALIZED = [*StateBatch._fields, "table_pages", "first_unit", "units_per_page"]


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


def most_rows(state: RecurrentState, tokens: int) -> int:
    """A bound on one sequence's rows. It follows from shapes, so it holds in a CUDA graph."""
    return tokens - len(state.on_device.is_fresh) + 1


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
