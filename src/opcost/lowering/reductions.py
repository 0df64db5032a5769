"""Rules that lower reductions and norms. Each takes an `OpContext`, then the operator's arguments.

A rule returns the expression and the dimensions of each of the operator's results.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence

import torch

from opcost.compiler import statistics
from opcost.compiler.elementary import rsqrt, signum, with_gradient_of
from opcost.compiler.graph import (
    Axes,
    Node,
    cast,
    detach,
    equal,
    narrow,
    size,
    unequal,
    where,
)
from opcost.compiler.program import Dims
from opcost.compiler.statistics import mean, row_max, row_sum, variance, wide_root
from opcost.lowering.pointwise import convert, power
from opcost.lowering.refusals import Refusal, Unsupported
from opcost.lowering.sizes import hint
from opcost.lowering.values import OpContext, TensorExpr, constant

NodeAndDims = tuple[Node, Dims]
ReductionRule = Callable[..., Sequence[NodeAndDims]]
DimArgument = Sequence[int] | int | None
MAX_POSITIONS = 2**22  # A kernel finds an index by reading an `arange` as long as the row.


def _reduce_over(c: OpContext, dims: Dims, chosen: DimArgument, keepdim: bool = False) -> tuple[Axes, Dims]:
    """Return the axes of the `chosen` dimensions and the result's dimensions, and set `c.reduced`.

    If no dimension is chosen, all of them are reduced.
    """
    if isinstance(chosen, int):
        chosen = [chosen]
    elif not chosen:
        chosen = range(len(dims))
    positions = {position % len(dims) for position in chosen} if dims else set()
    # With an axis of its own, a reduction over nothing is like any other.
    c.reduced = frozenset(axis for at in positions for axis in dims[at]) or frozenset([c.scope.axes.new(1)])
    if keepdim:
        return c.reduced, tuple(() if at in positions else dim for at, dim in enumerate(dims))
    return c.reduced, tuple(dim for at, dim in enumerate(dims) if at not in positions)


def _reduction(formula: Callable[[Node, Axes], Node]) -> ReductionRule:
    """Make the rule for a plain reduction such as `sum`, from its formula over an expression and axes."""

    def rule(
        c: OpContext, x: TensorExpr, dim: DimArgument = None, keepdim: bool = False, dtype: object = None
    ) -> list[NodeAndDims]:
        axes, dims = _reduce_over(c, x.dims, dim, keepdim)
        return [(formula(cast(convert(c, x), c.compute_dtype), axes), dims)]

    return rule


def _row_min(x: Node, axes: Axes) -> Node:
    return -row_max(-x, axes)


def _extreme_with_index(extreme: Callable[[Node, Axes], Node]) -> ReductionRule:
    """Make the rule for `max` or `min` with indices. The first of a tie gets the whole gradient."""

    def rule(c: OpContext, x: TensorExpr, dim: int | None = None, keepdim: bool = False) -> list[NodeAndDims]:
        axes, dims = _reduce_over(c, x.dims, dim, keepdim)
        along = sum(x.dims, ()) if dim is None or not x.dims else x.dims[dim]
        if hint(c.scope.axes.size(along)) > MAX_POSITIONS:
            raise Unsupported(Refusal.NO_GAIN, "would need a large table of positions")
        value, places = c(x, x.dtype), c.scope.positions(along)
        best = extreme(detach(value), axes)
        first = _row_min(where(equal(value, best) | unequal(value, value), places, math.inf), axes)
        twin = cast(Node("sum", (where(equal(places, first), value, 0),), "f64", axes), value.compute_dtype)
        return [(with_gradient_of(best, twin), dims), (first, dims)]

    return rule


def _index_of_extreme(extreme: Callable[[Node, Axes], Node]) -> ReductionRule:
    """Make the rule for `argmax` or `argmin`."""
    return lambda *args, **kwargs: _extreme_with_index(extreme)(*args, **kwargs)[1:]


def _cumsum(c: OpContext, x: TensorExpr, dim: int, dtype: object = None) -> list[NodeAndDims]:
    terms = cast(convert(c, x), c.compute_dtype)
    if not x.dims or c.scope.axes.size(x.dims[dim]) == 1:
        return [(terms, x.dims)]
    axes, _ = _reduce_over(c, x.dims, dim)
    return [(Node("scan", (terms,), c.compute_dtype, axes), x.dims)]


def _aminmax(
    c: OpContext, x: TensorExpr, dim: DimArgument = None, keepdim: bool = False
) -> list[NodeAndDims]:
    axes, dims = _reduce_over(c, x.dims, dim, keepdim)
    return [(_row_min(c(x), axes), dims), (row_max(c(x), axes), dims)]


def _variance_rule(root: bool, with_mean: bool) -> ReductionRule:
    """Make the rule for `var`, or for `std` if `root`. With `with_mean`, it also returns the mean."""

    def rule(
        c: OpContext,
        x: TensorExpr,
        dim: DimArgument = None,
        correction: float | None = None,
        keepdim: bool = False,
    ) -> list[NodeAndDims]:
        axes, dims = _reduce_over(c, x.dims, dim, keepdim)
        correction = 1 if correction is None else correction
        if (count := hint(c.scope.axes.size(axes))) <= correction:
            name = "std" if root else "var"
            if with_mean:
                name += "_mean"
            reason = f"{count} values with a correction of {correction}"
            warnings.warn(f"{name}(): degrees of freedom is <= 0, for {reason}", stacklevel=1)
        spread = variance(c(x), axes, c.number(correction))
        results = [(wide_root(spread) if root else spread, dims)]
        if with_mean:
            results.append((mean(c(x), axes), dims))
        return results

    return rule


def _vector_norm(
    c: OpContext,
    x: TensorExpr,
    ord: float = 2,
    dim: DimArgument = None,
    keepdim: bool = False,
    dtype: object = None,
) -> list[NodeAndDims]:
    """Lower a p-norm, with forms of their own for p = 0, p = 2 and infinite p."""
    axes, dims = _reduce_over(c, x.dims, dim, keepdim)
    value, ord = c(x), constant(ord)
    if ord == 2:
        norm = wide_root(row_sum(value * value, axes))
    elif math.isinf(ord):
        extreme = row_max if ord > 0 else _row_min
        norm = extreme(abs(value), axes)
    elif ord == 0:
        # As in torch, the count takes part in autograd, though it passes no gradient on.
        norm = row_sum(with_gradient_of(cast(unequal(value, 0), c.compute_dtype), signum(value)), axes)
    else:
        if ord < 1:  # As in torch, a zero gets no gradient, as the derivative there is infinite.
            value = where(equal(value, 0), 0, value)
        norm = statistics.p_root(row_sum(power(abs(value), ord, c.wide), axes), c.number(1 / ord))
    return [(norm, dims)]


def _softmax_rule(formula: Callable[[Node, Axes], Node]) -> ReductionRule:
    """Make the rule for `softmax` or `log_softmax`, whose result has the shape of its input."""

    def rule(c: OpContext, x: TensorExpr, dim: int, half_to_float: bool = False) -> list[NodeAndDims]:
        axes, _ = _reduce_over(c, x.dims, dim)
        return [(formula(c(x), axes), x.dims)]

    return rule


def _affine(
    c: OpContext, normal: Node, dims: Dims, weight: TensorExpr | None, bias: TensorExpr | None, pad: int = 0
) -> Node:
    """Apply a norm's weight and bias. `pad` is the number of the input's dimensions that follow theirs."""
    for parameter in (weight, bias):
        if parameter is not None:
            c.scope.axes.broadcast(dims, parameter.dims + ((),) * pad)
    scaled = normal if weight is None else normal * c.wide(weight)
    return scaled if bias is None else scaled + c.wide(bias)


def _standardise(c: OpContext, x: TensorExpr, axes: Axes, eps: float) -> tuple[Node, Node, Node]:
    """Return `(x - mean) * rstd`, the mean, and `rstd`, which is `1 / sqrt(variance + eps)`."""
    centre, scale = mean(c(x), axes), rsqrt(variance(c(x), axes, 0) + c.wide(eps))
    return (c(x) - centre) * scale, centre, scale


def _layer_norm(
    c: OpContext,
    x: TensorExpr,
    shape: Sequence[int],
    weight: TensorExpr | None,
    bias: TensorExpr | None,
    eps: float,
) -> list[NodeAndDims]:
    """Lower `native_layer_norm`, whose results are the norm, the mean and the reciprocal deviation."""
    axes, left = _reduce_over(c, x.dims, range(-len(shape), 0), keepdim=True)
    normal, centre, scale = _standardise(c, x, axes, eps)
    return [(_affine(c, normal, x.dims, weight, bias), x.dims), (detach(centre), left), (detach(scale), left)]


def _rms_norm(
    c: OpContext, x: TensorExpr, shape: Sequence[int], weight: TensorExpr | None, eps: float | None
) -> list[NodeAndDims]:
    axes, left = _reduce_over(c, x.dims, range(-len(shape), 0), keepdim=True)
    eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if eps is None else eps
    mean_square = narrow(cast(row_sum(c(x) * c(x), axes), "f64") / size(axes), c.compute_dtype)
    scale = rsqrt(mean_square + c.wide(eps))
    return [(_affine(c, c(x) * scale, x.dims, weight, None), x.dims), (scale, left)]


def _group_norm(
    c: OpContext,
    x: TensorExpr,
    weight: TensorExpr | None,
    bias: TensorExpr | None,
    n: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> list[NodeAndDims]:
    """Lower group norm by splitting the channels into groups, and reducing within each group."""
    grouped = c.scope.axes.regroup(x.dims[1:2], (groups, channels // groups))
    dims = (x.dims[0], *grouped, *x.dims[2:])
    axes, left = _reduce_over(c, dims, range(2, len(dims)))
    normal, centre, scale = _standardise(c, x, axes, eps)
    return [
        (_affine(c, normal, x.dims, weight, bias, len(x.dims) - 2), x.dims),
        (centre, left),
        (scale, left),
    ]


def _batch_norm(
    c: OpContext,
    x: TensorExpr,
    weight: TensorExpr | None,
    bias: TensorExpr | None,
    running_mean: TensorExpr | None,
    running_var: TensorExpr | None,
    training: bool,
    momentum: float,
    eps: float,
) -> list[NodeAndDims]:
    """Lower batch norm. Training with running statistics is decomposed earlier, and never gets here."""
    pad = len(x.dims) - 2
    if running_mean is None or running_var is None:
        axes, _ = _reduce_over(c, x.dims, [0, *range(2, len(x.dims))])
        normal, _, _ = _standardise(c, x, axes, eps)
        return [(_affine(c, normal, x.dims, weight, bias, pad), x.dims)]
    c.scope.axes.broadcast(x.dims[1:2], running_mean.dims, running_var.dims)
    scale = _affine(c, rsqrt(c.wide(running_var) + c.wide(eps)), x.dims, weight, None, pad)
    return [(_affine(c, (c(x) - c.wide(running_mean)) * scale, x.dims, None, bias, pad), x.dims)]


REDUCTIONS: dict[str, ReductionRule] = {
    "sum": _reduction(row_sum),
    "mean": _reduction(mean),
    "cumsum": _cumsum,
    "amax": _reduction(row_max),
    "amin": _reduction(_row_min),
    "max.default": _reduction(row_max),
    "min.default": _reduction(_row_min),
    **dict.fromkeys(("any.default", "any.dim"), _reduction(row_max)),
    **dict.fromkeys(("all.default", "all.dim"), _reduction(_row_min)),
    "max.dim": _extreme_with_index(row_max),
    "min.dim": _extreme_with_index(_row_min),
    "argmax": _index_of_extreme(row_max),
    "argmin": _index_of_extreme(_row_min),
    "prod": _reduction(statistics.product),
    "_is_all_true": _reduction(_row_min),
    "aminmax": _aminmax,
    "logsumexp": _reduction(statistics.log_sum_exp),
    "var": _variance_rule(root=False, with_mean=False),
    "std": _variance_rule(root=True, with_mean=False),
    "var_mean": _variance_rule(root=False, with_mean=True),
    "std_mean": _variance_rule(root=True, with_mean=True),
    "linalg_vector_norm": _vector_norm,
    "_softmax": _softmax_rule(statistics.softmax),
    "_log_softmax": _softmax_rule(statistics.log_softmax),
    "native_layer_norm": _layer_norm,
    "_fused_rms_norm": _rms_norm,
    "native_group_norm": _group_norm,
    "native_batch_norm": _batch_norm,
}
