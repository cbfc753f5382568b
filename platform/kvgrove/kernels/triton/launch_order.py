"""Programmatic dependent launch: from sm_90 on, a kernel can start while the one before it runs.

That hides the few microseconds between two kernels. A kernel that is launched with `options` calls
`follow` before it writes anything, or reads anything that the kernel before it may write.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


def has_dependent_launch() -> bool:
    if triton.knobs.runtime.interpret:
        return False
    return bool(triton.runtime.driver.active.get_current_target().arch >= 90)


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


@triton.jit  # type: ignore[untyped-decorator]
def let_next_start(EARLY: tl.constexpr) -> None:
    """The next kernel starts once every program of this one has called this, or has ended."""
    if EARLY:
        gdc_launch_dependents()
