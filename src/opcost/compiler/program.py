"""This module defines `Program`, the form in which kernels are differentiated, compiled and serialised."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from opcost.compiler.function import FUNCTIONS
from opcost.compiler.graph import NO_AXES, Axes, ComputeDtype, Node, rewrite, tensor, walk
from opcost.compiler.indexing import DimMap, IndexMap
from opcost.errors import OpcostError

COMPUTE_DTYPES: dict[str, ComputeDtype] = {
    "float32": "f32",
    "bfloat16": "f32",
    "float16": "f32",
    "float64": "f64",
    "bool": "bool",
    **dict.fromkeys(("uint8", "int8", "int16", "int32", "int64"), "f64"),
}
"""This table gives the compute dtype of each torch dtype. Integers are exact up to 2^53."""
FLOAT_DTYPES = {"f32": "float32", "f64": "float64"}
"""This table gives the torch dtype that stores each floating-point compute dtype without rounding."""
TEXT_FORMAT = 1
Dims = tuple[tuple[int, ...], ...]


class TensorSpec(NamedTuple):
    """A tensor spec gives an input's or output's dtype, and maps its dimensions to the program's axes."""

    dtype: str
    dims: Dims
    """`dims` lists the axes that make up each dimension, slowest first. A dimension of size 1 may have none.
    """
    order: tuple[int, ...]
    """`order` lists the dimensions in the memory order of a newly allocated tensor, slowest first."""
    index_map: IndexMap | None = None
    """`index_map` is set if an input is padded or the like as it is read. `dims` then describes the result.
    """

    @property
    def axes(self) -> Axes:
        return frozenset(axis for dim in self.dims for axis in dim)

    def leaf(self, index: int) -> Node:
        """Return the node that reads this tensor as input number `index`."""
        return tensor(index, COMPUTE_DTYPES[self.dtype], self.axes)

    def shape(self, sizes: Sequence[int]) -> tuple[int, ...]:
        """Return the tensor's shape as the program sees it, given the size of each axis."""
        return tuple(math.prod(sizes[axis] for axis in dim) for dim in self.dims)

    def source_shape(self, sizes: Sequence[int], numbers: Sequence[float]) -> tuple[int, ...]:
        """Return the shape of the tensor that a call passes, before any index map is applied."""
        return (
            self.index_map.source_shape(self.shape(sizes), numbers) if self.index_map else self.shape(sizes)
        )

    def renumbered(self, positions: Mapping[int, int]) -> TensorSpec:
        """Return this spec with its reference to a gather's indices updated, after the inputs have moved."""
        if self.index_map is None or self.index_map.indices is None:
            return self
        return self._replace(index_map=self.index_map._replace(indices=positions[self.index_map.indices]))

    def strides(self, sizes: Sequence[int]) -> tuple[int, ...]:
        """Return the strides of a newly allocated, dense tensor with this spec."""
        shape = self.shape(sizes)
        strides = [0] * len(self.dims)
        step = 1
        for dim in reversed(self.order):
            strides[dim] = step
            step = step * shape[dim]
        return tuple(strides)

    def axis_strides(self, sizes: Sequence[int], strides: Sequence[int]) -> dict[int, int]:
        """Convert a tensor's stride along each of its dimensions to its stride along each axis."""
        steps = {}
        for dim, step in zip(self.dims, strides, strict=True):
            for axis in reversed(dim):
                steps[axis] = step
                step *= sizes[axis]
        return steps


def dense_spec(dtype: str, axes: Sequence[int]) -> TensorSpec:
    """Return the spec of a contiguous tensor with one dimension for each axis."""
    return TensorSpec(dtype, tuple((axis,) for axis in axes), tuple(range(len(axes))))


@dataclass(frozen=True)
class Program:
    """A program is what one kernel computes: the expression `results[i]` is written to `outputs[i]`.

    A program has axes and dtypes but no sizes. Every reduction runs over the axes in `row`, and "a row" means
    the elements that one such reduction covers. The exception is a `total`: a sum over any axes, which can
    only be a result. The gradient of a broadcast operand, such as a bias, is a total.
    """

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    results: tuple[Node, ...]
    row: Axes = NO_AXES
    unsaved: frozenset[int] = frozenset()
    """`unsaved` holds the positions, among inputs and then outputs, of tensors that backward mustn't read."""

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Compute the hash once, since planning a call looks the program up in several caches."""
        return hash((self.inputs, self.outputs, self.results, self.row, self.unsaved))

    @cached_property
    def axes(self) -> Axes:
        return self.row.union(*(spec.axes for spec in self.inputs + self.outputs))

    @cached_property
    def reads_elsewhere(self) -> bool:
        """Return whether the program reads an input at other positions than those that it writes."""
        is_mapped = any(spec.index_map for spec in self.inputs)
        return is_mapped or any(node.op == "mirror" for node in walk(self.results))

    def batched(self, axis: int, inputs: Sequence[bool]) -> Program:
        """Return the program for `vmap`: `axis` becomes dimension 0 of the outputs and the flagged inputs."""

        def widen(spec: TensorSpec) -> TensorSpec:
            return spec._replace(dims=((axis,), *spec.dims), order=(0, *(dim + 1 for dim in spec.order)))

        def relabel(node: Node) -> Node:
            return specs[node.attr].leaf(node.attr) if node.op == "input" else node

        specs = tuple(widen(spec) if flag else spec for spec, flag in zip(self.inputs, inputs, strict=True))
        outputs, results = tuple(map(widen, self.outputs)), rewrite(self.results, relabel)
        return Program(specs, outputs, results, self.row, self.unsaved)

    @cached_property
    def text(self) -> str:
        """Serialise the program as JSON, which is how traced and exported graphs carry it."""
        numbers = {node: number for number, node in enumerate(walk(self.results))}
        nodes = [
            [n.op, [numbers[arg] for arg in n.args], n.compute_dtype, _json_attr(n.attr)] for n in numbers
        ]
        results = [numbers[node] for node in self.results]
        inputs, outputs = list(map(_json_spec, self.inputs)), list(map(_json_spec, self.outputs))
        record = [TEXT_FORMAT, inputs, outputs, nodes, results, sorted(self.row), *sorted(self.unsaved)]
        return json.dumps(record, separators=(",", ":"))

    def __str__(self) -> str:
        """List the inputs, operations and outputs, one to a line."""

        def describe(spec: TensorSpec) -> str:
            dims = ", ".join("*".join(f"a{axis}" for axis in dim) or "1" for dim in spec.dims)
            text = f"{spec.dtype}[{dims}]"
            if spec.index_map:
                text += "".join(
                    f", {along.mode} along dimension {along.dim}" for along in spec.index_map.dims
                )
            return text

        lines = [f"in{index}: {describe(spec)}" for index, spec in enumerate(self.inputs)]
        names: dict[Node, str] = {}
        for node in walk(self.results):
            if node.op in ("input", "scalar", "const"):
                names[node] = {"input": "in", "scalar": "number", "const": ""}[node.op] + repr(node.attr)
                continue
            names[node] = f"v{len(lines) - len(self.inputs)}"
            operands = [names[arg] for arg in node.args]
            if isinstance(node.attr, frozenset):
                operands.append("over " + " ".join(f"a{axis}" for axis in sorted(node.attr)))
            elif node.op == "round":
                operands.append(node.attr)
            name = node.attr.name if node.op == "call" else node.op
            lines.append(f"{names[node]}: {node.compute_dtype} = {name}({', '.join(operands)})")
        for index, (spec, node) in enumerate(zip(self.outputs, self.results, strict=True)):
            lines.append(f"out{index}: {describe(spec)} = {names[node]}")
        return "\n".join(lines)


def _json_spec(spec: TensorSpec) -> tuple[object, ...]:
    """Return a spec's fields for JSON, without an index map that is None."""
    return spec if spec.index_map else spec[:3]


def _json_attr(attr: object) -> object:
    """Convert a node's `attr` for JSON: axes become a sorted list, and a function becomes its name."""
    return sorted(attr) if isinstance(attr, frozenset) else getattr(attr, "name", attr)


def _parsed_spec(
    dtype: str, dims: list[list[int]], order: list[int], index_map: list[Any] | None = None
) -> TensorSpec:
    """Rebuild a tensor spec from its fields as JSON holds them."""
    parsed = None
    if index_map:
        dim_maps, fill, indices = index_map
        parsed = IndexMap(tuple(DimMap(*along) for along in dim_maps), fill, indices)
    return TensorSpec(dtype, tuple(map(tuple, dims)), tuple(order), parsed)


@lru_cache(maxsize=1024)
def parse(text: str) -> Program:
    """Rebuild a program from the JSON that `Program.text` wrote."""
    version, *record = json.loads(text)
    if version != TEXT_FORMAT:
        raise OpcostError("this graph holds a kernel from a newer opcost: upgrade opcost to run it")
    input_specs, output_specs, steps, result_numbers, row, *unsaved = record
    inputs = tuple(_parsed_spec(*spec) for spec in input_specs)
    outputs = tuple(_parsed_spec(*spec) for spec in output_specs)
    nodes: list[Node] = []
    for op, args, compute_dtype, attr in steps:
        if op == "input":
            nodes.append(inputs[attr].leaf(attr))
            continue
        if op == "call":
            attr = FUNCTIONS[attr]
        elif isinstance(attr, list):
            attr = frozenset(attr)
        nodes.append(Node(op, tuple(nodes[arg] for arg in args), compute_dtype, attr))
    results = tuple(nodes[number] for number in result_numbers)
    return Program(inputs, outputs, results, frozenset(row), frozenset(unsaved))
