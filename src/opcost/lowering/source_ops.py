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

from opcost.compiler.program import Dims
from opcost.lowering.fragment import AtenCall, TensorRef, map_leaves
from opcost.lowering.sizes import Symbolic, hint
from opcost.lowering.values import dtype_name
from opcost.torch_private.dispatch import Kwargs, overloads_of, schema_of


class SourceOp(NamedTuple):
    """One source op, on meta tensors. `repeats` is the size of the batch that vmap has added, or 1."""

    op: Any
    args: list[Any]
    kwargs: Kwargs
    out: Any
    repeats: int


def serialize_source_ops(calls: Sequence[AtenCall], dims: dict[TensorRef, Dims], axes: int) -> str:
    """Return the calls, less views, as JSON: `[axes, [[name, args, kwargs, results], ...]]`.

    `axes` is the kernel's number of axes. A tensor is written as its dtype and its axes from `dims`, with no
    sizes.
    """

    def plain(value: Any) -> Any:
        if isinstance(value, TensorRef):
            return {"dtype": dtype_name(value.spec.dtype), "dims": dims.get(value, [])}
        if isinstance(value, Symbolic):
            return hint(value)
        return {"dtype": dtype_name(value)} if isinstance(value, torch.dtype) else value

    steps = [
        [
            f"{schema_of(call.op).name}.{schema_of(call.op).overload}",
            *map_leaves((call.args, call.kwargs), plain),
            [plain(ref) for ref in call.results],
        ]
        for call in calls
        if not schema_of(call.op).is_view
    ]
    # Devices, layouts and memory formats don't change a count.
    return json.dumps([axes, steps], separators=(",", ":"), default=lambda _: None)


_parse = lru_cache(maxsize=1024)(json.loads)


def parse_source_ops(text: str, sizes: Sequence[int]) -> Iterator[SourceOp]:
    """Yield the operators in a serialized text, with tensors shaped by the sizes of the axes."""

    def made(value: Any) -> Any:
        if not isinstance(value, dict):
            return list(map(made, value)) if isinstance(value, list) else value
        dtype = getattr(torch, value["dtype"])
        if "dims" not in value:
            return dtype
        return torch.empty(
            [math.prod(sizes[a] for a in dim) for dim in value["dims"]], dtype=dtype, device="meta"
        )

    axes, steps = _parse(text)
    for name, args, kwargs, results in steps:
        out = tuple(map(made, results))
        keywords = {key: made(value) for key, value in kwargs.items()}
        yield SourceOp(
            overloads_of(name)[0],
            list(map(made, args)),
            keywords,
            out if out[1:] else out[0],
            math.prod(sizes[axes:]),
        )
