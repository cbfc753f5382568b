"""Activations, norms, routing and experts in plain torch, which define the kernels' results."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from kvgrove.kernels.ops import GLU, Activation, ClampedSwiGLU, Routing


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """Over the last dimension, in float32, and rounded once."""
    return functional.rms_norm(x.float(), x.shape[-1:], weight, eps).to(x.dtype)


def norm_groups(x: Tensor, group_size: int, weight: Tensor, eps: float) -> Tensor:
    """See `ops.NormGroups`."""
    groups = torch.unflatten(x.float(), 1, (-1, group_size))
    return x.copy_(rms_norm(groups, None, eps).flatten(1) * weight)


def activate(activation: Activation, x: Tensor) -> Tensor:
    match activation:
        case Activation.SILU:
            return functional.silu(x)
        case Activation.GELU:
            return functional.gelu(x, approximate="tanh")
        case Activation.SIGMOID:
            return x.sigmoid()
        case Activation.SOFTPLUS:
            return functional.softplus(x)
        case Activation.RELU:
            return x.relu()
        case Activation.IDENTITY:
            return x.clone()


def apply_glu(glu: GLU, gate: Tensor, up: Tensor) -> Tensor:
    if isinstance(glu, ClampedSwiGLU):
        gate = gate.clamp(max=glu.limit)
        return gate * (gate * glu.alpha).sigmoid() * (up.clamp(-glu.limit, glu.limit) + 1)
    return activate(glu, gate).mul_(up)


def apply_gate(activation: Activation, x: Tensor, gate: Tensor) -> Tensor:
    """See `ops.Gate`."""
    runs = x.view(*gate.shape, x.shape[1] // gate.shape[1])
    runs.mul_(activate(activation, gate)[:, :, None])
    return x


def route(
    logits: Tensor, routing: Routing, selection_bias: Tensor | None, expert_scales: Tensor | None
) -> Tensor:
    """See `ops.Route`. No shape depends on a value, so a CUDA graph can hold it."""
    scores = logits.sigmoid() if routing.uses_sigmoid else logits.softmax(1)
    ranks = logits if selection_bias is None and routing.groups == 1 else scores
    if selection_bias is not None:
        ranks = ranks + selection_bias
    if routing.groups > 1:
        by_group = torch.unflatten(ranks, 1, (routing.groups, -1))
        group_ranks = by_group.topk(2, dim=2).values.sum(2)
        chosen_groups = group_ranks.topk(routing.top_groups, dim=1).indices
        is_left_out = torch.ones_like(group_ranks, dtype=torch.bool).scatter_(1, chosen_groups, 0)
        ranks = by_group.masked_fill(is_left_out[:, :, None], -torch.inf).flatten(1)
    experts = ranks.topk(routing.top_k, dim=1).indices
    weights = scores.gather(1, experts)
    if routing.normalizes:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    weights *= routing.scale
    if expert_scales is not None:
        weights *= expert_scales[experts]
    return torch.cat((experts.float(), weights), dim=1)


def run_experts(
    gate_ups: Sequence[Callable[[Tensor], Tensor]],
    downs: Sequence[Callable[[Tensor], Tensor]],
    first_expert: int,
    self_gate: Activation | None,
    x: Tensor,
    routes: Tensor,
) -> Tensor:
    """See `ops.Experts`. Each expert takes all its rows at once. It waits for the device."""
    indices, weights = routes.chunk(2, dim=1)
    experts = indices.long() - first_expert
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in sorted(set(experts.flatten().tolist()) & set(range(len(downs)))):
        rows, choices = torch.where(experts == expert)
        hidden = gate_ups[expert](x[rows])
        if self_gate is not None:
            apply_gate(self_gate, hidden, hidden)
        result = downs[expert](hidden)
        total.index_add_(0, rows, result * weights[rows, choices, None])
    return total.to(x.dtype)
