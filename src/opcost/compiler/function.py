"""Named functions: nodes that carry their own algorithm, derivative and textbook formula."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from opcost.compiler.graph import Node, NodeLike, alike, rewrite

Formula = Callable[..., Node]
FUNCTIONS: dict[str, NamedFunction] = {}


@dataclass(frozen=True, eq=False)
class NamedFunction:
    """An elementwise function that stays one node until a back end needs primitives."""

    name: str
    algorithm: Formula
    """What kernels run: accurate over the whole range, and never differentiated."""
    slopes: tuple[Formula, ...]
    """The derivative by each argument. Arguments beyond the last slope get no gradient."""
    textbook: Formula | None
    """What counts report. Without one, this is a special function and counts as one call."""

    def __call__(self, *operands: NodeLike) -> Node:
        args = alike(*operands)
        return Node("call", args, args[0].compute_dtype, self)

    def __repr__(self) -> str:
        return self.name


def function(*slopes: Formula, textbook: Formula | None = None) -> Callable[[Formula], NamedFunction]:
    """Make the decorated algorithm a `NamedFunction`."""

    def define(algorithm: Formula) -> NamedFunction:
        name = algorithm.__name__
        FUNCTIONS[name] = NamedFunction(name, algorithm, slopes, textbook)
        return FUNCTIONS[name]

    return define


def inline(roots: Iterable[Node]) -> tuple[Node, ...]:
    """Replace every call by its algorithm."""
    return rewrite(roots, lambda n: inline([n.attr.algorithm(*n.args)])[0] if n.op == "call" else n)
