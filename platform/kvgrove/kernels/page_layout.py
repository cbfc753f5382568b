"""Where a model's KV and recurrent state lie in a pool of equal pages. Imports no torch."""

from collections.abc import Sequence
from typing import NamedTuple

FLOAT_BYTES = 4


class StateShape(NamedTuple):
    """What one recurrent operation keeps of a sequence, on one rank: equal float32 units.

    A unit is what a kernel wants contiguous, such as one head's matrix. It never crosses a page.
    """

    units: int
    unit_floats: int


class StatePlace(NamedTuple):
    """Where the units of a `StateShape` are, given a sequence's table of recurrent pages.

    With column, nth = divmod(first_unit + unit, units_per_page), a unit is in the page
    table[column], from the float nth * unit_floats on.
    """

    units: int
    unit_floats: int
    first_unit: int
    units_per_page: int

    @property
    def table_pages(self) -> int:
        """The length of a table that reaches its last unit."""
        return -(-(self.first_unit + self.units) // self.units_per_page)


def place_states(shapes: Sequence[StateShape], page_bytes: int) -> list[StatePlace]:
    """Packs the shapes end to end, those with the largest units first."""
    page_floats = page_bytes // FLOAT_BYTES
    places = {}
    full_pages = used_floats = 0  # of the page after those
    for index, shape in sorted(enumerate(shapes), key=lambda each: -each[1].unit_floats):
        per_page = page_floats // shape.unit_floats
        first_unit = full_pages * per_page + min(-(-used_floats // shape.unit_floats), per_page)
        places[index] = StatePlace(*shape, first_unit, per_page)
        full_pages, used_units = divmod(first_unit + shape.units, per_page)
        used_floats = used_units * shape.unit_floats
    return [places[index] for index in range(len(shapes))]
