"""Run neighbouring regions as one native call, and plan those calls for each new set of sizes.

A native call reads two arrays of integers. Its *steps* list the jobs and their operands, and never change.
They refer by index to the *values*, which hold all that depends on sizes: the jobs' addresses and the
operands' offsets and extents. `backends.cpu.entry.sequence_runner` gives the format.
"""

from __future__ import annotations

import re
from array import array
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from torch.fx import Node

from opcost.backends.cpu.buffers import Allocate, allocator
from opcost.backends.cpu.job import LINE, Job, whole_lines
from opcost.backends.storages import extent
from opcost.graph.kinds import KINDS
from opcost.graph.kinds.record import JobCall
from opcost.graph.memory import MemoryPlan
from opcost.graph.namespace import Namespace
from opcost.graph.nodes import base_and_offset, is_tensor, spec_of
from opcost.graph.regions import Region
from opcost.lowering.fragment import hashable_key
from opcost.lowering.sizes import Size, Symbolic

# A graph keeps the plans for this many sets of sizes, or for more if few of its jobs depend on sizes.
# Generation needs a plan for each length, and a service sees the same lengths again and again.
FEWEST_PLANS, _MOST_PLANS, _MOST_VARYING_JOBS = 64, 2048, 8192
_STAGGER = 5 * LINE  # This gap between slots keeps tensors of one size off the same cache sets.


class NativePlan(NamedTuple):
    """What a graph's native calls need for one set of sizes."""

    address: int
    """The address of `values`."""
    arena_bytes: int
    allocators: Sequence[Allocate]
    """The functions that allocate the outputs which don't lie in the arena."""
    values: array[int]
    """The jobs' addresses and the operands' offsets, at the indices that the steps hold."""
    jobs: Sequence[Job]
    """The jobs, held so that their addresses stay valid."""


class _Numbering(dict[Any, int]):
    """A dict that gives each new key the next index."""

    def __missing__(self, key: Hashable) -> int:
        self[key] = len(self)
        return self[key]


class NativeRuns:
    """Collects the native calls of one graph, and makes the function that plans them.

    Equal jobs, as a model's repeated layers have, are planned once.
    """

    def __init__(
        self, memory: MemoryPlan, symbols: Sequence[str], namespace: Namespace, addressed: Sequence[Node]
    ) -> None:
        """`addressed` lists the tensors in the table of frozen addresses."""
        self._memory, self._symbols, self._namespace = memory, symbols, namespace
        self._addressed = {node: at for at, node in enumerate(addressed, -len(addressed))}
        self._values = _Numbering()
        self._jobs: dict[int, tuple[Callable[..., Job], list[int]]] = {}
        self._planners: dict[Any, Callable[..., Job]] = {}
        self._allocations = _Numbering()
        self._sizes: set[Size] = set()
        self._steps: list[array[int]] = []

    def slot_index(self, base: Node) -> int:
        """Return the index in `NativePlan.values` of a tensor's offset in the arena."""
        return self._values["slot", self._memory.slot_of[base]]

    def allocator_index(self, node: Node) -> int:
        """Return the index in `NativePlan.allocators` of the allocator for a tensor."""
        return self._allocations[spec_of(node)[:3]]

    def add(self, regions: Sequence[Region]) -> tuple[int, list[Node]]:
        """Encode regions as one native call. Return its steps' address and the tensors to pass it.

        The call takes the arena as its tensor 0, and the returned tensors after that.
        """
        tensors, most = _Numbering({None: 0}), 0
        words: list[int] = []
        zero = self._values["offset", 0]
        for call in (call for region in regions for call in KINDS[region.kind].jobs(region)):
            words += self._job_index(call), len(call.operands) + 1
            for at, node in enumerate(call.operands, 1):
                base, offset = base_and_offset(node)
                if at == len(call.operands):
                    offset += call.shift
                if base in self._memory.slot_of:
                    words += 0, self.slot_index(base)
                elif base in self._addressed:
                    words += self._addressed[base], zero
                else:
                    words += tensors[base], zero
                words.append(
                    self._values["offset", offset * spec_of(base).dtype.itemsize] if offset else zero
                )
                if is_tensor(node):  # A packed weight has no spec.
                    self._sizes.update(size for size in spec_of(node).shape if isinstance(size, Symbolic))
            words += 0, self._values["scratch"], zero
            most = max(most, len(call.operands) + 1)
        own = {None, *(node for region in regions for node in region.outputs)}
        # A packed weight, which has no spec, is ours too.
        extents = [
            zero if base in own or not is_tensor(base) else self._values["extent", spec_of(base)[:3]]
            for base in tensors
        ]
        self._steps.append(array("q", [len(words) + 2, most, *words, *extents]))
        return self._steps[-1].buffer_info()[0], list(tensors)[1:]

    def _job_index(self, call: JobCall) -> int:
        """Register a job, and return the index in `NativePlan.values` of its address.

        Jobs that differ only in the names of their symbols share a planner. Under `torch.compile`, each
        layer's key-value cache has a symbol of its own for its length, though the lengths are equal.
        """
        used: list[str] = []

        def number(word: re.Match[str]) -> str:
            if word[0] not in self._symbols:
                return word[0]
            used.extend({word[0]} - set(used))
            return f"${used.index(word[0])}"

        pattern = (
            call.planner,
            hashable_key(
                call.arguments, lambda v: re.sub(r"\w+", number, repr(v)) if isinstance(v, Symbolic) else v
            ),
        )
        if pattern not in self._planners:
            text = f"return {self._namespace.name(call.planner)}(*{self._namespace.literal(call.arguments)})"
            self._planners[pattern] = lru_cache(maxsize=2)(self._namespace.function(used, [text]))
        index = self._values[("job", self._planners[pattern], *used)]
        self._jobs[index] = self._planners[pattern], [self._symbols.index(symbol) for symbol in used]
        return index

    def planner(self) -> Callable[..., NativePlan | None]:
        """Return a cached function from the symbols' values to the plan, or to None if a size is 0."""
        numbering, jobs, steps = self._values, list(self._jobs.items()), self._steps
        offsets = [key[1] if key[0] == "offset" else 0 for key in numbering]
        slots = [(numbering["slot", slot], sizes) for slot, sizes in enumerate(self._memory.slots)]
        scratch = numbering["scratch"]
        layouts = [(index, key[1]) for key, index in numbering.items() if key[0] == "extent"]
        offsets += [0] * (len(numbering) - len(offsets))
        symbolic = list(self._sizes), offsets, slots, layouts, list(self._allocations)
        evaluate = self._namespace.evaluator(self._symbols, symbolic)
        varying = sum(bool(used) for _, used in self._jobs.values())

        @lru_cache(maxsize=max(FEWEST_PLANS, min(_MOST_PLANS, _MOST_VARYING_JOBS // max(varying, 1))))
        def plan(*given: Any) -> NativePlan | None:
            """Lay out the arena's slots and then the jobs' scratch memory, and plan each job."""
            sizes, numbers, slots, layouts, allocations = evaluate(*given)
            if sizes and min(sizes) < 1:
                return None
            for index, layout in layouts:
                numbers[index] = extent(*layout)
            end, planned = 0, []
            for index, candidates in slots:
                numbers[index], end = end, end + whole_lines(max(candidates)) + _STAGGER
            for index, (planner, used) in jobs:
                planned.append(job := planner(*[given[at] for at in used]))
                numbers[index] = job.address
            numbers[scratch], end = end, end + max([job.scratch_bytes for job in planned])
            values = array("q", numbers)
            return NativePlan(
                values.buffer_info()[0], end, [allocator(*a) for a in allocations], values, planned
            )

        plan.steps = steps  # type: ignore[attr-defined]  # The plan keeps the steps alive.
        return plan
