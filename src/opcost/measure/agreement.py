"""Whether two tensors are the same but for rounding, element by element and in norm.

The bounds catch a kernel that computes something else. They are wide, since it is often the original that
rounds badly; the kernels' own tests hold them to the true function.

No bound fits an element that rounding can tip, such as a label at a near tie, or a gradient at ReLU's kink.
Those are recognised by moving also when the original is run with noise in place of rounding.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_SAMPLE = 1 << 13  # Elements from which a typical size is taken.
_MOST_SORTED = 1 << 20  # Elements in the rows that get typical sizes of their own.
_SIZE_OF_ZERO = 1e-4  # The typical size where only zeros were expected.
_HUGE = 1000  # A value of so many typical sizes that is exactly right, as a mask's is, stays out of the norm.
_ELEMENT_FACTOR = 3  # The worst of many elements is further off than their norm is.


def tolerance_for(*, narrow: bool, gradient: bool) -> float:
    """Return the relative error that is allowed. ``narrow`` is for work in 16 bits."""
    if gradient:
        return 2e-1 if narrow else 2e-2
    return 1e-1 if narrow else 1e-3


def is_narrow(tensors: Sequence[Tensor]) -> bool:
    """Return whether any tensor has floats of fewer than 32 bits."""
    return any(tensor.is_floating_point() and tensor.element_size() < 4 for tensor in tensors)


def is_discrete(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def median_size(tensors: Sequence[Tensor]) -> float:
    """Return the median of some tensors' root mean squares, or 0 if none has a finite one."""
    sizes = [_norm(t.detach().abs().float()) / math.sqrt(t.numel()) for t in tensors if t.numel()]
    return statistics.median_low([size for size in sizes if 0 < size < math.inf] or [0.0])


def random_like(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Random incoming gradients, the same on each call. Those of a plain sum would hide a norm's faults."""
    generator = torch.Generator().manual_seed(0)
    return [
        torch.empty_like(t).copy_(torch.randn(t.shape, generator=generator, device="cpu")) for t in tensors
    ]


@dataclass(frozen=True)
class Deviation:
    """How far a tensor is from the expected one, which has the same shape and dtype."""

    off: Tensor  # For each element, whether it is beyond the tolerance.
    largest: float = 0.0  # The largest error among those elements. It is 0 for integers.
    norm: float = 0.0  # The norm of the error.
    relative: float = 0.0  # The same, over the norm of the expected elements.

    @staticmethod
    @torch.no_grad()
    def between(expected: Tensor, found: Tensor, tolerance: float, least_size: float = 0.0) -> Deviation:
        """Compare two tensors. Integers must be equal, and infinities and NaN in the same places.

        Elements under ``least_size`` are held to the same absolute error as one of that size.
        """
        if is_discrete(expected):
            return Deviation(expected != found)
        wide = torch.complex128 if expected.is_complex() else torch.float32
        if expected.dtype != torch.float64:
            expected, found = expected.to(wide), found.to(wide)
        error, size = (found - expected).abs(), expected.abs()
        norm = _norm(error)
        if not math.isfinite(norm):
            same = (expected == found) | (expected.isnan() & found.isnan())
            error = error.nan_to_num_(math.inf, math.inf).masked_fill_(same, 0)
            size.nan_to_num_(0, 0, 0)
            norm = _norm(error)
        if not norm:
            return Deviation(error > 0)
        typical = max(_typical_size(size.flatten(), error.flatten()), least_size)
        excess = error.div(_ELEMENT_FACTOR * tolerance).sub_(size)
        off = excess > typical
        if off.dim() > 1:  # Rows may differ in scale, as those of an embedding's gradient do.
            rows = off.any(-1)
            if int(rows.sum()) * off.size(-1) <= _MOST_SORTED:
                off[rows] &= excess[rows] > _typical_sizes(size[rows], error[rows])
        largest = float(error[off].max()) if off.any() else 0.0
        size.masked_fill_((size > _HUGE * typical) & (error == 0), 0)
        expected_norm = max(_norm(size), typical, least_size * size.numel() ** 0.5)
        return Deviation(off, largest, norm, norm / expected_norm)

    @property
    def count(self) -> int:
        """The number of elements that are beyond the tolerance."""
        return int(self.off.sum())

    def is_within(self, tolerance: float) -> bool:
        return self.relative <= tolerance and not self.off.any()

    def is_like(self, noisy: Sequence[Deviation]) -> bool:
        """Return whether runs with noise moved about the same elements as this one did, and as far."""
        unstable = torch.stack([deviation.off for deviation in noisy]).any(0)
        return (
            2 * int((self.off & ~unstable).sum()) <= int(unstable.sum())
            and self.norm <= 1.5 * max(deviation.norm for deviation in noisy)
            and self.largest <= 4 * max(deviation.largest for deviation in noisy)
        )

    def is_ruinous(self, noisy: Sequence[Deviation], tolerance: float) -> bool:
        """Return whether rounding decides most values, unless those are zero but for rounding."""
        is_widespread = any(2 * deviation.count > self.off.numel() for deviation in noisy)
        return is_widespread and self.relative > tolerance and self.largest > tolerance / 10

    def __str__(self) -> str:
        in_norm = f"{self.relative:.2g} of its norm"
        if not self.count:
            return f"differs by {in_norm}"
        elements = f"differs in {self.count:,} of {self.off.numel():,} elements"
        return f"{elements}, by up to {self.largest:.3g} and by {in_norm}" if self.largest else elements


def _typical_size(sizes: Tensor, errors: Tensor) -> float:
    """Return `_typical_sizes` of one long row, from a sample of it unless that holds no error."""
    step = (len(sizes) // _SAMPLE + 1) | 1  # Odd, so that it doesn't keep to a few columns.
    chosen = slice(None, None, step) if errors[::step].any() else errors > 0
    return float(_typical_sizes(sizes[chosen][None], errors[chosen][None])) or _SIZE_OF_ZERO


def _typical_sizes(sizes: Tensor, errors: Tensor) -> Tensor:
    """Return each row's typical size among the elements with an error, or 0 if those are all zero.

    Large values can't raise it unless they are nine in ten. For normal values it is half a deviation.
    """
    is_counted = (errors > 0) & (sizes > 0)
    ordered = sizes.where(is_counted, math.inf).sort().values
    counts = is_counted.sum(-1, keepdim=True)
    decile = ordered.gather(-1, counts // 10)
    median = ordered.gather(-1, (counts - 1).clamp(min=0) // 2)
    return torch.minimum(4 * decile, median).where(counts > 0, 0)


def _norm(tensor: Tensor) -> float:
    """Return the norm of some sizes, even where their squares overflow or vanish."""
    norm = float(torch.linalg.vector_norm(tensor))
    if 0 < norm < math.inf or not tensor.numel():
        return norm
    largest = float(tensor.max())
    return largest * float(torch.linalg.vector_norm(tensor / largest)) if 0 < largest < math.inf else largest
