"""Cost rules for torchvision's deformable convolution, region pooling and non-maximum suppression."""

from __future__ import annotations

from torch import Tensor

from opcost.costs import Cost
from opcost.counting.registry import formula
from opcost.counting.rules.common import (
    Results,
    first_tensor,
    log2_ceiling,
    needing_gradient,
    reduction_steps,
    work,
)
from opcost.counting.rules.convolution import convolution_of
from opcost.runtime.tensors import has_values, size

_BILINEAR = 7  # Four products and three additions.
_NO_VALUES = "A region with no values counts one for each result"


def _taps(x: Tensor, weight: Tensor, result: Tensor) -> int:
    """Count the input values that a deformable convolution samples."""
    return size(result) // result.size(1) * x.size(1) * weight.size(2) * weight.size(3)


@formula("torchvision.deform_conv2d", "a convolution; for each tap, 7 to sample it and 1 for the mask")
def deformable(x: Tensor, weight: Tensor, *, bias: Tensor, use_mask: bool, out: Tensor) -> Cost:
    sampling = work(_taps(x, weight, out) * (_BILINEAR + use_mask))
    return convolution_of(x, weight.shape, out, transposed=False, bias=bias) + sampling


@formula(
    "torchvision._deform_conv2d_backward",
    "the forward MACs for the weight's gradient and again for the taps', if needed; for each tap, 7 to "
    "sample it again, 8 for the input's gradient, 18 for the offsets' and 2 for the mask's",
    by_shape=False,
)
def deformable_backward(
    grad: Tensor, x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor
) -> Cost:
    to_input, to_weight, to_offset, to_mask, to_bias = needing_gradient([x, weight, offset, mask, bias])
    products = convolution_of(x, weight.shape, grad, transposed=False)
    each = _BILINEAR * (to_weight or to_mask) + 8 * to_input + 18 * to_offset + 2 * to_mask
    sums = work(_taps(x, weight, grad) * each + reduction_steps(size(grad), grad.size(1)) * to_bias)
    return products * (to_weight + (to_input or to_offset or to_mask)) + sums


def _samples(pooled: Tensor, rois: Tensor, scale: float, ratio: int) -> int:
    """Count the points that region pooling samples: ratio x ratio in each bin, or with no ratio its cells."""
    if ratio > 0 or not has_values(rois):
        return size(pooled) * max(ratio, 1) ** 2
    boxes = rois.dequantize() if rois.is_quantized else rois.float()
    spans = (boxes[:, 3:] - boxes[:, 1:3]) * scale / boxes.new_tensor([pooled.size(3), pooled.size(2)])
    return int(spans.ceil().clamp(min=1).long().prod(1).sum()) * pooled.shape[1:].numel()


@formula(
    "torchvision.roi_align torchvision.ps_roi_align torchvision.qroi_align",
    f"for each sample in each bin: 7 to interpolate it and 1 to average it. {_NO_VALUES}",
    by_shape=False,
)
def align(x: Tensor, rois: Tensor, *, spatial_scale: float, sampling_ratio: int, out: Results) -> Cost:
    return work((_BILINEAR + 1) * _samples(first_tensor(out), rois, spatial_scale, sampling_ratio))


@formula(
    "torchvision._roi_align_backward torchvision._ps_roi_align_backward",
    f"a division for each bin, and 4 products and 4 additions for each sample in it. {_NO_VALUES}",
    by_shape=False,
)
def align_backward(grad: Tensor, rois: Tensor, *, spatial_scale: float, sampling_ratio: int) -> Cost:
    return work(size(grad) + 8 * _samples(grad, rois, spatial_scale, sampling_ratio))


_EACH_CELL = f"one operation for each cell that each bin spans. {_NO_VALUES}"


@formula("torchvision.roi_pool torchvision.ps_roi_pool", _EACH_CELL, by_shape=False)
def pool(x: Tensor, rois: Tensor, scale: float, *, out: Results) -> Cost:
    return work(_samples(first_tensor(out), rois, scale, 0))


@formula("torchvision._ps_roi_pool_backward", _EACH_CELL, by_shape=False)
def average_pool_backward(grad: Tensor, rois: Tensor, *, spatial_scale: float) -> Cost:
    return work(_samples(grad, rois, spatial_scale, 0))


@formula("torchvision._roi_pool_backward", "one addition for each bin")
def max_pool_backward(grad: Tensor) -> Cost:
    return work(size(grad))


@formula(
    "torchvision.nms torchvision.qnms",
    "a sort of the n boxes, 3 for each one's area, and 13 for the overlap of each of the n (n - 1) / 2 pairs",
)
def suppression(boxes: Tensor) -> Cost:
    n = boxes.size(0)
    return work(n * (log2_ceiling(n) + 3) + 13 * (n * (n - 1) // 2))
