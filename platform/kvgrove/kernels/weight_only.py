"""What `--quantization int8` and `int4` mean on the triton kernels, in plain torch.

Only the weights are rounded, into the form of a GPTQ checkpoint: each group of columns in a row has
an evenly spaced grid, with a scale and a zero point. Activations stay in 16 bits.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvgrove.kernels.formats import Int8
from kvgrove.kernels.packed import Element, Packed, stack

_GROUP_SIZES = {Element.UINT8: 128, Element.UINT4: 64}
# The shares of a group's range that are tried. A grid that clips its extremes has finer steps.
_RANGE_SHARES = {Element.UINT8: (1.0,), Element.UINT4: (1.0, 0.95, 0.9, 0.85)}
_VALUES_AT_ONCE = 2**24  # bounds the memory of the search
_LEAST_SCALE = 2.0**-64  # gives a group of zeros a scale


def round_weight(weight: Tensor, format: Int8, device: torch.device) -> Packed:
    """On `device`. A weight that keeps any of its rows at 8 bits keeps them all."""
    rows, inputs = weight.shape
    is_int4 = format.int4_rows(rows) == rows and inputs % 2 == 0
    element = Element.UINT4 if is_int4 else Element.UINT8
    parts = torch.split(weight, -(-_VALUES_AT_ONCE // inputs))
    return stack([_round_rows(part.to(device).float(), element) for part in parts])


def _round_rows(weight: Tensor, element: Element) -> Packed:
    size, top, inputs = _GROUP_SIZES[element], 2 * element.default_zero - 1, weight.shape[1]
    groups = torch.unflatten(pad(weight, (0, -inputs % size)), 1, (-1, size))
    low = groups.amin(2, keepdim=True).clamp_max(0)
    span = (groups.amax(2, keepdim=True).clamp_min(0) - low).clamp_min(_LEAST_SCALE)
    zeros = (-low / span * top).round()

    def codes_for(scales: Tensor) -> Tensor:
        return (groups / scales + zeros).round_().clamp_(0, top)

    best, least_error = span, torch.full_like(span, torch.inf)
    for share in _RANGE_SHARES[element]:
        scales = (span * (share / top)).bfloat16().float()  # so the kernel need not round them
        error = ((codes_for(scales) - zeros) * scales - groups).square_().sum(2, keepdim=True)
        best = torch.where(error < least_error, scales, best)
        least_error = error.minimum(least_error)

    codes = codes_for(best).byte().flatten(1)[:, :inputs]
    if element is Element.UINT4:
        codes = codes[:, 0::2] | (codes[:, 1::2] << 4)
    return Packed(element, codes, best[..., 0], size, zeros[..., 0].byte())
