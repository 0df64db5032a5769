"""Cost rules for interpolation and grid sampling.

Each result is a weighted sum of input values, called taps. Finding the weights counts as indexing, so is
free.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from opcost.compiler.layout import ceil_div
from opcost.costs import Cost
from opcost.counting.registry import formula
from opcost.counting.rules.common import reduction_steps, work
from opcost.runtime.tensors import size

_NEAREST = [
    f"{kind}{dims}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for dims in (1, 2, 3)
]
_GRID_WIDTHS = (2, 1, 4)  # Taps along each axis for bilinear, nearest and bicubic, in torch's order.


def _weighted_sums(results: int, taps: int) -> Cost:
    return work(results * (2 * taps - 1) if taps > 1 else 0)


def _taps(source: Sequence[int], result: Sequence[int], width: int, antialias: bool) -> int:
    """Count the input values that each result sums.

    Antialiasing widens the filter by the shrinking factor.
    """
    axes = zip(source[2:], result[2:], strict=True)
    return math.prod(max(width, ceil_div(width * n, max(m, 1))) if antialias else width for n, m in axes)


def _interpolation(name: str, width: int) -> None:
    """Register an interpolation with ``width`` taps along each axis, and its backward operator."""
    antialias = name.endswith("_aa")
    taps = f"t = {width} taps along each axis" + (", times the factor of shrinking" if antialias else "")

    @formula(name, f"t products and t - 1 additions for each result, with {taps}")
    def _(x: Tensor, *, out: Tensor) -> Cost:
        return _weighted_sums(size(out), _taps(x.shape, out.shape, width, antialias))

    @formula(f"{name}_backward", f"t products and t additions for each element of the gradient, with {taps}")
    def _(grad: Tensor, *, out: Tensor) -> Cost:
        return work(2 * size(grad) * _taps(out.shape, grad.shape, width, antialias))


for _name in ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "_upsample_bilinear2d_aa"):
    _interpolation(_name, 2)
_interpolation("upsample_bicubic2d", 4)
_interpolation("_upsample_bicubic2d_aa", 4)
_interpolation("_upsample_lanczos2d_aa", 6)


@formula(" ".join(_NEAREST), "free: it copies")
def nearest() -> Cost:
    return work()


@formula(" ".join(f"{name}_backward" for name in _NEAREST), "k - 1 additions for each element copied k times")
def nearest_backward(grad: Tensor, *, out: Tensor) -> Cost:
    return work(reduction_steps(size(grad), size(out)))


@formula(
    "grid_sampler_2d grid_sampler_3d _grid_sampler_2d_cpu_fallback cudnn_grid_sampler",
    "t products and t - 1 additions for each result from t taps; nearest is free",
)
def grid_sample(x: Tensor, grid: Tensor, *, interpolation_mode: int = 0, out: Tensor) -> Cost:
    return _weighted_sums(size(out), _GRID_WIDTHS[interpolation_mode] ** grid.size(-1))


@formula(
    "grid_sampler_2d_backward grid_sampler_3d_backward _grid_sampler_2d_cpu_fallback_backward "
    "cudnn_grid_sampler_backward",
    "for each result from t taps: 2t for the input's gradient, and 2t + 1 for each axis of the grid's",
)
def grid_sample_backward(
    *,
    grad_output: Tensor,
    grid: Tensor,
    interpolation_mode: int = 0,
    output_mask: Sequence[bool] = (True, True),
) -> Cost:
    taps = _GRID_WIDTHS[interpolation_mode] ** grid.size(-1)
    to_input, to_grid = output_mask
    each = 0
    if to_input:
        each += 2 * taps if taps > 1 else 1
    if to_grid and taps > 1:
        each += (2 * taps + 1) * grid.size(-1)
    return work(size(grad_output) * each)


@formula(
    "affine_grid_generator cudnn_affine_grid_generator", "d + 1 MACs for each coordinate in d dimensions"
)
def affine_grid(theta: Tensor, *, out: Tensor) -> Cost:
    return Cost(macs=size(out) * theta.size(-1))


@formula("cudnn_affine_grid_generator_backward", "d + 1 MACs for each coordinate in d dimensions")
def affine_grid_backward(grad: Tensor, *, out: Tensor) -> Cost:
    return affine_grid(out, out=grad)
