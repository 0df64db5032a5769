"""Fold the two ends of a squeeze-and-excitation block into the convolutions beside them.

The block takes each channel's mean, makes a *gate* of those, and multiplies the images by the gate. The mean
and the product would each be one more pass over the images. Instead, the depthwise convolution before them
sums its outputs while they are in the cache, and the pointwise one after them multiplies as it reads.
"""

from __future__ import annotations

from collections.abc import Collection
from itertools import groupby

import torch
from torch.fx import Graph, Node

from opcost.backends.cpu import products
from opcost.graph.aliasing import Aliasing
from opcost.graph.epilogues import epilogue_strides
from opcost.graph.kinds import job_inputs
from opcost.graph.kinds.convolution import shape_of
from opcost.graph.kinds.record import broadcast_strides
from opcost.graph.nodes import arguments_of, aten_name, first_arg, readers, spec_of
from opcost.graph.regions import GatedInput, GraphStep, Region, factors_of
from opcost.lowering.sizes import Symbolic


def fold_excitation(graph: Graph, steps: list[GraphStep], folds_gates: bool) -> list[GraphStep]:
    """Return the steps without each mean and each product with a gate that a convolution has taken over."""
    regions = [step for step in steps if isinstance(step, Region)]
    if not any(map(_is_plain_convolution, regions)):
        return steps
    aliasing = Aliasing(graph)
    kept: list[GraphStep] = []
    for _, between_fences in groupby(steps, lambda step: aliasing.is_fence(step.nodes[0])):
        stretch = list(between_fences)
        regions = [step for step in stretch if isinstance(step, Region)]
        kernels = {region.nodes[0]: region for region in filter(_is_lone_kernel, regions)}
        for region in filter(_is_plain_convolution, regions):
            _fold_mean(region, kernels, aliasing)
            if folds_gates:
                _fold_gate(region, kernels, aliasing)
        folded = {kernels[node] for region in regions for node in region.nodes[1:] if node in kernels}
        kept += [step for step in stretch if step not in folded]
    return kept


def _fold_mean(region: Region, kernels: Collection[Node], aliasing: Aliasing) -> None:
    """Give a depthwise convolution the mean of one of its outputs, if that is among the `kernels`."""
    [group] = region.groups
    [call] = group.products
    if not products.takes_means(shape_of(call)):
        return
    strides = epilogue_strides(group)
    assert strides is not None
    for images, steps in zip(group.outputs, strides[len(group.inputs) :], strict=True):
        # An epilogue may store a transpose of the sums, which has their shape if two sizes are equal.
        if steps != broadcast_strides(images):
            continue
        for user in images.users:
            if user in kernels and _is_image_mean(user, call, aliasing):
                region.mean = user
                region.nodes, region.outputs = [*region.nodes, user], [*region.outputs, user]
                return


def _fold_gate(region: Region, kernels: Collection[Node], aliasing: Aliasing) -> None:
    """Give a pointwise convolution the product that is its input, if that is among the `kernels`."""
    [call] = region.groups[0].products
    x = factors_of(call)[0]
    if x not in kernels or not products.takes_gate(shape_of(call)):
        return
    if list(readers(x)) != [call] or x in call.args[1:]:
        return
    if gated := _gated_input(x, aliasing):
        region.gated, region.nodes = gated, [*region.nodes, x]
        region.inputs = job_inputs(region)


def _is_plain_convolution(region: Region) -> bool:
    """Return whether a region is a convolution in one or two dimensions, with a fixed number of channels."""
    if region.kind != "convolution":
        return False
    [call] = region.groups[0].products
    if len(spec_of(call).shape) > 4 or arguments_of(call)["transposed"]:
        return False
    return not any(isinstance(spec_of(x).shape[1], Symbolic) for x in (call, first_arg(call)))


def _is_lone_kernel(region: Region) -> bool:
    """Return whether a region is a kernel for one operator, on float32 tensors of the CPU."""
    if region.kind != "kernel" or len(region.nodes) > 1 or region.needs_grad or region.in_place:
        return False
    specs = [spec_of(node) for node in (*region.inputs, *region.outputs)]
    return all(spec.dtype == torch.float32 and spec.device.type == "cpu" for spec in specs)


def _is_channels_last(images: Node) -> bool:
    spec = spec_of(images)
    return spec.same_layout(spec.dense((0, *range(2, len(spec.shape)), 1)))


def _is_image_mean(call: Node, convolution: Node, aliasing: Aliasing) -> bool:
    """Return whether a call averages each channel of each image, as the convolution's kernel can."""
    if aten_name(call) != "mean":
        return False
    images, spec = first_arg(call), spec_of(call)
    rank = len(spec_of(images).shape)
    if spec_of(images).shape != spec_of(convolution).shape or not _is_channels_last(images):
        return False
    if {dim % rank for dim in arguments_of(call).get("dim") or ()} != set(range(2, rank)):
        return False
    return spec.same_layout(spec.dense(range(len(spec.shape)))) and not aliasing.may_change(images)


def _gated_input(call: Node, aliasing: Aliasing) -> GatedInput | None:
    """Return the factors of a call that multiplies images by a gate, if it can as well be made later."""
    factors = call.all_input_nodes
    if aten_name(call) != "mul" or len(factors) != 2:
        return None
    if not aliasing.is_private(call) or any(map(aliasing.may_change, factors)):
        return None
    shape = spec_of(call).shape
    for images, gate in (factors, factors[::-1]):
        if (
            spec_of(images).shape == shape
            and _is_channels_last(images)
            and len(spec_of(gate).shape) == len(shape)
        ):
            _, channel, *pixels = broadcast_strides(gate)
            if channel == 1 and not any(pixels):
                return GatedInput(images, gate)
    return None
