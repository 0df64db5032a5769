"""This module differentiates graphs in reverse mode. A gradient is a graph like any other."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from opcost.compiler.elementary import maximum, sign
from opcost.compiler.function import Formula, NamedFunction, function
from opcost.compiler.graph import (
    NO_AXES,
    REDUCTIONS,
    SCANS,
    Axes,
    Node,
    at_least,
    at_most,
    bitcast,
    cast,
    const,
    equal,
    mirror,
    narrow,
    size,
    substitute,
    tensor,
    walk,
    where,
)
from opcost.compiler.statistics import mean, weight


class GradientTerm(NamedTuple):
    """A term is part of a node's gradient: `value`, summed over the axes of `domain` that the node lacks."""

    value: Node
    domain: Axes


def _plain_sum(x: Node, axes: Axes) -> Node:
    """Sum x over the axes. Unlike in `row_sum`, a few float32 neighbours may be added before they widen."""
    return narrow(Node("sum", (x,), "f64", axes), x.compute_dtype)


@function(textbook=lambda x: const(1, x.compute_dtype))
def unit_scale(x: Node) -> Node:
    """Return a power of two near 1 / sqrt(x) that float32 can hold, or 1 if x is 0. x is a float64."""
    exponent = bitcast(at_most(at_least(x, 1e-70), 1e70)) >> 53
    return where(equal(x, 0), 1, bitcast((1535 - exponent) << 52))


def _squares_gradient(x: Node, squares: Node, g: Node) -> Node:
    """Return 2 g x, the gradient of x under a sum of squares whose own gradient is g.

    For large x, g alone is far below float32's range. So x is scaled down, and g up, by a power of two.
    """
    if x.compute_dtype == "f64":
        return x * (g * 2)
    scale = unit_scale(squares)
    return (x * cast(scale, "f32")) * cast(g * 2 / scale, "f32")


def _divisor_gradient(y: Node, g: Node, b: Node) -> Node:
    """Return -g y / b, the gradient of the divisor b in y = a / b.

    If b comes from a reduction, g y is computed first: in x * (w / norm), y / b underflows for a large x,
    where g y is of ordinary size.
    """
    statistic = any(node.op in REDUCTIONS for node in walk([b]))
    return -(g * y) / b if statistic else -g * (y / b)


def _chained(g: Node, slope: Node, function: NamedFunction) -> Node:
    """Return g times a function's slope.

    As in torch, a step function, and the side that a maximum doesn't take, give 0 even if g isn't finite.
    """
    if function is maximum:
        return where(equal(slope, 0), 0, g * slope)
    return slope if slope.is_const(0) else g * slope


def _max_gradient(y: Node, g: Node, x: Node) -> Node:
    """Share the gradient g of a row's maximum y equally among the elements of x that reach it."""
    ties = cast(equal(x, y), x.compute_dtype)
    return ties * (g / _plain_sum(ties, y.attr))


# Each rule takes an operation's result y, the gradient g of y, and the operands. It returns the operands'
# gradients. One that is None or left out is not propagated.
RULES: dict[str, Callable[..., Sequence[Node | None]]] = {
    "add": lambda y, g, a, b: (g, g),
    "sub": lambda y, g, a, b: (g, -g),
    "mul": lambda y, g, a, b: (g * b, g * a),
    "div": lambda y, g, a, b: (g / b, _divisor_gradient(y, g, b)),
    "neg": lambda y, g, x: (-g,),
    "abs": lambda y, g, x: (g * sign(x),),
    "sqrt": lambda y, g, x: (g / (y * 2),),
    "floor": lambda y, g, x: (const(0, x.compute_dtype),),
    "where": lambda y, g, c, a, b: (None, where(c, g, 0), where(c, 0, g)),
    "cast": lambda y, g, x: (cast(g, x.compute_dtype),),
    "narrow": lambda y, g, x: (cast(g, x.compute_dtype),),
    "mirror": lambda y, g, x: (mirror(g, y.attr),),
    "round": lambda y, g, x: (g,),
    "pair": lambda y, g, high, low: (g, g),
    "detach": lambda y, g, x: (),
    "call": lambda y, g, *args: [_chained(g, partial(*args), y.attr) for partial in y.attr.derivatives],
    "total": lambda y, g, x: (cast(g, x.compute_dtype),),
    # The caller has summed the incoming gradient of a scan in the other direction.
    **dict.fromkeys(SCANS, lambda y, g, x: (g,)),
    "sum": lambda y, g, x: (cast(g, x.compute_dtype),),
    "squares": lambda y, g, x: (_squares_gradient(x, y, g),),
    "deviations": lambda y, g, x: (_squares_gradient(x - mean(x, y.attr), y, g),),
    "max": lambda y, g, x: (_max_gradient(y, g, x),),
    "peak": lambda y, g, x: (),
    "softmax": lambda y, g, x: (y * (g - cast(Node("sum", (g * y,), "f64", y.attr), y.compute_dtype)),),
    "log_softmax": lambda y, g, x: (g - weight(y) * _plain_sum(g, y.attr),),
}


def _spread(term: GradientTerm, domain: Axes) -> Node:
    """Return the term's value, scaled so that its sum over a wider domain is the same."""
    return term.value * cast(1 / size(domain - term.domain), term.value.compute_dtype)


def _sum_terms(node: Node, terms: list[GradientTerm], row: Axes) -> GradientTerm:
    """Add up the terms of a node's gradient into one.

    Sums over broadcast axes are put off until an input is reached, since a kernel can do them as it writes
    its results. Only the sum along a row is taken as soon as a node is constant along it.
    """
    by_domain: dict[Axes, Node] = {}
    for value, domain in terms:
        by_domain[domain] = by_domain[domain] + value if domain in by_domain else value
    terms = []
    for domain, value in by_domain.items():
        term = GradientTerm(value, domain)
        if domain & row and not node.axes & row:
            term = GradientTerm(_plain_sum(_spread(term, domain | row), row), domain - row)
        terms.append(term)
    domain = NO_AXES.union(*(term.domain for term in terms))
    values = [term.value if term.domain == domain else _spread(term, domain) for term in terms]
    return GradientTerm(sum(values[1:], values[0]), domain)


def gradients(
    seeds: Iterable[tuple[Node, GradientTerm]], leaves: Sequence[Node], row: Axes
) -> list[GradientTerm | None]:
    """Backpropagate from `seeds`, which pair results with their gradients, and return each leaf's gradient.

    A leaf that no seed depends on gets None. `row` has the axes that reductions run over.
    """
    terms: dict[Node, list[GradientTerm]] = {}
    for node, term in seeds:
        terms.setdefault(node, []).append(term)
    order = walk(terms)
    active = set(leaves)
    for node in order:
        if node.compute_dtype[0] == "f" and not active.isdisjoint(node.args):
            active.add(node)
    for node in reversed(order):
        if node.args and node in active and node in terms:
            g, domain = _sum_terms(node, terms[node], row)
            if node.op in REDUCTIONS or node.op == "total":
                domain |= node.attr
            for arg, value in zip(node.args, RULES[node.op](node, g, *node.args), strict=False):
                if value is not None and arg in active:
                    terms.setdefault(arg, []).append(GradientTerm(value, domain))
    return [_sum_terms(leaf, terms[leaf], row) if leaf in terms else None for leaf in leaves]


def derivative(formula: Formula, position: int = 0) -> Formula:
    """Return the formula for the derivative of an elementwise formula by its argument at `position`."""

    def evaluate(*args: Node) -> Node:
        compute_dtype = args[0].compute_dtype
        symbols = [tensor(index, compute_dtype, ()) for index in range(len(args))]
        seed = GradientTerm(const(1, compute_dtype), NO_AXES)
        [term] = gradients([(formula(*symbols), seed)], [symbols[position]], NO_AXES)
        if term is None:
            return const(0, compute_dtype)
        return substitute([term.value], dict(zip(symbols, args, strict=True)))[0]

    return evaluate
