"""Describe a region as jobs of the CPU back end, with sizes that may still be symbolic.

A job is a compiled kernel together with its plan for one set of sizes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from opcost.backends.cpu import products
from opcost.backends.cpu.job import Job
from opcost.backends.cpu.launch import kernel_job
from opcost.backends.cpu.products import (
    AttentionShape,
    BoundEpilogue,
    ConvolutionShape,
    Epilogue,
    StridedOperand,
)
from opcost.compiler.graph import cast
from opcost.compiler.program import COMPUTE_DTYPES, Program, dense_spec
from opcost.graph.epilogues import epilogue_strides
from opcost.graph.nodes import arguments_of, aten_name, spec_of
from opcost.graph.regions import FusionGroup, Region, factors_of
from opcost.lowering.sizes import Size, Symbolic, hint, product
from opcost.lowering.strides import merged_stride
from opcost.lowering.values import dtype_name


class JobCall(NamedTuple):
    """A job that is yet to be planned. `planner(*arguments)` makes it, once the sizes are known."""

    planner: Callable[..., Job]
    arguments: tuple[Any, ...]
    operands: Sequence[Node]
    """The tensors that the job reads and then those that it writes."""
    shift: Size = 0
    """An offset in elements into the last operand, by which the parts of a `cat` find their places."""


def _strides(node: Node) -> tuple[Any, ...]:
    return spec_of(node).strides


def _operand(node: Node, strides: Sequence[Any] | None = None) -> StridedOperand:
    """Describe a tensor to a product kernel, with its own strides unless others are given."""
    return StridedOperand(
        dtype_name(spec_of(node).dtype), tuple(_strides(node) if strides is None else strides)
    )


def _padded(values: Sequence[Any], rank: int, filler: Any, at: int = 0) -> tuple[Any, ...]:
    """Lengthen sizes or strides to `rank` items, by inserting `filler` at position `at`."""
    return (*values[:at], *[filler] * (rank - len(values)), *values[at:])


def _kernel(region: Region) -> list[JobCall]:
    """Describe a generated kernel as a job."""
    [group] = region.groups
    found, strides = group.translation, tuple(map(_strides, group.inputs))
    arguments = found.program, found.sizes, found.numbers, strides
    return [JobCall(kernel_job, arguments, [*group.inputs, *group.outputs])]


def _bound_epilogue(group: FusionGroup, rank: int, at: int) -> BoundEpilogue:
    """Describe a group's epilogue, with its strides padded as `_padded` does."""
    found: Any = group.translation
    strides = tuple(_padded(steps, rank, 0, at) for steps in epilogue_strides(group) or ())
    return BoundEpilogue(Epilogue(found.program, len(group.products)), found.numbers, strides)


def _weights(group: FusionGroup) -> list[Node]:
    """Return the weights that a group's products read: the packed copies, if there are any."""
    return group.packed or [factors_of(call)[1] for call in group.products]


def _product(region: Region) -> list[JobCall]:
    """Describe the products on one input, with their epilogues, as one batched matrix product."""
    x = factors_of(region.groups[0].products[0])[0]
    groups, operands = [], [x]
    for group in region.groups:
        weights = [factors_of(call)[1] for call in group.products]
        matrices = tuple(_operand(weight, _padded(_strides(weight), 3, 0)) for weight in weights)
        columns: Any = spec_of(weights[0]).shape[-1]
        groups.append(
            products.WeightGroup(columns, matrices, bool(group.packed), _bound_epilogue(group, 3, 0))
        )
        operands += [*_weights(group), *group.inputs, *group.outputs]
    arguments = *_padded(spec_of(x).shape, 3, 1), _operand(x, _padded(_strides(x), 3, 0)), tuple(groups)
    return [JobCall(products.matmul_job, arguments, operands)]


def _convolution_shape(
    x: Node, channels: Any, groups: int, kernel: Sequence[Any], given: dict[str, Any]
) -> ConvolutionShape:
    """Describe a convolution or a pool as two-dimensional. `given` has the call's arguments."""
    batch, in_channels, *size = spec_of(x).shape

    def pair(values: Sequence[Any], filler: int) -> Any:
        return _padded(list(values) * (len(size) // len(values)), 2, filler)

    window = pair(kernel, 1), pair(given["stride"] or kernel, 1), pair(given["padding"], 0)
    sizes: Any = batch, in_channels, channels, groups, pair(size, 1)
    return ConvolutionShape(*sizes, *window, pair(given.get("dilation", [1]), 1))  # type: ignore[call-arg]


def _convolution(region: Region) -> list[JobCall]:
    [group] = region.groups
    given, (x, weight) = arguments_of(group.products[0]), factors_of(group.products[0])
    channels, _, *kernel = spec_of(weight).shape
    matrices = (_operand(node, _padded(_strides(node), 4, 0, 2)) for node in (x, weight))
    shape = _convolution_shape(x, channels, given["groups"], kernel, given)
    arguments = shape, *matrices, bool(group.packed), _bound_epilogue(group, 4, 2)
    return [
        JobCall(products.convolution_job, arguments, [x, *_weights(group), *group.inputs, *group.outputs])
    ]


def _pooling(region: Region) -> list[JobCall]:
    given, [out] = arguments_of(region.nodes[0]), region.outputs
    x, channels = given["self"], spec_of(out).shape[1]
    kind = "avg" if aten_name(region.nodes[0]) == "avg_pool2d" else "max"
    shape = _convolution_shape(x, channels, channels, given["kernel_size"], given)  # type: ignore[arg-type]
    arguments = kind, shape, spec_of(out).shape[2:], given.get("count_include_pad", True)
    return [JobCall(products.pool_job, (*arguments, _operand(x), _operand(out)), [x, out])]


def _attention(region: Region) -> list[JobCall]:
    """Describe an attention call as a job. The default scale is symbolic if the head size is."""
    given, [out] = arguments_of(region.nodes[0]), region.outputs
    q, k, v, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
    (batch, heads, queries, width), (_, kv_heads, keys, value_width) = spec_of(q).shape, spec_of(v).shape
    scale = given["scale"]
    if scale is None:
        scale = 1 / math.sqrt(hint(width))
        scale = Symbolic.of(f"1 / math.sqrt({width})", scale) if isinstance(width, Symbolic) else scale
    sizes: Any = batch, heads, kv_heads, queries, keys, width, value_width, scale, given["is_causal"]
    matrices = [_operand(node, _broadcast_strides(node)) for node in (q, k, v, out)]
    masking = None if mask is None else _operand(mask, _broadcast_strides(mask))
    operands = [q, k, v, *[mask] * (mask is not None), out]
    return [JobCall(products.attention_job, (AttentionShape(*sizes), *matrices, masking), operands)]


def _broadcast_strides(node: Node) -> tuple[Any, ...]:
    """Return a tensor's strides in four dimensions, with 0 wherever it is broadcast."""
    steps = [0 if size == 1 else step for size, step in zip(spec_of(node).shape, _strides(node), strict=True)]
    return _padded(steps, 4, 0)


def _lookup(region: Region) -> list[JobCall]:
    """Describe an `embedding` as a job that copies one row for each index."""
    given, [out] = arguments_of(region.nodes[0]), region.outputs
    table, indices = given["weight"], given["indices"]
    rows, width = spec_of(table).shape
    matrices = (
        _operand(table),
        _operand(indices, [merged_stride(*spec_of(indices)[:2])]),
        _operand(out, (width, 1)),
    )
    arguments = product(spec_of(indices).shape), rows, width, *matrices
    return [JobCall(products.lookup_job, arguments, [table, indices, out])]


def _concatenation(region: Region) -> list[JobCall]:
    """Describe a `cat` as one copying job for each part."""
    given, [out] = arguments_of(region.nodes[0]), region.outputs
    axes, calls = range(len(_strides(out))), []
    target = dense_spec(dtype_name(spec_of(out).dtype), axes)
    start: Size = 0
    for part in given["tensors"]:
        slot = dense_spec(dtype_name(spec_of(part).dtype), axes)
        program = Program((slot,), (target,), (cast(slot.leaf(0), COMPUTE_DTYPES[target.dtype]),))
        arguments = program, spec_of(part).shape, (), (_strides(part), _strides(out))
        calls.append(JobCall(kernel_job, arguments, [part, out], start * _strides(out)[given["dim"]]))
        start = start + spec_of(part).shape[given["dim"]]
    return calls


_BY_KIND: dict[str, Callable[[Region], list[JobCall]]] = {
    "kernel": _kernel,
    "product": _product,
    "convolution": _convolution,
    "pooling": _pooling,
    "attention": _attention,
    "lookup": _lookup,
    "concatenation": _concatenation,
}


def jobs_of(region: Region) -> list[JobCall]:
    """Return the jobs that run a region, in order."""
    return _BY_KIND[region.kind](region)
