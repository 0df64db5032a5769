"""Turn the sizes and strides of one call into the fewest loops that cover it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opcost.compiler.graph import Node, cast
from opcost.compiler.operands import POSITION, CallValues, KernelOperand, Placement
from opcost.compiler.program import Program, TensorSpec, dense_spec
from opcost.compiler.schedule import Binding

# Beyond this many elements, a row's sample isn't its first element. That one is often an outlier
# (a first token, a constant term), and around an outlier float64 loses log10(n) digits.
SHORT_ROW = 4096
GOLDEN_SECTION = 0.381966


class Loop(NamedTuple):
    size: int
    reduced: bool
    strides: tuple[int, ...]
    """In elements, for each operand."""


@dataclass(frozen=True)
class Layout:
    loops: tuple[Loop, ...]
    """The fastest first. There is at least one."""
    offsets: tuple[int, ...]
    """In elements, for each operand."""
    totals: dict[int, tuple[int, ...]]
    """For each total, the axes of its partial sums in memory order. They are dense."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _addressing(
    slot: TensorSpec, operand: KernelOperand, placement: Placement, strides: Sequence[int], call: CallValues
) -> tuple[dict[int, int], int]:
    """An operand's step along each axis, and its offset, for the pieces that it reads."""
    steps, offset = [0] * len(strides) if operand.dtype == POSITION else list(strides), 0
    for along, number in placement.choice:
        piece = call.piece(slot, along, number)
        if operand.dtype == POSITION:
            steps[along.dim], offset = 1, -piece.begin
        else:
            offset += piece.offset * steps[along.dim]
            steps[along.dim] *= piece.step
    along_axes = slot.axis_strides(call.sizes, steps)
    for axis in placement.mirrored & slot.axes:
        offset += (call.sizes[axis] - 1) * along_axes[axis]
        along_axes[axis] *= -1
    return along_axes, offset


def lay_out(program: Program, binding: Binding, call: CallValues) -> Layout:
    """Order a program's axes as its tensors lie in memory, and merge neighbours whose strides allow it."""
    slots, sizes = program.inputs + program.outputs, call.sizes
    strides = [*call.strides, *(slot.strides(sizes) for slot in slots[len(call.strides) :])]
    operands = binding.schedule.operands
    steps, offsets, real = [], [], []
    for operand, placement in zip(operands, binding.placements, strict=True):
        slot, own = slots[placement.position], strides[placement.position]
        step, offset = _addressing(slot, operand, placement, own, call)
        steps.append(step)
        offsets.append(offset)
        if operand.role not in ("total", "stash"):
            real.append(slot.axis_strides(sizes, slot.strides(sizes) if placement.choice else own))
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
    for index, inner in enumerate(loops):
        if inner.reduced == outer.reduced and outer.strides == tuple(s * inner.size for s in inner.strides):
            loops[index] = inner._replace(size=inner.size * outer.size)
            return
    loops.append(outer)


def summing(output: TensorSpec, axes: Sequence[int], block_axis: int, dtype: str = "float64") -> Program:
    """The program that adds up a total's partial sums, one for each block of work."""
    partial, row = dense_spec(dtype, (block_axis, *axes)), frozenset([block_axis])
    return Program((partial,), (output,), (Node("sum", (cast(partial.leaf(0), "f64"),), "f64", row),), row)
