"""The expression graph: one immutable, interned node type, and the primitives that back ends provide.

A node stands for one value at each point of an iteration space whose axes are numbered. It knows
the axes that it varies along, and no sizes or strides, so one graph serves every shape.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any, Literal

from opcost.compiler.locks import fork_safe_lock

ComputeDtype = Literal["f32", "f64", "i32", "i64", "bool"]
Axes = frozenset[int]
NO_AXES: Axes = frozenset()

ARITHMETIC = ("add", "sub", "mul", "div", "fma", "neg", "abs", "sqrt", "floor")
COMPARISONS = ("lt", "le", "eq", "ne")
BITWISE = ("and", "or", "xor", "shl", "shr")  # shr keeps the sign
# What a back end computes point by point. `round` goes to the 16-bit type in `attr` and back.
PRIMITIVES = (*ARITHMETIC, *COMPARISONS, *BITWISE, "where", "cast", "bitcast", "round")
# Reductions over the axes in `attr`; see statistics.py.
REDUCTIONS = ("sum", "squares", "deviations", "max", "peak")
ROW_FUNCTIONS = ("softmax", "log_softmax")
# Running sums along the axis in `attr`, from its start or from its end. They can only be a program's results.
SCANS = ("scan", "reverse_scan")

_interned: weakref.WeakValueDictionary[tuple[Any, ...], Node] = weakref.WeakValueDictionary()
_interning = fork_safe_lock()


class Node:
    """An expression. Equal expressions are the same object, so `==` is identity: see `equal`."""

    __slots__ = ("__weakref__", "args", "attr", "axes", "compute_dtype", "op")
    op: str
    args: tuple[Node, ...]
    compute_dtype: ComputeDtype
    attr: Any
    axes: Axes

    def __new__(
        cls,
        op: str,
        args: tuple[Node, ...],
        compute_dtype: ComputeDtype,
        attr: Any = None,
        axes: Axes | None = None,
    ) -> Node:
        if axes is None:
            axes = NO_AXES.union(*(arg.axes for arg in args))
            if op in REDUCTIONS or op == "total":
                axes -= attr
            elif op in ROW_FUNCTIONS or op in SCANS:
                axes |= attr
        # By its text, a constant -0.0 differs from 0.0 and NaN equals NaN.
        key = (op, args, compute_dtype, repr(attr) if op == "const" else attr, axes)
        with _interning:
            node = _interned.get(key)
            if node is None:
                node = _interned[key] = super().__new__(cls)
                node.op, node.args, node.compute_dtype, node.attr, node.axes = (
                    op,
                    args,
                    compute_dtype,
                    attr,
                    axes,
                )
        return node

    def with_args(self, args: tuple[Node, ...]) -> Node:
        return self if args == self.args else Node(self.op, args, self.compute_dtype, self.attr)

    def is_const(self, value: float) -> bool:
        return self.op == "const" and self.attr == value

    def __add__(self, other: NodeLike) -> Node:
        return _binary("add", self, other)

    def __radd__(self, other: NodeLike) -> Node:
        return _binary("add", other, self)

    def __sub__(self, other: NodeLike) -> Node:
        return _binary("sub", self, other)

    def __rsub__(self, other: NodeLike) -> Node:
        return _binary("sub", other, self)

    def __mul__(self, other: NodeLike) -> Node:
        return _binary("mul", self, other)

    def __rmul__(self, other: NodeLike) -> Node:
        return _binary("mul", other, self)

    def __truediv__(self, other: NodeLike) -> Node:
        return _binary("div", self, other)

    def __rtruediv__(self, other: NodeLike) -> Node:
        return _binary("div", other, self)

    def __and__(self, other: NodeLike) -> Node:
        return _binary("and", self, other)

    def __or__(self, other: NodeLike) -> Node:
        return _binary("or", self, other)

    def __xor__(self, other: NodeLike) -> Node:
        return _binary("xor", self, other)

    def __lshift__(self, other: NodeLike) -> Node:
        return _binary("shl", self, other)

    def __rshift__(self, other: NodeLike) -> Node:
        return _binary("shr", self, other)

    def __lt__(self, other: NodeLike) -> Node:
        return _binary("lt", self, other)

    def __le__(self, other: NodeLike) -> Node:
        return _binary("le", self, other)

    def __gt__(self, other: NodeLike) -> Node:
        return _binary("lt", other, self)

    def __ge__(self, other: NodeLike) -> Node:
        return _binary("le", other, self)

    def __invert__(self) -> Node:
        return self ^ True

    def __neg__(self) -> Node:
        if self.op == "const":
            return const(-self.attr, self.compute_dtype)
        return self.args[0] if self.op == "neg" else Node("neg", (self,), self.compute_dtype)

    def __abs__(self) -> Node:
        return Node("abs", (self,), self.compute_dtype)

    def __bool__(self) -> bool:
        raise TypeError("a node has no truth value: use where()")


NodeLike = Node | float


def const(value: float, compute_dtype: ComputeDtype) -> Node:
    return Node("const", (), compute_dtype, float(value) if compute_dtype[0] == "f" else int(value))


def tensor(index: int, compute_dtype: ComputeDtype, axes: Iterable[int]) -> Node:
    """An element of the input with this index."""
    return Node("input", (), compute_dtype, index, frozenset(axes))


def scalar(index: int) -> Node:
    """A number that is passed with each call."""
    return Node("scalar", (), "f64", index)


def size(axes: Axes) -> Node:
    """How many points these axes span."""
    return Node("size", (), "f64", axes) if axes else const(1, "f64")


def alike(*operands: NodeLike) -> tuple[Node, ...]:
    """The operands as nodes of one kind: numbers take the nodes' kind, and float64 wins."""
    compute_dtypes = [x.compute_dtype for x in operands if isinstance(x, Node)]
    compute_dtype: ComputeDtype = "f64" if "f64" in compute_dtypes else compute_dtypes[0]
    return tuple(cast(x, compute_dtype) if isinstance(x, Node) else const(x, compute_dtype) for x in operands)


def _binary(op: str, left: NodeLike, right: NodeLike) -> Node:
    a, b = alike(left, right)
    if b.is_const(1) if op in ("mul", "div") else op in ("add", "sub") and b.is_const(0):
        return a
    if op == "mul" and a.is_const(1):
        return b
    return Node(op, (a, b), "bool" if op in COMPARISONS else a.compute_dtype)


def equal(a: NodeLike, b: NodeLike) -> Node:
    return _binary("eq", a, b)


def unequal(a: NodeLike, b: NodeLike) -> Node:
    """True for NaN, unlike the other comparisons."""
    return _binary("ne", a, b)


def fma(a: NodeLike, b: NodeLike, c: NodeLike) -> Node:
    """a * b + c. In float32 the product isn't rounded; in float64 it may be."""
    args = alike(a, b, c)
    return args[1] + args[2] if args[0].is_const(1) else Node("fma", args, args[0].compute_dtype)


def sqrt(x: Node) -> Node:
    return Node("sqrt", (x,), x.compute_dtype)


def floor(x: Node) -> Node:
    return Node("floor", (x,), x.compute_dtype)


def where(condition: Node, chosen: NodeLike, other: NodeLike) -> Node:
    a, b = alike(chosen, other)
    return Node("where", (condition, a, b), a.compute_dtype)


def at_least(x: Node, low: NodeLike) -> Node:
    """NaN stays NaN. This spelling is one instruction on x86."""
    return where(x < low, low, x)


def at_most(x: Node, high: NodeLike) -> Node:
    return where(x > high, high, x)


def cast(x: Node, compute_dtype: ComputeDtype) -> Node:
    if x.compute_dtype == compute_dtype:
        return x
    if x.op == "const":
        return const(bool(x.attr) if compute_dtype == "bool" else x.attr, compute_dtype)
    if compute_dtype == "bool":
        return unequal(x, 0)
    if x.compute_dtype == "bool":
        return where(x, const(1, compute_dtype), 0)
    if x.op == "narrow" and compute_dtype == "f64":
        return x.args[0]
    return Node("cast", (x,), compute_dtype)


def narrow(x: Node, compute_dtype: ComputeDtype) -> Node:
    """A float64 statistic that passes for `compute_dtype`, and keeps its digits as long as that is cheap."""
    return x if x.compute_dtype == compute_dtype else Node("narrow", (x,), compute_dtype)


def round_to(x: Node, dtype: str) -> Node:
    return Node("round", (x,), x.compute_dtype, dtype)


def bitcast(x: Node) -> Node:
    """The bits of a float as an integer, or the reverse."""
    twins: dict[ComputeDtype, ComputeDtype] = {"f32": "i32", "f64": "i64", "i32": "f32", "i64": "f64"}
    return Node("bitcast", (x,), twins[x.compute_dtype])


def detach(x: Node) -> Node:
    """The same value, with no gradient."""
    if x.op == "narrow":
        return narrow(detach(x.args[0]), x.compute_dtype)
    if x.op == "pair":
        return x.with_args(tuple(map(detach, x.args)))
    return Node("detach", (x,), x.compute_dtype)


def mirror(x: Node, axes: Axes) -> Node:
    """The value that x has at the opposite position along some axes."""
    if x.op == "narrow":
        return narrow(mirror(x.args[0], axes), x.compute_dtype)
    if x.op == "pair":
        return x.with_args(tuple(mirror(half, axes) for half in x.args))
    return Node("mirror", (x,), x.compute_dtype, axes) if axes & x.axes else x


def walk(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """Every node under the roots, operands first. It neither lists nor enters those in `known`."""
    order: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, entered = stack.pop()
        if entered:
            order[node] = None
        elif node not in order and node not in known:
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args))
    return list(order)


def rewrite(roots: Iterable[Node], rule: Callable[[Node], Node]) -> tuple[Node, ...]:
    """Apply a rule to every node, operands first."""
    roots = tuple(roots)
    new: dict[Node, Node] = {}
    for node in walk(roots):
        new[node] = rule(node.with_args(tuple(new[arg] for arg in node.args)))
    return tuple(new[root] for root in roots)


def substitute(roots: Iterable[Node], replacements: dict[Node, Node]) -> tuple[Node, ...]:
    roots = tuple(roots)
    new = dict(replacements)
    for node in walk(roots, replacements):
        new[node] = node.with_args(tuple(new[arg] for arg in node.args))
    return tuple(new[root] for root in roots)
