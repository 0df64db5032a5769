"""Serialize a kernel's source ops, which are the ATen operators that it replaces.

The text travels with the kernel, as the argument `recipe` of `opcost::fused`, so that the counter can price
the kernel as those operators. Exported graphs carry the text, so its format must not change.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opcost.compiler.program import Dims
from opcost.lowering.fragment import AtenCall, TensorRef, map_leaves
from opcost.lowering.sizes import Symbolic, hint
from opcost.lowering.values import dtype_name
from opcost.torch_private.dispatch import Kwargs, Operator, overloads_of, schema_of


class SourceOp(NamedTuple):
    """One source op, on meta tensors. `repeats` is the size of the batch that vmap has added, or 1."""

    op: Operator
    args: list[Any]
    kwargs: Kwargs
    out: Tensor | tuple[Tensor, ...]
    repeats: int


def serialize_source_ops(calls: Sequence[AtenCall], dims: dict[TensorRef, Dims], axes: int) -> str:
    """Return the calls, less views, as JSON: `[axes, [[name, args, kwargs, results], ...]]`.

    `axes` is the kernel's number of axes. A tensor is written as its dtype and its axes from `dims`, with no
    sizes.
    """

    def plain(value: object) -> object:
        if isinstance(value, TensorRef):
            return {"dtype": dtype_name(value.spec.dtype), "dims": dims.get(value, [])}
        if isinstance(value, Symbolic):
            return hint(value)
        return {"dtype": dtype_name(value)} if isinstance(value, torch.dtype) else value

    steps = []
    for call in calls:
        schema = schema_of(call.op)
        if not schema.is_view:
            args, kwargs = map_leaves((call.args, call.kwargs), plain)
            steps.append([f"{schema.name}.{schema.overload}", args, kwargs, list(map(plain, call.results))])
    # Devices, layouts and memory formats don't change a count.
    return json.dumps([axes, steps], separators=(",", ":"), default=lambda _: None)


_parse = lru_cache(maxsize=1024)(json.loads)


def parse_source_ops(text: str, sizes: Sequence[int]) -> Iterator[SourceOp]:
    """Yield the operators in a serialized text, with tensors shaped by the sizes of the axes."""

    def made(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(made, value))
        if not isinstance(value, dict):
            return value
        dtype = getattr(torch, value["dtype"])
        if "dims" not in value:
            return dtype
        shape = [math.prod(sizes[axis] for axis in dim) for dim in value["dims"]]
        return torch.empty(shape, dtype=dtype, device="meta")

    axes, steps = _parse(text)
    repeats = math.prod(sizes[axes:])
    for name, args, kwargs, results in steps:
        keywords = {key: made(value) for key, value in kwargs.items()}
        out = made(results[0]) if len(results) == 1 else tuple(made(results))
        yield SourceOp(overloads_of(name)[0], made(args), keywords, out, repeats)
