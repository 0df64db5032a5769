"""This back end runs a program as torch operators, one for each primitive.

The back end serves tensors that no kernel can take: empty ones, subclasses, those without memory of their
own, and those of a graph that was traced on one device and moved to one with no back end.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

import torch

from opcost.backends import index_maps
from opcost.compiler.graph import REDUCTIONS, SCANS, Node, walk
from opcost.compiler.lowering import lower
from opcost.compiler.program import Program, TensorSpec

DTYPES = {
    "f32": torch.float32,
    "f64": torch.float64,
    "i32": torch.int32,
    "i64": torch.int64,
    "bool": torch.bool,
}

TABLE: dict[str, Callable[..., torch.Tensor]] = {
    "add": lambda node, x, y: x + y,
    "sub": lambda node, x, y: x - y,
    "mul": lambda node, x, y: x * y,
    "div": lambda node, x, y: x / y,
    "fma": lambda node, x, y, z: (x.double() * y.double() + z.double()).to(x.dtype),
    "neg": lambda node, x: -x,
    "abs": lambda node, x: x.abs(),
    "sqrt": lambda node, x: x.sqrt(),
    "floor": lambda node, x: x.floor(),
    "lt": lambda node, x, y: x < y,
    "le": lambda node, x, y: x <= y,
    "eq": lambda node, x, y: x == y,
    "ne": lambda node, x, y: x != y,
    "and": lambda node, x, y: x & y,
    "or": lambda node, x, y: x | y,
    "xor": lambda node, x, y: x ^ y,
    "shl": lambda node, x, y: x << y,
    "shr": lambda node, x, y: x >> y,
    "where": lambda node, c, x, y: torch.where(c, x, y),
    "cast": lambda node, x: x.to(DTYPES[node.compute_dtype]),
    "bitcast": lambda node, x: x.view(DTYPES[node.compute_dtype]),
    "round": lambda node, x: x.to(getattr(torch, node.attr)).to(x.dtype),
}


def _to_axes(tensor: torch.Tensor, spec: TensorSpec, sizes: Sequence[int]) -> torch.Tensor:
    """Reshape a tensor to one dimension for each of the program's axes, of size 1 for those that it lacks."""
    axes = [axis for dim in spec.dims for axis in dim]
    ordered = tensor.reshape([sizes[axis] for axis in axes]).permute(
        sorted(range(len(axes)), key=axes.__getitem__)
    )
    return ordered.reshape([size if axis in axes else 1 for axis, size in enumerate(sizes)])


def _from_axes(value: torch.Tensor, spec: TensorSpec, sizes: Sequence[int]) -> torch.Tensor:
    """Undo `_to_axes`, into a new tensor with the spec's shape, dtype and memory order."""
    axes = [axis for dim in spec.order for axis in spec.dims[dim]]
    value = value.expand([size if axis in axes else 1 for axis, size in enumerate(sizes)])
    value = value.reshape([sizes[axis] for axis in sorted(axes)]).permute(
        [sorted(axes).index(a) for a in axes]
    )
    shape = spec.shape(sizes)
    dense = value.to(getattr(torch, spec.dtype)).reshape([shape[dim] for dim in spec.order])
    dense = dense.clone(memory_format=torch.contiguous_format)
    return dense.permute([spec.order.index(dim) for dim in range(len(shape))])


def _reduce(node: Node, x: torch.Tensor, sizes: Sequence[int]) -> torch.Tensor:
    """Apply a reduction or a total to x, keeping the reduced dimensions. Sums are taken in float64."""
    x = x.expand([size if axis in node.attr else x.shape[axis] for axis, size in enumerate(sizes)])
    if node.op in ("max", "peak") and x.numel():
        return x.amax(sorted(node.attr), keepdim=True)
    x = x.double()
    if node.op == "squares":
        x = x * x
    return x.sum(sorted(node.attr), keepdim=True).to(DTYPES[node.compute_dtype])


def _scan(node: Node, x: torch.Tensor, sizes: Sequence[int]) -> torch.Tensor:
    """Take the cumulative sum of x in float64, from the start of the node's axis or from its end."""
    [along] = node.attr
    x = x.expand([size if axis == along else x.shape[axis] for axis, size in enumerate(sizes)]).double()
    sums = x.cumsum(along) if node.op == "scan" else x.flip(along).cumsum(along).flip(along)
    return sums.to(DTYPES[node.compute_dtype])


def _middle(x: torch.Tensor, axes: Iterable[int], sizes: Sequence[int]) -> torch.Tensor:
    """Take the middle element along each of these axes, or 0 along an empty one."""
    for axis in axes:
        x = x.narrow(axis, x.shape[axis] // 2, 1) if sizes[axis] else x.sum(axis, keepdim=True)
    return x


def run(
    program: Program, sizes: Sequence[int], numbers: Sequence[float], inputs: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """Evaluate a program node by node with torch operators, and return its outputs."""
    results = lower(program)
    values: dict[Node, torch.Tensor] = {}
    for node in walk(results):
        args = [values[arg] for arg in node.args]
        if node.op in ("input", "sample"):
            spec, value = program.inputs[node.attr], inputs[node.attr]
            if spec.index_map:
                value = index_maps.apply(spec.index_map, value, spec.shape(sizes), numbers, inputs)
            value = _to_axes(value, spec, sizes).to(DTYPES[node.compute_dtype])
            if node.op == "sample":
                value = _middle(value, program.row, sizes)
        elif node.op in ("const", "scalar", "size"):
            number = numbers[node.attr] if node.op == "scalar" else node.attr
            number = math.prod(sizes[axis] for axis in number) if node.op == "size" else number
            value = torch.full(
                [1] * len(sizes), number, dtype=DTYPES[node.compute_dtype], device=inputs[0].device
            )
        elif node.op in (*REDUCTIONS, "total"):
            value = _reduce(node, args[0], sizes)
        elif node.op == "mirror":
            value = args[0].flip(sorted(node.attr))
        elif node.op in SCANS:
            value = _scan(node, args[0], sizes)
        else:
            value = TABLE[node.op](node, *args)
        values[node] = value
    return [
        _from_axes(values[node], spec, sizes) for node, spec in zip(results, program.outputs, strict=True)
    ]
