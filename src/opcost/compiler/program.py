"""A program: expressions, with the tensors that they read and write. It holds no sizes."""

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

# The kind that each dtype is computed in. Integers are exact up to 2^53.
COMPUTE_DTYPES: dict[str, ComputeDtype] = {
    "float32": "f32",
    "bfloat16": "f32",
    "float16": "f32",
    "float64": "f64",
    "bool": "bool",
    **dict.fromkeys(("uint8", "int8", "int16", "int32", "int64"), "f64"),
}
TEXT_FORMAT = 1
Dims = tuple[tuple[int, ...], ...]


class TensorSpec(NamedTuple):
    """How a tensor lies in the iteration space."""

    dtype: str
    dims: Dims
    """The axes that make up each dimension, the slowest first. A dimension of size 1 may have none."""
    order: tuple[int, ...]
    """The dimensions as a new tensor would have them in memory, the slowest first."""
    index_map: IndexMap | None = None
    """For an input that is padded, rolled or the like as it is read. The dimensions are then the result's."""

    @property
    def axes(self) -> Axes:
        return frozenset(axis for dim in self.dims for axis in dim)

    def leaf(self, index: int) -> Node:
        return tensor(index, COMPUTE_DTYPES[self.dtype], self.axes)

    def shape(self, sizes: Sequence[int]) -> tuple[int, ...]:
        return tuple(math.prod(sizes[axis] for axis in dim) for dim in self.dims)

    def source_shape(self, sizes: Sequence[int], numbers: Sequence[float]) -> tuple[int, ...]:
        """The shape of the tensor that a call passes."""
        return (
            self.index_map.source_shape(self.shape(sizes), numbers) if self.index_map else self.shape(sizes)
        )

    def renumbered(self, positions: Mapping[int, int]) -> TensorSpec:
        """This input in a program whose inputs have moved to new positions."""
        if self.index_map is None or self.index_map.indices is None:
            return self
        return self._replace(index_map=self.index_map._replace(indices=positions[self.index_map.indices]))

    def strides(self, sizes: Sequence[int]) -> tuple[int, ...]:
        """Those of a new, dense tensor."""
        shape, strides, step = self.shape(sizes), [0] * len(self.dims), 1
        for dim in reversed(self.order):
            strides[dim] = step
            step = step * shape[dim]
        return tuple(strides)

    def axis_strides(self, sizes: Sequence[int], strides: Sequence[int]) -> dict[int, int]:
        """The step along each axis, given that along each dimension."""
        steps = {}
        for dim, step in zip(self.dims, strides, strict=True):
            for axis in reversed(dim):
                steps[axis] = step
                step *= sizes[axis]
        return steps


def dense_spec(dtype: str, axes: Sequence[int]) -> TensorSpec:
    """A contiguous tensor with one dimension for each axis."""
    return TensorSpec(dtype, tuple((axis,) for axis in axes), tuple(range(len(axes))))


@dataclass(frozen=True)
class Program:
    """`results[i]` is written to `outputs[i]`.

    Every reduction runs over the axes of `row`, except a `total`: a sum over any axes, which can
    only be a result. Gradients of broadcast operands are totals.
    """

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    results: tuple[Node, ...]
    row: Axes = NO_AXES

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Planning a new size looks it up several times."""
        return hash((self.inputs, self.outputs, self.results, self.row))

    @cached_property
    def axes(self) -> Axes:
        return self.row.union(*(slot.axes for slot in self.inputs + self.outputs))

    @cached_property
    def reads_elsewhere(self) -> bool:
        """Whether it reads an input at other positions than those that it writes."""
        return any(slot.index_map for slot in self.inputs) or any(
            n.op == "mirror" for n in walk(self.results)
        )

    def batched(self, axis: int, inputs: Sequence[bool]) -> Program:
        """The program over one more axis, which leads every output and the marked inputs."""

        def widen(slot: TensorSpec) -> TensorSpec:
            return slot._replace(dims=((axis,), *slot.dims), order=(0, *(dim + 1 for dim in slot.order)))

        def relabel(node: Node) -> Node:
            return slots[node.attr].leaf(node.attr) if node.op == "input" else node

        slots = tuple(widen(slot) if flag else slot for slot, flag in zip(self.inputs, inputs, strict=True))
        return Program(slots, tuple(map(widen, self.outputs)), rewrite(self.results, relabel), self.row)

    @cached_property
    def text(self) -> str:
        """The program as JSON, which is how traced and exported graphs carry it."""
        numbers = {node: number for number, node in enumerate(walk(self.results))}
        nodes = [[n.op, [numbers[arg] for arg in n.args], n.compute_dtype, _plain(n.attr)] for n in numbers]
        results = [numbers[node] for node in self.results]
        slots = (
            [slot if slot.index_map else slot[:3] for slot in side] for side in (self.inputs, self.outputs)
        )
        record = [TEXT_FORMAT, *slots, nodes, results, sorted(self.row)]
        return json.dumps(record, separators=(",", ":"))

    def __str__(self) -> str:
        def describe(slot: TensorSpec) -> str:
            dims = ", ".join("*".join(f"a{axis}" for axis in dim) or "1" for dim in slot.dims)
            maps = (
                (f", {m.mapping} along dimension {m.dim}" for m in slot.index_map.dims)
                if slot.index_map
                else ()
            )
            return f"{slot.dtype}[{dims}]{''.join(maps)}"

        lines = [f"in{index}: {describe(slot)}" for index, slot in enumerate(self.inputs)]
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
        for index, (slot, node) in enumerate(zip(self.outputs, self.results, strict=True)):
            lines.append(f"out{index}: {describe(slot)} = {names[node]}")
        return "\n".join(lines)


def _plain(attr: Any) -> Any:
    return sorted(attr) if isinstance(attr, frozenset) else getattr(attr, "name", attr)


def _parsed_slot(dtype: str, dims: Any, order: Any, index_map: Any = None) -> TensorSpec:
    parsed = index_map and IndexMap(tuple(DimMap(*along) for along in index_map[0]), *index_map[1:])
    return TensorSpec(dtype, tuple(map(tuple, dims)), tuple(order), parsed)


@lru_cache(maxsize=1024)
def parse(text: str) -> Program:
    """The inverse of `Program.text`."""
    version, *record = json.loads(text)
    if version != TEXT_FORMAT:
        raise OpcostError("this graph holds a kernel from a newer opcost: upgrade opcost to run it")
    inputs, outputs = (tuple(_parsed_slot(*slot) for slot in slots) for slots in record[:2])
    nodes: list[Node] = []
    for op, args, compute_dtype, attr in record[2]:
        if op == "input":
            nodes.append(inputs[attr].leaf(attr))
        else:
            attr = FUNCTIONS[attr] if op == "call" else frozenset(attr) if isinstance(attr, list) else attr
            nodes.append(Node(op, tuple(nodes[arg] for arg in args), compute_dtype, attr))
    return Program(inputs, outputs, tuple(nodes[number] for number in record[3]), frozenset(record[4]))
