"""Divide one call into launches.

Where each row belongs to one program, there is one kernel. Otherwise (a few long rows, or long rows
with parameter gradients) each pass is a kernel that leaves partial results, a small one merges
those, and a last one reads the statistics like any other operand. Totals are merged the same way.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from opcost.backends.cuda import tiling
from opcost.backends.cuda.stage import Stage, addressed, used
from opcost.compiler.graph import NO_AXES, Node, cast, substitute
from opcost.compiler.layout import Loop, lay_out
from opcost.compiler.operands import CallValues, KernelOperand
from opcost.compiler.program import Program, TensorSpec, dense_spec
from opcost.compiler.schedule import Schedule, bind

Writes = Sequence[tuple[int, Node]]
_DTYPES = {"f32": "float32", "f64": "float64"}


class Problem(NamedTuple):
    program: Program
    sizes: Sequence[int]
    numbers: Sequence[float]
    strides: Sequence[Sequence[int]]
    """Those of each input."""


class StageCall(NamedTuple):
    stage: Stage
    tensors: tuple[int, ...]
    """For each operand that it uses, a place among the inputs, the outputs and the scratch buffers."""
    arguments: dict[str, float]


@lru_cache(maxsize=1024)
def _with_short_totals(schedule: Schedule) -> Schedule:
    """Totals of float32 terms start in float32, which halves their registers and their scratch."""
    operands, writes = list(schedule.operands), dict(schedule.writes)
    for index, node in schedule.writes:
        if operands[index].role == "total" and node.op == "cast" and node.args[0].compute_dtype == "f32":
            operands[index], writes[index] = operands[index]._replace(dtype="float32"), node.args[0]
    return replace(schedule, operands=tuple(operands), writes=tuple(writes.items()))


class _Work:
    """A program's operands and loops, to which statistics in memory may be added."""

    def __init__(self, problem: Problem, tensors: Sequence[int]) -> None:
        program, sizes, numbers, strides = problem
        binding = bind(program)
        layout = lay_out(program, binding, call := CallValues(sizes, numbers, strides))
        self.schedule, self.totals = _with_short_totals(binding.schedule), layout.totals
        self.operands, self.loops = list(self.schedule.operands), list(layout.loops)
        self.tensors = {index: tensors[position] for index, position in enumerate(binding.positions)}
        self.arguments = {f"number{at}": float(x) for at, x in enumerate(binding.numbers(call))}
        self.arguments |= {f"offset{index}": offset for index, offset in enumerate(layout.offsets)}

    @property
    def rows(self) -> int:
        return math.prod(loop.size for loop in self.loops if not loop.reduced)

    def add_statistic(self, operand: KernelOperand) -> int:
        """An operand with one element for each row."""
        stride = 1
        for level, loop in enumerate(self.loops):
            self.loops[level] = loop._replace(strides=(*loop.strides, 0 if loop.reduced else stride))
            stride *= 1 if loop.reduced else loop.size
        self.operands.append(operand)
        return len(self.operands) - 1

    def call(self, stage: Stage) -> StageCall:
        tensors = tuple(self.tensors[index] for index in used(stage.variant.schedule))
        return StageCall(stage, tensors, self.arguments | stage.arguments)


class CudaPlan:
    def __init__(self, problem: Problem, limits: tiling.Limits) -> None:
        self.calls: list[StageCall] = []
        self.scratch: list[tuple[int, str]] = []
        """The length and dtype of each buffer that passes between kernels."""
        self._program, self._sizes, self._limits = problem.program, problem.sizes, limits
        self._given = len(self._program.inputs) + len(self._program.outputs)
        work = _Work(problem, range(self._given))
        has_rows = work.schedule.passes or work.schedule.scans
        if has_rows and (tile := tiling.whole_rows(work.schedule, work.loops, limits)):
            self._write(work, Stage(work.schedule, work.loops, tile, limits))
            return
        known: dict[Node, Node] = {}
        for reductions in work.schedule.passes:
            known |= self._pass(work, reductions, known)
        writes = [(index, substitute([node], known)[0]) for index, node in work.schedule.writes]
        for along_row in (True, False):
            if chosen := [write for write in writes if work.operands[write[0]].varies == along_row]:
                self._write(work, self._pointwise(work, chosen, along_row))

    def _buffer(self, length: int, dtype: str) -> int:
        self.scratch.append((length, dtype))
        return self._given + len(self.scratch) - 1

    def _pointwise(self, work: _Work, writes: Writes, along_row: bool) -> Stage:
        schedule = Schedule(tuple(work.operands), (), tuple(writes), ())
        taken = addressed(schedule)
        loops = [
            Loop(loop.size, False, tuple(step * (index in taken) for index, step in enumerate(loop.strides)))
            for loop in work.loops
            if along_row or not loop.reduced
        ] or [Loop(1, False, (0,) * len(work.operands))]
        return Stage(schedule, loops, tiling.pointwise(schedule, loops, self._limits), self._limits)

    def _write(self, work: _Work, stage: Stage) -> None:
        """Run a stage that writes outputs, and add up its totals."""
        totals = [index for index, _ in stage.variant.schedule.writes if index in work.totals]
        outputs = {index: work.tensors[index] for index in totals}
        alike: dict[tuple[tuple[int, ...], int], list[int]] = {}
        for index in totals:
            width = math.prod(self._sizes[axis] for axis in work.totals[index])
            work.tensors[index] = self._buffer(stage.slots(index) * width, work.operands[index].dtype)
            alike.setdefault((work.totals[index], stage.slots(index)), []).append(index)
        self.calls.append(work.call(stage))
        for (axes, slots), group in alike.items():
            partials = [dense_spec(work.operands[i].dtype, (len(self._sizes), *axes)) for i in group]
            adder = _merging(["sum"] * len(group), partials, [self._program.outputs[i] for i in group])
            self._merge(
                adder, self._sizes, slots, [places[i] for places in (work.tensors, outputs) for i in group]
            )

    def _pass(self, work: _Work, reductions: Sequence[Node], known: dict[Node, Node]) -> dict[Node, Node]:
        """Run one pass over rows that programs share. It returns the loads that stand for its results."""
        dtypes = [_DTYPES[node.compute_dtype] for node in reductions]
        partials = [work.add_statistic(KernelOperand("total", dtype, True)) for dtype in dtypes]
        values = [
            Node("partial", substitute(node.args, known), node.compute_dtype, node.op) for node in reductions
        ]
        stage = self._pointwise(work, list(zip(partials, values, strict=True)), along_row=True)
        slots = stage.slots(partials[0])
        results = [work.add_statistic(KernelOperand("load", dtype, False)) for dtype in dtypes]
        for partial, result, dtype in zip(partials, results, dtypes, strict=True):
            work.tensors[partial] = self._buffer(slots * work.rows, dtype)
            work.tensors[result] = self._buffer(work.rows, dtype)
        self.calls.append(work.call(stage))
        merger = _merging(
            ["sum" if node.op == "squares" else node.op for node in reductions],
            [dense_spec(dtype, (1, 0)) for dtype in dtypes],
            [dense_spec(dtype, (0,)) for dtype in dtypes],
        )
        self._merge(merger, [work.rows], slots, [work.tensors[i] for i in partials + results])
        return {
            node: Node("load", (), node.compute_dtype, index, NO_AXES)
            for node, index in zip(reductions, results, strict=True)
        }

    def _merge(self, program: Program, sizes: Sequence[int], slots: int, tensors: Sequence[int]) -> None:
        """Reduce over one more axis, the slots. It is laid out as 2 long, so that even 1 makes a loop."""
        sizes = (*sizes, 2)
        work = _Work(Problem(program, sizes, (), [slot.strides(sizes) for slot in program.inputs]), tensors)
        loops = [loop._replace(size=slots) if loop.reduced else loop for loop in work.loops]
        tile = tiling.merging(work.schedule, loops, self._limits)
        self.calls.append(work.call(Stage(work.schedule, loops, tile, self._limits)))


def _merging(ops: Sequence[str], partials: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> Program:
    """Reduce each tensor of partial results over its first dimension."""
    row = frozenset(partials[0].dims[0])
    leaves = [slot.leaf(index) for index, slot in enumerate(partials)]
    terms = [cast(leaf, "f64") if op == "sum" else leaf for op, leaf in zip(ops, leaves, strict=True)]
    results = tuple(Node(op, (term,), term.compute_dtype, row) for op, term in zip(ops, terms, strict=True))
    return Program(tuple(partials), tuple(outputs), results, row)
