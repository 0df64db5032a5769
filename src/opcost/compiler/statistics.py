"""This module builds reductions, and the functions of whole rows that are made of them.

The graph has five reductions, each over the axes in its `attr`:

- `sum` gives a float64. A float32 operand may have a few neighbours added in float32 first.
- `squares` gives the float64 sum of exact squares.
- `deviations` gives the float64 sum of squared distances from the mean.
- `max` gives the maximum, and propagates NaN.
- `peak` gives a cheaper maximum, which may skip NaN and has no gradient. Softmax subtracts it from a row.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from opcost.compiler import extended
from opcost.compiler.elementary import exp, exp_of_sum, log, pow, zero_derivative
from opcost.compiler.floats import exp_nonpositive, finite_or_zero, with_sign
from opcost.compiler.function import function
from opcost.compiler.graph import (
    ROW_FUNCTIONS,
    Axes,
    Node,
    NodeLike,
    at_least,
    at_most,
    cast,
    const,
    detach,
    equal,
    floor,
    narrow,
    rewrite,
    size,
    sqrt,
    where,
)


def row_sum(x: Node, axes: Axes) -> Node:
    """Sum x over the axes in float64. A sum of x * x becomes `squares`, which squares in float64 too."""
    if x.op == "mul" and x.args[0] is x.args[1]:
        return narrow(Node("squares", x.args[:1], "f64", axes), x.compute_dtype)
    return narrow(Node("sum", (cast(x, "f64"),), "f64", axes), x.compute_dtype)


def mean(x: Node, axes: Axes) -> Node:
    """Return the mean with more digits than x has, so that x - mean is right when the mean dwarfs the spread.

    A float32 row's mean is kept in float64. A float64 row's comes with the mean of what it leaves.
    """
    if x.compute_dtype == "f32":
        return narrow(cast(row_sum(x, axes), "f64") / size(axes), "f32")
    total = Node("sum", (x,), "f64", axes)
    without_overflow = Node("sum", (x * (1 / size(axes)),), "f64", axes)
    rough = detach(finite_or_zero(where(abs(total) < math.inf, total / size(axes), without_overflow)))
    return Node("pair", (rough, row_sum(x - rough, axes) / size(axes)), "f64")


def variance(x: Node, axes: Axes, correction: NodeLike) -> Node:
    """Return the sum of squared deviations from the mean, divided by max(n - correction, 0)."""
    if x.compute_dtype == "f32":
        deviations = Node("deviations", (x,), "f64", axes)
    else:
        deviations = Node("squares", (x - mean(x, axes),), "f64", axes)
    return narrow(deviations / at_least(size(axes) - correction, 0), x.compute_dtype)


@function(lambda x: where(equal(x, 0), 0, 0.5 / sqrt(where(equal(x, 0), 1, x))), textbook=sqrt)
def root(x: Node) -> Node:
    """Return sqrt(x) with a gradient of 0 at 0, as torch gives a norm or a standard deviation."""
    return sqrt(x)


def wide_root(x: Node) -> Node:
    """Take `root` of a row statistic in float64, and keep its extra digits."""
    return narrow(root(cast(x, "f64")), x.compute_dtype)


def p_root(x: Node, exponent: Node) -> Node:
    """Raise the sum under a p-norm to `exponent`, in float64 and with no gradient at 0."""
    wide = cast(x, "f64")
    at_zero = equal(wide, 0)
    return narrow(where(at_zero, pow(0, exponent), pow(where(at_zero, 1, wide), exponent)), x.compute_dtype)


@function(lambda x: 1 / x, textbook=log)
def log_high(x: Node) -> Node:
    """Return log(x) rounded to a multiple of 2^-20, so that sums of these are exact."""
    return floor(log(x) * 2.0**20 + 0.5) * 2.0**-20


@function(zero_derivative, textbook=zero_derivative)
def log_low(x: Node) -> Node:
    """Return what `log_high` leaves of log(x), or 0 where that isn't finite."""
    high, low = extended.log(x)
    return finite_or_zero((high - log_high(x)) + low)


@function(lambda high, low: exp_of_parts(high, low), textbook=lambda high, low: exp(high))
def exp_of_parts(high: Node, low: Node) -> Node:
    return exp_of_sum(high, low)


def product(x: Node, axes: Axes) -> Node:
    """Return the product over axes, from a sum of logarithms, which can't overflow on the way.

    The logarithms have more digits than x, so a product that x's dtype holds is exact. A lone zero is a
    factor of its own, so that its gradient is the product of the other elements.
    """
    wide = cast(x, "f64")
    zero, negative = equal(wide, 0), with_sign(const(1, "f64"), wide) < 0
    others = abs(where(zero, 1, wide))
    zeros, negatives = (row_sum(cast(flag, "f64"), axes) for flag in (zero, negative))
    sign = 1 - (negatives - floor(negatives * 0.5) * 2) * 2
    lone_zero = row_sum(where(zero, where(negative, -wide, wide), 0), axes)
    factor = where(equal(zeros, 1), lone_zero, cast(equal(zeros, 0), "f64"))
    is_float32 = x.compute_dtype == "f32"
    high = row_sum(log(others) if is_float32 else log_high(others), axes)
    high = where((zeros > 0) & (high < math.inf), at_most(high, 709), high)
    magnitude = exp(high) if is_float32 else exp_of_parts(high, row_sum(log_low(others), axes))
    return cast(magnitude * sign * factor, x.compute_dtype)


def row_max(x: Node, axes: Axes) -> Node:
    return Node("max", (x,), x.compute_dtype, axes)


@function(lambda x: weight(x), textbook=exp)
def weight(x: Node) -> Node:
    """Return exp(x) for x <= 0, an unnormalised softmax weight.

    Subnormal results stall some CPUs, so float32 flushes them to 0. float64 keeps them.
    """
    return exp_nonpositive(x) if x.compute_dtype == "f32" else exp(x)


def softmax(x: Node, axes: Axes) -> Node:
    return Node("softmax", (x,), x.compute_dtype, axes)


def log_softmax(x: Node, axes: Axes) -> Node:
    return Node("log_softmax", (x,), x.compute_dtype, axes)


def log_sum_exp(x: Node, axes: Axes) -> Node:
    """Return log(sum(exp(x))), shifted by the row's maximum so that no exponential overflows."""
    peak = finite_or_zero(Node("peak", (x,), x.compute_dtype, axes))
    return log(row_sum(exp(x - peak), axes)) + peak


def expand_rows(roots: Iterable[Node]) -> tuple[Node, ...]:
    """Expand softmax and log_softmax into reductions. They stay single nodes until gradients are taken."""

    def expand(node: Node) -> Node:
        if node.op not in ROW_FUNCTIONS:
            return node
        shifted = node.args[0] - Node("peak", node.args, node.compute_dtype, node.attr)
        weights = Node("sum", (weight(shifted),), "f64", node.attr)
        if node.op == "softmax":
            return weight(shifted) * cast(1 / weights, node.compute_dtype)
        return shifted - cast(log(weights), node.compute_dtype)

    return rewrite(roots, expand)
