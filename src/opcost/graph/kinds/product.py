"""Matrix products with their epilogues."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Node

from opcost.backends.cpu import products
from opcost.graph.epilogues import epilogue_strides
from opcost.graph.kinds.record import (
    JobCall,
    Kind,
    Packing,
    operand,
    padded,
    strides_of,
)
from opcost.graph.nodes import spec_of
from opcost.graph.regions import FusionGroup, Region, factors_of
from opcost.lowering.refusals import Reason, Refusal
from opcost.lowering.sizes import hint
from opcost.lowering.values import dtype_name

LEAST_ROUNDED = 32  # A weight with fewer rows or columns is mostly padding in an integer format.


def check_dtypes(call: Node) -> Reason | None:
    """Return why a product or a convolution is left to torch for its dtypes, or None."""
    dtype = spec_of(call).dtype
    if any(spec_of(x).dtype != dtype for x in call.all_input_nodes):
        return Reason(Refusal.DTYPE, "has operands that differ in dtype")
    if products.prefers_torch(dtype_name(dtype)):
        return Reason(Refusal.NO_GAIN, f"is faster in torch, in {dtype_name(dtype)} on this CPU")
    return None


def _check(call: Node) -> Reason | None:
    x, spec = factors_of(call)[0], spec_of(call)
    rows, terms = map(hint, spec_of(x).shape[-2:])
    if spec.dtype == torch.float32 and products.suits_matrix_unit(rows, terms, hint(spec.shape[-1])):
        return Reason(Refusal.NO_GAIN, "is faster in torch, which uses this CPU's matrix unit")
    return check_dtypes(call)


def bound_epilogue(group: FusionGroup, rank: int, at: int) -> products.BoundEpilogue:
    """Describe a group's epilogue, with its strides padded as `padded` does."""
    found: Any = group.translation
    strides: Any = tuple(padded(steps, rank, 0, at) for steps in epilogue_strides(group) or ())
    return products.BoundEpilogue(
        products.Epilogue(found.program, len(group.products)), found.numbers, strides
    )


def _weights(group: FusionGroup) -> list[Node]:
    return [factors_of(call)[1] for call in group.products]


def _packings(region: Region, frozen: Collection[Node]) -> list[Packing]:
    """Pack the weights of each group whose weights are all frozen matrices."""
    if region.stored:
        return []
    x = factors_of(region.groups[0].products[0])[0]
    weights, terms = _frozen_matrices(region, frozen), hint(spec_of(x).shape[-1])
    if weights and products.can_pair(terms, operand(x, padded(strides_of(x), 3, 0))):
        return _all_packed(weights, products.PAIRS)
    packings = []
    for weights in map(_weights, region.groups):
        if all(weight in frozen and len(spec_of(weight).shape) == 2 for weight in weights):
            packings += [Packing(weight, products.pack_matmul_weight) for weight in weights]
    return packings


def _roundings(region: Region, frozen: Collection[Node], format: str) -> list[Packing]:
    weights = _frozen_matrices(region, frozen)
    if all(min(map(hint, spec_of(weight).shape)) < LEAST_ROUNDED for weight in weights):
        return []
    return _all_packed(weights, format)


def _frozen_matrices(region: Region, frozen: Collection[Node]) -> list[Node]:
    """Return all of a region's weights if each is a frozen matrix, and else none."""
    weights = [weight for group in region.groups for weight in _weights(group)]
    return weights if all(weight in frozen and len(spec_of(weight).shape) == 2 for weight in weights) else []


def _all_packed(weights: list[Node], format: str) -> list[Packing]:
    return [Packing(weight, products.pack_matmul_weight, (format,), format) for weight in weights]


def _stored_parts(call: Any) -> tuple[products.Scaling, list[Node]]:
    """Return how a call of `dequantize` scales its integers, and the three tensors that a kernel is given."""
    integers, scales, zeros, _ = call.args
    group = hint(spec_of(integers).shape[1]) // hint(spec_of(scales).shape[1])
    scaling = products.Scaling(group, dtype_name(spec_of(scales).dtype), has_zeros=zeros is not None)
    return scaling, [integers, scales, zeros or integers]


def _product(region: Region) -> list[JobCall]:
    """Describe the products on one input, with their epilogues, as one batched matrix product."""
    x = factors_of(region.groups[0].products[0])[0]
    groups, operands = [], [x]
    for group in region.groups:
        weights, scalings = _weights(group), []
        is_packed = all(weight in region.packed for weight in weights)
        matrices = tuple(operand(weight, padded(strides_of(weight), 3, 0)) for weight in weights)
        dtype = "int8" if region.stored else region.format
        if dtype:
            matrices = tuple(matrix._replace(dtype=dtype) for matrix in matrices)
        for weight in weights:
            if region.stored:
                scaling, parts = _stored_parts(region.stored[weight])
                scalings.append(scaling)
                operands += parts
            else:
                operands.append(region.packed[weight] if is_packed else weight)
        columns: Any = spec_of(weights[0]).shape[-1]
        epilogue = bound_epilogue(group, 3, 0)
        groups.append(products.WeightGroup(columns, matrices, is_packed, epilogue, tuple(scalings)))
        operands += [*group.inputs, *group.outputs]
    arguments = *padded(spec_of(x).shape, 3, 1), operand(x, padded(strides_of(x), 3, 0)), tuple(groups)
    return [JobCall(products.matmul_job, arguments, operands)]


PRODUCT = Kind(
    _product,
    noun="a matrix product",
    operators=("mm.default", "bmm.default", "addmm.default", "baddbmm.default"),
    check=_check,
    has_epilogue=True,
    packings=_packings,
    roundings=_roundings,
)
