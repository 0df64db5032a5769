"""This module rewrites a program's expressions into primitives, and chooses each operation's precision."""

from __future__ import annotations

import math

from opcost.compiler.elementary import exp, log, maximum, pow, rsqrt
from opcost.compiler.floats import finite_or_zero
from opcost.compiler.function import inline
from opcost.compiler.graph import (
    ARITHMETIC,
    Axes,
    Node,
    at_least,
    cast,
    mirror,
    narrow,
    rewrite,
    size,
    substitute,
    tensor,
    walk,
    where,
)
from opcost.compiler.program import Program
from opcost.compiler.statistics import expand_rows, root

# These run in float64 on a row's statistics. A step or a periodic function must see the rounded value.
_WIDENED = frozenset((*ARITHMETIC, "where", exp, log, maximum, pow, root, rsqrt)) - {"floor"}


def lower(program: Program) -> tuple[Node, ...]:
    """Rewrite the program's results in primitives, scans, `sum`, `squares`, `max`, `peak` and `total`.

    A new leaf appears: `sample` reads one element of an input's row, at the same position for every input. A
    `mirror` is left only directly on a leaf.
    """
    results = substitute(program.results, _integers_as_float32(program))
    results = _shift_deviations(expand_rows(results), program.row)
    results = inline(rewrite(results, _widen_statistics))
    return rewrite(rewrite(results, _strip_markers), _mirror_leaves)


def _integers_as_float32(program: Program) -> dict[Node, Node]:
    """Map each int64 input's cast to float32 to a leaf of that dtype, as two casts would round twice."""
    return {
        cast(spec.leaf(index), "f32"): tensor(index, "f32", spec.axes)
        for index, spec in enumerate(program.inputs)
        if spec.dtype == "int64"
    }


def _mirror_leaves(node: Node) -> Node:
    """Turn a mirrored expression into the same expression of mirrored leaves."""
    if node.op != "mirror":
        return node
    swaps = {x: x for x in walk(node.args) if not x.axes & node.attr}
    for x in walk(node.args, swaps):
        if x.op == "mirror":  # A leaf that is mirrored twice along an axis is itself again.
            swaps[x] = mirror(x.args[0], (x.attr ^ node.attr) & x.axes)
        elif not x.args:
            swaps[x] = mirror(x, node.attr & x.axes)
    return substitute(node.args, swaps)[0]


def _sample(x: Node, row: Axes) -> Node:
    """Return x as evaluated at the row's sample position, which makes it constant along the row."""
    swaps = {node: node for node in walk([x]) if not node.axes & row}
    for node in walk([x], swaps):
        if node.op == "input":
            swaps[node] = Node("sample", (), node.compute_dtype, node.attr, node.axes - row)
    return substitute([x], swaps)[0]


def _shift_deviations(results: tuple[Node, ...], row: Axes) -> tuple[Node, ...]:
    """Rewrite `deviations` so that one pass gives both the mean and the variance.

    The pass sums x - shift and its square in float64, where the shift is one of the row's own values. That
    value lies within sqrt(n) standard deviations of the mean, however large the mean is, so the subtraction
    cancels only digits that float32 doesn't have.
    """
    pending = [node for node in walk(results) if node.op == "deviations"]
    if not pending:
        return results
    x = pending[0].args[0]
    shift = cast(finite_or_zero(_sample(x, row)), "f64")
    first, second = (Node(op, (cast(x, "f64") - shift,), "f64", row) for op in ("sum", "squares"))
    swaps = {
        pending[0]: at_least(second - first * (first / size(row)), 0),
        Node("sum", (cast(x, "f64"),), "f64", row): shift * size(row) + first,
    }
    return _shift_deviations(substitute(results, swaps), row)


def _wide(x: Node) -> Node:
    """Return a float32 value as float64. A Python number gets back the digits that its cast dropped."""
    if x.op == "cast" and x.args[0].op == "scalar":
        return x.args[0]
    return cast(x, "f64") if x.compute_dtype == "f32" else x


def _high_and_low(x: Node) -> tuple[Node, ...]:
    """Split a `narrow` or `pair` statistic into high and low parts. Any other node gives an empty tuple."""
    if x.op == "narrow":
        high = cast(x.args[0], x.compute_dtype)
        return high, finite_or_zero(cast(x.args[0] - cast(high, "f64"), x.compute_dtype))
    return x.args if x.op == "pair" else ()


def _widen_statistics(node: Node) -> Node:
    """Rewrite one node so that row statistics keep their extra digits.

    Arithmetic that runs once for each row is done in float64. Where a statistic is added to or subtracted
    from the row's elements, its high and low parts are applied one after the other.
    """
    if node.op == "cast":
        return cast(node.args[0], node.compute_dtype)
    operation = node.attr if node.op == "call" else node.op
    is_per_row = any(arg.op == "narrow" and arg.axes == node.axes for arg in node.args)
    if operation in _WIDENED and node.compute_dtype == "f32" and is_per_row:
        return narrow(Node(node.op, tuple(map(_wide, node.args)), "f64", node.attr), "f32")
    if node.op in ("add", "sub"):
        a, b = node.args
        if halves := _high_and_low(b):
            high, low = halves
            return a + high + low if node.op == "add" else a - high - low
        if halves := _high_and_low(a):
            high, low = halves
            return high + b + low if node.op == "add" else high - b + low
    return node


def _strip_markers(node: Node) -> Node:
    """Remove the markers that only gradients and `_widen_statistics` read, and widen what is squared."""
    if node.op == "narrow":
        return cast(node.args[0], node.compute_dtype)
    if node.op == "pair":
        high, low = node.args  # Away from the row's elements, a finite `low` is only their rounding errors.
        return where(abs(low) < math.inf, high, low)
    if node.op == "detach" or (node.op == "round" and node.attr == "float32"):
        return node.args[0]
    if node.op == "squares":
        return node.with_args((cast(node.args[0], "f64"),))
    return node
