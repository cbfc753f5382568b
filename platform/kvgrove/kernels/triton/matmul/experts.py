"""A layer's experts over a whole step: two grouped matmuls, and a sum over each token's routes.

Every grid and buffer follows from the number of tokens, so a CUDA graph can hold the launches.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgrove.kernels.ops import Activation
from kvgrove.kernels.triton import launch_order
from kvgrove.kernels.triton.chain import gate_by_itself
from kvgrove.kernels.triton.device import dynamic_range
from kvgrove.kernels.triton.matmul import tilings
from kvgrove.kernels.triton.matmul.kernel import multiply_routed
from kvgrove.kernels.triton.matmul.matrix import Matrix
from kvgrove.kernels.triton.matmul.routes import CHOICES_AT_ONCE, Routes

_SUM_COLUMNS = 1024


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
        self._plans = tilings.for_experts(self.gate_ups, self.downs)

    def __call__(self, x: Tensor, routes: Tensor) -> Tensor:
        tokens, top_k = len(x), routes.shape[1] // 2
        if not tokens:
            return torch.empty_like(x)
        mean_rows = tokens * top_k / len(self._held)
        plan = next(each for each in self._plans if each.serves(tokens, mean_rows))
        return self._run(x, routes.contiguous(), plan)

    def warm_up(self) -> None:
        """Compile every kernel that a step can need. None depends on top_k."""
        x = torch.zeros((1, self.gate_ups.inputs), dtype=self.downs.dtype, device=self.downs.device)
        for plan in self._plans:
            self._run(x, x.new_zeros((1, 2), dtype=torch.float32), plan)

    def _run(self, x: Tensor, routes: Tensor, plan: "tilings.ExpertPlan") -> Tensor:
        found = Routes(routes, self._held)
        if plan.sorts:
            found = found.sort()
        hidden = multiply_routed(self.gate_ups, x, plan.gate_up, found)
        if self._self_gate is not None:
            gate_by_itself(hidden, self._self_gate)
        return sum_routes(multiply_routed(self.downs, hidden, plan.down, found), found)


def sum_routes(results: Tensor, routes: Routes) -> Tensor:
    """[T top_k, width] -> [T, width]: the sum over the held experts, by the routes' weights."""
    width = results.shape[1]
    output = results.new_empty((routes.tokens, width))
    _sum_routes[routes.tokens, -(-width // _SUM_COLUMNS)](
        results,
        routes.routes,
        output,
        width,
        routes.top_k,
        routes.held.start,
        routes.held.stop,
        COLUMNS=_SUM_COLUMNS,
        **launch_order.options(),
        num_warps=4,
        enable_fp_fusion=True,
    )
    return output


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["routes", "top_k", "first_expert", "end_expert"]
)
def _sum_routes(
    results: tl.tensor,
    routes: tl.tensor,
    output: tl.tensor,
    width: tl.tensor,
    top_k: tl.tensor,
    first_expert: tl.tensor,
    end_expert: tl.tensor,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    launch_order.follow(EARLY)
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.full([COLUMNS], 0.0, tl.float32)
    for first in dynamic_range(0, top_k, CHOICES_AT_ONCE):
        choice = first + tl.arange(0, CHOICES_AT_ONCE)[:, None]
        route = routes + token * 2 * top_k + choice
        expert = tl.load(route, mask=choice < top_k, other=-1.0).to(tl.int32)
        weight = tl.load(route + top_k, mask=choice < top_k, other=0.0)
        mask = (expert >= first_expert) & (expert < end_expert) & (column[None, :] < width)
        parts = results + (token * top_k + choice) * width + column[None, :]
        total += tl.sum(weight * tl.load(parts, mask=mask, other=0.0).to(tl.float32), 0)
    tl.store(
        output + token * width + column, total.to(output.dtype.element_ty), mask=column < width
    )
