"""Cost rules for normalisation layers and their gradients.

The statistics that a kernel returns for its backward pass differ by device, and are left out of the bytes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import compress

from torch import Tensor

from opcost.costs import Cost
from opcost.counting.registry import formula
from opcost.counting.rules.common import (
    Results,
    count_given,
    first_tensor,
    needing_gradient,
    per_input,
    reduction_steps,
    with_bytes,
    work,
)
from opcost.counting.rules.reductions import norm_of
from opcost.runtime.tensors import size

_STANDARDISE = (
    "the variance's 4n, eps added, an rsqrt and n scalings; then n each for the weight and the bias"
)
_GRADIENT = (
    "2n to standardise again; for the input's gradient 7n, and n with a weight; "
    "2n for the weight's and n for the bias's, less one for each parameter"
)


def layer_norm_of(values: int, groups: int, affine: int) -> Cost:
    """Return the cost of normalising ``values`` elements in ``groups``. ``affine`` counts weight and bias."""
    return work((5 + affine) * values + groups, rsqrt=groups)


def _rows(x: Tensor, normalized_shape: Sequence[int]) -> int:
    return size(x) // max(math.prod(normalized_shape), 1)


@formula("native_layer_norm quantized.layer_norm", f"for each row of n: {_STANDARDISE}")
def layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, *, out: Results
) -> Cost:
    cost = layer_norm_of(size(x), _rows(x, shape), count_given(weight, bias))
    return with_bytes(cost, reads=[x, weight, bias], writes=first_tensor(out))


@formula("native_group_norm", f"for each group of n: {_STANDARDISE}")
def group_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *, group: int, out: Results) -> Cost:
    cost = layer_norm_of(size(x), x.size(0) * group, count_given(weight, bias))
    return with_bytes(cost, reads=[x, weight, bias], writes=first_tensor(out))


@formula(
    "_fused_rms_norm",
    "for each row of n: n squares, their mean, eps added, an rsqrt, n scalings; n for the weight",
)
def rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, *, out: Results) -> Cost:
    rows = _rows(x, shape)
    return with_bytes(
        work((3 + count_given(weight)) * size(x) + rows, rsqrt=rows),
        reads=[x, weight],
        writes=first_tensor(out),
    )


@formula(
    "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional cudnn_batch_norm "
    "miopen_batch_norm _batch_norm_with_update _batch_norm_with_update_functional",
    f"for each channel of n, in training: {_STANDARDISE}, and 7 to update the running statistics. "
    "In eval: eps added, an rsqrt, and 2n; then n each for the weight and the bias",
)
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    training: bool = True,
    out: Results,
) -> Cost:
    channels, affine, running = x.size(1), count_given(weight, bias), [running_mean, running_var]
    if training:
        cost = layer_norm_of(size(x), channels, affine) + work(7 * channels * count_given(running_mean))
    else:
        cost = work((2 + affine) * size(x) + channels, rsqrt=channels)
    return with_bytes(
        cost, reads=[x, weight, bias, running], writes=[first_tensor(out), running if training else None]
    )


@formula(
    "_native_batch_norm_legit_no_training _batch_norm_no_update",
    "for each channel of n: eps added, an rsqrt, and 2n; then n each for the weight and the bias",
)
def frozen_batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    var: Tensor | None,
    *,
    out: Results,
) -> Cost:
    return batch_norm(x, weight, bias, running_mean=mean, running_var=var, training=False, out=out)


def _gradients(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    groups: int,
    features: int,
    needs_input_grad: Sequence[bool],
    out: Sequence[Tensor],
) -> Cost:
    """Return a norm's backward cost, given which of its input, weight and bias need a gradient.

    dx = rstd * (h - mean(h) - y * mean(h * y)), where h = g * weight and y is the standardised x. ``groups``
    is 0 where the statistics are constants, so that dx = rstd * h.
    """
    n = size(x)
    to_input, to_weight, to_bias = needs_input_grad
    ops = 0
    if to_weight or (to_input and groups):  # x is standardised again.
        ops += 2 * n
    if to_input:
        ops += (7 * n if groups else n) + n * count_given(weight)
    if to_weight:
        ops += n + reduction_steps(n, features)
    if to_bias:
        ops += reduction_steps(n, features)
    return with_bytes(work(ops), reads=[grad, x, weight], writes=list(compress(out, needs_input_grad)))


@formula("native_layer_norm_backward", f"for each row of n: {_GRADIENT}")
def layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: Sequence[int],
    *,
    weight: Tensor | None,
    output_mask: Sequence[bool],
    out: Sequence[Tensor],
) -> Cost:
    return _gradients(grad, x, weight, _rows(x, shape), math.prod(shape), output_mask, out)


@formula("native_group_norm_backward", f"for each group of n: {_GRADIENT}")
def group_norm_backward(
    grad: Tensor,
    x: Tensor,
    *,
    weight: Tensor | None,
    group: int,
    output_mask: Sequence[bool],
    out: Sequence[Tensor],
) -> Cost:
    return _gradients(grad, x, weight, x.size(0) * group, x.size(1), output_mask, out)


@formula(
    "native_batch_norm_backward batch_norm_backward",
    f"for each channel of n: {_GRADIENT}. In eval, the input's gradient is only a scaling",
)
def batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    *,
    train: bool = False,
    update: bool = False,
    output_mask: Sequence[bool],
    out: Sequence[Tensor],
) -> Cost:
    groups = x.size(1) if train or update else 0
    return _gradients(grad, x, weight, groups, x.size(1), output_mask, out)


@formula(
    "cudnn_batch_norm_backward miopen_batch_norm_backward",
    f"for each channel of n: {_GRADIENT}",
    by_shape=False,
)
def library_batch_norm_backward(x: Tensor, grad: Tensor, weight: Tensor, *, out: Sequence[Tensor]) -> Cost:
    to_input, to_weight = needing_gradient([x, weight])
    return _gradients(grad, x, weight, x.size(1), x.size(1), [to_input, to_weight, to_weight], out)


@formula(
    "_fused_rms_norm_backward",
    "for each row of n: n to scale again; 5n for the input's gradient, and n with a weight; 2n for the "
    "weight's",
)
def rms_norm_backward(
    grad: Tensor, x: Tensor, shape: Sequence[int], *, weight: Tensor | None, output_mask: Sequence[bool]
) -> Cost:
    n = size(x)
    to_input, to_weight = output_mask
    ops = n
    if to_input:
        ops += (5 + count_given(weight)) * n
    if to_weight:
        ops += n + reduction_steps(n, math.prod(shape))
    return work(ops)


@formula("_weight_norm_interface", "for each slice of n: its norm, a division and n scalings")
def weight_norm(v: Tensor, g: Tensor) -> Cost:
    return norm_of(size(v), size(g), 2) + work(size(g) + size(v))


@formula("_weight_norm_interface_backward", "for each slice of n: sum(grad * v), 3n for v's gradient, and 4")
def weight_norm_backward(grad: Tensor, v: Tensor, g: Tensor) -> Cost:
    return work(4 * size(v) + reduction_steps(size(v), size(g)) + 4 * size(g))


# The steps of SyncBatchNorm.
per_input("batch_norm_stats batch_norm_update_stats", "the variance's 4", work(4))
per_input("batch_norm_elemt", "(x - mean) * rstd * weight + bias", work(4))
per_input("batch_norm_backward_reduce", "the sums of g and g * (x - mean)", work(4))
per_input("batch_norm_backward_elemt", "(g - a - (x - mean) * b) * c", work(5))


@formula(
    "batch_norm_gather_stats batch_norm_gather_stats_with_counts",
    "8 to merge each process's statistics for each channel, and an rsqrt for each channel",
)
def gather_statistics(x: Tensor, means: Tensor) -> Cost:
    return work(8 * size(means), rsqrt=means.size(-1))
