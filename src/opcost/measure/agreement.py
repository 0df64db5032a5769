"""Whether two results are the same but for rounding.

These bounds catch a kernel that computes something else. They are wide, since it is often the original that
rounds badly; the kernels' own tests hold them to the true function.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# Relative errors, for 32 bits or more and for fewer. Rounding grows through a model's layers, and may put an
# element on the other side of a kink such as ReLU's, which moves a gradient.
_VALUES = 1e-3, 1e-1
_GRADIENTS = 2e-2, 2e-1

Tensors = Sequence[Tensor | None]


def agree(expected: Tensors, actual: Tensors, *, narrow: bool = False, gradients: bool = False) -> bool:
    """Whether each pair is close as vectors, or equal if not of floats. ``narrow`` is for 16-bit work."""
    if len(expected) != len(actual):
        return False
    errors = [_error(one, other) for one, other in zip(expected, actual, strict=True)]
    # A gradient that is truly zero, such as that of a bias before a norm, is all rounding.
    floor = (1e-2 if gradients else 1e-4) * max((size for _, size in errors), default=0.0)
    tolerance = (_GRADIENTS if gradients else _VALUES)[narrow]
    return all(error <= tolerance * max(size, floor) for error, size in errors)


def is_narrow(tensors: Sequence[Tensor]) -> bool:
    """Whether any tensor has floats of fewer than 32 bits."""
    return any(tensor.is_floating_point() and tensor.element_size() < 4 for tensor in tensors)


def random_like(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Random incoming gradients, the same on each call. Those of a plain sum would hide a norm's faults."""
    generator = torch.Generator().manual_seed(0)
    return [
        torch.empty_like(t).copy_(torch.randn(t.shape, generator=generator, device="cpu")) for t in tensors
    ]


@torch.no_grad()
def _error(expected: Tensor | None, actual: Tensor | None) -> tuple[float, float]:
    """The norms of the difference and of what was expected."""
    if expected is None or actual is None:
        return (0.0 if expected is actual else math.inf), 0.0
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return math.inf, 0.0
    expected, actual = expected.to_dense(), actual.to_dense()
    if expected.is_complex():
        expected, actual = (torch.view_as_real(t.resolve_conj()) for t in (expected, actual))
    if not (expected.is_floating_point() and expected.numel()):
        return (0.0 if torch.equal(expected, actual) else math.inf), 0.0
    wide = torch.promote_types(expected.dtype, torch.float32)
    expected, actual = expected.to(wide), actual.to(wide)
    error, size = _norm(actual - expected), _norm(expected)
    if not math.isfinite(error + size):  # Infinities and NaN must be in the same places.
        same = (expected == actual) | (expected.isnan() & actual.isnan())
        error = _norm((actual.double() - expected).masked_fill(same, 0))
        size = _norm(expected.double().nan_to_num(0, 0, 0))
    return error, size


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor))
