"""The updates of a static key-value cache, which would otherwise end a native run in every layer."""

from __future__ import annotations

import torch
from torch.fx import Node

from opcost.backends.cpu import products
from opcost.graph.kinds.record import FLOAT_DTYPES, JobCall, Kind, operand, strides_of
from opcost.graph.nodes import arguments_of, aten_name, is_tensor, origin_of, spec_of, view_chain, written_by
from opcost.graph.regions import Region
from opcost.lowering.sizes import product


def update_kind(call: Node) -> str | None:
    """Return the kind of region for an `index_copy_` or an int64 `add` that these kernels take, or None."""
    name, tensors = aten_name(call), call.all_input_nodes
    if name not in ("index_copy", "add") or origin_of(call).needs_grad or not all(map(is_tensor, tensors)):
        return None
    if any(spec_of(x).device.type != "cpu" or 0 in spec_of(x).shape for x in tensors):
        return None
    if not all(_is_plain_target(target, call) for target in written_by(call)):
        return None
    if name == "add":
        return "integer_sum" if _is_integer_sum(call) else None
    return "scatter" if written_by(call) and _copies_rows(call) else None


def _is_plain_target(target: Node, call: Node) -> bool:
    """Return whether a call writes to a whole dense input, which it reads in no other way."""
    others = [x for x in call.args[1:] if isinstance(x, Node)]
    is_read = any(view_chain(x)[-1] is target for x in others)
    return target.op == "placeholder" and spec_of(target).is_dense and not is_read


def _is_integer_sum(call: Node) -> bool:
    given = arguments_of(call)
    numbers = [value for value in (given["other"], given["alpha"]) if not isinstance(value, Node)]
    if not all(type(number) is int and abs(number) < 2**31 for number in numbers):
        return False
    is_vector = all(
        spec_of(x).dtype == torch.int64 and len(spec_of(x).shape) <= 1 for x in call.all_input_nodes
    )
    return is_vector and isinstance(given["self"], Node)


def _copies_rows(call: Node) -> bool:
    given = arguments_of(call)
    target, source, index = (spec_of(given[name]) for name in ("self", "source", "index"))
    if not (
        len(target.shape) == len(source.shape) == 4 and len(index.shape) == 1 and given["dim"] in (2, -2)
    ):
        return False
    fits = source.shape == (*target.shape[:2], *index.shape, target.shape[3]) and index.dtype == torch.int64
    has_floats = target.dtype == source.dtype and source.dtype in FLOAT_DTYPES
    return fits and has_floats and target.strides[3] == source.strides[3] == 1


def _scatter(region: Region) -> list[JobCall]:
    given = arguments_of(region.nodes[0])
    target, source, index = given["self"], given["source"], given["index"]
    sizes = spec_of(source).shape, spec_of(target).shape[2], strides_of(index)[0]
    return [
        JobCall(products.scatter_job, (*sizes, operand(source), operand(target)), [index, source, target])
    ]


def _integer_sum(region: Region) -> list[JobCall]:
    given = arguments_of(region.nodes[0])
    first, other, alpha = given["self"], given["other"], given["alpha"]
    out = region.outputs[0] if region.outputs else first
    is_tensor_sum = isinstance(other, Node)
    tensors = [first, other if is_tensor_sum else first, out]
    strides = tuple(0 if spec_of(x).shape in ((), (1,)) else strides_of(x)[0] for x in tensors)
    terms = (alpha, 0) if is_tensor_sum else (0, other * alpha)
    return [JobCall(products.integer_sum_job, (product(spec_of(out).shape), strides, *terms), tensors)]


SCATTER, INTEGER_SUM = Kind(_scatter), Kind(_integer_sum)
