"""How much work a graph is: by the textbook, for counts, and as kernels run it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache

from opcost.compiler.function import FUNCTIONS, inline
from opcost.compiler.graph import BITWISE, COMPARISONS, REDUCTIONS, SCANS, Axes, Node, rewrite, tensor, walk
from opcost.compiler.statistics import expand_rows

# Plain operations for each point. A sign change, a cast or a selection is free.
_PLAIN = dict.fromkeys(("add", "sub", "mul", "div", "floor", *COMPARISONS, *REDUCTIONS, *SCANS, "total"), 1)
_PLAIN |= {"fma": 2, "squares": 2, "deviations": 3}


def _by_the_book(roots: Iterable[Node]) -> tuple[Node, ...]:
    def expand(node: Node) -> Node:
        if node.op == "call" and node.attr.textbook:
            return _by_the_book([node.attr.textbook(*node.args)])[0]
        return node

    return rewrite(roots, expand)


def tally(roots: Iterable[Node], points: Callable[[Axes], int]) -> Counter[str]:
    """Plain operations (as "ops") and calls of each special function, by the textbook."""
    work: Counter[str] = Counter()
    for node in walk(_by_the_book(expand_rows(roots))):
        reduced = node.attr if node.op in REDUCTIONS or node.op == "total" else frozenset()
        count = points(node.axes | reduced)
        if node.op in ("call", "sqrt"):
            work[node.attr.name if node.op == "call" else "sqrt"] += count
        elif node.op in _PLAIN:
            work["ops"] += _PLAIN[node.op] * count
    return work


def _applied(name: str) -> Node:
    function = FUNCTIONS[name]
    return function(*(tensor(i, "f32", [0]) for i in range(function.algorithm.__code__.co_argcount)))


def textbook(name: str) -> Counter[str]:
    """The work in one element of a named function, such as "sigmoid"."""
    return Counter(_textbook(name))


@cache
def _textbook(name: str) -> Counter[str]:
    return +tally([_applied(name)], len)


@cache
def executed(name: str) -> int | None:
    """The operations in our float32 code for a special function, a fused multiply-add as two."""
    if name == "sqrt":
        return 1
    if name not in FUNCTIONS:
        return None
    costs = _PLAIN | dict.fromkeys((*BITWISE, "sqrt"), 1)
    return sum(costs.get(node.op, 0) for node in walk(inline([_applied(name)])) if node.axes)
