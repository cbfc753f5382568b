"""A layer's experts over a whole step: sort the routes by expert, two grouped matmuls, and a sum.

Every grid and buffer follows from the number of tokens, so a CUDA graph can hold the launches.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgrove.kernels.functions import apply_gate
from kvgrove.kernels.ops import Activation
from kvgrove.kernels.triton.activations import sum_parts
from kvgrove.kernels.triton.device import dynamic_range
from kvgrove.kernels.triton.matmul import MatmulTiling, Matrix, SortedRoutes, multiply_routed

_ROUTES_AT_ONCE = 2048


class GroupedExperts:
    """An `ExpertLayer`. It has its own stacked copy of the experts' matrices."""

    def __init__(
        self,
        gate_ups: Sequence[Matrix],
        downs: Sequence[Matrix],
        first_expert: int,
        self_gate: Activation | None = None,
    ) -> None:
        self._self_gate = self_gate
        self.gate_ups = Matrix.stack(gate_ups)
        self.downs = Matrix.stack(downs)
        self._held = range(first_expert, first_expert + len(downs))

    def __call__(self, x: Tensor, routes: Tensor) -> Tensor:
        tokens, top_k = len(x), routes.shape[1] // 2
        if not tokens:
            return torch.empty_like(x)
        # Routes are uneven, so a tile has room for twice an expert's mean share.
        expected_rows = min(tokens, 2 * tokens * top_k // len(self._held))
        return self._run(x, routes.contiguous(), self.downs.tiling_for(expected_rows))

    def warm_up(self) -> None:
        """Compile every kernel that a step can need. None depends on top_k."""
        x = self.downs.tensors.weight.new_zeros((1, self.gate_ups.inputs), dtype=self.downs.dtype)
        for tiling in self.downs.tilings:
            self._run(x, x.new_zeros((1, 2), dtype=torch.float32), tiling)

    def _run(self, x: Tensor, routes: Tensor, tiling: MatmulTiling) -> Tensor:
        tokens, top_k, held = len(x), routes.shape[1] // 2, self._held
        order = x.new_empty(tokens * top_k, dtype=torch.int32)
        counts = x.new_empty(len(held), dtype=torch.int32)
        _sort_routes[(len(held),)](
            routes,
            order,
            counts,
            len(order),
            top_k,
            held.start,
            BLOCK=_ROUTES_AT_ONCE,
            num_warps=8,
            enable_fp_fusion=True,
        )
        by_expert = SortedRoutes(order, counts, tiling)
        hidden = multiply_routed(self.gate_ups, x, by_expert, top_k)
        if self._self_gate is not None:
            apply_gate(self._self_gate, hidden, hidden)
        results = multiply_routed(self.downs, hidden, by_expert, 1)
        return sum_parts(results.view(tokens, top_k, -1), x.dtype, routes, held)


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["routes", "route_count", "top_k", "first_expert"]
)
def _sort_routes(
    routes: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    route_count: tl.tensor,
    top_k: tl.tensor,
    first_expert: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A counting sort with a program for each expert. It is stable and needs no atomics."""
    own = first_expert + tl.program_id(0)
    earlier = tl.full([BLOCK], 0, tl.int32)
    for block in dynamic_range(0, route_count, BLOCK):
        route = block + tl.arange(0, BLOCK)
        expert = _load_experts(routes, route, route_count, top_k)
        earlier += ((expert >= first_expert) & (expert < own)).to(tl.int32)

    start = tl.sum(earlier, 0)
    end = start
    for block in dynamic_range(0, route_count, BLOCK):
        route = block + tl.arange(0, BLOCK)
        is_own = _load_experts(routes, route, route_count, top_k) == own
        tl.store(order + end + tl.cumsum(is_own.to(tl.int32), 0) - 1, route, mask=is_own)
        end += tl.sum(is_own.to(tl.int32), 0)
    tl.store(counts + tl.program_id(0), end - start)


@triton.jit  # type: ignore[untyped-decorator]
def _load_experts(
    routes: tl.tensor, route: tl.tensor, route_count: tl.tensor, top_k: tl.tensor
) -> tl.tensor:
    place = route + route // top_k * top_k  # each token's experts are followed by their weights
    return tl.load(routes + place, mask=route < route_count, other=-1.0).to(tl.int32)
