"""This module derives a program's backward program, and decides what the forward one saves for it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from opcost.compiler.gradient import GradientTerm, gradients
from opcost.compiler.graph import REDUCTIONS, SCANS, Node, cast, substitute, walk
from opcost.compiler.program import FLOAT_DTYPES, Program, TensorSpec, dense_spec
from opcost.compiler.statistics import expand_rows


@dataclass(frozen=True, eq=False)
class AutogradPlan:
    """An autograd plan says how to run a program when some of its inputs require gradients."""

    forward: Program
    """`forward` is the program, with the row statistics and copies that backward reads added as outputs."""
    saved: tuple[int, ...]
    """`saved` lists the tensors to save for backward, as positions among the inputs and then the outputs."""
    differentiable: tuple[bool, ...]
    """`differentiable` says whether each output depends on an input that requires a gradient."""
    unreached: tuple[int, ...]
    """`unreached` lists the inputs that require a gradient and get none, such as one that is detached."""


def _input_gradients(
    program: Program, needs_input_grad: Sequence[bool], has_grad: Sequence[bool]
) -> dict[int, Node]:
    """Return the gradient expression of each input that has one, by the input's position.

    `has_grad` marks the outputs that receive a gradient. Those incoming gradients are read as further inputs,
    numbered after the program's inputs and outputs.
    """
    first = len(program.inputs) + len(program.outputs)
    seeds = [
        (node, GradientTerm(cast(spec.leaf(first + index), node.compute_dtype), node.axes | spec.axes))
        for index, (spec, node) in enumerate(zip(program.outputs, program.results, strict=True))
        if has_grad[index]
    ]
    leaves = {index: spec.leaf(index) for index, spec in enumerate(program.inputs) if needs_input_grad[index]}
    found = {}
    terms = gradients(seeds, list(leaves.values()), program.row)
    for (index, leaf), term in zip(leaves.items(), terms, strict=True):
        if term:
            summed = term.domain - leaf.axes
            found[index] = Node("total", (term.value,), leaf.compute_dtype, summed) if summed else term.value
    return dict(zip(found, expand_rows(found.values()), strict=True))


def _reusable_results(program: Program) -> dict[Node, int]:
    """Map each result that backward may read, and needn't compute again, to its tensor's position.

    An output qualifies if its dtype holds every digit, and if it can't change before backward.
    """
    copies = {(spec, spec.leaf(at)) for at, spec in enumerate(program.inputs) if at in program.unsaved}
    outputs = zip(program.outputs, expand_rows(program.results), strict=True)
    reusable = {}
    for position, (spec, node) in enumerate(outputs, len(program.inputs)):
        if position in program.unsaved or spec.axes != node.axes:
            continue
        is_exact = (spec, node) in copies or (
            spec.dtype == FLOAT_DTYPES.get(node.compute_dtype) and node.args
        )
        is_elementwise = node.axes >= program.row and node.op not in ("total", *SCANS)
        if is_exact and (is_elementwise or node.op in REDUCTIONS):
            reusable[node] = position
    return reusable


def _tensors_read(roots: Sequence[Node], program: Program) -> set[int]:
    """Return the positions of the program's inputs and outputs that these gradient expressions read."""
    reusable = _reusable_results(program)
    nodes = walk(roots, reusable)
    used = {*roots, *(arg for node in nodes for arg in node.args)}
    inputs = {node.attr for node in nodes if node.op == "input" and node.attr < len(program.inputs)}
    return inputs | {position for node, position in reusable.items() if node in used}


def _with_copies(program: Program, read: set[int]) -> Program:
    """Add a copy of each full-size input that backward reads and may not save, as one more output."""
    outputs, results = list(program.outputs), list(program.results)
    for at, spec in enumerate(program.inputs):
        if at not in read or at not in program.unsaved:
            continue
        if spec.axes == program.axes and "float" in spec.dtype and not spec.index_map:
            outputs.append(spec)
            results.append(spec.leaf(at))
    return replace(program, outputs=tuple(outputs), results=tuple(results))


def _floating(specs: Sequence[TensorSpec]) -> list[bool]:
    return ["float" in spec.dtype for spec in specs]


@lru_cache(maxsize=1024)
def training(program: Program, needs_input_grad: tuple[bool, ...]) -> AutogradPlan:
    """Decide which statistics the forward program also outputs, and which tensors are saved for backward."""
    reached = _input_gradients(program, needs_input_grad, _floating(program.outputs))
    backward = reached.values()
    computed = set(walk(expand_rows(program.results)))
    # The pass that computes `deviations` also computes the sum of its operand, so that sum can be saved too.
    computed |= {
        Node("sum", (cast(n.args[0], "f64"),), "f64", n.attr) for n in computed if n.op == "deviations"
    }
    statistics = [
        n for n in walk(backward, _reusable_results(program)) if n.op in REDUCTIONS and n in computed
    ]
    specs = [dense_spec(FLOAT_DTYPES[node.compute_dtype], sorted(node.axes)) for node in statistics]
    forward = replace(program, outputs=(*program.outputs, *specs), results=(*program.results, *statistics))
    # A second derivative sends gradients to the statistics too.
    every_gradient = list(_input_gradients(forward, needs_input_grad, _floating(forward.outputs)).values())
    forward = _with_copies(forward, _tensors_read(every_gradient, forward))
    saved, floating = _tensors_read(every_gradient, forward), _floating(forward.outputs)
    for at, spec in enumerate(program.inputs):
        if spec.index_map and spec.index_map.indices is not None and (at in reached or at in saved):
            saved.add(spec.index_map.indices)
    active: set[Node] = set()
    for node in walk(forward.results):
        is_reached = needs_input_grad[node.attr] if node.op == "input" else not active.isdisjoint(node.args)
        if is_reached and node.op != "detach" and node.compute_dtype != "bool":
            active.add(node)
    differentiable = [flag and node in active for flag, node in zip(floating, forward.results, strict=True)]
    unreached = tuple(at for at, flag in enumerate(needs_input_grad) if flag and at not in reached)
    return AutogradPlan(forward, tuple(sorted(saved)), tuple(differentiable), unreached)


@lru_cache(maxsize=1024)
def backward(
    plan: AutogradPlan, needs_input_grad: tuple[bool, ...], has_grad: tuple[bool, ...]
) -> tuple[Program, dict[int, int]]:
    """Return the backward program, and a map from each input that has a gradient to that gradient's position.

    The program takes the saved tensors, and then the gradient of each output that `has_grad` marks. A
    position counts the backward program's outputs. The gradient of an input with an index map has the mapped
    shape. The parts of one `cat` share an output, since each takes a different slice of it. No other
    gradients share memory, as autograd may add to them in place.

    `needs_input_grad` may mark fewer inputs than the plan was made for.
    """
    forward = plan.forward
    specs = forward.inputs + forward.outputs + forward.outputs
    first = len(forward.inputs) + len(forward.outputs)
    positions = [*plan.saved, *(first + index for index, flag in enumerate(has_grad) if flag)]
    leaves = {position: specs[position].leaf(index) for index, position in enumerate(positions)}
    renamed = {specs[position].leaf(position): leaf for position, leaf in leaves.items()}
    renamed |= {
        node: leaves[position] for node, position in _reusable_results(forward).items() if position in leaves
    }
    found = _input_gradients(forward, needs_input_grad, has_grad)
    renumbering = {position: index for index, position in enumerate(positions)}
    inputs = [specs[position].renumbered(renumbering) for position in positions]
    places: dict[object, int] = {}
    written: list[tuple[TensorSpec, Node]] = []
    sources = {}
    for index, node in zip(found, substitute(found.values(), renamed), strict=True):
        spec = forward.inputs[index]
        index_map = spec.index_map
        gradient = spec._replace(index_map=None), node
        key = (index_map.fill, gradient) if index_map and index_map.fill is not None else index
        if key not in places:
            places[key] = len(written)
            written.append(gradient)
        sources[index] = places[key]
    outputs, results = tuple(spec for spec, _ in written), tuple(node for _, node in written)
    return Program(tuple(inputs), outputs, results, forward.row), sources


@lru_cache(maxsize=1024)
def scan_gradient(spec: TensorSpec, scan: Node) -> Program:
    """Return the program that sums a scan's incoming gradient in the opposite direction."""
    [other] = set(SCANS) - {scan.op}
    sums = Node(other, (spec.leaf(0),), scan.compute_dtype, scan.attr)
    return Program((spec,), (spec,), (sums,), scan.attr)
