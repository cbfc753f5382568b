"""The recurrent operations in torch and Triton, against their equations in float64."""

import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.nn import functional

from kvgrove.kernels import ops
from kvgrove.kernels.functions import activate
from kvgrove.kernels.ops import Value
from tests.kernels.backends import ON_GPU, TORCH_BACKENDS
from tests.kernels.recurrent_steps import OPS, REAL_SIZES, Chunk, scattered_state, weights_of
from tests.kernels.stepping import activation, assert_close, random

# Triton's interpreter is slow, and its types differ only in what is loaded and stored.
SLOW = [] if ON_GPU else [pytest.mark.acceptance]
BACKENDS = [
    pytest.param(*each.values, id=each.id, marks=[*each.marks, *SLOW])
    if each.id == "triton-float16"
    else each
    for each in TORCH_BACKENDS
]
pytestmark = pytest.mark.parametrize("make_backend", BACKENDS)


def one_token(op, weights, state, x, gates=None):
    """The token's output, and the state after it."""
    if isinstance(op, ops.Convolve):
        tail = torch.cat(state.view(-1, op.taps - 1, op.unit_columns).unbind(), dim=1)
        window = torch.cat((tail, x[None]))
        total = (window * weights["weight"].view(op.taps, -1)).sum(0) + weights.get(op.bias, 0)
        units = window[1:].split(op.unit_columns, dim=1)
        return activate(op.activation, total), torch.stack(units).flatten(1)
    heads, key_size = op.value_heads, op.key_heads * op.key_dim
    q, k, v = x.tensor_split((key_size, 2 * key_size))
    q, k = (
        each.view(-1, op.key_dim).repeat_interleave(heads // op.key_heads, 0) for each in (q, k)
    )
    v = v.view(heads, -1)
    dt = functional.softplus(gates[-heads:] + weights["dt_bias"])
    if isinstance(op, ops.Mamba2):
        dt = dt.clamp(*op.dt_limits)
    matrix = state.view(heads, op.key_dim, -1) * (-weights["a_log"].exp() * dt).exp()[:, None, None]
    if isinstance(op, ops.Mamba2):
        update, skipped = dt[:, None] * v, weights["skip"][:, None] * v
    else:
        q, k = (each / (each.square().sum(1, keepdim=True) + 1e-6).sqrt() for each in (q, k))
        q = q / op.key_dim**0.5
        update = gates[:heads, None].sigmoid() * (v - torch.einsum("hk,hkv->hv", k, matrix))
        skipped = 0
    matrix = matrix + torch.einsum("hk,hv->hkv", k, update)
    return (torch.einsum("hk,hkv->hv", q, matrix) + skipped).flatten(), matrix.flatten(1)


def check_step(backend, op, chunks, inputs=None):
    """The outputs, the stored states and the saved ones are right, and nothing else is written."""
    state, weights = scattered_state(op, chunks, backend.device), weights_of(op)
    batch, tokens = state.batch, sum(chunk.rows for chunk in chunks)
    inputs = inputs or [random(tokens, each.width, seed=4) / 2 for each in op.inputs]
    save_tables, expected_states, expected = iter(batch.save_tables), [], []
    spans = pairwise(batch.query_starts)
    for chunk, table, (start, stop) in zip(chunks, batch.tables, spans, strict=True):
        states = [random(*op.units, seed=int(start)).double() * (not chunk.is_fresh) / 2]
        if not chunk.is_fresh:
            state.write(0, table, states[0])
        for row in range(start, stop):
            output, after = one_token(op, weights, states[-1], *(x[row].double() for x in inputs))
            expected.append(output)
            states.append(after)
        expected_states.append((table, states[chunk.rows - chunk.draft]))
        expected_states += [(next(save_tables), states[row]) for row in chunk.saves]

    run = backend.recurrence(op, {name: each.to(backend.device) for name, each in weights.items()})
    actual = run(state, *(activation(backend, each) for each in inputs))
    assert actual.dtype == backend.activation_dtype
    assert_close(actual, torch.stack(expected), backend.dtype)
    for table, expected_state in expected_states:
        assert_close(state.read(0, table), expected_state, backend.dtype)
    assert state.memory.isfinite().sum() == len(expected_states) * math.prod(op.units)


@pytest.mark.parametrize("name", OPS)
def test_decodes(make_backend, name):
    check_step(make_backend(), OPS[name], [Chunk(1), Chunk(1, is_fresh=True)])


@pytest.mark.parametrize("name", OPS)
def test_prompts_with_saves_in_mid_chunk_beside_drafts(make_backend, name):
    chunks = [
        Chunk(3, saves=(2,), draft=1),
        Chunk(70, saves=(1, 70)),
        Chunk(9, is_fresh=True, draft=7),
    ]
    check_step(make_backend(), OPS[name], chunks)


def test_a_prompt_that_repeats_one_token_with_no_decay(make_backend):
    """Equal keys at full strength are the worst case for the chunked delta rule."""
    op, tokens = OPS["delta-rule"], 64
    qkv = random(1, op.inputs[0].width).repeat(tokens, 1)
    gates = torch.tensor([[12.0, 12.0, -12.0, -12.0]]).repeat(tokens, 1)
    check_step(make_backend(), op, [Chunk(tokens)], [qkv, gates])


@pytest.mark.parametrize("name", ["long-convolution", "delta-rule"])
def test_more_prompts_than_programs(make_backend, name):
    chunks = [Chunk(rows, is_fresh=rows % 2) for rows in (9, 1, 17, 8, 2, 8, 10)]
    check_step(make_backend(), OPS[name], chunks)


@pytest.mark.parametrize("name", ["long-convolution", "mamba2"])
def test_nan_in_one_sequence_reaches_no_other(make_backend, name):
    backend, op = make_backend(), OPS[name]
    weights = {name: each.to(backend.device) for name, each in weights_of(op).items()}
    chunks = [Chunk(rows, is_fresh=True) for rows in (9, 10, 9)]

    def others_results(value):
        state = scattered_state(op, chunks, backend.device)
        inputs = [activation(backend, random(28, each.width)) for each in op.inputs]
        for each in inputs:
            each[9:19] = value
        output = backend.recurrence(op, weights)(state, *inputs)
        return output[:9], output[19:], *(state.read(0, x) for x in state.batch.tables[::2])

    with np.errstate(invalid="ignore"):  # the interpreter's
        assert all(map(torch.equal, others_results(torch.nan), others_results(1.0)))


def test_a_convolution_over_many_tiles(make_backend):
    check_step(make_backend(), OPS["long-convolution"], [Chunk(270, saves=(3, 260))])


@pytest.mark.parametrize("name", [pytest.param(name, marks=SLOW) for name in REAL_SIZES])
def test_heads_of_real_sizes(make_backend, name):
    check_step(make_backend(), REAL_SIZES[name], [Chunk(1), Chunk(100, saves=(37,), draft=2)])


def test_norm_groups(make_backend):
    backend, x, weight = make_backend(), random(70, 60), random(60, seed=1)
    value = Value(60)
    op = ops.NormGroups((value,), value, 20, "weight", 1e-3)
    groups = x.double().view(70, 3, 20)
    expected = (groups / (groups.square().mean(2, keepdim=True) + 1e-3).sqrt()).flatten(1) * weight
    normed = activation(backend, x)
    assert backend.norm_groups(op, backend.vector(weight))(normed) is normed
    assert_close(normed, expected, backend.dtype)
