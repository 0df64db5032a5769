"""Cost rules for pooling. Windows count in full, even where they reach into padding."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from opcost.costs import Cost
from opcost.counting.registry import formula
from opcost.counting.rules.common import Results, first_tensor, reduction_steps, with_bytes, work
from opcost.runtime.tensors import size


def _window(kernel: Sequence[int], dims: int) -> int:
    """Count the elements in a pooling window. A single size applies to all ``dims`` axes."""
    return math.prod(kernel) if len(kernel) == dims else int(kernel[0] ** dims)


def _adaptive_taps(x: Tensor, pooled: Tensor) -> int:
    """Return the total size of all the windows of an adaptive pooling.

    Window i of m over n elements runs from floor(i n / m) to ceil((i + 1) n / m). Neighbours share an
    element unless their boundary is whole, which gcd(n, m) of the m boundaries are.
    """
    return math.prod(n + m - math.gcd(n, m) if m else 0 for n, m in zip(x.shape, pooled.shape, strict=True))


def _register(dims: int) -> None:
    """Register the max and average pooling operators of ``dims`` dimensions."""

    @formula(
        f"max_pool{dims}d_with_indices fractional_max_pool{dims}d mkldnn_max_pool{dims}d "
        f"quantized_max_pool{dims}d quantized.max_pool{dims}d max_pool{dims}d",
        "k - 1 comparisons for each window of k",
    )
    def _(x: Tensor, kernel: Sequence[int], *, out: Results) -> Cost:
        return work(size(first_tensor(out)) * (_window(kernel, dims) - 1))

    @formula(f"avg_pool{dims}d", "k - 1 additions and a division for each window of k")
    def _(x: Tensor, kernel: Sequence[int], *, out: Tensor) -> Cost:
        return work(size(out) * _window(kernel, dims))

    @formula(f"avg_pool{dims}d_backward", "a division and k additions for each window of k")
    def _(grad: Tensor, x: Tensor, kernel: Sequence[int], *, out: Tensor) -> Cost:
        return with_bytes(work(size(grad) * (1 + _window(kernel, dims))), reads=grad, writes=out)


for _dims in (1, 2, 3):
    _register(_dims)


@formula(
    "max_pool2d_with_indices_backward max_pool3d_with_indices_backward max_pool2d_backward "
    "adaptive_max_pool2d_backward adaptive_max_pool3d_backward fractional_max_pool2d_backward "
    "fractional_max_pool3d_backward mkldnn_max_pool2d_backward mkldnn_max_pool3d_backward",
    "one addition for each window",
)
def max_pool_backward(grad: Tensor, *, indices: Tensor | None = None, out: Tensor) -> Cost:
    return with_bytes(work(size(grad)), reads=[grad, indices], writes=out)


@formula("adaptive_max_pool2d adaptive_max_pool3d", "k - 1 comparisons for each window of k")
def adaptive_max_pool(x: Tensor, *, out: Results) -> Cost:
    return work(reduction_steps(_adaptive_taps(x, first_tensor(out)), size(first_tensor(out))))


@formula(
    "_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d "
    "mkldnn_adaptive_avg_pool2d",
    "k - 1 additions and a division for each window of k",
)
def adaptive_avg_pool(x: Tensor, *, out: Tensor) -> Cost:
    return work(_adaptive_taps(x, out))


@formula(
    "_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward adaptive_avg_pool3d_backward "
    "mkldnn_adaptive_avg_pool2d_backward",
    "a division and k additions for each window of k",
)
def adaptive_avg_pool_backward(grad: Tensor, x: Tensor, *, out: Tensor) -> Cost:
    return with_bytes(work(size(grad) + _adaptive_taps(x, grad)), reads=grad, writes=out)
