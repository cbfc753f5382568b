"""The recurrent operations and a step's state, as native/convolution.h and scan.h take them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from kvgrove.kernels import ops
from kvgrove.kernels.cpu.library import Library, activation_number, ffi, floats
from kvgrove.kernels.interface import Weights
from kvgrove.kernels.page_layout import StatePlace
from kvgrove.kernels.state import HostStateBatch, RecurrentState


def recurrence_fields(library: Library, op: ops.Recurrence, weights: Weights) -> dict[str, Any]:
    """Its own fields of abi.h's Operation."""
    if isinstance(op, ops.Convolve):
        return {"state_layer": op.layer, "convolution": _convolution(library, op, weights)}
    assert isinstance(op, ops.Scan)
    return {"state_layer": op.layer, "scan": _scan(op, weights)}


def _convolution(library: Library, op: ops.Convolve, weights: Weights) -> dict[str, Any]:
    columns = op.output.width
    if op.inputs[0].width != columns or op.output in op.inputs:
        raise ValueError(f"{op} needs an input of its own, as wide as its output")
    return {
        "weight": floats(weights.vectors[op.weight], op.taps * columns),
        "bias": floats(weights.optional_vector(op.bias), columns),
        "taps": op.taps,
        "activation": activation_number(library, op.activation),
    }


def _scan(op: ops.Scan, weights: Weights) -> dict[str, Any]:
    heads = op.value_heads
    value_width = heads * op.value_dim
    gate_width = heads if isinstance(op, ops.Mamba2) else 2 * heads
    widths = [2 * op.key_heads * op.key_dim + value_width, gate_width, value_width]
    if [value.width for value in (*op.inputs, op.output)] != widths or heads % op.key_heads:
        raise ValueError(f"{op} does not fit its heads")
    fields = {
        "key_heads": op.key_heads,
        "value_heads": heads,
        "key_dim": op.key_dim,
        "value_dim": op.value_dim,
        "a_log": floats(weights.vectors[op.a_log], heads),
        "dt_bias": floats(weights.vectors[op.dt_bias], heads),
    }
    if isinstance(op, ops.Mamba2):
        fields["skip"] = floats(weights.vectors[op.skip], heads)
        fields["least_dt"], fields["most_dt"] = op.dt_limits
    return fields


class StateBinder:
    """Hands a step's state to one program, having checked that the kernels stay within the pool."""

    def __init__(self, recurrences: Sequence[ops.Recurrence]) -> None:
        self._recurrences = recurrences
        self._places: Sequence[StatePlace] | None = None
        self._native_places = ffi().NULL
        self._table_pages = 0
        self._page_floats = 0

    def bind(self, state: RecurrentState | None, tokens: int) -> Any:
        """A pointer to abi.h's StateBatch, which is valid while `state` is."""
        if not self._recurrences:
            return ffi().NULL
        if state is None:
            raise ValueError("a step of this model needs its recurrent state")
        if state.places != self._places:
            self._take_places(state.places)
        memory, batch = state.memory, state.batch
        pages, page_floats = memory.shape
        is_floats = memory.dtype is torch.float32 and memory.stride(1) == 1
        if not is_floats or page_floats < self._page_floats:
            raise ValueError(f"the state needs pages of {self._page_floats} float32 values")
        _check_rows(batch, tokens)
        self._check_tables(batch, pages)
        fields = {
            name: ffi().from_buffer("int32_t[]", each) for name, each in batch._asdict().items()
        }
        fields["memory"] = ffi().cast("float *", memory.data_ptr())
        fields["page_stride"] = memory.stride(0)
        fields["places"] = self._native_places
        fields["sequences"], fields["table_width"] = batch.tables.shape
        return ffi().new("StateBatch *", fields)

    def _take_places(self, places: Sequence[StatePlace]) -> None:
        for op in self._recurrences:
            if op.layer >= len(places) or places[op.layer][:2] != op.units:
                raise ValueError(f"the state is not laid out for {op}")
        self._places = places
        self._native_places = ffi().new("StatePlace[]", list(places))
        self._table_pages = max(place.table_pages for place in places)
        self._page_floats = max(place.units_per_page * place.unit_floats for place in places)

    def _check_tables(self, batch: HostStateBatch, pages: int) -> None:
        width = batch.tables.shape[1]
        saves = len(batch.save_stops)
        if width < self._table_pages or batch.save_tables.size != saves * width:
            raise ValueError(f"each state needs a table of {self._table_pages} pages")
        for tables in (batch.tables, batch.save_tables):
            if tables.view(np.uint32).max(initial=0) >= pages:
                raise ValueError("a table of state names a page outside the pool")


def _check_rows(batch: HostStateBatch, tokens: int) -> None:
    if any(each.dtype != np.int32 for each in batch):
        raise ValueError("a step's state is described by int32 arrays")
    starts, save_starts = batch.query_starts.tolist(), batch.save_starts.tolist()
    commits, saves = batch.commit_stops.tolist(), batch.save_stops.tolist()
    sequences = len(batch.tables)
    lengths = {len(starts) - 1, len(save_starts) - 1, len(commits), len(batch.is_fresh)}
    ends = (starts[0], starts[-1], save_starts[0], save_starts[-1])
    if lengths != {sequences} or ends != (0, tokens, 0, len(saves)):
        raise ValueError(f"the state's batch is not of {sequences} sequences and {tokens} tokens")
    for nth, commit in enumerate(commits):
        first, stop = save_starts[nth : nth + 2]
        stops = [starts[nth], *saves[first:stop], commit, starts[nth + 1]]
        if first > stop or stops != sorted(stops):
            raise ValueError(f"sequence {nth} stores its state outside its rows: {stops}")
