"""This module defines the expression graph: one immutable, interned node type, and functions that build it.

A node stands for one value at each point of an iteration space whose axes are numbered. A node records the
axes that it varies along, and no sizes or strides, so one graph serves every shape.

Besides the ops in the tuples below, a graph may hold:

- the leaves `const`, `input`, `scalar` and `size`;
- `call`, which applies a `NamedFunction` (function.py);
- `total`, a sum over any axes that can only be a program's result, like torch's `sum_to_size`;
- `mirror`, which flips its operand along some axes;
- `narrow`, `pair` and `detach`, markers that steer precision and gradients until lowering.py removes them. A
  `pair` is a float64 value that is held as high + low for extra digits.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any, Literal

from opcost.compiler.locks import fork_safe_lock

ComputeDtype = Literal["f32", "f64", "i32", "i64", "bool"]
"""A compute dtype is the type that a value has in registers. A bfloat16 tensor is computed in "f32", say."""
Axes = frozenset[int]
NO_AXES: Axes = frozenset()

ARITHMETIC = ("add", "sub", "mul", "div", "fma", "neg", "abs", "sqrt", "floor")
COMPARISONS = ("lt", "le", "eq", "ne")
BITWISE = ("and", "or", "xor", "shl", "shr")  # `shr` is an arithmetic shift.
# Every back end implements these elementwise ops. `round` goes to the 16-bit dtype in `attr` and back.
PRIMITIVES = (*ARITHMETIC, *COMPARISONS, *BITWISE, "where", "cast", "bitcast", "round")
# These ops reduce over the axes in `attr`. statistics.py defines each.
REDUCTIONS = ("sum", "squares", "deviations", "max", "peak")
ROW_FUNCTIONS = ("softmax", "log_softmax")
# A scan is a cumulative sum along the axis in `attr`, from its start or from its end. It can only be a
# program's result, never another node's operand.
SCANS = ("scan", "reverse_scan")
_RIGHT_IDENTITIES = {"add": -0.0, "sub": 0.0, "mul": 1.0, "div": 1.0}

_interned: weakref.WeakValueDictionary[tuple[object, ...], Node] = weakref.WeakValueDictionary()
_interning = fork_safe_lock()


class Node:
    """A node is one operation, `op`, applied to the nodes in `args`.

    `attr` holds whatever else the op needs, such as a constant's value or a reduction's axes. Equal
    expressions are the same object, so `==` tests identity. Use `equal` to build an elementwise comparison.
    """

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
        # A constant is keyed by its repr, so that -0.0 differs from 0.0 and NaN equals NaN.
        key = (op, args, compute_dtype, repr(attr) if op == "const" else attr, axes)
        with _interning:
            node = _interned.get(key)
            if node is None:
                node = _interned[key] = super().__new__(cls)
                node.op, node.args, node.compute_dtype = op, args, compute_dtype
                node.attr, node.axes = attr, axes
        return node

    def with_args(self, args: tuple[Node, ...]) -> Node:
        """Return the same operation applied to other operands."""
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
    """Return the leaf that reads an element of input number `index`, which varies along `axes`."""
    return Node("input", (), compute_dtype, index, frozenset(axes))


def scalar(index: int) -> Node:
    """Return the leaf for Python number `index`, which is passed with each call and isn't compiled in."""
    return Node("scalar", (), "f64", index)


def size(axes: Axes) -> Node:
    """Return the leaf for the product of these axes' sizes."""
    return Node("size", (), "f64", axes) if axes else const(1, "f64")


def promote(*operands: NodeLike) -> tuple[Node, ...]:
    """Convert the operands to nodes of one compute dtype: float64 if any has it, else the first node's."""
    compute_dtypes = [x.compute_dtype for x in operands if isinstance(x, Node)]
    compute_dtype: ComputeDtype = "f64" if "f64" in compute_dtypes else compute_dtypes[0]
    return tuple(cast(x, compute_dtype) if isinstance(x, Node) else const(x, compute_dtype) for x in operands)


def _binary(op: str, left: NodeLike, right: NodeLike) -> Node:
    """Build a binary operation, or return one operand if the other leaves its every value unchanged.

    x + 0.0 isn't x, as it turns -0.0 into 0.0.
    """
    a, b = promote(left, right)
    if op in _RIGHT_IDENTITIES and b is const(_RIGHT_IDENTITIES[op], b.compute_dtype):
        return a
    if op == "mul" and a.is_const(1):
        return b
    return Node(op, (a, b), "bool" if op in COMPARISONS else a.compute_dtype)


def equal(a: NodeLike, b: NodeLike) -> Node:
    return _binary("eq", a, b)


def unequal(a: NodeLike, b: NodeLike) -> Node:
    """Build a != b. Unlike the other comparisons, this one is true if either side is NaN."""
    return _binary("ne", a, b)


def fma(a: NodeLike, b: NodeLike, c: NodeLike) -> Node:
    """Build a * b + c. In float32 the product isn't rounded; in float64 it may be."""
    args = promote(a, b, c)
    return args[1] + args[2] if args[0].is_const(1) else Node("fma", args, args[0].compute_dtype)


def sqrt(x: Node) -> Node:
    return Node("sqrt", (x,), x.compute_dtype)


def floor(x: Node) -> Node:
    return Node("floor", (x,), x.compute_dtype)


def where(condition: Node, chosen: NodeLike, other: NodeLike) -> Node:
    a, b = promote(chosen, other)
    return Node("where", (condition, a, b), a.compute_dtype)


def at_least(x: Node, low: NodeLike) -> Node:
    """Clamp x from below, keeping NaN. This form compiles to one instruction on x86."""
    return where(x < low, low, x)


def at_most(x: Node, high: NodeLike) -> Node:
    """Clamp x from above, keeping NaN."""
    return where(x > high, high, x)


def cast(x: Node, compute_dtype: ComputeDtype) -> Node:
    """Convert x to a compute dtype. Widening a `narrow` node gives back its float64 value, unrounded."""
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
    """Give a float64 row statistic a narrower compute dtype without rounding it yet.

    Lowering keeps the extra digits wherever that is cheap. This op has nothing to do with `Tensor.narrow`.
    """
    return x if x.compute_dtype == compute_dtype else Node("narrow", (x,), compute_dtype)


def round_to(x: Node, dtype: str) -> Node:
    """Round x to the precision of a 16-bit dtype. The result keeps x's compute dtype.

    Rounding to "float32" costs nothing, and only drops the extra digits that a row statistic may have.
    """
    return Node("round", (x,), x.compute_dtype, dtype)


def bitcast(x: Node) -> Node:
    """Reinterpret a float as the integer of the same width, or the reverse."""
    same_width: dict[ComputeDtype, ComputeDtype] = {"f32": "i32", "f64": "i64", "i32": "f32", "i64": "f64"}
    return Node("bitcast", (x,), same_width[x.compute_dtype])


def detach(x: Node) -> Node:
    """Return x's value with no gradient flowing through it, as `Tensor.detach` does."""
    if x.op == "narrow":
        return narrow(detach(x.args[0]), x.compute_dtype)
    if x.op == "pair":
        return x.with_args(tuple(map(detach, x.args)))
    return Node("detach", (x,), x.compute_dtype)


def mirror(x: Node, axes: Axes) -> Node:
    """Flip x along these axes, as `Tensor.flip` does."""
    if x.op == "narrow":
        return narrow(mirror(x.args[0], axes), x.compute_dtype)
    if x.op == "pair":
        return x.with_args(tuple(mirror(half, axes) for half in x.args))
    return Node("mirror", (x,), x.compute_dtype, axes) if axes & x.axes else x


def reduction_identity(op: str) -> float:
    """Return the value that a reduction starts from, which leaves any operand unchanged."""
    return 0.0 if op in ("sum", "squares") else -math.inf


def walk(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """List the roots and all nodes below them, operands first. The search stops short of `known` nodes."""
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
    """Rebuild the roots bottom-up, replacing each node by `rule(node)` once its operands are replaced."""
    roots = tuple(roots)
    new: dict[Node, Node] = {}
    for node in walk(roots):
        new[node] = rule(node.with_args(tuple(new[arg] for arg in node.args)))
    return tuple(new[root] for root in roots)


def substitute(roots: Iterable[Node], replacements: dict[Node, Node]) -> tuple[Node, ...]:
    """Rebuild the roots with each key of `replacements` replaced by its value."""
    roots = tuple(roots)
    new = dict(replacements)
    for node in walk(roots, replacements):
        new[node] = node.with_args(tuple(new[arg] for arg in node.args))
    return tuple(new[root] for root in roots)
