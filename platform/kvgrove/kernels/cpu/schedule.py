"""Cuts a run of operations into the stages of native/program.h, and gives each value its memory.

A value gets the smallest kind of storage that lasts from its first write to its last read, and a
slot that no other value needs meanwhile. So most activations never leave the CPU's cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import pairwise
from typing import NamedTuple

from kvgrove.kernels import ops
from kvgrove.kernels.ops import Op, Value


class Storage(Enum):
    """The values are the names in native/abi.h."""

    TENSOR = "kInTensor"
    STEP = "kForStep"
    BLOCK = "kForBlock"
    THREAD = "kForThread"


class Place(NamedTuple):
    storage: Storage
    slot: int


@dataclass
class _Lifetime:
    """From a value's first write to its last use. Threads wait for each other between phases."""

    first_stage: int
    first_phase: int
    last_stage: int
    last_phase: int
    least_storage: Storage

    @property
    def storage(self) -> Storage:
        if self.first_stage != self.last_stage or self.least_storage is Storage.STEP:
            return Storage.STEP
        return self.least_storage if self.first_phase == self.last_phase else Storage.BLOCK


def cut_into_stages(run: Sequence[Op]) -> list[range]:
    """A stage begins where rows of other tokens are read, since those must be complete."""
    starts = [0]
    for index, (previous, op) in enumerate(pairwise(run), start=1):
        begins_selecting = isinstance(op, ops.SelectRows) and not previous.output.is_sampled
        if begins_selecting or isinstance(op, ops.Attend | ops.Experts | ops.Recurrence):
            starts.append(index)
    return [range(start, stop) for start, stop in pairwise([*starts, len(run)])]


def place_values(
    run: Sequence[Op], stages: Sequence[range], tensors: Sequence[Value]
) -> dict[Value, Place]:
    """`tensors` are the values that the caller holds. Their slots are their indices."""
    places = {value: Place(Storage.TENSOR, slot) for slot, value in enumerate(tensors)}
    busy_until: dict[Storage, list[int]] = {storage: [] for storage in Storage}  # by slot
    for value, life in _lifetimes(run, stages).items():
        if value in places:
            continue
        # A stage runs once for each block, so a slot for all rows is busy for whole stages.
        if life.storage is Storage.STEP:
            first, last = life.first_stage, life.last_stage
        else:
            first, last = life.first_phase, life.last_phase
        slots = busy_until[life.storage]
        slot = next((slot for slot, until in enumerate(slots) if until < first), len(slots))
        if slot == len(slots):
            slots.append(last)
        slots[slot] = last
        places[value] = Place(life.storage, slot)
    return places


def _lifetimes(run: Sequence[Op], stages: Sequence[range]) -> dict[Value, _Lifetime]:
    """Of the values that the run writes, in the order of their first writes."""
    lifetimes: dict[Value, _Lifetime] = {}
    phase = 0
    for stage, indices in enumerate(stages):
        phase += 1
        for op in run[indices.start : indices.stop]:
            if isinstance(op, ops.WriteKV):  # a phase of its own, which indexes queries by token
                read_phase, write_phase, least_storage = phase + 1, phase + 1, Storage.STEP
            elif isinstance(op, ops.Experts | ops.Recurrence):  # writes all rows before any block
                read_phase, write_phase, least_storage = phase, phase, Storage.STEP
            elif isinstance(op, ops.Matmul | ops.Logits):  # packs its input, and then multiplies
                read_phase, write_phase, least_storage = phase, phase + 1, Storage.BLOCK
            else:
                read_phase, write_phase, least_storage = phase, phase, Storage.THREAD
            for value in op.inputs:
                if life := lifetimes.get(value):
                    life.last_stage = stage
                    life.last_phase = read_phase
            if op.output not in op.inputs:
                life = _Lifetime(stage, write_phase, stage, write_phase, least_storage)
                lifetimes[op.output] = life
            if write_phase != phase:
                phase = write_phase + 1
    return lifetimes
