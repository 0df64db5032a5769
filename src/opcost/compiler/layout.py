"""This module turns the sizes and strides of one call into the fewest loops that cover it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opcost.compiler.graph import Node, cast
from opcost.compiler.operands import POSITION, CallValues, KernelOperand, Placement
from opcost.compiler.program import Program, TensorSpec, dense_spec
from opcost.compiler.schedule import Binding

# The variance is summed around a sample of the row (see lowering.py). In a row longer than SHORT_ROW, the
# sample is taken at the golden section. The first element is often an outlier (a first token, a constant
# term), and around an outlier float64 loses log10(n) digits.
SHORT_ROW = 4096
GOLDEN_SECTION = 0.381966


class Loop(NamedTuple):
    """A loop runs over one axis, or over several merged ones. It is `reduced` if they belong to the row."""

    size: int
    reduced: bool
    strides: tuple[int, ...]
    """`strides` gives each operand's stride in elements."""


@dataclass(frozen=True)
class Layout:
    """A layout is the loop nest of one call, and where each operand starts."""

    loops: tuple[Loop, ...]
    """`loops` has at least one loop, and the fastest comes first."""
    offsets: tuple[int, ...]
    """`offsets` gives each operand's first element, counted from the start of its tensor."""
    totals: dict[int, tuple[int, ...]]
    """`totals` maps each total's operand to the axes of its dense partial sums, in memory order."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _addressing(
    spec: TensorSpec, operand: KernelOperand, placement: Placement, strides: Sequence[int], call: CallValues
) -> tuple[dict[int, int], int]:
    """Return an operand's stride along each axis and its offset, allowing for its pieces and flips."""
    steps = [0] * len(strides) if operand.dtype == POSITION else list(strides)
    offset = 0
    for along, number in placement.choice:
        piece = call.piece(spec, along, number)
        if operand.dtype == POSITION:
            steps[along.dim], offset = 1, -piece.begin
        else:
            offset += piece.offset * steps[along.dim]
            steps[along.dim] *= piece.step
    along_axes = spec.axis_strides(call.sizes, steps)
    for axis in placement.mirrored & spec.axes:
        offset += (call.sizes[axis] - 1) * along_axes[axis]
        along_axes[axis] *= -1
    return along_axes, offset


def lay_out(program: Program, binding: Binding, call: CallValues) -> Layout:
    """Order a program's axes as its tensors lie in memory, and merge neighbours whose strides allow it."""
    specs, sizes = program.inputs + program.outputs, call.sizes
    strides = [*call.strides, *(spec.strides(sizes) for spec in specs[len(call.strides) :])]
    operands = binding.schedule.operands
    steps, offsets, real = [], [], []
    for operand, placement in zip(operands, binding.placements, strict=True):
        spec, own = specs[placement.position], strides[placement.position]
        step, offset = _addressing(spec, operand, placement, own, call)
        steps.append(step)
        offsets.append(offset)
        if operand.role not in ("total", "stash"):
            real.append(spec.axis_strides(sizes, spec.strides(sizes) if placement.choice else own))
    # Memory order follows the largest tensor. An input, which each pass reads again, wins a tie.
    lead = max(reversed(real or steps), key=lambda s: math.prod(sizes[a] for a in s if s[a]))
    order = sorted(program.axes, key=lambda axis: (lead.get(axis) or math.inf, -axis))

    totals = {}
    long_row = math.prod(sizes[axis] for axis in program.row) > SHORT_ROW
    for index, operand in enumerate(operands):
        if operand.role == "total":
            totals[index] = tuple(axis for axis in reversed(order) if axis in steps[index])
            partial = dense_spec("float64", totals[index])
            steps[index] = partial.axis_strides(sizes, partial.strides(sizes))
        elif operand.role == "sample":
            along = {axis: steps[index].pop(axis, 0) for axis in program.row}
            if long_row:
                offsets[index] += sum(int(sizes[a] * GOLDEN_SECTION) * step for a, step in along.items())

    loops: list[Loop] = []
    if order and order[0] in program.row and all(sizes[axis] == 1 for axis in program.row):
        # A row of one element runs the same code as any other.
        loops.append(Loop(1, True, tuple(int(order[0] in step) for step in steps)))
    for axis in order:
        if sizes[axis] != 1:
            _merge(loops, Loop(sizes[axis], axis in program.row, tuple(s.get(axis, 0) for s in steps)))
    point = Loop(1, False, tuple(int(bool(step)) for step in steps))
    return Layout(tuple(loops) or (point,), tuple(offsets), totals)


def _merge(loops: list[Loop], outer: Loop) -> None:
    """Merge `outer` into a loop that it continues in memory for every operand, or else append it."""
    for index, inner in enumerate(loops):
        if inner.reduced == outer.reduced and outer.strides == tuple(s * inner.size for s in inner.strides):
            loops[index] = inner._replace(size=inner.size * outer.size)
            return
    loops.append(outer)


def partial_sums_program(
    output: TensorSpec, axes: Sequence[int], block_axis: int, dtype: str = "float64"
) -> Program:
    """Return the program that adds up a total's partial sums, one for each block along `block_axis`."""
    partial, row = dense_spec(dtype, (block_axis, *axes)), frozenset([block_axis])
    return Program((partial,), (output,), (Node("sum", (cast(partial.leaf(0), "f64"),), "f64", row),), row)
