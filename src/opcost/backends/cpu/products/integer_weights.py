"""Round a weight to 8 or 4 bits with a scale for each group of terms, and pack it into panels.

For each group, a panel holds its columns' bfloat16 scales, and then their integers, four terms of a column at
a time. In 4 bits, a byte's low half is a term of the group's first 16, and its high half one of the last 16.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from opcost.backends.cpu.products import machine as machines
from opcost.backends.cpu.products.formats import FORMATS, GROUP, QUAD
from opcost.backends.cpu.products.integer_dots import dot_product
from opcost.compiler.layout import ceil_div

CHUNK = 2**18  # weights are rounded about this many at a time, so that the temporaries stay in the cache
_BFLOAT16_STEP = 1 + 2**-8
_SMALLEST_SCALE = 2.0**-126
# The values in 4 bits that a group's extreme weight may be scaled to. Clipping it can make the rest finer.
_EXTREMES = (-8.0, -7.4, -7.7, -8.3, -8.7)


def has_integer_products() -> bool:
    """Return whether this CPU has an instruction for 8-bit dot products."""
    return dot_product(machines.current(), 8) is not None


def round_groups(groups: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Return whole numbers and bfloat16 scales, whose products are near float32 values (..., group).

    The scale of a group that holds an infinity or NaN is NaN.
    """
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    extreme = torch.where(high >= -low, high, low)
    extreme = extreme + (high - high) + (low - low)
    if bits == 8:
        scales = (extreme.abs() * (_BFLOAT16_STEP / 127)).bfloat16()
        return _rounded(groups, scales, -127, 127), scales
    scales, least = (extreme / _EXTREMES[0]).bfloat16(), torch.full_like(extreme, torch.inf)
    unit = extreme.abs().clamp(min=_SMALLEST_SCALE)  # The errors' squares then neither vanish nor overflow.
    for value in _EXTREMES:
        tried = (extreme / value).bfloat16()
        errors = _rounded(groups, tried, -8, 7).mul_(tried).sub_(groups).div_(unit)
        error = torch.linalg.vector_norm(errors, dim=-1, keepdim=True)
        scales, least = torch.where(error < least, tried, scales), torch.minimum(error, least)
    return _rounded(groups, scales, -8, 7), scales


def _rounded(groups: Tensor, scales: Tensor, least: int, most: int) -> Tensor:
    inverses = torch.where(scales.abs() >= _SMALLEST_SCALE, 1 / scales.float(), 0)
    return (groups * inverses).round_().clamp_(least, most)


def pack_integer_weight(weight: Tensor, dtype: str) -> Tensor:
    """Return a (..., k, n) weight in an integer format, as bytes of shape (panels, groups, bytes).

    The leading dimensions are a convolution's taps, each of which starts a new group.
    """
    machine, (k, n), weight = machines.current(), weight.shape[-2:], weight.detach()
    panel, groups = machine.panel, weight.numel() // (k * n) * ceil_div(k, GROUP)
    shape = ceil_div(n, panel), groups, FORMATS[dtype].weight_bytes * panel
    packed, step = weight.new_empty(shape, dtype=torch.uint8), ceil_div(CHUNK, groups * GROUP * panel)
    for first in range(0, len(packed), step):
        columns = weight[..., first * panel : (first + step) * panel].movedim(-1, 0).float()
        columns = pad(columns, (0, -k % GROUP)).flatten(1)
        columns = pad(columns, (0, 0, 0, -len(columns) % panel)).reshape(-1, panel, groups, GROUP)
        packed[first : first + step] = _panels(*round_groups(columns, FORMATS[dtype].bits), dtype)
    return packed


def _panels(integers: Tensor, scales: Tensor, dtype: str) -> Tensor:
    """Lay out whole numbers (panels, columns, groups, terms), and their scales, as the kernel reads them."""
    bits = FORMATS[dtype].bits
    dot = dot_product(machines.current(), bits)
    assert dot is not None
    stored = (integers.nan_to_num_(0).to(torch.int16) + dot.offset).to(torch.uint8)
    if bits == 4:
        stored = stored[..., : GROUP // 2] | (stored[..., GROUP // 2 :] << 4)
    quads = stored.unflatten(-1, (-1, QUAD)).permute(0, 2, 3, 1, 4).flatten(2)
    return torch.cat([scales.squeeze(-1).mT.contiguous().view(torch.uint8), quads], -1)
