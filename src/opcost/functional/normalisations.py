"""Norms and softmax."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from opcost.functional.statistics import Pair, var_mean
from opcost.fusion.ready_made import ready_made


def _add_then(norm: Any) -> Any:
    def definition(x: Tensor, residual: Tensor, *rest: Any) -> Pair:
        total = x + residual
        return norm(total, *rest), total

    return definition


def _plain_layer_norm(x: Tensor, weight: Any, bias: Any, shape: Sequence[int], eps: float) -> Tensor:
    return F.layer_norm(x, shape, weight, bias, eps)


def _plain_rms_norm(x: Tensor, weight: Any, shape: list[int], eps: float | None) -> Tensor:
    return F.rms_norm(x, shape, weight, eps)


_layer_norm = ready_made("layer_norm", _plain_layer_norm)
_rms_norm = ready_made("rms_norm", _plain_rms_norm)
_add_layer_norm = ready_made("add_layer_norm", _add_then(_plain_layer_norm))
_add_rms_norm = ready_made("add_rms_norm", _add_then(_plain_rms_norm))
_group_norm = ready_made("group_norm", lambda x, w, b, groups, eps: F.group_norm(x, groups, w, b, eps))
_instance_norm = ready_made(
    "instance_norm", lambda x, w, b, eps: F.instance_norm(x, None, None, w, b, eps=eps)
)
_tracked_norm = ready_made(
    "tracked_norm", lambda x, mean, var, w, b, eps: F.batch_norm(x, mean, var, w, b, eps=eps).contiguous()
)
_softmax = ready_made("softmax", lambda x, dim, dtype: F.softmax(x, dim, dtype=dtype))
_log_softmax = ready_made("log_softmax", lambda x, dim, dtype: F.log_softmax(x, dim, dtype=dtype))


def _shape(shape: Sequence[int]) -> Sequence[int]:
    """Hashable. Anything but a list is left for torch to judge."""
    return tuple(shape) if isinstance(shape, list) else shape


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """(x - mean) / sqrt(var + eps) * weight + bias, over the trailing dimensions."""
    return _layer_norm((input, weight, bias), (_shape(normalized_shape), eps))


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * weight, over the trailing dimensions."""
    return _rms_norm((input, weight), (_shape(normalized_shape), eps))


def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Pair:
    """`layer_norm(input + residual, ...)`, and that sum, which is the next block's residual."""
    return _add_layer_norm((input, residual, weight, bias), (_shape(normalized_shape), eps))


def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Pair:
    """`rms_norm(input + residual, ...)`, and that sum."""
    return _add_rms_norm((input, residual, weight), (_shape(normalized_shape), eps))


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each group of channels of each sample, then scale and shift each channel."""
    return _group_norm((input, weight, bias), (num_groups, eps))


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel of each sample, by its own statistics or by the running ones."""
    tracked = running_mean is not None and running_var is not None
    if not tracked and (not use_input_stats or running_mean is not None or running_var is not None):
        return F.instance_norm(input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)
    if not use_input_stats:
        return _tracked_norm((input, running_mean, running_var, weight, bias), (eps,))
    result = _instance_norm((input, weight, bias), (eps,))
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            var, mean = var_mean(input, tuple(range(2, input.dim())))
            running_mean.lerp_(mean.mean(0, dtype=running_mean.dtype), momentum)
            running_var.lerp_(var.mean(0, dtype=running_var.dtype), momentum)
    return result


def softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """exp(x) / sum(exp(x)) along a dimension."""
    return _softmax((input,), (dim, dtype))


def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """x - log(sum(exp(x))) along a dimension."""
    return _log_softmax((input,), (dim, dtype))
