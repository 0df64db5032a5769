"""The tensors and numbers that a kernel takes, and the loads that read a program's inputs from them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from typing import Literal, NamedTuple

from opcost.compiler.graph import NO_AXES, Axes, Node, cast, scalar, where
from opcost.compiler.indexing import DimMap, Piece
from opcost.compiler.program import Program, TensorSpec

ROW: Axes = frozenset([0])
"""In a schedule, the axes of every node that varies along the row. The others have none."""
POSITION = "position"
"""The dtype of an operand with no memory, whose address counts positions from the start of a piece.

Its load takes the length of that piece, and says whether the position lies inside it.
"""


class KernelOperand(NamedTuple):
    """A tensor as a kernel sees it."""

    role: Literal["load", "sample", "store", "total", "scan", "stash"]
    dtype: str
    varies: bool
    """Whether its address changes along the row."""
    shifted: bool = False
    """Whether the kernel may start elsewhere than at its first element."""


class CallValues(NamedTuple):
    """What one call of a program fixes besides its tensors' values."""

    sizes: Sequence[int]
    """The size of each axis."""
    numbers: Sequence[float]
    strides: Sequence[Sequence[int]]
    """The strides of each input. Those of the outputs may follow, and are dense if they don't."""

    def piece(self, slot: TensorSpec, along: DimMap, number: int) -> Piece:
        return along.pieces(self.numbers, slot.shape(self.sizes)[along.dim])[number]


Scalar = Callable[[CallValues], float]
Choice = tuple[tuple[DimMap, int], ...]
"""One piece, by its number, along each of some mapped dimensions."""


class Placement(NamedTuple):
    """Which of a program's tensors an operand is, and how the kernel steps through it."""

    position: int
    """Among the program's inputs followed by its outputs."""
    choice: Choice = ()
    mirrored: Axes = NO_AXES


class OperandCollector:
    """Collects a kernel's operands and scalars while its schedule is built."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.operands: list[KernelOperand] = []
        self.placements: list[Placement] = []
        self.scalars: list[Scalar] = []

    def add(self, operand: KernelOperand, placement: Placement) -> int:
        """Add an operand, and give its index. To sum from the end of a row, all operands are mirrored."""
        if any(node.op == "reverse_scan" for node in self._program.results):
            placement = placement._replace(mirrored=placement.mirrored ^ self._program.row)
        shifted = operand.role == "sample" or bool(placement.choice or placement.mirrored)
        self.operands.append(operand._replace(shifted=shifted))
        self.placements.append(placement)
        return len(self.operands) - 1

    def scalar(self, value: Scalar) -> Node:
        self.scalars.append(value)
        return scalar(len(self.scalars) - 1)

    def number(self, position: int) -> Node:
        return self.scalar(lambda call: call.numbers[position])

    def size(self, axes: Axes) -> Node:
        return self.scalar(lambda call: math.prod(call.sizes[axis] for axis in axes))

    def read(self, position: int, role: Literal["load", "sample"], mirrored: Axes) -> Node:
        """The value of an input. A masked load takes its mask, and a gather also its offset in elements."""
        slot = self._program.inputs[position]
        compute_dtype, index_map = slot.leaf(position).compute_dtype, slot.index_map

        def load(dtype: str, axes: Axes, choice: Choice, *args: Node) -> Node:
            varies = role == "load" and bool(axes & self._program.row)
            number = self.add(KernelOperand(role, dtype, varies), Placement(position, choice, mirrored))
            return Node(
                "load",
                args,
                "bool" if dtype == POSITION else compute_dtype,
                number,
                ROW if varies else NO_AXES,
            )

        def inside(along: DimMap, number: int) -> Node:
            length = self.scalar(lambda call: (piece := call.piece(slot, along, number)).end - piece.begin)
            return load(POSITION, frozenset(slot.dims[along.dim]), ((along, number),), length)

        if index_map is None:
            return load(slot.dtype, slot.axes, ())
        if index_map.indices is not None:
            [along], index = index_map.dims, self.read(index_map.indices, role, mirrored)
            offset = index * self.scalar(lambda call: call.strides[position][along.dim])
            return load(
                slot.dtype,
                slot.axes,
                ((along, 0),),
                (index >= 0) & (index < self.number(along.length)),
                offset,
            )
        pieces = [[(along, number) for number in range(along.piece_count)] for along in index_map.dims]
        masks = {piece: inside(*piece) for options in pieces for piece in options if piece[0].is_masked}
        value = None if index_map.fill is None else cast(self.number(index_map.fill), compute_dtype)
        for choice in product(*pieces):
            conditions = [masks[piece] for piece in choice if piece in masks]
            mask = [reduce(operator.and_, conditions)] if conditions else []
            loaded = load(slot.dtype, slot.axes, choice, *mask)
            if index_map.adds:
                loaded = where(mask[0], loaded, 0) if mask else loaded
                value = loaded if value is None else value + loaded
            else:
                value = loaded if value is None else where(mask[0], loaded, value)
        assert value is not None
        return value
