"""A program's backward program, and what the forward one has to save for it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from opcost.compiler.gradient import Term, gradients
from opcost.compiler.graph import REDUCTIONS, SCANS, Node, cast, substitute, walk
from opcost.compiler.program import Program, TensorSpec, dense_spec
from opcost.compiler.statistics import expand_rows

_DTYPES = {"f32": "float32", "f64": "float64"}


@dataclass(frozen=True, eq=False)
class Training:
    """How to run a program when some of its inputs want gradients."""

    forward: Program
    """The program, with the row statistics that backward reads as further outputs."""
    saved: tuple[int, ...]
    """What backward reads, as positions among the inputs followed by the outputs."""
    differentiable: tuple[bool, ...]
    """Whether each output depends on an input that wants a gradient."""


def _gradients(program: Program, needs: Sequence[bool], present: Sequence[bool]) -> dict[int, Node]:
    """The gradient of each input that has one. Incoming gradients are numbered after the outputs."""
    first = len(program.inputs) + len(program.outputs)
    seeds = [
        (node, Term(cast(slot.leaf(first + index), node.compute_dtype), node.axes | slot.axes))
        for index, (slot, node) in enumerate(zip(program.outputs, program.results, strict=True))
        if present[index]
    ]
    leaves = {index: slot.leaf(index) for index, slot in enumerate(program.inputs) if needs[index]}
    found = {}
    for (index, leaf), term in zip(
        leaves.items(), gradients(seeds, list(leaves.values()), program.row), strict=True
    ):
        if term:
            summed = term.domain - leaf.axes
            found[index] = Node("total", (term.value,), leaf.compute_dtype, summed) if summed else term.value
    return dict(zip(found, expand_rows(found.values()), strict=True))


def _reusable(program: Program) -> dict[Node, int]:
    """The results that backward may read in place of computing them again, with their positions.

    An output qualifies if it holds every digit. A quotient doesn't, since torch doesn't save one,
    so that users' code may overwrite it.
    """
    return {
        node: len(program.inputs) + index
        for index, (slot, node) in enumerate(zip(program.outputs, expand_rows(program.results), strict=True))
        if slot.dtype == _DTYPES.get(node.compute_dtype) and slot.axes == node.axes and node.args
        if node.op in REDUCTIONS or (node.axes >= program.row and node.op not in ("div", "total", *SCANS))
    }


def _reads(roots: Sequence[Node], program: Program) -> set[int]:
    reusable = _reusable(program)
    nodes = walk(roots, reusable)
    used = {*roots, *(arg for node in nodes for arg in node.args)}
    inputs = {node.attr for node in nodes if node.op == "input" and node.attr < len(program.inputs)}
    return inputs | {position for node, position in reusable.items() if node in used}


def _floating(slots: Sequence[TensorSpec]) -> list[bool]:
    return ["float" in slot.dtype for slot in slots]


@lru_cache(maxsize=1024)
def training(program: Program, needs: tuple[bool, ...]) -> Training:
    backward = _gradients(program, needs, _floating(program.outputs)).values()
    computed = set(walk(expand_rows(program.results)))
    # Deviations bring the sum of their operand along for nothing.
    computed |= {
        Node("sum", (cast(n.args[0], "f64"),), "f64", n.attr) for n in computed if n.op == "deviations"
    }
    statistics = [n for n in walk(backward, _reusable(program)) if n.op in REDUCTIONS and n in computed]
    slots = [dense_spec(_DTYPES[node.compute_dtype], sorted(node.axes)) for node in statistics]
    forward = replace(program, outputs=(*program.outputs, *slots), results=(*program.results, *statistics))
    # A second derivative sends gradients to the statistics too.
    floating = _floating(forward.outputs)
    saved = _reads(list(_gradients(forward, needs, floating).values()), forward)
    for at, slot in enumerate(program.inputs):
        if slot.index_map and slot.index_map.indices is not None and (needs[at] or at in saved):
            saved.add(slot.index_map.indices)
    active: set[Node] = set()
    for node in walk(forward.results):
        is_reached = needs[node.attr] if node.op == "input" else not active.isdisjoint(node.args)
        if is_reached and node.op != "detach" and node.compute_dtype != "bool":
            active.add(node)
    differentiable = [flag and node in active for flag, node in zip(floating, forward.results, strict=True)]
    return Training(forward, tuple(sorted(saved)), tuple(differentiable))


@lru_cache(maxsize=1024)
def backward(
    plan: Training, needs: tuple[bool, ...], present: tuple[bool, ...]
) -> tuple[Program, dict[int, int]]:
    """The backward program, and for each input that has a gradient, where that is found.

    The program takes the saved tensors, and then the gradient of each output that is marked as present.
    A gradient is found by its position among the program's inputs followed by its outputs: one that passes
    through unchanged isn't copied, and equal ones are written once. That of a mapped input has the mapped
    shape. `needs` may mark fewer inputs than the plan was made for.
    """
    forward = plan.forward
    slots = forward.inputs + forward.outputs + forward.outputs
    first = len(forward.inputs) + len(forward.outputs)
    positions = [*plan.saved, *(first + index for index, flag in enumerate(present) if flag)]
    leaves = {position: slots[position].leaf(index) for index, position in enumerate(positions)}
    renamed = {slots[position].leaf(position): leaf for position, leaf in leaves.items()}
    renamed |= {node: leaves[position] for node, position in _reusable(forward).items() if position in leaves}
    found = _gradients(forward, needs, present)
    renumbering = {position: index for index, position in enumerate(positions)}
    inputs = [slots[position].renumbered(renumbering) for position in positions]
    places = {(slots[at], leaves[at]): renumbering[at] for at in positions if at >= first}
    written: list[tuple[TensorSpec, Node]] = []
    sources = {}
    for index, node in zip(found, substitute(found.values(), renamed), strict=True):
        gradient = forward.inputs[index]._replace(index_map=None), node
        if gradient not in places:
            places[gradient] = len(inputs) + len(written)
            written.append(gradient)
        sources[index] = places[gradient]
    outputs, results = tuple(slot for slot, _ in written), tuple(node for _, node in written)
    return Program(tuple(inputs), outputs, results, forward.row), sources


@lru_cache(maxsize=1024)
def scan_gradient(slot: TensorSpec, scan: Node) -> Program:
    """The program that sums a scan's incoming gradient in the other direction."""
    [other] = set(SCANS) - {scan.op}
    return Program(
        (slot,), (slot,), (Node(other, (slot.leaf(0),), scan.compute_dtype, scan.attr),), scan.attr
    )
