"""Cost rules for convolutions. A tap is one position of the kernel, and those that fall on padding count."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from opcost.costs import Cost
from opcost.counting.registry import formula
from opcost.counting.rules.common import count_given, reduction_steps, with_bytes, work
from opcost.counting.rules.products import macs
from opcost.runtime.tensors import distinct_bytes, size

_WORDS = "kernel size x input channels / groups MACs for each output element, and one addition for a bias"
_TRANSPOSED = "kernel size x output channels / groups MACs for each input element; one addition for a bias"


def convolution_of(
    x: Tensor, weight: Sequence[int], out: Tensor, *, transposed: bool, bias: Tensor | None = None
) -> Cost:
    """Return the cost of a convolution from its input, the shape of its weight, and its output."""
    products = macs(size(x if transposed else out) * math.prod(weight[1:]), x)
    return products + work(size(out) * count_given(bias))


@formula(
    "convolution _convolution convolution_overrideable conv1d conv2d conv3d _conv_depthwise2d "
    "conv_depthwise3d _slow_conv2d_forward slow_conv3d_forward slow_conv_dilated2d slow_conv_dilated3d "
    "mkldnn_convolution _nnpack_spatial_convolution cudnn_convolution miopen_convolution "
    "miopen_depthwise_convolution _mps_convolution",
    f"{_WORDS}. If transposed: kernel size x output channels / groups for each input element",
)
def convolution(
    x: Tensor, weight: Tensor, *, bias: Tensor | None = None, transposed: bool = False, out: Tensor
) -> Cost:
    return convolution_of(x, weight.shape, out, transposed=transposed, bias=bias)


@formula(
    "conv_transpose1d conv_transpose2d conv_transpose3d slow_conv_transpose2d slow_conv_transpose3d "
    "cudnn_convolution_transpose miopen_convolution_transpose _mps_convolution_transpose",
    _TRANSPOSED,
)
def transposed_convolution(x: Tensor, weight: Tensor, *, bias: Tensor | None = None, out: Tensor) -> Cost:
    return convolution_of(x, weight.shape, out, transposed=True, bias=bias)


@formula(
    "cudnn_convolution_relu cudnn_convolution_add_relu miopen_convolution_relu miopen_convolution_add_relu",
    "a convolution, an addition for each element if there is a residual, and ReLU",
)
def convolution_relu(
    x: Tensor, weight: Tensor, *, z: Tensor | None = None, bias: Tensor | None, out: Tensor
) -> Cost:
    return convolution(x, weight, bias=bias, out=out) + work(size(out) * (1 + count_given(z)))


@formula(
    "mkldnn._convolution_pointwise mkldnn._convolution_pointwise_",
    "a convolution, and one operation for each element for a residual and for an activation",
)
def onednn_convolution(*, arguments: dict[str, Any], out: Tensor) -> Cost:
    x, weight, activation = arguments["X"], arguments["W"], arguments.get("attr", arguments.get("unary_attr"))
    after = count_given(arguments.get("other")) + (activation not in (None, "none"))
    return convolution(x, weight, bias=arguments["B"], out=out) + work(size(out) * after)


@formula("conv_tbc", _WORDS)
def time_batch_channel(x: Tensor, weight: Tensor, bias: Tensor, *, out: Tensor) -> Cost:
    return convolution_of(x, weight.shape[::-1], out, transposed=False, bias=bias)


def _gradients(forward: Cost, values: int, channels: int, needs_input_grad: Sequence[bool]) -> Cost:
    """Return a convolution's backward cost: ``forward`` each for input and weight, and a sum for the bias."""
    bias = work(reduction_steps(values, channels) * sum(needs_input_grad[2:]))
    return forward * sum(needs_input_grad[:2]) + bias


@formula(
    "convolution_backward convolution_backward_overrideable",
    "the forward MACs for the input's gradient and again for the weight's, if needed; a sum for the bias's",
)
def convolution_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    *,
    transposed: bool,
    output_mask: Sequence[bool],
    out: Sequence[Tensor],
) -> Cost:
    forward = convolution_of(x, weight.shape, grad, transposed=transposed)
    reads = [grad, weight if output_mask[0] else None, x if output_mask[1] else None]
    writes = [gradient for gradient, needed in zip(out, output_mask, strict=True) if needed]
    return with_bytes(_gradients(forward, size(grad), grad.size(1), output_mask), reads=reads, writes=writes)


@formula("_slow_conv2d_backward", "as convolution_backward")
def slow_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    *,
    output_mask: Sequence[bool] = (True,) * 3,
    out: Sequence[Tensor],
) -> Cost:
    return convolution_backward(grad, x, weight, transposed=False, output_mask=output_mask, out=out)


def convolution_gradient(
    inputs: list[Tensor], out: Tensor, *, transposed: bool
) -> Callable[[Sequence[bool]], Cost]:
    """Return a convolution's backward cost, as a function of which of its inputs need a gradient."""
    forward = convolution_of(inputs[0], inputs[1].shape, out, transposed=transposed)
    values, channels = size(out), size(inputs[-1])
    sizes, grad_bytes = [distinct_bytes(tensor) for tensor in inputs], distinct_bytes(out)

    def cost(needs_input_grad: Sequence[bool]) -> Cost:
        # The gradient of either factor reads the other one and writes its own.
        traffic = grad_bytes + sum(sizes[:2]) * sum(needs_input_grad[:2])
        traffic += sizes[-1] * sum(needs_input_grad[2:])
        return _gradients(forward, values, channels, needs_input_grad) + Cost(bytes=traffic)

    return cost
