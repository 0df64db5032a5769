"""This module defines and registers the elementwise functions, such as exp and gelu, that programs call."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from opcost.compiler.graph import Node, NodeLike, promote, rewrite

Formula = Callable[..., Node]
FUNCTIONS: dict[str, NamedFunction] = {}


@dataclass(frozen=True, eq=False)
class NamedFunction:
    """A named function stays one `call` node until a back end needs it in primitives."""

    name: str
    algorithm: Formula
    """`algorithm` is what kernels run. It is accurate over the whole range, and is never differentiated."""
    derivatives: tuple[Formula, ...]
    """`derivatives` has the partial derivative by each argument. Any further arguments get no gradient."""
    textbook: Formula | None
    """`textbook` is the formula that FLOP counts use. If it is None, the function counts as one call."""

    def __call__(self, *operands: NodeLike) -> Node:
        args = promote(*operands)
        return Node("call", args, args[0].compute_dtype, self)

    def __repr__(self) -> str:
        return self.name


def function(
    *derivatives: Formula, textbook: Formula | None = None, name: str = ""
) -> Callable[[Formula], NamedFunction]:
    """Return a decorator that registers an algorithm as a `NamedFunction`.

    `name` defaults to the algorithm's own. Serialised programs refer to the function by that name, so it must
    stay the same in later releases.
    """

    def define(algorithm: Formula) -> NamedFunction:
        defined = NamedFunction(name or algorithm.__name__, algorithm, derivatives, textbook)
        FUNCTIONS[defined.name] = defined
        return defined

    return define


def inline(roots: Iterable[Node]) -> tuple[Node, ...]:
    """Replace every `call` node by its function's algorithm, until only primitives are left."""

    def expand(node: Node) -> Node:
        if node.op != "call":
            return node
        return inline([node.attr.algorithm(*node.args)])[0]

    return rewrite(roots, expand)
