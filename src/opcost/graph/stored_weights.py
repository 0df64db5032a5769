"""Letting products read a weight's stored integers, in place of the floats that `dequantize` makes."""

from __future__ import annotations

from torch.fx import Node

from opcost.graph.kinds import job_inputs
from opcost.graph.nodes import aten_name, base_and_offset, spec_of
from opcost.graph.regions import GraphStep, Region, factors_of
from opcost.lowering.dequantize import DEQUANTIZE


def read_stored_weights(steps: list[GraphStep]) -> list[GraphStep]:
    """Return the steps without each `dequantize` whose every reader can do without it."""
    for region in steps:
        if isinstance(region, Region) and region.kind == "product" and not region.needs_grad:
            weights = [factors_of(call)[1] for group in region.groups for call in group.products]
            if all(map(_is_stored, weights)):
                region.stored = {weight: base_and_offset(weight)[0] for weight in weights}
                region.inputs = job_inputs(region)
    needed = {base_and_offset(node)[0] for step in steps for node in step.inputs}
    return [step for step in steps if aten_name(step.nodes[0]) != DEQUANTIZE or step.nodes[0] in needed]


def _is_stored(weight: Node) -> bool:
    """Return whether a weight is a whole dequantised matrix, transposed, and its parts are dense."""
    base, spec = base_and_offset(weight)[0], spec_of(weight)
    if aten_name(base) != DEQUANTIZE or spec.shape != spec_of(base).shape[::-1]:
        return False
    parts = [spec_of(part) for part in base.all_input_nodes]
    return spec.strides == (1, spec.shape[0]) and all(part.strides == (part.shape[1], 1) for part in parts)
