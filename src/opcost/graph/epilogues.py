"""Decide whether elementwise work can be an epilogue, which runs on a product's sums before the store."""

from __future__ import annotations

from collections.abc import Sequence

from torch.fx import Node

from opcost.compiler.program import Dims, TensorSpec
from opcost.graph.nodes import aten_name, spec_of
from opcost.graph.regions import FusionGroup, factors_of
from opcost.lowering.sizes import Size
from opcost.lowering.sources import InputSource
from opcost.lowering.strides import merged_stride

Strides = tuple[Size, ...]


def may_share_input(products: Sequence[Node]) -> bool:
    """Return whether these products fit one epilogue: at most one, or two alike on one input.

    A pair must be matrix products with weights of one shape, as the gate and the value of a SwiGLU are.
    """
    if len(products) != 2:
        return len(products) < 2
    (x, weight), (other_x, other_weight) = map(factors_of, products)
    matrices = all(aten_name(product) != "convolution.default" for product in products)
    return matrices and x is other_x and spec_of(weight).shape == spec_of(other_weight).shape


def epilogue_strides(group: FusionGroup) -> list[Strides] | None:
    """Return the strides of an epilogue's inputs and then its outputs along the product's result.

    Returns None if the group can't be an epilogue: it reduces, it moves elements, it has other loops than the
    product's, or one of its tensors has no single stride along a dimension of the result.
    """
    program, sizes, count = group.translation.program, group.translation.sizes, len(group.products)
    sums, sources = program.inputs[0], group.translation.sources[count:]

    def axes(slot: TensorSpec) -> Dims:
        return tuple(tuple(axis for axis in dim if sizes[axis] != 1) for dim in slot.dims)

    loops = {axis for axis in program.axes if sizes[axis] != 1}
    if program.reads_elsewhere:
        return None
    if program.row or any(axes(slot) != axes(sums) for slot in program.inputs[:count]):
        return None
    if any(not loops <= slot.axes for slot in (sums, *program.outputs)):
        return None
    inputs = [
        group.fragment_inputs[s.position] for s in sources if isinstance(s, InputSource) and not s.views
    ]
    if len(inputs) < len(sources):
        return None
    found = []
    for slot, tensor in zip(
        (*program.inputs[count:], *program.outputs), (*inputs, *group.outputs), strict=True
    ):
        steps = slot.axis_strides(sizes, spec_of(tensor).strides)  # type: ignore[arg-type]
        strides = [
            merged_stride([sizes[axis] for axis in dim], [steps.get(axis, 0) for axis in dim]) if dim else 0
            for dim in axes(sums)
        ]
        if None in strides:
            return None
        found.append(tuple(stride or 0 for stride in strides))
    return found
