"""Decompositions of losses, `gather` and `one_hot` into elementwise operators and reductions.

A class index picks its element by comparison with each position, so no index can lead outside a tensor. An
index that is out of range raises, as it does in torch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opcost.lowering.checks import require
from opcost.lowering.inputs import positions_dtype
from opcost.lowering.rounding import rounding_once

_NONE, _MEAN = 0, 1
_CHECKED = "_opcost_checked"
"""The attribute that marks an operand as checked, so that a decomposition can call its own operator."""


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    if reduction == _NONE:
        return losses
    return losses.mean() if reduction == _MEAN else losses.sum()


def _checked(x: Tensor) -> Tensor:
    """Return an alias of a tensor that is marked as checked."""
    alias: Tensor = torch.ops.aten.alias.default(x)
    setattr(alias, _CHECKED, True)
    return alias


def _one_hot_mask(index: Tensor, length: int, dim: int) -> Tensor:
    """Return a mask of where the position along `dim` equals `index`, which has size 1 along `dim`."""
    dtype = positions_dtype(length)
    positions = torch.arange(length, dtype=dtype, device=index.device)
    return positions.view(-1, *[1] * (index.dim() - 1 - dim)) == index.to(dtype)


def _in_range(index: Tensor, length: int) -> Tensor:
    return (index >= 0) & (index < length)


def _nll_loss(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int) -> Any:
    """Decompose `nll_loss_forward`, which returns the loss and the total weight of the counted targets."""
    dim = min(1, x.dim() - 1)
    classes, shape = x.shape[dim], (*x.shape[:dim], *x.shape[dim + 1 :])
    fits = target.shape == shape and (weight is None or (weight.shape, weight.dtype) == ((classes,), x.dtype))
    if not (fits and x.numel() and x.is_floating_point() and target.dtype == torch.int64):
        return NotImplemented
    return _picked_losses(x, target, weight, reduction, ignore_index)


@rounding_once
def _picked_losses(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> tuple[Tensor, Tensor]:
    dim = min(1, x.dim() - 1)
    classes, label = x.shape[dim], target.unsqueeze(dim).double()
    counted = label != ignore_index
    require(
        _in_range(label, classes) | ~counted, IndexError, f"a target is out of bounds for {classes} classes"
    )
    chosen = _one_hot_mask(label, classes, dim) & counted
    if weight is not None:
        weight = weight.detach().view(-1, *[1] * (x.dim() - 1 - dim))
    weighted = x if weight is None else x * weight
    losses = -weighted.masked_fill(~chosen, 0).sum(dim)
    weights = counted.squeeze(dim).to(x.dtype) if weight is None else (chosen * weight).sum(dim)
    total = weights.sum()
    if reduction == _NONE:
        return losses, total
    loss = losses.sum() / total if reduction == _MEAN else losses.sum()
    return loss, total


def _gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Any:
    """Add a range check to `gather`. One that takes a single element of each row becomes a masked sum."""
    dim %= max(x.dim(), 1)
    if sparse_grad or not (
        index.dim() == x.dim() > 0 and x.numel() and index.numel() and x.is_floating_point()
    ):
        return NotImplemented
    if index.dtype not in (torch.int32, torch.int64) or _CHECKED in vars(index):
        return NotImplemented
    others = [at for at in range(x.dim()) if at != dim]
    if not all(index.shape[at] <= x.shape[at] for at in others):
        return NotImplemented
    for at in others:
        if index.shape[at] != x.shape[at]:
            x = x.narrow(at, 0, index.shape[at])
    label = index.double()
    require(_in_range(label, x.shape[dim]), RuntimeError, f"an index is out of bounds for dimension {dim}")
    if index.shape[dim] == 1:
        return x.masked_fill(~_one_hot_mask(label, x.shape[dim], dim), 0).sum(dim, keepdim=True)
    return torch.ops.aten.gather.default(x, dim, _checked(index))


def one_hot(tensor: Tensor, num_classes: int = -1) -> Any:
    """Replace `F.one_hot`, whose own decomposition checks no index while it is traced."""
    if num_classes <= 0 or tensor.dtype != torch.int64 or not tensor.numel():
        return NotImplemented
    label = tensor.unsqueeze(-1).double()
    require(_in_range(label, num_classes), RuntimeError, f"class values must be from 0 to {num_classes - 1}")
    return _one_hot_mask(label, num_classes, tensor.dim()).long()


def _same_float_dtype(x: Tensor, target: Tensor) -> bool:
    """Return whether both tensors have one float dtype, and `x` isn't empty."""
    return x.is_floating_point() and x.dtype == target.dtype and bool(x.numel())


def _squared_error(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Any:
    if not _same_float_dtype(x, target):
        return NotImplemented
    error = x - target
    return _reduced(error * error, reduction)


def _huber(x: Tensor, target: Tensor, reduction: int = _MEAN, delta: float = 1.0, scale: float = 1.0) -> Any:
    """Decompose the Huber loss, times `scale`. The smooth L1 loss is this with a scale of 1 / delta."""
    if not _same_float_dtype(x, target) or delta <= 0:
        return NotImplemented
    return _reduced(_huber_losses(x, target, delta, scale), reduction)


@rounding_once
def _huber_losses(x: Tensor, target: Tensor, delta: float, scale: float) -> Tensor:
    error = x - target
    size = error.abs()
    return torch.where(size < delta, error * error * (0.5 * scale), (size - 0.5 * delta) * (delta * scale))


def _smooth_l1(x: Tensor, target: Tensor, reduction: int = _MEAN, beta: float = 1.0) -> Any:
    return _huber(x, target, reduction, beta, 1 / beta) if beta > 0 else NotImplemented


def _binary_entropy(x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN) -> Any:
    """Decompose `binary_cross_entropy` into a range check, its elementwise form and a reduction."""
    if not _same_float_dtype(x, target) or x.shape != target.shape or _CHECKED in vars(x):
        return NotImplemented
    inside = (x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)
    require(inside, RuntimeError, "all elements of input and target should be between 0 and 1")
    losses = torch.ops.aten.binary_cross_entropy.default(_checked(x), target, None, _NONE)
    return _reduced(losses if weight is None else losses * weight.detach().to(x.dtype), reduction)


def _binary_entropy_of_logits(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: int = _MEAN,
) -> Any:
    """Decompose binary cross entropy on logits into two log-sigmoids, which can't overflow."""
    weights_fit = all(t is None or t.dtype == x.dtype for t in (weight, pos_weight))
    if not (_same_float_dtype(x, target) and weights_fit):
        return NotImplemented
    return _reduced(_logit_losses(x, target, weight, pos_weight), reduction)


@rounding_once
def _logit_losses(x: Tensor, target: Tensor, weight: Tensor | None, pos_weight: Tensor | None) -> Tensor:
    positive, negative = (torch.ops.aten.log_sigmoid_forward.default(logits)[0] for logits in (x, -x))
    share = target if pos_weight is None else target * pos_weight.detach()
    losses: Tensor = (target - 1) * negative - share * positive
    return losses if weight is None else losses * weight.detach()


LOSSES: dict[str, Callable[..., Any]] = {
    "aten.nll_loss_forward": _nll_loss,
    "aten.nll_loss2d_forward": _nll_loss,
    "aten.gather": _gather,
    "aten.mse_loss": _squared_error,
    "aten.huber_loss": _huber,
    "aten.smooth_l1_loss": _smooth_l1,
    "aten.binary_cross_entropy": _binary_entropy,
    "aten.binary_cross_entropy_with_logits": _binary_entropy_of_logits,
}
