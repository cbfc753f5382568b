"""What the matmuls need to know of the GPU that they are compiled for."""

import triton

_INTERPRETED_CAPABILITY = 89  # the interpreter can multiply in FP8, and has no later feature


def capability() -> int:
    """90 for sm_90."""
    if triton.knobs.runtime.interpret:
        return _INTERPRETED_CAPABILITY
    return int(triton.runtime.driver.active.get_current_target().arch)


def has_fp8_matmul() -> bool:
    return capability() >= 89


def has_paired_arithmetic() -> bool:
    """Whether inline PTX can work on two 16-bit floats of either type at once."""
    return capability() >= 80 and not triton.knobs.runtime.interpret
