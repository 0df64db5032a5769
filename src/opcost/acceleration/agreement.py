"""Whether two results are the same but for rounding.

These bounds catch a kernel that computes something else. They are wide, since it is often the original that
rounds badly; the kernels' own tests hold them to the true function.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# For 32 bits or more, and for fewer.
_VALUES = 1e-4, 3e-2
_GRADIENTS = 5e-3, 5e-2
_WHOLE_MODEL = 2e-2, 2e-1

Tensors = Sequence[Tensor | None]


def values_agree(expected: Tensors, actual: Tensors, narrow: bool) -> bool:
    """Each element is close, on the scale of the largest in its tensor. ``narrow`` is for 16-bit work."""
    return all(error <= _VALUES[narrow] * size for error, size in _errors(expected, actual, math.inf))


def gradients_agree(expected: Tensors, actual: Tensors, narrow: bool) -> bool:
    """Close as vectors: rounding may put a single element on the other side of a kink, such as ReLU's."""
    return _close_as_vectors(expected, actual, _GRADIENTS[narrow])


def models_agree(expected: Tensors, actual: Tensors, narrow: bool) -> bool:
    """The same, for the results of many layers, through which rounding grows."""
    return _close_as_vectors(expected, actual, _WHOLE_MODEL[narrow])


def is_narrow(tensors: Sequence[Tensor]) -> bool:
    return any(tensor.is_floating_point() and tensor.element_size() < 4 for tensor in tensors)


def random_like(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Incoming gradients, the same each time. Those of a plain sum would hide a norm's faults."""
    generator = torch.Generator().manual_seed(0)
    return [
        torch.empty_like(t).copy_(torch.randn(t.shape, generator=generator, device="cpu")) for t in tensors
    ]


def _close_as_vectors(expected: Tensors, actual: Tensors, tolerance: float) -> bool:
    errors = _errors(expected, actual, 2)
    # A gradient that is truly zero, such as that of a bias before a norm, is all rounding.
    floor = 1e-2 * max((size for _, size in errors), default=0.0)
    return all(error <= tolerance * max(size, floor) for error, size in errors)


def _errors(expected: Tensors, actual: Tensors, order: float) -> list[tuple[float, float]]:
    """For each pair, the norms of the difference and of what was expected."""
    if len(expected) != len(actual):
        return [(math.inf, 0.0)]
    return [_error(one, other, order) for one, other in zip(expected, actual, strict=True)]


@torch.no_grad()
def _error(expected: Tensor | None, actual: Tensor | None, order: float) -> tuple[float, float]:
    if expected is None or actual is None:
        return (0.0 if expected is actual else math.inf), 0.0
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return math.inf, 0.0
    if not (expected.is_floating_point() and expected.numel()):
        return (0.0 if torch.equal(expected, actual) else math.inf), 0.0
    wide = torch.promote_types(expected.dtype, torch.float32)
    expected, actual = expected.to_dense().to(wide), actual.to_dense().to(wide)
    error, size = _norm(actual - expected, order), _norm(expected, order)
    if not math.isfinite(error + size):  # Infinities and NaN must be in the same places.
        same = (expected == actual) | (expected.isnan() & actual.isnan())
        error = _norm((actual.double() - expected).masked_fill(same, 0), order)
        size = _norm(expected.double().nan_to_num(0, 0, 0), order)
    return error, size


def _norm(tensor: Tensor, order: float) -> float:
    return float(tensor.abs().amax() if order == math.inf else torch.linalg.vector_norm(tensor, order))
