"""Reductions, and the functions of whole rows that are built on them.

The reductions of the graph, each over the axes in its `attr`:

- `sum`, a float64. A float32 operand may have a few neighbours added in float32 first;
- `squares`, the float64 sum of exact squares, and `deviations`, that of distances from the mean;
- `max`, which propagates NaN, and `peak`, a maximum that needn't and has no gradient.
"""

from __future__ import annotations

from collections.abc import Iterable

from opcost.compiler.elementary import exp, log, pow
from opcost.compiler.floats import decay, finite_or_zero
from opcost.compiler.function import function
from opcost.compiler.graph import (
    ROW_FUNCTIONS,
    Axes,
    Node,
    NodeLike,
    at_least,
    cast,
    detach,
    equal,
    narrow,
    rewrite,
    size,
    sqrt,
    where,
)


def row_sum(x: Node, axes: Axes) -> Node:
    if x.op == "mul" and x.args[0] is x.args[1]:
        return narrow(Node("squares", x.args[:1], "f64", axes), x.compute_dtype)
    return narrow(Node("sum", (cast(x, "f64"),), "f64", axes), x.compute_dtype)


def mean(x: Node, axes: Axes) -> Node:
    """The mean, with more digits than x has: x - mean is right when the mean dwarfs the spread."""
    if x.compute_dtype == "f32":
        return narrow(cast(row_sum(x, axes), "f64") / size(axes), "f32")
    rough = detach(finite_or_zero(Node("sum", (x * (1 / size(axes)),), "f64", axes)))
    return Node("pair", (rough, row_sum(x - rough, axes) / size(axes)), "f64")


def variance(x: Node, axes: Axes, correction: NodeLike) -> Node:
    if x.compute_dtype == "f32":
        deviations = Node("deviations", (x,), "f64", axes)
    else:
        deviations = Node("squares", (x - mean(x, axes),), "f64", axes)
    return narrow(deviations / at_least(size(axes) - correction, 0), x.compute_dtype)


@function(lambda x: where(equal(x, 0), 0, 0.5 / sqrt(where(equal(x, 0), 1, x))), textbook=sqrt)
def root(x: Node) -> Node:
    """A square root whose gradient at 0 is 0, as that of a norm or a standard deviation is."""
    return sqrt(x)


def wide_root(x: Node) -> Node:
    return narrow(root(cast(x, "f64")), x.compute_dtype)


def p_root(x: Node, exponent: Node) -> Node:
    """x^exponent for the sum under a p-norm, with no gradient at 0."""
    wide = cast(x, "f64")
    at_zero = equal(wide, 0)
    return narrow(where(at_zero, pow(0, exponent), pow(where(at_zero, 1, wide), exponent)), x.compute_dtype)


def row_max(x: Node, axes: Axes) -> Node:
    return Node("max", (x,), x.compute_dtype, axes)


@function(lambda x: weight(x), textbook=exp)
def weight(x: Node) -> Node:
    """exp(x) for x <= 0. Only float64 is worth the stalls of subnormal results."""
    return decay(x) if x.compute_dtype == "f32" else exp(x)


def softmax(x: Node, axes: Axes) -> Node:
    return Node("softmax", (x,), x.compute_dtype, axes)


def log_softmax(x: Node, axes: Axes) -> Node:
    return Node("log_softmax", (x,), x.compute_dtype, axes)


def log_sum_exp(x: Node, axes: Axes) -> Node:
    peak = finite_or_zero(Node("peak", (x,), x.compute_dtype, axes))
    return log(row_sum(exp(x - peak), axes)) + peak


def expand_rows(roots: Iterable[Node]) -> tuple[Node, ...]:
    """Spell out softmax and log_softmax, which stay whole until their gradients are taken."""

    def expand(node: Node) -> Node:
        if node.op not in ROW_FUNCTIONS:
            return node
        shifted = node.args[0] - Node("peak", node.args, node.compute_dtype, node.attr)
        weights = Node("sum", (weight(shifted),), "f64", node.attr)
        if node.op == "softmax":
            return weight(shifted) * cast(1 / weights, node.compute_dtype)
        return shifted - cast(log(weights), node.compute_dtype)

    return rewrite(roots, expand)
