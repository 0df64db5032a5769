"""Where the tensors between a graph's steps lie: in slots of the arena, or in memory of their own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch.fx import Node

from opcost.graph.aliasing import Aliasing
from opcost.graph.nodes import base_and_offset, is_aten, results_of, spec_of, view_parent
from opcost.graph.regions import GraphStep, TorchCall
from opcost.lowering.sizes import Size, hint, product


def bytes_of(node: Node) -> Size:
    spec = spec_of(node)
    return product(spec.shape) * spec.dtype.itemsize


@dataclass
class MemoryPlan:
    slots: list[list[Size]] = field(default_factory=list)
    """The distinct sizes, in bytes, of the tensors that take turns in each slot."""
    slot_of: dict[Node, int] = field(default_factory=dict)


def plan_memory(
    steps: Sequence[GraphStep], aliasing: Aliasing, is_native: Callable[[GraphStep], bool]
) -> MemoryPlan:
    """Slots are chosen by the traced sizes. At other sizes each just grows to its largest tensor."""
    last_use: dict[Node, int] = {}
    shared: set[Node] = set()
    for index, step in enumerate(steps):
        bases = [base_and_offset(node)[0] for node in step.inputs]
        last_use |= dict.fromkeys(bases, index)
        if not (is_native(step) or _only_reads(step)):
            shared.update(bases)
    plan, free = MemoryPlan(), list[int]()
    ending: dict[int, list[int]] = defaultdict(list)
    for index, step in enumerate(steps):
        for node in step.outputs if is_native(step) else ():
            if node not in shared and aliasing.is_private(node):
                slot = plan.slot_of[node] = _take_slot(plan.slots, free, bytes_of(node))
                ending[last_use.get(node, index)].append(slot)
        free += ending.pop(index, ())
    return plan


def _only_reads(step: GraphStep) -> bool:
    """Whether a call is sure to keep nothing of its operands."""
    if not isinstance(step, TorchCall) or not is_aten(step.node) or step.needs_grad:
        return False
    return not any(view_parent(value) is not None for value in results_of(step.node))


def _take_slot(slots: list[list[Size]], free: list[int], size: Size) -> int:
    """The smallest free slot that is large enough, or else the largest; of equals, the one freed last."""
    if not free:
        slots.append([size])
        return len(slots) - 1

    def waste(slot: int) -> tuple[bool, int]:
        spare = max(map(hint, slots[slot])) - hint(size)
        return spare < 0, abs(spare)

    slot = min(reversed(free), key=waste)
    free.remove(slot)
    if size not in slots[slot]:
        slots[slot].append(size)
    return slot
