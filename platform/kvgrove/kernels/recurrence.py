"""The recurrent operations in plain torch, which defines their kernels' results."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from kvgrove.kernels import ops
from kvgrove.kernels.functions import activate
from kvgrove.kernels.state import RecurrentState

CHUNK_TOKENS = 64


def run_recurrence(
    op: ops.Recurrence, vectors: Mapping[str, Tensor], state: RecurrentState, *inputs: Tensor
) -> Tensor:
    """The operation over a whole step, one sequence at a time."""
    output = inputs[0].new_empty(len(inputs[0]), op.output.width)

    def advance_rows(before: Tensor, rows: slice) -> Tensor:
        output[rows], after = advance(op, vectors, before, *(each[rows] for each in inputs))
        return after

    state.scan(op.layer, advance_rows)
    return output


def advance(
    op: ops.Recurrence, vectors: Mapping[str, Tensor], state: Tensor, *inputs: Tensor
) -> tuple[Tensor, Tensor]:
    """The output for rows of one sequence, and the state [units, values] after them.

    Both are float32. No argument is changed.
    """
    if isinstance(op, ops.Convolve):
        return _convolve(op, vectors, state, *inputs)
    if isinstance(op, ops.Scan):
        return _scan(op, vectors, state, *inputs)
    raise TypeError(f"{op} has no meaning yet")


def _convolve(
    op: ops.Convolve, vectors: Mapping[str, Tensor], state: Tensor, x: Tensor
) -> tuple[Tensor, Tensor]:
    rows = len(x)
    tail = state.view(len(state), op.taps - 1, -1).transpose(0, 1).flatten(1)
    history = torch.cat((tail, x.float()))
    output = torch.zeros_like(history[:rows])
    for tap, weight in enumerate(vectors[op.weight].view(op.taps, -1)):
        output.addcmul_(history[tap : tap + rows], weight)
    if op.bias is not None:
        output += vectors[op.bias]
    new_state = history[rows:].view(op.taps - 1, len(state), -1).transpose(0, 1).flatten(1)
    return activate(op.activation, output), new_state


def _scan(
    op: ops.Scan, vectors: Mapping[str, Tensor], state: Tensor, qkv: Tensor, gates: Tensor
) -> tuple[Tensor, Tensor]:
    heads, rows = op.value_heads, len(qkv)
    queries_and_keys, values = qkv.float().tensor_split([2 * op.key_heads * op.key_dim], dim=1)
    queries_and_keys = queries_and_keys.view(rows, 2, op.key_heads, op.key_dim).permute(1, 2, 0, 3)
    values = values.view(rows, heads, op.value_dim).transpose(0, 1)  # [heads, rows, value_dim]
    gates = gates.float().T[:, :, None]  # [columns, rows, 1]
    dt = functional.softplus(gates[-heads:] + vectors[op.dt_bias][:, None, None])
    if isinstance(op, ops.Mamba2):
        dt = dt.clamp(*op.dt_limits)
        strengths = dt
    else:
        squares = queries_and_keys.square().sum(3, keepdim=True)
        queries_and_keys = queries_and_keys * (squares + ops.DeltaRule.EPS).rsqrt()
        queries_and_keys[0] *= op.key_dim**-0.5
        strengths = gates[:heads].sigmoid()
    log_decays = -vectors[op.a_log].exp()[:, None, None] * dt
    queries, keys = queries_and_keys.repeat_interleave(heads // op.key_heads, dim=1)

    matrices = state.view(heads, op.key_dim, op.value_dim)
    corrects = isinstance(op, ops.DeltaRule)
    by_chunk = (x.split(CHUNK_TOKENS, 1) for x in (queries, keys, values, strengths, log_decays))
    outputs = []
    for chunk in zip(*by_chunk, strict=True):
        form = _recurrent_form if chunk[0].shape[1] == 1 else _chunked_form
        output, matrices = form(corrects, matrices, *chunk)
        outputs.append(output)
    output = torch.cat(outputs, dim=1)
    if isinstance(op, ops.Mamba2):
        output += vectors[op.skip][:, None, None] * values
    return output.transpose(0, 1).flatten(1), matrices.flatten(1)


def _recurrent_form(
    corrects: bool,
    matrices: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    strength: Tensor,
    log_decay: Tensor,
) -> tuple[Tensor, Tensor]:
    """One token. With `corrects`, what the matrix already gives for the key is subtracted."""
    matrices = matrices * log_decay.exp()
    update = strength * (value - key @ matrices if corrects else value)
    matrices.addcmul_(key.mT, update)
    return query @ matrices, matrices


def _chunked_form(
    corrects: bool,
    matrices: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    strengths: Tensor,
    log_decays: Tensor,
) -> tuple[Tensor, Tensor]:
    """`_recurrent_form` for a run of tokens, as matmuls. Tokens are the second dimension."""
    rows = queries.shape[1]
    # [i, j] is the decay from token j to token i. Differences of running sums would lose digits.
    decays = log_decays.expand(-1, -1, rows).tril(-1).cumsum(1).exp().tril()
    from_start = log_decays.cumsum(1).exp()
    if corrects:
        # A token's update depends on the updates before it, which makes a triangular system.
        errors = strengths * (values - from_start * (keys @ matrices))
        overlaps = strengths * (keys @ keys.mT) * decays
        updates = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
    else:
        updates = strengths * values
    output = from_start * (queries @ matrices) + ((queries @ keys.mT) * decays) @ updates
    matrices = from_start[:, -1:] * matrices + (keys.mT * decays[:, -1:]) @ updates
    return output, matrices
