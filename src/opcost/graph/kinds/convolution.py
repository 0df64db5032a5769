"""Convolutions and transposed convolutions in up to three dimensions, with their epilogues."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import Node

from opcost.backends.cpu import products
from opcost.graph.kinds.product import LEAST_ROUNDED, bound_epilogue, check_dtypes
from opcost.graph.kinds.record import (
    OTHER_OPTIONS,
    JobCall,
    Kind,
    Layout,
    Packing,
    broadcast_strides,
    check_rank,
    operand,
    padded,
    strides_of,
)
from opcost.graph.nodes import arguments_of, first_arg, spec_of
from opcost.graph.regions import Region, factors_of
from opcost.lowering.refusals import Reason, Refusal
from opcost.lowering.sizes import Size, hint
from opcost.lowering.strides import merged_stride

_FEW_VOLUMES = 4
_SMALL_VOLUME = 2**22  # The threads meet twice for each volume, which shows below this many multiplications.


def _check(call: Node) -> Reason | None:
    if reason := check_dtypes(call) or check_rank(call, 3, 4, 5):
        return reason
    given = arguments_of(call)
    if _is_volume(call):
        return _check_volume(call)
    if not given["transposed"]:
        return None
    shape = shape_of(call)
    has_gaps = any(taps < step for taps, step in zip(map(hint, shape.kernel), shape.stride, strict=True))
    is_grouped = shape.groups > 1 and not shape.groups == shape.in_channels == shape.out_channels
    return OTHER_OPTIONS if has_gaps or is_grouped or shape.dilation != (1, 1) else None


def _check_volume(call: Node) -> Reason | None:
    given, weight, depth = arguments_of(call), spec_of(factors_of(call)[1]), _depth(call)
    is_plain = not given["transposed"] and given["groups"] == given["dilation"][0] == 1
    is_even = merged_stride(weight.shape[3:], weight.strides[3:]) is not None
    if not (is_plain and is_even and hint(depth.padding) < hint(depth.kernel)):
        return OTHER_OPTIONS
    batch, _, *size = map(hint, spec_of(call).shape)
    if batch > _FEW_VOLUMES and math.prod(size) * weight.elements < _SMALL_VOLUME:
        return Reason(Refusal.NO_GAIN, "is faster in torch, on many small volumes")
    return None


def window_shape(
    x: Node, channels: Size, groups: Size, kernel: Sequence[Size], given: dict[str, Any]
) -> products.ConvolutionShape:
    """Describe a convolution or a pool as 2-D, leaving out any depth. `given` has the call's arguments."""
    batch, in_channels, *size = spec_of(x).shape

    def pair(values: Sequence[Size], filler: int) -> Any:
        return padded(list(values) * (len(size) // len(values)), 2, filler)[-2:]

    window = pair(kernel, 1), pair(given["stride"] or kernel, 1), pair(given["padding"], 0)
    sizes: Any = batch, in_channels, channels, groups, pair(size, 1)
    return products.ConvolutionShape(*sizes, *window, pair(given.get("dilation", [1]), 1))  # type: ignore[call-arg]


def shape_of(call: Node) -> products.ConvolutionShape:
    given, (x, weight) = arguments_of(call), factors_of(call)
    return window_shape(x, spec_of(call).shape[1], given["groups"], spec_of(weight).shape[2:], given)


def _is_volume(call: Node) -> bool:
    return len(spec_of(call).shape) == 5


def _depth(call: Node) -> products.DepthWindow:
    given, (x, weight) = arguments_of(call), factors_of(call)
    sizes: Any = spec_of(x).shape[2], spec_of(weight).shape[2]
    return products.DepthWindow(sizes[0], sizes[1], given["stride"][0], given["padding"][0])


def _packings(region: Region, frozen: Collection[Node]) -> list[Packing]:
    [call] = region.groups[0].products
    weight, shape = factors_of(call)[1], shape_of(call)
    if weight not in frozen:
        return []
    if arguments_of(call)["transposed"]:
        return [Packing(weight, _pack_transposed, (shape.groups, shape.stride))]
    unit_steps = {*shape.stride, *shape.dilation} == {1}
    if _is_volume(call):
        return [Packing(weight, products.pack_volume_weight, (unit_steps,))]
    return [Packing(weight, _pack, (shape.groups, unit_steps))]


def _roundings(region: Region, frozen: Collection[Node], format: str) -> list[Packing]:
    [call] = region.groups[0].products
    weight, given = factors_of(call)[1], arguments_of(call)
    if weight not in frozen or given["transposed"] or given["groups"] > 1 or _is_volume(call):
        return []
    if min(map(hint, spec_of(weight).shape[:2])) < LEAST_ROUNDED:
        return []
    return [Packing(weight, products.pack_integer_filter, (format,), format)]


def _pack(weight: torch.Tensor, groups: int, unit_steps: bool) -> torch.Tensor:
    return products.pack_convolution_weight(_as_image(weight), groups, unit_steps=unit_steps)


def _pack_transposed(weight: torch.Tensor, groups: int, stride: tuple[int, int]) -> torch.Tensor:
    return products.pack_transposed_weight(_as_image(weight), groups, stride)


def _as_image(weight: torch.Tensor) -> torch.Tensor:
    return weight if weight.dim() == 4 else weight.unsqueeze(2)


def _convolution(region: Region) -> list[JobCall]:
    [group] = region.groups
    [call] = group.products
    x, weight = factors_of(call)
    if region.gated:
        x = region.gated.images
    matrices = (operand(node, padded(strides_of(node), 4, 0, 2)) for node in (x, weight))
    arguments = *matrices, weight in region.packed, bound_epilogue(group, 4, 2)
    operands = [x, region.packed.get(weight, weight), *group.inputs, *group.outputs]
    if region.format:
        rounded = shape_of(call), arguments[0], region.format, arguments[-1]
        return [JobCall(products.integer_convolution_job, rounded, operands)]
    if _is_volume(call):
        return [
            JobCall(products.volume_convolution_job, (shape_of(call), _depth(call), *arguments), operands)
        ]
    if arguments_of(call)["transposed"]:
        out_size = padded(spec_of(call).shape[2:], 2, 1)
        return [
            JobCall(products.transposed_convolution_job, (shape_of(call), out_size, *arguments), operands)
        ]
    gate = averaged = None
    if region.gated:
        gate = operand(region.gated.gate, broadcast_strides(region.gated.gate)[:2])
        operands.append(region.gated.gate)
    if region.mean:
        averaged = len(group.inputs) + group.outputs.index(first_arg(region.mean))
        operands.append(region.mean)
    return [JobCall(products.convolution_job, (shape_of(call), *arguments, gate, averaged), operands)]


CONVOLUTION = Kind(
    _convolution,
    noun="a convolution",
    operators=("convolution.default",),
    check=_check,
    layout=Layout.CHANNELS_LAST,
    has_epilogue=True,
    packings=_packings,
    roundings=_roundings,
)
