"""This module counts the operations in an expression graph, by the textbook or as kernels run them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache

from opcost.compiler.function import FUNCTIONS, inline
from opcost.compiler.graph import BITWISE, COMPARISONS, REDUCTIONS, SCANS, Axes, Node, rewrite, tensor, walk
from opcost.compiler.statistics import expand_rows

# Each op counts as this many plain operations for each point.
# A sign change, a cast or a selection is free.
_PLAIN = dict.fromkeys(("add", "sub", "mul", "div", "floor", *COMPARISONS, *REDUCTIONS, *SCANS, "total"), 1)
_PLAIN |= {"fma": 2, "squares": 2, "deviations": 3}


def _expand_textbook(roots: Iterable[Node]) -> tuple[Node, ...]:
    """Replace each call of a function that has a textbook formula by that formula."""

    def expand(node: Node) -> Node:
        if node.op == "call" and node.attr.textbook:
            return _expand_textbook([node.attr.textbook(*node.args)])[0]
        return node

    return rewrite(roots, expand)


def tally(roots: Iterable[Node], points: Callable[[Axes], int]) -> Counter[str]:
    """Count plain operations (as "ops") and calls of each special function, by the textbook formulas.

    `points` gives the number of elements that a set of axes spans.
    """
    work: Counter[str] = Counter()
    for node in walk(_expand_textbook(expand_rows(roots))):
        reduced = node.attr if node.op in REDUCTIONS or node.op == "total" else frozenset()
        count = points(node.axes | reduced)
        if node.op == "call":
            work[node.attr.name] += count
        elif node.op == "sqrt":
            work["sqrt"] += count
        elif node.op in _PLAIN:
            work["ops"] += _PLAIN[node.op] * count
    return work


def _call_on_inputs(name: str) -> Node:
    """Return a call of the named function on float32 inputs that have one axis."""
    function = FUNCTIONS[name]
    return function(*(tensor(i, "f32", [0]) for i in range(function.algorithm.__code__.co_argcount)))


def textbook(name: str) -> Counter[str]:
    """Count the textbook operations for one element of a named function, such as "sigmoid"."""
    return Counter(_textbook(name))


@cache
def _textbook(name: str) -> Counter[str]:
    return +tally([_call_on_inputs(name)], len)


@cache
def executed(name: str) -> int | None:
    """Count the operations in our float32 code for a function, or return None if we have no such code.

    A fused multiply-add counts as two.
    """
    if name == "sqrt":
        return 1
    if name not in FUNCTIONS:
        return None
    costs = _PLAIN | dict.fromkeys((*BITWISE, "sqrt"), 1)
    return sum(costs.get(node.op, 0) for node in walk(inline([_call_on_inputs(name)])) if node.axes)
