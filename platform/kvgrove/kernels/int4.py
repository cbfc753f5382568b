"""What `--quantization int4` means, in plain torch.

A row is first rotated and rounded as int8.py says. Each group of 32 of those integers is then
rounded to a grid of 16 evenly spaced int8 values. A weight takes 4 bits, and its group's grid one
byte: a step of 1 to 16, and one of 16 zero points, from 5.75 to 9.5 steps above the lowest value.
So an int4 matrix is an int8 matrix that is stored in fewer bytes, and is multiplied as one.

The search for a grid uses only integers, so every CPU finds the same one.
"""

import torch
from torch import Tensor

GROUP_INPUTS = 32
_LIMIT = 119  # the nearest point of any grid is then an int8 value
_STEPS, _ZERO_POINTS = 2, 4  # those that are tried. All 256 grids would lower the error by 2%


def round_to_grids(integers: Tensor) -> Tensor:
    """int8 [R, whole blocks of 64] -> the same. A block's two groups take 8 inputs in turn."""
    by_run = torch.unflatten(integers.int(), 1, (-1, 4, 2, 8)).transpose(2, 3)
    groups = by_run.reshape(-1, GROUP_INPUTS).clamp(-_LIMIT, _LIMIT)
    above = groups.amax(1, keepdim=True).clamp_min(0)
    below = -groups.amin(1, keepdim=True).clamp_max(0)
    # The grid that just falls short of the group's range, or of its larger side.
    least_step = torch.maximum((above + below + 12) // 16, above.maximum(below) * 27 // 256)

    best, least_error = groups, torch.full_like(above, torch.iinfo(above.dtype).max)
    for extra in range(_STEPS):
        step = least_step.clamp_min(1) + extra
        centred = (7 * step - 2 * (above - below)) // step
        for nth in range(_ZERO_POINTS):
            rounded = _round(groups, step, zero_point=centred.clamp(1, 13) - 1 + nth)
            error = (rounded - groups).square().sum(1, keepdim=True)
            best = torch.where(error < least_error, rounded, best)
            least_error = error.minimum(least_error)
    return best.view(by_run.shape).transpose(2, 3).flatten(1).to(torch.int8)


def _round(groups: Tensor, step: Tensor, zero_point: Tensor) -> Tensor:
    depth = step * (zero_point + 23) // 4
    height = (groups + depth).clamp_min(0).minimum(15 * step)
    inverse = (4096 + step // 2) // step  # divides as 16-bit lanes can
    return (height * inverse + 2048) // 4096 * step - depth
