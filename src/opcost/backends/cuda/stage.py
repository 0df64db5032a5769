"""This module works out one launch of one kernel: its variant, its grid and its arguments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from opcost.backends.cuda.primitives import STORAGE
from opcost.backends.cuda.tiling import WARP, Limits, Tiling
from opcost.compiler.graph import REDUCTIONS, Node, walk
from opcost.compiler.layout import Loop, ceil_div
from opcost.compiler.operands import POSITION, KernelOperand
from opcost.compiler.schedule import Schedule

StrideClass = Literal["none", "unit", "aligned", "any"]
"""A stride class is what generated code assumes of a stride: 0, 1, a whole number of vectors, or nothing."""
StrideClasses = tuple[tuple[StrideClass, ...], ...]


@dataclass(frozen=True)
class CudaVariant:
    """A variant is all that a kernel's source depends on. Its binary also depends on tensors' alignment."""

    schedule: Schedule
    tiling: Tiling
    reduced: tuple[bool, ...]
    """`reduced` says whether each loop belongs to the row."""
    ragged: tuple[bool, ...]
    """`ragged` says whether the last tile along each loop may hang over the loop's end."""
    stride_classes: StrideClasses
    """`stride_classes[operand][level]` classifies an operand's stride along a loop."""
    vector: int
    """`vector` is the number of elements in one load. The fastest loop's size is a multiple of it."""
    serial: int | None
    """`serial` is the level, if any, along which each Triton program loops over a span of several tiles."""

    @property
    def warps(self) -> int:
        return self.tiling.threads // WARP


@lru_cache(maxsize=1024)
def addressed_operands(schedule: Schedule) -> tuple[int, ...]:
    """Return the operands whose addresses a kernel computes: those that it loads, then those it writes."""
    loads = [node.attr for node in walk(schedule.roots) if node.op == "load"]
    return (*sorted(loads), *(index for index, _ in schedule.writes))


def pointer_operands(schedule: Schedule) -> tuple[int, ...]:
    """Return the operands that a kernel takes a pointer to. A `POSITION` operand has no memory."""
    return tuple(
        index for index in addressed_operands(schedule) if schedule.operands[index].dtype != POSITION
    )


def written_levels(operand: KernelOperand, reduced: Sequence[bool]) -> list[int]:
    """Return the levels of the loops in which an output gets values: all, or those outside the row."""
    return [level for level, flag in enumerate(reduced) if operand.varies or not flag]


@lru_cache(maxsize=1024)
def varying_levels(
    schedule: Schedule, stride_classes: StrideClasses, row: tuple[int, ...] = ()
) -> dict[Node, frozenset[int]]:
    """Map each node to the levels along which its value changes. Reductions remove the levels in `row`."""
    levels: dict[Node, frozenset[int]] = {}
    for node in walk(schedule.roots):
        moving = []
        if node.op == "load":
            moving = [level for level, stride in enumerate(stride_classes[node.attr]) if stride != "none"]
        levels[node] = frozenset(moving).union(*(levels[arg] for arg in node.args))
        if node.op in REDUCTIONS:
            levels[node] = levels[node].difference(row)
    return levels


def _has_float32_totals(schedule: Schedule) -> bool:
    """Return whether the kernel keeps running totals in float32, which mustn't grow long."""
    return any(
        schedule.operands[index].role == "total" and node.op != "partial" and node.compute_dtype == "f32"
        for index, node in schedule.writes
    )


def _vector_width(schedule: Schedule, fastest: Loop) -> int:
    """Return how many elements to load at once, a number that divides the fastest loop.

    The first choice is what 128 bits hold, up to 8. The others are 4 and 1.
    """
    widths = [
        STORAGE[o.dtype].bytes
        for o, stride in zip(schedule.operands, fastest.strides, strict=True)
        if stride == 1 and o.dtype != POSITION
    ]
    full = min(16 // min(widths, default=16), 8)
    return next(count for count in (full, min(full, 4), 1) if fastest.size % count == 0)


def _stride_classes(strides: Sequence[int], vector: int) -> tuple[StrideClass, ...]:
    """Classify one operand's stride along each loop."""

    def stride_class(stride: int) -> StrideClass:
        if stride == 0:
            return "none"
        if stride == 1:
            return "unit"
        return "aligned" if vector > 1 and strides[0] == 1 and stride % vector == 0 else "any"

    return tuple(map(stride_class, strides))


class Stage:
    """A stage is one kernel launch, apart from its tensors: a variant, a grid size and numeric arguments.

    A total is written to slots, which are copies of it in scratch memory. There is one slot for each Triton
    program along the loops that the total sums over. Every element of every slot is written exactly once, so
    there are no atomics and nothing to zero.
    """

    def __init__(self, schedule: Schedule, loops: Sequence[Loop], tiling: Tiling, limits: Limits) -> None:
        reduced = tuple(loop.reduced for loop in loops)
        strides = list(zip(*(loop.strides for loop in loops), strict=True))
        self._summed: dict[int, list[int]] = {}
        """`_summed` gives the levels that each total sums over, and `_widths` its number of elements."""
        self._widths: dict[int, int] = {}
        for index, _ in schedule.writes:
            if schedule.operands[index].role == "total":
                levels = written_levels(schedule.operands[index], reduced)
                self._summed[index] = [level for level in levels if not strides[index][level]]
                self._widths[index] = math.prod(loop.size for loop in loops if loop.strides[index])
        self._programs = [
            1 if flag else count for flag, count in zip(reduced, tiling.tiles(loops), strict=True)
        ]
        # Programs that hold whole rows use so many registers that fewer of them fill the GPU.
        wanted = ceil_div(limits.busy * (1 if schedule.passes else 4), tiling.threads)
        vector = _vector_width(schedule, loops[0])
        stride_classes = tuple(_stride_classes(along, vector) for along in strides)
        span = ceil_div(math.prod(self._programs), wanted)
        serial = self._most_summed(reduced)
        if serial is None and not (schedule.passes or schedule.scans):
            serial = self._most_repeated(schedule, stride_classes)
            span = min(span, limits.short_loop)
        elif serial is not None and _has_float32_totals(schedule):
            span = min(span, limits.span)
        if serial is not None:
            self._programs[serial] = ceil_div(self._programs[serial], span)

        ragged = [bool(loop.size % block) for loop, block in zip(loops, tiling.blocks, strict=True)]
        ragged[-1] = True  # Any batch size then runs the same code.
        self.variant = CudaVariant(schedule, tiling, reduced, tuple(ragged), stride_classes, vector, serial)
        self.grid = math.prod(self._programs)
        self.arguments: dict[str, float] = {"span": span}
        """`arguments` may have more names than the kernel takes. Multiples of a vector are in vectors."""
        for level, loop in enumerate(loops):
            self.arguments[f"size{level}"] = loop.size // vector if level == 0 else loop.size
            self.arguments[f"programs{level}"] = self._programs[level]
            for index, stride in enumerate(loop.strides):
                unit = vector if stride_classes[index][level] == "aligned" else 1
                self.arguments[f"stride{index}_{level}"] = stride // unit
        for index, levels in self._summed.items():
            stride = self._widths[index] // (vector if stride_classes[index][0] == "unit" else 1)
            for level in levels:
                self.arguments[f"slot{index}_{level}"] = stride
                stride *= self._programs[level]

    def slots(self, index: int) -> int:
        """Return the number of slots of the total with this operand index."""
        return math.prod(self._programs[level] for level in self._summed[index])

    def _most_summed(self, reduced: Sequence[bool]) -> int | None:
        """Return the level at which looping over several tiles would save the most partial sums, if any."""

        def saving(level: int) -> float:
            sums = sum(
                self._widths[i] * self.slots(i) for i, levels in self._summed.items() if level in levels
            )
            return sums * (1 - 1 / self._programs[level])

        candidates = {level for levels in self._summed.values() for level in levels if not reduced[level]}
        return max(sorted(candidates, reverse=True), key=saving, default=None)

    def _most_repeated(self, schedule: Schedule, stride_classes: StrideClasses) -> int | None:
        """Return the level along which tiles would repeat the most float64 divisions and roots, if any."""
        costly = [
            levels
            for node, levels in varying_levels(schedule, stride_classes).items()
            if levels and node.compute_dtype == "f64" and node.op in ("div", "sqrt")
        ]
        repeated = {
            level: sum(level not in levels for levels in costly)
            for level, count in enumerate(self._programs)
            if count > 1
        }
        return max(repeated, key=repeated.__getitem__) if any(repeated.values()) else None
