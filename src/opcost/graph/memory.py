"""Plan the memory of the tensors between a graph's steps.

The arena is one buffer that a call borrows. It is divided into slots, and tensors whose lifetimes don't
overlap share a slot. A tensor that anything else may keep gets memory of its own.
"""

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
    """The arena's slots, and the slot of each tensor that lies in the arena."""

    slots: list[list[Size]] = field(default_factory=list)
    """The distinct sizes, in bytes, of the tensors that take turns in each slot."""
    slot_of: dict[Node, int] = field(default_factory=dict)


def plan_memory(
    steps: Sequence[GraphStep], aliasing: Aliasing, is_native: Callable[[GraphStep], bool]
) -> MemoryPlan:
    """Give a slot to each output of a native step that is private and that no other step may keep.

    Slots are chosen by the traced sizes. At other sizes, each slot grows to fit its largest tensor.
    """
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
        for node in step.outputs:
            if is_native(step) and node not in shared and aliasing.is_private(node):
                slot = plan.slot_of[node] = _take_slot(plan.slots, free, bytes_of(node))
                ending[last_use.get(node, index)].append(slot)
        free += ending.pop(index, ())
    return plan


def _only_reads(step: GraphStep) -> bool:
    """Return whether a step is a torch call that keeps no reference to its operands, nor a view."""
    if not isinstance(step, TorchCall) or not is_aten(step.node) or step.needs_grad:
        return False
    return not any(view_parent(value) is not None for value in results_of(step.node))


def _take_slot(slots: list[list[Size]], free: list[int], size: Size) -> int:
    """Take the smallest free slot that fits `size`, else the largest, or add a slot if none is free.

    Among equal slots, the one that was freed last is taken.
    """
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
