"""Decide whether a kernel gives a call's integers exactly.

Kernels hold integers as float64, which is exact below 2^53. Nothing bounds an int64 input, but a position, a
count or a narrower integer is known to be small, and so are their sums and products.
"""

from __future__ import annotations

import math

import torch
from torch.fx import Node

from opcost.graph.nodes import (
    arguments_of,
    aten_name,
    is_opaque,
    is_pure,
    is_tensor,
    past_views,
    producer,
    results_of,
    spec_of,
    view_parent,
)
from opcost.lowering.fragment import leaves
from opcost.lowering.sizes import Symbolic
from opcost.lowering.values import is_integer

_EXACT = 2**53
_MOST_ELEMENTS = 2**40  # This stands for a number of elements that is known only when the graph runs.
_DEPTH = 6  # A bound is sought through this many operators.
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_INDEX_OF_EXTREME = ("argmax", "argmin", "max.dim", "min.dim")
# No result of these is larger than the largest of their tensors and numbers.
_NOT_GROWING = frozenset(
    {"_to_copy", "clone", "copy", "repeat", "cat", "tril", "triu", "neg", "abs", "where", "masked_fill"}
    | {"clamp", "clamp_min", "clamp_max", "div", "floor_divide", "scalar_tensor", "full"}
)


def may_round_integers(call: Node) -> bool:
    """Return whether a call gives integers or booleans from int64 values that may reach 2^53."""
    name, result = aten_name(call), results_of(call)[0]
    dtypes = [spec_of(tensor).dtype for tensor in (*call.all_input_nodes, result)]
    if torch.int64 not in dtypes or spec_of(result).dtype.is_floating_point:
        return False
    if name in _COMPARISONS:  # Rounding can't take a large integer past a small one.
        is_float = any(isinstance(x, float) or _is_float(x) for x in call.args)
        return not is_float and min(_bound(x) for x in call.args) >= _EXACT
    if spec_of(result).dtype == torch.bool:  # It only tests for zero.
        return False
    if name in ("zeros_like", "ones_like") or _is_cast_of_float(call):
        return False
    if name in ("remainder", "fmod") and call.args[1] == 1:  # A rounded integer is still whole.
        return False
    if name == "masked_fill" and _is_index(call):  # A large index is out of range, rounded or not.
        return False
    operands = [x for x in call.all_input_nodes if not (_is_float(x) or _is_cast_of_float(x))]
    return max(_bound(x) for x in (*operands, _result_bound(call, _DEPTH))) >= _EXACT


def _is_cast_of_float(value: Node) -> bool:
    """Return whether a tensor's integers were floats before, so that float64 holds them at any size."""
    return aten_name(value) == "_to_copy" and _is_float(value.args[0]) and _never_changes(value)


def _is_index(value: Node) -> bool:
    """Return whether a tensor indexes a gather, and only floats are made from it."""
    readers = list(past_views(value.users))
    return all(map(_is_float, readers)) and "gather" in map(aten_name, readers)


def _is_float(value: object) -> bool:
    return isinstance(value, Node) and is_tensor(value) and spec_of(value).dtype.is_floating_point


def _bound(value: object, depth: int = _DEPTH) -> float:
    """Return a bound on the size of a number, or of a tensor's elements. It is infinite if none is known."""
    if isinstance(value, int | float):
        return abs(value)
    if not (isinstance(value, Node) and is_tensor(value)) or _is_float(value):
        return math.inf
    dtype = spec_of(value).dtype
    if dtype != torch.int64:
        return 2.0 ** torch.iinfo(dtype).bits if is_integer(dtype) else 1
    if not (depth and _never_changes(value)):
        return math.inf
    if (parent := view_parent(value)) is not None:
        return _bound(parent, depth) if spec_of(parent).dtype == dtype else math.inf
    if aten_name(producer(value)) in _INDEX_OF_EXTREME and value is not producer(value) and not value.args[1]:
        return math.inf  # This is the extreme itself.
    return _result_bound(producer(value), depth - 1)


def _never_changes(value: Node) -> bool:
    """Return whether nothing in the graph may change a tensor."""
    return all(
        user.op == "output" or (is_pure(user) and not is_opaque(user)) for user in past_views(value.users)
    )


def _elements(tensor: Node) -> int:
    shape = spec_of(tensor).shape
    return _MOST_ELEMENTS if any(isinstance(size, Symbolic) for size in shape) else spec_of(tensor).elements


def _result_bound(call: Node, depth: int) -> float:
    """Return a bound on the integers that a call gives, from the bounds of its arguments."""
    name = aten_name(call)
    if name in ("zeros", "ones", "zeros_like", "ones_like"):
        return 1
    if name in _INDEX_OF_EXTREME:
        return _elements(arguments_of(call)["self"])
    if name == "arange":
        given = arguments_of(call)
        return _bound(given.get("start", 0)) + _elements(call) * _bound(given.get("step", 1))
    if name in ("sum", "cumsum"):
        x = arguments_of(call)["self"]
        return _elements(x) * _bound(x, depth)
    if name in ("remainder", "fmod"):
        return _bound(call.args[1], depth)
    if name == "clamp" and None not in (limits := list(arguments_of(call).values())[1:]):
        return max(_bound(limit, depth) for limit in limits)
    if name not in ("add", "sub", "rsub", "mul") and name not in _NOT_GROWING:
        return math.inf
    bounds = [_bound(x, depth) for x in leaves(call.args) if x is not None]
    if name in _NOT_GROWING:
        return max(bounds)
    if name == "mul":
        return math.prod(max(bound, 1) for bound in bounds)
    return sum(bounds) * max(_bound(arguments_of(call)["alpha"]), 1)
