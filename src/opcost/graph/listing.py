"""Print a partitioned graph, for the `explain` option."""

from __future__ import annotations

from collections.abc import Sequence

from opcost.graph.nodes import is_opaque, is_tensor, origin_of, spec_of
from opcost.graph.regions import GraphStep, Region
from opcost.lowering.sizes import hint
from opcost.torch_private.dispatch import schema_of


def operators_of(step: GraphStep) -> list[str]:
    """Return the names of the operators that a step runs."""
    return [
        origin_of(node).operation if is_opaque(node) else schema_of(node.target).name.removeprefix("aten.")
        for node in step.nodes
    ]


def _line(step: GraphStep, format: str) -> str:
    kind, reason = (step.kind, "") if isinstance(step, Region) else ("torch", f": {step.reason}")
    shapes = [
        "x".join(str(hint(size)) for size in spec_of(v).shape) or "scalar"
        for v in step.outputs
        if is_tensor(v)
    ]
    modules = ", ".join(filter(None, dict.fromkeys(origin_of(node).module for node in step.nodes)))
    results = f" -> {', '.join(shapes)}" if shapes else ""
    results += f" as {format}" if format else ""
    return f"{kind:<13} {', '.join(operators_of(step))}{results}{f' in {modules}' if modules else ''}{reason}"


def describe(steps: Sequence[GraphStep], linked: Sequence[GraphStep] = ()) -> str:
    """Return a line for each step, in running order, with the sizes of the call that was traced.

    The steps that are `linked` say in which formats frozen weights are kept.
    """
    formats = {step.nodes[0]: step.format for step in linked if isinstance(step, Region)}
    regions = sum(isinstance(step, Region) for step in steps)
    heading = f"Regions: {regions}. Calls left to torch: {len(steps) - regions}."
    return "\n".join([heading, *(_line(step, formats.get(step.nodes[0], "")) for step in steps)])
