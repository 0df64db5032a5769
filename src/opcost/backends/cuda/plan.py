"""This module divides one call into kernel launches.

Where each row belongs to one Triton program, there is one kernel. Otherwise (a few long rows, or long rows
with parameter gradients) each pass is a kernel that leaves partial results, a small one merges those, and a
last one reads the statistics like any other operand. Totals are merged the same way.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from opcost.backends.cuda import tiling
from opcost.backends.cuda.stage import Stage, addressed_operands, pointer_operands
from opcost.compiler.graph import NO_AXES, Node, cast, substitute
from opcost.compiler.layout import Loop, lay_out
from opcost.compiler.operands import CallValues, KernelOperand
from opcost.compiler.program import FLOAT_DTYPES, Program, TensorSpec, dense_spec
from opcost.compiler.schedule import Schedule, Writes, bind


class Problem(NamedTuple):
    """A problem is a `Program` with the sizes, numbers and strides of one call."""

    program: Program
    sizes: Sequence[int]
    numbers: Sequence[float]
    strides: Sequence[Sequence[int]]
    """`strides` has the strides of each input."""


class StageCall(NamedTuple):
    """A stage call is one kernel launch, with the tensors and the numbers to pass."""

    stage: Stage
    tensors: tuple[int, ...]
    """`tensors` gives each pointer's position among the inputs, the outputs and the scratch buffers."""
    arguments: dict[str, float]


@lru_cache(maxsize=1024)
def _with_float32_totals(schedule: Schedule) -> Schedule:
    """Make the totals of float32 terms start in float32, which halves their registers and their scratch."""
    operands, writes = list(schedule.operands), dict(schedule.writes)
    for index, node in schedule.writes:
        if operands[index].role == "total" and node.op == "cast" and node.args[0].compute_dtype == "f32":
            operands[index] = operands[index]._replace(dtype="float32")
            writes[index] = node.args[0]
    return replace(schedule, operands=tuple(operands), writes=tuple(writes.items()))


class _PlanState:
    """The plan state holds a problem's schedule, loops and arguments, and each operand's tensor.

    The planner adds operands to it for the statistics that pass between kernels through memory.
    """

    def __init__(self, problem: Problem, tensors: Sequence[int]) -> None:
        program, sizes, numbers, strides = problem
        binding = bind(program)
        call = CallValues(sizes, numbers, strides)
        layout = lay_out(program, binding, call)
        self.schedule, self.totals = _with_float32_totals(binding.schedule), layout.totals
        self.operands, self.loops = list(self.schedule.operands), list(layout.loops)
        self.tensors = {index: tensors[position] for index, position in enumerate(binding.positions)}
        self.arguments = {f"number{at}": float(x) for at, x in enumerate(binding.numbers(call))}
        self.arguments |= {f"offset{index}": offset for index, offset in enumerate(layout.offsets)}

    @property
    def rows(self) -> int:
        return math.prod(loop.size for loop in self.loops if not loop.reduced)

    def add_statistic(self, operand: KernelOperand) -> int:
        """Add a dense operand with one element for each row, and return its index."""
        stride = 1
        for level, loop in enumerate(self.loops):
            self.loops[level] = loop._replace(strides=(*loop.strides, 0 if loop.reduced else stride))
            if not loop.reduced:
                stride *= loop.size
        self.operands.append(operand)
        return len(self.operands) - 1

    def call(self, stage: Stage) -> StageCall:
        """Pair a stage with the tensors and arguments that it takes."""
        tensors = tuple(self.tensors[index] for index in pointer_operands(stage.variant.schedule))
        return StageCall(stage, tensors, self.arguments | stage.arguments)


class CudaPlan:
    """A CUDA plan lists the kernel launches of one call, in order, and the scratch buffers that they need."""

    def __init__(self, problem: Problem, limits: tiling.Limits) -> None:
        self.calls: list[StageCall] = []
        self.scratch: list[tuple[int, str]] = []
        """`scratch` has the length and dtype of each buffer that passes between kernels."""
        self._program, self._sizes, self._limits = problem.program, problem.sizes, limits
        self._given = len(self._program.inputs) + len(self._program.outputs)
        state = _PlanState(problem, range(self._given))
        has_rows = state.schedule.passes or state.schedule.scans
        if has_rows and (tile := tiling.whole_rows(state.schedule, state.loops, limits)):
            self._write(state, Stage(state.schedule, state.loops, tile, limits))
            return
        known: dict[Node, Node] = {}
        for reductions in state.schedule.passes:
            known |= self._pass(state, reductions, known)
        writes = [(index, substitute([node], known)[0]) for index, node in state.schedule.writes]
        for along_row in (True, False):
            if chosen := [write for write in writes if state.operands[write[0]].varies == along_row]:
                self._write(state, self._pointwise(state, chosen, along_row))

    def _add_scratch(self, length: int, dtype: str) -> int:
        """Add a scratch buffer, and return its position among the call's tensors."""
        self.scratch.append((length, dtype))
        return self._given + len(self.scratch) - 1

    def _pointwise(self, state: _PlanState, writes: Writes, along_row: bool) -> Stage:
        """Return a stage with no passes that does these writes, at each element or else once for each row."""
        schedule = Schedule(tuple(state.operands), (), tuple(writes), ())
        taken = addressed_operands(schedule)
        loops = []
        for loop in state.loops:
            if along_row or not loop.reduced:
                strides = tuple(step if index in taken else 0 for index, step in enumerate(loop.strides))
                loops.append(Loop(loop.size, False, strides))
        if not loops:
            loops.append(Loop(1, False, (0,) * len(state.operands)))
        return Stage(schedule, loops, tiling.pointwise(schedule, loops, self._limits), self._limits)

    def _write(self, state: _PlanState, stage: Stage) -> None:
        """Add the launch of a stage that writes outputs, and the launches that add up its totals."""
        totals = [index for index, _ in stage.variant.schedule.writes if index in state.totals]
        outputs = {index: state.tensors[index] for index in totals}
        same_shape: dict[tuple[tuple[int, ...], int], list[int]] = {}
        for index in totals:
            width = math.prod(self._sizes[axis] for axis in state.totals[index])
            state.tensors[index] = self._add_scratch(stage.slots(index) * width, state.operands[index].dtype)
            same_shape.setdefault((state.totals[index], stage.slots(index)), []).append(index)
        self.calls.append(state.call(stage))
        for (axes, slots), group in same_shape.items():
            partials = [dense_spec(state.operands[i].dtype, (len(self._sizes), *axes)) for i in group]
            adder = _merge_program(["sum"] * len(group), partials, [self._program.outputs[i] for i in group])
            tensors = [state.tensors[i] for i in group] + [outputs[i] for i in group]
            self._merge(adder, self._sizes, slots, tensors)

    def _pass(
        self, state: _PlanState, reductions: Sequence[Node], known: dict[Node, Node]
    ) -> dict[Node, Node]:
        """Add the two launches of one pass over rows that several Triton programs share.

        `known` maps the reductions of earlier passes to the loads that read their results. The return value
        does the same for this pass.
        """
        dtypes = [FLOAT_DTYPES[node.compute_dtype] for node in reductions]
        partials = [state.add_statistic(KernelOperand("total", dtype, True)) for dtype in dtypes]
        values = [
            Node("partial", substitute(node.args, known), node.compute_dtype, node.op) for node in reductions
        ]
        stage = self._pointwise(state, list(zip(partials, values, strict=True)), along_row=True)
        slots = stage.slots(partials[0])
        results = [state.add_statistic(KernelOperand("load", dtype, False)) for dtype in dtypes]
        for partial, result, dtype in zip(partials, results, dtypes, strict=True):
            state.tensors[partial] = self._add_scratch(slots * state.rows, dtype)
            state.tensors[result] = self._add_scratch(state.rows, dtype)
        self.calls.append(state.call(stage))
        merger = _merge_program(
            ["sum" if node.op == "squares" else node.op for node in reductions],
            [dense_spec(dtype, (1, 0)) for dtype in dtypes],
            [dense_spec(dtype, (0,)) for dtype in dtypes],
        )
        self._merge(merger, [state.rows], slots, [state.tensors[i] for i in partials + results])
        return {
            node: Node("load", (), node.compute_dtype, index, NO_AXES)
            for node, index in zip(reductions, results, strict=True)
        }

    def _merge(self, program: Program, sizes: Sequence[int], slots: int, tensors: Sequence[int]) -> None:
        """Add the launch of a merge program, which reduces `slots` partial results along one more axis.

        That axis is laid out as 2 long and resized afterwards, so that even one slot makes a loop.
        """
        sizes = (*sizes, 2)
        strides = [spec.strides(sizes) for spec in program.inputs]
        state = _PlanState(Problem(program, sizes, (), strides), tensors)
        loops = [loop._replace(size=slots) if loop.reduced else loop for loop in state.loops]
        tile = tiling.merging(state.schedule, loops, self._limits)
        self.calls.append(state.call(Stage(state.schedule, loops, tile, self._limits)))


def _merge_program(
    ops: Sequence[str], partials: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> Program:
    """Return the program that reduces each tensor of partial results over its first dimension."""
    row = frozenset(partials[0].dims[0])
    leaves = [spec.leaf(index) for index, spec in enumerate(partials)]
    terms = [cast(leaf, "f64") if op == "sum" else leaf for op, leaf in zip(ops, leaves, strict=True)]
    results = tuple(Node(op, (term,), term.compute_dtype, row) for op, term in zip(ops, terms, strict=True))
    return Program(tuple(partials), tuple(outputs), results, row)
