"""This module turns a program's inputs into the operands, scalars and loads of a kernel.

A kernel operand is one pointer with its strides. A tensor may need several: a padded input has one for each
piece (see indexing.py).
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from typing import Literal, NamedTuple

from opcost.compiler.graph import NO_AXES, Axes, ComputeDtype, Node, cast, scalar, where
from opcost.compiler.indexing import DimMap, Piece
from opcost.compiler.program import Program, TensorSpec

ROW: Axes = frozenset([0])
"""In a schedule, a node's `axes` are `ROW` if it varies along the row, and are empty otherwise."""
POSITION = "position"
"""`POSITION` is the dtype of an operand with no memory, whose address counts positions from a piece's start.

A load from such an operand takes the piece's length, and gives whether the position lies inside the piece.
"""


class KernelOperand(NamedTuple):
    """A kernel operand describes one pointer that a kernel steps through. Its role is one of:

    - "load" or "store": an input or an output, element by element;
    - "sample": an input, of which one element of each row is read;
    - "total": an output that values are added into, such as the gradient of a bias;
    - "scan": an output that receives cumulative sums along the row;
    - "stash": scratch memory, where one pass saves a costly value for a later pass.
    """

    role: Literal["load", "sample", "store", "total", "scan", "stash"]
    dtype: str
    varies: bool
    """`varies` says whether the address changes along the row."""
    shifted: bool = False
    """`shifted` says whether the kernel may start elsewhere than at the tensor's first element."""


class CallValues(NamedTuple):
    """Call values are the sizes, Python numbers and strides of one call of a program."""

    sizes: Sequence[int]
    """`sizes` gives the size of each axis."""
    numbers: Sequence[float]
    strides: Sequence[Sequence[int]]
    """`strides` has each input's strides. The outputs' strides may follow, and are dense if they don't."""

    def piece(self, spec: TensorSpec, along: DimMap, number: int) -> Piece:
        """Return the piece with this number along one mapped dimension of an input."""
        return along.pieces(self.numbers, spec.shape(self.sizes)[along.dim])[number]


ScalarGetter = Callable[[CallValues], float]
"""A scalar getter computes one of a kernel's scalar arguments for a call."""
PieceChoice = tuple[tuple[DimMap, int], ...]
"""A piece choice picks one piece, by its number, along each of some mapped dimensions."""


class Placement(NamedTuple):
    """A placement says which tensor a kernel operand points into, at which pieces, and with which flips."""

    position: int
    """`position` indexes the program's inputs followed by its outputs."""
    choice: PieceChoice = ()
    mirrored: Axes = NO_AXES


class OperandCollector:
    """The collector gathers a kernel's operands and scalars while its schedule is built."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.operands: list[KernelOperand] = []
        self.placements: list[Placement] = []
        self.scalars: list[ScalarGetter] = []

    def add(self, operand: KernelOperand, placement: Placement) -> int:
        """Add an operand and return its index. A reverse scan flips all operands, to run as a forward one."""
        if any(node.op == "reverse_scan" for node in self._program.results):
            placement = placement._replace(mirrored=placement.mirrored ^ self._program.row)
        shifted = operand.role == "sample" or bool(placement.choice or placement.mirrored)
        self.operands.append(operand._replace(shifted=shifted))
        self.placements.append(placement)
        return len(self.operands) - 1

    def scalar(self, value: ScalarGetter) -> Node:
        """Add a scalar argument that `value` computes for each call, and return its leaf."""
        self.scalars.append(value)
        return scalar(len(self.scalars) - 1)

    def number(self, position: int) -> Node:
        """Add a scalar argument that holds the call's Python number at `position`."""
        return self.scalar(lambda call: call.numbers[position])

    def size(self, axes: Axes) -> Node:
        """Add a scalar argument that holds the product of these axes' sizes."""
        return self.scalar(lambda call: math.prod(call.sizes[axis] for axis in axes))

    def read(self, leaf: Node, role: Literal["load", "sample"], mirrored: Axes) -> Node:
        """Add the operands that read one input, and return the expression for its value.

        An input with an index map becomes one load for each choice of pieces, selected or added up. A masked
        load has its mask as its first argument, and a gather has its offset in elements as its second.
        """
        position, specs = leaf.attr, self._program.inputs
        spec, compute_dtype = specs[position], leaf.compute_dtype
        index_map = spec.index_map

        def load(dtype: str, axes: Axes, choice: PieceChoice, *args: Node) -> Node:
            varies = role == "load" and bool(axes & self._program.row)
            number = self.add(KernelOperand(role, dtype, varies), Placement(position, choice, mirrored))
            loaded: ComputeDtype = "bool" if dtype == POSITION else compute_dtype
            return Node("load", args, loaded, number, ROW if varies else NO_AXES)

        def inside(along: DimMap, number: int) -> Node:
            """Return the mask that is true at the positions that a piece covers."""
            length = self.scalar(lambda call: call.piece(spec, along, number).length)
            return load(POSITION, frozenset(spec.dims[along.dim]), ((along, number),), length)

        if index_map is None:
            return load(spec.dtype, spec.axes, ())
        if index_map.indices is not None:
            [along] = index_map.dims
            index = self.read(specs[index_map.indices].leaf(index_map.indices), role, mirrored)
            offset = index * self.scalar(lambda call: call.strides[position][along.dim])
            in_range = (index >= 0) & (index < self.number(along.length))
            return load(spec.dtype, spec.axes, ((along, 0),), in_range, offset)
        pieces = [[(along, number) for number in range(along.piece_count)] for along in index_map.dims]
        masks = {piece: inside(*piece) for options in pieces for piece in options if piece[0].is_masked}
        value = None if index_map.fill is None else cast(self.number(index_map.fill), compute_dtype)
        for choice in product(*pieces):
            conditions = [masks[piece] for piece in choice if piece in masks]
            mask = [reduce(operator.and_, conditions)] if conditions else []
            loaded = load(spec.dtype, spec.axes, choice, *mask)
            if index_map.adds:
                if mask:
                    loaded = where(mask[0], loaded, 0)
                value = loaded if value is None else value + loaded
            else:
                value = loaded if value is None else where(mask[0], loaded, value)
        assert value is not None
        return value
