"""One launch of one kernel: what its code depends on, its grid and its arguments."""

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

Step = Literal["none", "unit", "aligned", "any"]
"""What a kernel knows of a stride. An aligned one is a whole number of vectors."""
Steps = tuple[tuple[Step, ...], ...]


@dataclass(frozen=True)
class CudaVariant:
    """All that compiled code depends on, but for the alignment of the tensors."""

    schedule: Schedule
    tiling: Tiling
    reduced: tuple[bool, ...]
    ragged: tuple[bool, ...]
    """Whether the last tile along each loop may hang over its end."""
    steps: Steps
    """For each operand, along each loop."""
    vector: int
    """Elements in one load. The fastest loop's size is a multiple of this."""
    serial: int | None
    """The loop along which a program takes a span of several tiles."""

    @property
    def warps(self) -> int:
        return self.tiling.threads // WARP


@lru_cache(maxsize=1024)
def addressed(schedule: Schedule) -> tuple[int, ...]:
    """The operands whose addresses a kernel computes."""
    loads = [node.attr for node in walk(schedule.roots) if node.op == "load"]
    return (*sorted(loads), *(index for index, _ in schedule.writes))


def used(schedule: Schedule) -> tuple[int, ...]:
    """The operands that a kernel takes a pointer to."""
    return tuple(index for index in addressed(schedule) if schedule.operands[index].dtype != POSITION)


def visited(operand: KernelOperand, reduced: Sequence[bool]) -> list[int]:
    """The loops along which an operand is written."""
    return [level for level, flag in enumerate(reduced) if operand.varies or not flag]


@lru_cache(maxsize=1024)
def changes(schedule: Schedule, steps: Steps, row: tuple[int, ...] = ()) -> dict[Node, frozenset[int]]:
    """The loops along which each value changes. Reductions are over those of `row`."""
    levels: dict[Node, frozenset[int]] = {}
    for node in walk(schedule.roots):
        moves = (
            [at for at, step in enumerate(steps[node.attr]) if step != "none"] if node.op == "load" else []
        )
        levels[node] = frozenset(moves).union(*(levels[arg] for arg in node.args))
        if node.op in REDUCTIONS:
            levels[node] = levels[node].difference(row)
    return levels


def _has_short_totals(schedule: Schedule) -> bool:
    """Whether it keeps running totals in float32, which mustn't grow long."""
    return any(
        schedule.operands[index].role == "total" and node.op != "partial" and node.compute_dtype == "f32"
        for index, node in schedule.writes
    )


def _vector(schedule: Schedule, fastest: Loop) -> int:
    """As many elements as 128 bits hold, or else four, if that divides the loop."""
    widths = [
        STORAGE[o.dtype].bytes
        for o, step in zip(schedule.operands, fastest.strides, strict=True)
        if step == 1 and o.dtype != POSITION
    ]
    full = min(16 // min(widths, default=16), 8)
    return next(count for count in (full, min(full, 4), 1) if fastest.size % count == 0)


def _steps(strides: Sequence[int], vector: int) -> tuple[Step, ...]:
    def step(stride: int) -> Step:
        if stride in (0, 1):
            return "unit" if stride else "none"
        return "aligned" if vector > 1 and strides[0] == 1 and stride % vector == 0 else "any"

    return tuple(map(step, strides))


class Stage:
    """A total has one slot for each program along the loops that it sums over.

    Every element of every slot is written exactly once, so there are no atomics and nothing to zero.
    """

    def __init__(self, schedule: Schedule, loops: Sequence[Loop], tiling: Tiling, limits: Limits) -> None:
        reduced = tuple(loop.reduced for loop in loops)
        strides = list(zip(*(loop.strides for loop in loops), strict=True))
        self._summed = {
            index: [
                level for level in visited(schedule.operands[index], reduced) if not strides[index][level]
            ]
            for index, _ in schedule.writes
            if schedule.operands[index].role == "total"
        }
        self._widths = {
            index: math.prod(loop.size for loop in loops if loop.strides[index]) for index in self._summed
        }
        self._programs = [
            1 if flag else count for flag, count in zip(reduced, tiling.tiles(loops), strict=True)
        ]
        # Programs that hold whole rows use so many registers that fewer of them fill the GPU.
        wanted = ceil_div(limits.busy * (1 if schedule.passes else 4), tiling.threads)
        vector = _vector(schedule, loops[0])
        steps = tuple(_steps(along, vector) for along in strides)
        span = ceil_div(math.prod(self._programs), wanted)
        if (serial := self._most_summed(reduced)) is not None:
            span = min(span, limits.span) if _has_short_totals(schedule) else span
        elif not (schedule.passes or schedule.scans):
            serial, span = self._most_repeated(schedule, steps), min(span, limits.short_loop)
        if serial is not None:
            self._programs[serial] = ceil_div(self._programs[serial], span)

        ragged = [bool(loop.size % block) for loop, block in zip(loops, tiling.blocks, strict=True)]
        ragged[-1] = True  # so that any batch size runs the same code
        self.variant = CudaVariant(schedule, tiling, reduced, tuple(ragged), steps, vector, serial)
        self.grid = math.prod(self._programs)
        self.arguments: dict[str, float] = {"span": span}
        """By name, and more than the kernel takes. Multiples of a vector are given in vectors."""
        for level, loop in enumerate(loops):
            self.arguments[f"size{level}"] = loop.size // (1 if level else vector)
            self.arguments[f"programs{level}"] = self._programs[level]
            for index, stride in enumerate(loop.strides):
                unit = vector if steps[index][level] == "aligned" else 1
                self.arguments[f"stride{index}_{level}"] = stride // unit
        for index, levels in self._summed.items():
            stride = self._widths[index] // (vector if steps[index][0] == "unit" else 1)
            for level in levels:
                self.arguments[f"slot{index}_{level}"] = stride
                stride *= self._programs[level]

    def slots(self, index: int) -> int:
        return math.prod(self._programs[level] for level in self._summed[index])

    def _most_summed(self, reduced: Sequence[bool]) -> int | None:
        """The loop along which running totals save the most partial sums."""

        def saving(level: int) -> float:
            sums = sum(
                self._widths[i] * self.slots(i) for i, levels in self._summed.items() if level in levels
            )
            return sums * (1 - 1 / self._programs[level])

        candidates = {level for levels in self._summed.values() for level in levels if not reduced[level]}
        return max(sorted(candidates, reverse=True), key=saving, default=None)

    def _most_repeated(self, schedule: Schedule, steps: Steps) -> int | None:
        """The loop along which tiles would repeat the most float64 divisions and roots of statistics."""
        costly = [
            levels
            for node, levels in changes(schedule, steps).items()
            if levels and node.compute_dtype == "f64" and node.op in ("div", "sqrt")
        ]
        repeated = {
            level: sum(level not in levels for levels in costly)
            for level, count in enumerate(self._programs)
            if count > 1
        }
        return max(repeated, key=repeated.__getitem__) if any(repeated.values()) else None
