"""Where a model's KV and recurrent state lie in a pool of equal pages. Imports no torch.

A page holds one of three things: a page of tokens in all the layers whose KV is kept, the same in
some of the layers whose KV is freed behind a window, or a piece of a recurrent state.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvgrove.kernels.ops import StateUnits
from kvgrove_radix.tree.state import StateSize

FLOAT_BYTES = 4
_INT8_BLOCK = 64  # the elements of an int8 key that are rotated together
# A window is freed if the context has room for this many. A longer one saves little memory, and
# kept KV gives a hit at any token, where freed KV gives one only at a snapshot.
WINDOWS_IN_CONTEXT = 4


class GroupSize(NamedTuple):
    """A KV cache group, as far as the layout depends on it."""

    layers: int
    layer_bytes: int  # of one page of tokens
    window: int | None


class PoolPlace(NamedTuple):
    """Consecutive layers of a KV cache group, which lie together in a page."""

    group: int
    layers: range
    start_byte: int
    stop_byte: int
    column: int | None  # which page of a window block. None for a page of the KV that is kept


class StatePlace(NamedTuple):
    """Where a recurrent layer's `StateUnits` are, given a sequence's table of recurrent pages.

    With column, nth = divmod(first_unit + unit, units_per_page), a unit is in the page
    table[column], from the float nth * unit_floats on. No unit crosses a page.
    """

    units: int
    unit_floats: int
    first_unit: int
    units_per_page: int

    @property
    def table_pages(self) -> int:
        """The length of a table that reaches its last unit."""
        return -(-(self.first_unit + self.units) // self.units_per_page)

    def runs(self) -> list[tuple[int, int, int]]:
        """For each page that has some of the units: its column, their first float and their end."""
        per_page, runs = self.units_per_page, []
        for column in range(self.first_unit // per_page, self.table_pages):
            first = self.first_unit - column * per_page
            start, stop = max(first, 0), min(first + self.units, per_page)
            runs.append((column, start * self.unit_floats, stop * self.unit_floats))
        return runs


@dataclass(frozen=True)
class PageLayout:
    page_tokens: int
    page_bytes: int
    pools: tuple[PoolPlace, ...]  # by group, and then by layer
    states: tuple[StatePlace, ...]  # by recurrent layer
    window_tokens: int  # the longest window that is freed, or 0

    @property
    def recurrent_pages(self) -> int:
        return max((place.table_pages for place in self.states), default=0)

    @property
    def block_pages(self) -> int:
        return len({pool.column for pool in self.pools} - {None})

    @property
    def has_state(self) -> bool:
        return bool(self.states or self.window_tokens)

    @property
    def least_pages(self) -> int:
        """What a sequence of one page of tokens needs."""
        return 1 + self.recurrent_pages + self.block_pages

    def default_sequences(self, pages: int) -> int:
        """How many decoding sequences fill half a pool of this size with their state."""
        state = self.state_size() or StateSize(self.page_tokens)
        return max(pages // 2 // state.largest_snapshot_pages, 1)

    def state_size(self, chunk_tokens: int = 0) -> StateSize | None:
        if not self.has_state:
            return None
        sizes = self.recurrent_pages, self.window_tokens, self.block_pages
        return StateSize(self.page_tokens, *sizes, chunk_tokens)

    def pool_of(self, group: int, layer: int) -> tuple[int, int]:
        """The index of the pool that has a group's layer, and the layer's index there."""
        return next(
            (index, layer - pool.layers.start)
            for index, pool in enumerate(self.pools)
            if pool.group == group and layer in pool.layers
        )

    def state_gaps(self) -> dict[tuple[int, int], list[int]]:
        """Each range of floats that no unit uses, with the columns of the pages that have it."""
        page_floats = self.page_bytes // FLOAT_BYTES
        ends = [(column, page_floats, page_floats) for column in range(self.recurrent_pages)]
        gaps: dict[tuple[int, int], list[int]] = {}
        used = 0
        for column, start, stop in sorted(ends + [r for each in self.states for r in each.runs()]):
            if used < start:
                gaps.setdefault((used, start), []).append(column)
            used = 0 if start == page_floats else stop
        return gaps


def int8_dim(head_dim: int) -> int:
    return head_dim + -head_dim % _INT8_BLOCK


def int8_head_bytes(head_dim: int) -> int:
    """Of one token's int8 key and value, with their scales."""
    return 2 * (int8_dim(head_dim) + FLOAT_BYTES)


def lay_out(
    page_tokens: int,
    groups: Sequence[GroupSize],
    states: Sequence[StateUnits] = (),
    context_tokens: int = 0,
) -> PageLayout:
    """A page has the size of the KV that is kept, unless one window layer or unit needs more.

    Windows are freed only beside full attention, and never if `context_tokens` is 0.
    """
    has_full_attention = any(group.window is None for group in groups)
    longest_window = context_tokens // WINDOWS_IN_CONTEXT if has_full_attention else 0
    windows = {
        index: group.window
        for index, group in enumerate(groups)
        if group.window is not None and group.window <= longest_window
    }
    pools, kept_bytes = [], 0
    for index, (layers, layer_bytes, _) in enumerate(groups):
        if index not in windows:
            start_byte, kept_bytes = kept_bytes, kept_bytes + layers * layer_bytes
            pools.append(PoolPlace(index, range(layers), start_byte, kept_bytes, None))
    freed = {index: groups[index] for index in windows}
    least_bytes = [group.layer_bytes for group in freed.values()]
    least_bytes += [state.values * FLOAT_BYTES for state in states]
    page_bytes = max([kept_bytes, *least_bytes])
    pools += _place_windows(freed, page_bytes)
    pools.sort(key=lambda pool: (pool.group, pool.layers.start))
    places = tuple(place_states(states, page_bytes))
    window_tokens = max(windows.values(), default=0)
    return PageLayout(page_tokens, page_bytes, tuple(pools), places, window_tokens)


def place_states(states: Sequence[StateUnits], page_bytes: int) -> list[StatePlace]:
    """Packs the layers' units end to end, the largest first."""
    page_floats = page_bytes // FLOAT_BYTES
    places = {}
    full_pages = used_floats = 0  # of the page after those
    for index, (units, unit_floats) in sorted(enumerate(states), key=lambda each: -each[1].values):
        per_page = page_floats // unit_floats
        first_unit = full_pages * per_page + min(-(-used_floats // unit_floats), per_page)
        places[index] = StatePlace(units, unit_floats, first_unit, per_page)
        full_pages, used_units = divmod(first_unit + units, per_page)
        used_floats = used_units * unit_floats
    return [places[index] for index in range(len(states))]


def _place_windows(groups: dict[int, GroupSize], page_bytes: int) -> list[PoolPlace]:
    """Fills the pages of a window block one after another."""
    pools = []
    column = used_bytes = 0
    for index, (layers, layer_bytes, _) in groups.items():
        first = 0
        while first < layers:
            if used_bytes + layer_bytes > page_bytes:
                column, used_bytes = column + 1, 0
            count = min(layers - first, (page_bytes - used_bytes) // layer_bytes)
            start_byte, used_bytes = used_bytes, used_bytes + count * layer_bytes
            placed = range(first, first + count)
            pools.append(PoolPlace(index, placed, start_byte, used_bytes, column))
            first += count
    return pools
