"""The native recurrent kernels, against their meaning in kernels/recurrence.py."""

from itertools import accumulate

import numpy as np
import pytest
import torch

from kvgrove.kernels import ops, recurrence
from kvgrove.kernels.cpu.library import ISAS
from kvgrove.kernels.functions import apply_gate, norm_groups
from kvgrove.kernels.interface import StepInputs, Weights
from kvgrove.kernels.ops import Activation, Value
from kvgrove.kernels.page_layout import StatePlace
from kvgrove.kernels.state import RecurrentState, StateBatch
from tests.kernels.cpu_builds import cpu_backend

# Of each sequence: its rows, how many of them are a draft, whether it is fresh, and its saves.
SEQUENCES = [
    (1, 0, False, []),
    (1, 0, True, [1]),
    (53, 0, True, [1, 15, 16, 17, 32, 53]),
    (5, 3, False, [1]),
    (40, 35, False, [5]),
    (35, 19, False, []),
    (3, 3, False, []),
]


@pytest.fixture(autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def convolve(columns, taps, bias, activation):
    return ops.Convolve((Value(columns),), Value(columns), 1, taps, "weight", bias, activation)


def scan(kind, key_heads, heads, key_dim, value_dim, *own):
    qkv = Value(2 * key_heads * key_dim + heads * value_dim)
    gates = Value(heads if kind is ops.Mamba2 else 2 * heads)
    shape = (key_heads, heads, key_dim, value_dim)
    return kind((qkv, gates), Value(heads * value_dim), 1, *shape, "a_log", "dt_bias", *own)


OPERATIONS = {
    "convolve": convolve(768, 4, "bias", Activation.SILU),
    "convolve-narrow": convolve(18, 3, None, Activation.IDENTITY),
    "delta-rule": scan(ops.DeltaRule, 1, 2, 128, 128),
    "delta-rule-odd": scan(ops.DeltaRule, 8, 24, 7, 19),
    "mamba": scan(ops.Mamba2, 1, 3, 32, 80, "skip", (0.0, float("inf"))),
    "mamba-odd": scan(ops.Mamba2, 2, 48, 13, 6, "skip", (0.3, 0.9)),
}


def vectors_of(op):
    if isinstance(op, ops.Convolve):
        columns = op.output.width
        return {"weight": torch.randn(op.taps * columns), "bias": torch.randn(columns)}
    heads = op.value_heads
    # From heads that remember everything to heads that forget at once.
    a_log = torch.linspace(-6, 4, heads)
    return {"a_log": a_log, "dt_bias": torch.randn(heads), "skip": torch.randn(heads)}


def new_state(op, sequences=SEQUENCES):
    """In scattered pages of a padded pool, behind another layer's state."""
    page_floats = 2 * op.units.values + 3
    places = [StatePlace(1, op.units.values, 0, 2), StatePlace(*op.units, 1, 2)]
    rows, drafts, is_fresh, saves = zip(*sequences, strict=True)
    starts = [0, *accumulate(rows)]
    save_stops = [start + stop for start, own in zip(starts, saves, strict=False) for stop in own]
    tables = torch.randperm((len(rows) + len(save_stops)) * places[1].table_pages)
    tables = tables.view(-1, places[1].table_pages)
    memory = torch.randn(tables.numel(), page_floats + 5)[:, :page_floats]
    memory[tables[: len(rows)][torch.tensor(is_fresh)]] = torch.nan
    arrays = (
        starts,
        is_fresh,
        np.subtract(starts[1:], drafts),
        tables[: len(rows)].numpy(),
        [0, *accumulate(map(len, saves))],
        save_stops,
        tables[len(rows) :].numpy(),
    )
    return RecurrentState(memory, places, StateBatch(*(np.int32(each) for each in arrays)))


def run_natively(isa, op, vectors, state, *inputs):
    values = list(dict.fromkeys(op.inputs))
    outputs = [] if op.output in values else [op.output]
    weights = Weights({}, {}, vectors, {})
    launch = cpu_backend(isa, torch.float32).fuse([op], weights, values, outputs)
    step = StepInputs(torch.zeros(len(inputs[0]), dtype=torch.int64), [], [], None, state)
    return (launch(step, *inputs) or inputs)[0]


@pytest.mark.parametrize("op", OPERATIONS.values(), ids=OPERATIONS)
@pytest.mark.parametrize("isa", ISAS)
def test_outputs_and_every_page_equal_the_reference(isa, op):
    torch.manual_seed(0)
    vectors, state = vectors_of(op), new_state(op)
    tokens = state.batch.query_starts[-1]
    inputs = [torch.randn(tokens, value.width) for value in op.inputs]
    twin = RecurrentState(state.memory.clone(), state.places, state.batch)
    expected = torch.empty(tokens, op.output.width)

    def advance(units, rows):
        expected[rows], units = recurrence.advance(op, vectors, units, *(x[rows] for x in inputs))
        return units

    twin.scan(op.layer, advance)
    actual = run_natively(isa, op, vectors, state, *inputs)
    torch.testing.assert_close(actual, expected, atol=2e-6 * expected.abs().max(), rtol=1e-5)
    torch.testing.assert_close(state.memory, twin.memory, atol=3e-5, rtol=1e-5, equal_nan=True)


@pytest.mark.parametrize("activation", Activation)
@pytest.mark.parametrize("isa", ISAS)
def test_a_value_gates_itself_over_the_whole_range(isa, activation):
    x = torch.cat([torch.linspace(-30, 30, 239), torch.tensor([-1e4, 1e4, 1e-6, torch.nan])])[None]
    value = Value(x.shape[1])
    expected = apply_gate(activation, x.double(), x.double()).float()
    actual = run_natively(isa, ops.Gate((value, value), value, activation), {}, None, x)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-12, equal_nan=True)


@pytest.mark.parametrize("isa", ISAS)
def test_groups_are_normed_apart(isa):
    torch.manual_seed(0)
    x, weight, value = torch.randn(5, 63), torch.randn(63), Value(63)
    expected = norm_groups(x.clone(), 21, weight, 0.1)
    op = ops.NormGroups((value,), value, 21, "weight", 0.1)
    torch.testing.assert_close(run_natively(isa, op, {"weight": weight}, None, x), expected)


@pytest.mark.parametrize(
    ("field", "change", "complaint"),
    [
        ("tables", lambda tables: tables - 1000, "outside the pool"),
        ("save_tables", lambda tables: tables + 1000, "outside the pool"),
        ("tables", lambda tables: tables[:, 1:].copy(), "needs a table of"),
        ("commit_stops", lambda stops: stops + 1, "outside its rows"),
        ("save_stops", lambda stops: stops + 1, "outside its rows"),
        ("query_starts", lambda starts: starts * 2, "not of 7 sequences and 138 tokens"),
        ("is_fresh", lambda flags: flags.astype(bool), "int32"),
    ],
)
def test_a_state_that_the_kernels_would_misread_is_refused(field, change, complaint):
    op = OPERATIONS["convolve-narrow"]
    state = new_state(op)
    x = torch.zeros(state.batch.query_starts[-1], op.output.width)
    state.batch = state.batch._replace(**{field: change(getattr(state.batch, field))})
    with pytest.raises(ValueError, match=complaint):
        run_natively("portable", op, vectors_of(op), state, x)
