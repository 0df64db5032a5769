"""Cost rules for losses and their gradients."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from opcost.costs import Cost
from opcost.counting.registry import formula
from opcost.counting.rules.activations import SIGMOID, softmax_of
from opcost.counting.rules.common import Results, count_given, first_tensor, reduction_steps, with_bytes, work
from opcost.runtime.tensors import has_values, size

_NONE, _MEAN, _SUM = range(3)  # torch's numbers for a reduction.


def _reduced(values: int, reduction: int) -> Cost:
    """Return the cost of a loss's final sum or mean over ``values`` elements."""
    if reduction == _NONE:
        return work()
    divisions = 1 if reduction == _MEAN else 0
    return work(reduction_steps(values, 1) + divisions)


def _pointwise(name: str, words: str, cost: Cost) -> None:
    """Register a loss that does ``cost`` for each element, and then reduces."""

    @formula(name, f"{words} for each element, a product for each kind of weight, and the reduction")
    def _(
        x: Tensor,
        target: Tensor,
        *,
        weight: Tensor | None = None,
        pos_weight: Tensor | None = None,
        reduction: int,
    ) -> Cost:
        values = math.prod(torch.broadcast_shapes(x.shape, target.shape))
        return (cost + work(count_given(weight, pos_weight))) * values + _reduced(values, reduction)


def _pointwise_gradient(name: str, words: str, cost: Cost) -> None:
    """Register the backward operator of a loss whose gradient does ``cost`` for each element."""

    @formula(f"{name}_backward", f"{words} for each element, and a product for a weight")
    def _(*, weight: Tensor | None = None, out: Tensor) -> Cost:
        return (cost + work(count_given(weight))) * size(out)


_pointwise("mse_loss", "(x - y)^2", work(2))
_pointwise("smooth_l1_loss huber_loss", "a difference, a comparison and the quadratic branch's 2", work(4))
_pointwise("soft_margin_loss", "log1p(exp(-x * y))", work(1, exp=1, log1p=1))
_pointwise("binary_cross_entropy", "y log(x) + (1 - y) log(1 - x)", work(5, log=2))
_pointwise("binary_cross_entropy_with_logits", "(1 - y) * x + log1p(exp(-x))", work(3, exp=1, log1p=1))
_pointwise_gradient("mse_loss", "c * g * (x - y)", work(3))
_pointwise_gradient("smooth_l1_loss", "c * g * clamp(x - y, -beta, beta)", work(5))
_pointwise_gradient("huber_loss", "c * g * clamp(x - y, -delta, delta)", work(5))
_pointwise_gradient("soft_margin_loss", "-c * g * y * sigmoid(-x * y)", SIGMOID + work(4))
_pointwise_gradient("binary_cross_entropy", "c * g * (x - y) / (x * (1 - x))", work(6))


@formula(
    "nll_loss_forward nll_loss2d_forward",
    "a lookup for each target, 2 if classes are weighted, and the reduction",
)
def nll_loss(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, *, out: Results) -> Cost:
    cost = work(2 * size(target) * count_given(weight)) + _reduced(size(target), reduction)
    return with_bytes(
        cost, reads=[target, weight], writes=first_tensor(out), extra=size(target) * x.element_size()
    )


@formula(
    "nll_loss_backward nll_loss2d_backward",
    "for each target, a division for a mean and a product for a weight",
)
def nll_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, *, out: Tensor
) -> Cost:
    cost = work(size(target) * ((reduction == _MEAN) + count_given(weight)))
    return with_bytes(cost, reads=[grad, target, weight], writes=out)


@formula(
    "torch_nn._linear_cross_entropy_batch_chunked torch_nn._linear_cross_entropy_batch_chunked_no_reduction",
    "a linear layer, log_softmax and nll_loss; and those gradients that it makes in the same pass",
)
def linear_cross_entropy(x: Tensor, weight: Tensor, *, arguments: dict[str, Any]) -> Cost:
    rows, classes = x.size(0), weight.size(0)
    logits, product = rows * classes, Cost(macs=rows * size(weight))
    cost = product + work(logits * count_given(arguments["linear_bias"]))
    cost += softmax_of(logits, rows) + work(log=rows)
    cost += work(2 * rows * count_given(arguments["weight"]))
    cost += _reduced(rows, {"mean": _MEAN, "sum": _SUM}.get(arguments.get("reduction", ""), _NONE))
    to_input, to_weight, to_bias = (
        arguments.get(f"compute_{name}_grad", False) for name in ("input", "linear_weight", "linear_bias")
    )
    if to_input or to_weight or to_bias:  # The logits' gradient is (softmax - one_hot) * scale.
        cost += work(logits + rows) + product * (to_input + to_weight)
    if to_bias:
        cost += work(reduction_steps(logits, classes))
    return cost


def _samples(x: Tensor) -> int:
    return x.size(0) if x.dim() == 2 else 1


@formula(
    "multi_margin_loss",
    "max(0, margin - x[y] + x)^p, weighted and summed, for each element; and the reduction",
)
def multi_margin(x: Tensor, *, p: int, weight: Tensor | None, reduction: int) -> Cost:
    each = 3 + (p == 2) + count_given(weight)
    return work(size(x) * each + _samples(x)) + _reduced(_samples(x), reduction)


@formula("multi_margin_loss_backward", "the margin, a comparison, a scaling and a sum, for each element")
def multi_margin_backward(grad: Tensor, x: Tensor, *, p: int, weight: Tensor | None) -> Cost:
    return work(size(x) * (4 + (p == 2) + count_given(weight)) + _samples(x))


def _class_pairs(x: Tensor) -> int:
    return size(x) * (x.size(-1) if x.dim() else 1)


@formula(
    "multilabel_margin_loss_forward",
    "max(0, 1 - x[i] + x[j]), summed, for each pair of classes; and the reduction",
)
def multilabel_margin(x: Tensor, *, reduction: int) -> Cost:
    return work(4 * _class_pairs(x)) + _reduced(_samples(x), reduction)


@formula(
    "multilabel_margin_loss_backward", "the margin, a comparison and two additions, for each pair of classes"
)
def multilabel_margin_backward(grad: Tensor, x: Tensor) -> Cost:
    return work(5 * _class_pairs(x))


def _ctc_recursion(log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any) -> Cost:
    """Return the cost of CTC: a three-way logsumexp and an addition for each frame and each target state."""
    if isinstance(input_lengths, Tensor):
        if not has_values(input_lengths):
            return work(9, exp=3, log=1) * (math.prod(log_probs.shape[:2]) * (2 * targets.size(-1) + 1))
        input_lengths, target_lengths = input_lengths.tolist(), target_lengths.tolist()
    cells = sum(
        frames * (2 * labels + 1) for frames, labels in zip(input_lengths, target_lengths, strict=True)
    )
    return work(9, exp=3, log=1) * cells


formula(
    "_ctc_loss _cudnn_ctc_loss miopen_ctc_loss",
    "9, 3 exp and a log for each frame and each of a target's 2 L + 1 states",
)(_ctc_recursion)


@formula("_ctc_loss_backward", "the recursion run backwards, then 4 and 2 exp for each log-probability")
def ctc_loss_backward(
    grad: Tensor, log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any
) -> Cost:
    recursion = _ctc_recursion(log_probs, targets, input_lengths, target_lengths)
    return recursion + work(4, exp=2) * size(log_probs)
