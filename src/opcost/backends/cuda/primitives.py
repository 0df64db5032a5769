"""This module writes the graph's primitives, constants and reductions as Triton expressions.

Triton's defaults trade accuracy for speed: its float32 `/` and `sqrt` are approximate, and it rounds a bare
Python number to float32. None of those spellings is used here.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable
from typing import NamedTuple

from opcost.compiler.graph import Node, reduction_identity


class Storage(NamedTuple):
    """A storage says how a dtype is passed to a kernel, and how many bytes an element has."""

    pointer: str
    """`pointer` is the pointer's type, as a Triton signature spells it."""
    bytes: int


STORAGE = {
    "float64": Storage("*fp64", 8),
    "float32": Storage("*fp32", 4),
    "float16": Storage("*fp16", 2),
    "bfloat16": Storage("*bf16", 2),
    "bool": Storage("*i8", 1),
    "uint8": Storage("*u8", 1),
    **{f"int{bits}": Storage(f"*i{bits}", bits // 8) for bits in (8, 16, 32, 64)},
}
TYPES = {"f32": "tl.float32", "f64": "tl.float64", "i32": "tl.int32", "i64": "tl.int64", "bool": "tl.int1"}
TritonTemplate = Callable[..., str]
"""A template takes a node and the names of its operands, and returns the node's Triton expression."""


def _infix(symbol: str) -> TritonTemplate:
    return lambda node, x, y: f"{x} {symbol} {y}"


TABLE: dict[str, TritonTemplate] = {
    "add": _infix("+"),
    "sub": _infix("-"),
    "mul": _infix("*"),
    "div": lambda node, x, y: f"tl.div_rn({x}, {y})" if node.compute_dtype == "f32" else f"{x} / {y}",
    "fma": lambda node, x, y, z: f"tl.fma({x}, {y}, {z})",
    "neg": lambda node, x: f"{x} * -1",  # In Triton 3.6, -x is 0 - x, which loses the sign of a zero.
    "abs": lambda node, x: f"tl.abs({x})",
    "sqrt": lambda node, x: f"tl.sqrt_rn({x})" if node.compute_dtype == "f32" else f"tl.sqrt({x})",
    "floor": lambda node, x: f"tl.floor({x})",
    "lt": _infix("<"),
    "le": _infix("<="),
    "eq": _infix("=="),
    "ne": _infix("!="),
    "and": _infix("&"),
    "or": _infix("|"),
    "xor": _infix("^"),
    "shl": _infix("<<"),
    "shr": _infix(">>"),
    "where": lambda node, c, x, y: f"tl.where({c}, {x}, {y})",
    "cast": lambda node, x: f"{x}.to({TYPES[node.compute_dtype]})",
    "bitcast": lambda node, x: f"{x}.to({TYPES[node.compute_dtype]}, bitcast=True)",
    "round": lambda node, x: f"{x}.to(tl.{node.attr}).to({TYPES[node.compute_dtype]})",
}


def as_clamp(node: Node) -> tuple[str, Node, Node] | None:
    """Match a float32 `at_least` or `at_most`, and return Triton's function, the operand and the limit.

    The function is one instruction in place of two. A limit of 0 isn't matched, since -0 would lose its sign.
    """
    if node.op != "where" or node.compute_dtype != "f32" or node.args[0].op != "lt":
        return None
    condition, limit, x = node.args
    if limit.op != "const" or not abs(limit.attr) > 1e-30:
        return None
    if condition.args == (x, limit):
        return "tl.maximum", x, limit
    if condition.args == (limit, x):
        return "tl.minimum", x, limit
    return None


def _literal(value: float) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'


def constant(node: Node) -> str:
    """Return the expression for a `const` node, with its exact value and dtype."""
    value = ctypes.c_float(node.attr).value if node.compute_dtype == "f32" else node.attr
    if repr(value) == "-0.0":  # Triton makes every literal zero positive.
        return f"tl.full([], 0, {TYPES[node.compute_dtype]}) * -1"
    literal = _literal(bool(value) if node.compute_dtype == "bool" else value)
    return f"tl.full([], {literal}, {TYPES[node.compute_dtype]})"


def decode(raw: str, dtype: str, compute_dtype: str) -> str:
    """Return the expression that converts a value loaded from a tensor of this dtype to a compute dtype."""
    if dtype == "bool":
        return f"{raw} != 0"
    return raw if dtype in ("float32", "float64") else f"{raw}.to({TYPES[compute_dtype]})"


def encode(x: str, dtype: str) -> str:
    """Return the expression that converts a value for a tensor of this dtype, rounding to nearest."""
    if dtype == "bool":
        return f"{x}.to(tl.int8)"
    if "int" in dtype:
        return f"{x}.to(tl.int64).to(tl.{dtype})"
    return x if dtype in ("float32", "float64") else f"{x}.to(tl.{dtype})"


def identity_literal(op: str) -> str:
    """Return the literal that a reduction starts from."""
    return _literal(reduction_identity(op))


def combine(op: str, total: str, x: str) -> str:
    """Return the expression that combines two partial results of a reduction, lane by lane."""
    if op == "max":
        return f"tl.where(({x} > {total}) | ({x} != {x}), {x}, {total})"
    return f"tl.maximum({total}, {x})" if op == "peak" else f"{total} + {x}"


def reduce_dim(op: str, x: str, dim: int) -> str:
    """Return the expression that reduces x along one dimension of a tile, and keeps that dimension."""
    along = f"{dim}, keep_dims=True"
    if op == "max":  # tl.max skips NaN.
        return f'tl.where(tl.max(({x} != {x}).to(tl.int32), {along}) > 0, float("nan"), tl.max({x}, {along}))'
    function = "tl.max" if op == "peak" else "tl.sum"
    return f"{function}({x}, {along})"
