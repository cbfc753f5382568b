"""Programmatic dependent launch: from sm_90 on, a kernel can start while the one before it runs.

That hides the few microseconds between two kernels, which are a tenth of a decode step. A kernel
that is launched with `options` must call `follow` in every program, before it writes anything or
reads anything but weights.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kvgrove.kernels.triton.matmul.gpu import has_dependent_launch


def options() -> dict[str, bool]:
    """A launch's options, and the kernel's compile-time argument `EARLY`."""
    is_early = has_dependent_launch()
    return {"EARLY": is_early, "launch_pdl": is_early}


@triton.jit  # type: ignore[untyped-decorator]
def follow(EARLY: tl.constexpr) -> None:
    """Waits for all earlier kernels to end, and then lets the next one start."""
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
