"""Pooling and interpolation of images."""

from __future__ import annotations

from torch.fx import Node

from opcost.backends.cpu import products
from opcost.graph.kinds.convolution import window_shape
from opcost.graph.kinds.record import (
    OTHER_OPTIONS,
    JobCall,
    Kind,
    Layout,
    check_rank,
    check_second_result,
    operand,
)
from opcost.graph.nodes import arguments_of, aten_name, spec_of
from opcost.graph.regions import Region
from opcost.lowering.refusals import Reason


def _check_pooling(call: Node) -> Reason | None:
    if arguments_of(call).get("divisor_override"):
        return OTHER_OPTIONS
    return check_second_result(call) or check_rank(call, 4)


def _pooling(region: Region) -> list[JobCall]:
    given, [out] = arguments_of(region.nodes[0]), region.outputs
    x, channels = given["self"], spec_of(out).shape[1]
    kind = "avg" if aten_name(region.nodes[0]) == "avg_pool2d" else "max"
    shape = window_shape(x, channels, channels, given["kernel_size"], given)
    arguments = kind, shape, spec_of(out).shape[2:], given.get("count_include_pad", True)
    return [JobCall(products.pool_job, (*arguments, operand(x), operand(out)), [x, out])]


def _interpolation(region: Region) -> list[JobCall]:
    given, [out] = arguments_of(region.nodes[0]), region.outputs
    x, scales = given["self"], (given["scales_h"], given["scales_w"])
    sizes = spec_of(x).shape, spec_of(out).shape[2:], scales, given.get("align_corners")
    return [JobCall(products.interpolation_job, (*sizes, operand(x), operand(out)), [x, out])]


def _check_interpolation(call: Node) -> Reason | None:
    """Refuse the scales for which torch's own kernels don't agree on the nearest input."""
    scales = [arguments_of(call)[name] or 1.0 for name in ("scales_h", "scales_w")]
    if all(type(scale) is float and (scale.is_integer() or scale < 1) for scale in scales):
        return None
    return OTHER_OPTIONS


POOLING = Kind(
    _pooling,
    noun="pooling",
    operators=("max_pool2d_with_indices", "avg_pool2d"),
    check=_check_pooling,
    layout=Layout.AS_INPUT,
)
INTERPOLATION = Kind(
    _interpolation,
    noun="interpolation",
    operators=("upsample_nearest2d", "upsample_bilinear2d"),
    check=_check_interpolation,
    layout=Layout.AS_INPUT,
)
