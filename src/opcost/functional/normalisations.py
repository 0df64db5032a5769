"""Normalisation functions and softmax."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from opcost.functional.statistics import TensorPair
from opcost.fusion import forward_mode, is_tracing
from opcost.fusion.library import library_kernel
from opcost.lowering.rounding import is_autocast, to_float32
from opcost.lowering.values import HALF_DTYPES


def _after_residual(norm: Callable[..., Tensor]) -> Callable[..., TensorPair]:
    """Return a definition that adds a residual to its input, and returns the sum's `norm` and the sum."""

    def definition(x: Tensor, residual: Tensor, *rest: object) -> TensorPair:
        total = x + residual
        # On a GPU, autocast gives a norm a float32 result.
        if total.dtype not in HALF_DTYPES or (is_autocast(x) and not x.is_cpu):
            return norm(total, *rest), total
        wide = to_float32(x) + to_float32(residual)
        return norm(wide, *map(to_float32, rest)).to(total.dtype), wide.to(total.dtype)

    return definition


def _plain_layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int], eps: float
) -> Tensor:
    return forward_mode.layer_norm(x, shape, weight, bias, eps)


def _plain_instance_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return forward_mode.instance_norm(x, None, None, weight, bias, eps=eps)


def _plain_rms_norm(x: Tensor, weight: Tensor | None, shape: list[int], eps: float | None) -> Tensor:
    return F.rms_norm(x, shape, weight, eps)


def _instance_norm_and_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    """Return the instance norm, and the variances and means that update the running statistics."""
    normal = _plain_instance_norm(x, weight, bias, eps)
    wide = x.detach().to(torch.promote_types(x.dtype, torch.float32))
    return normal, *torch.var_mean(wide, tuple(range(2, x.dim())))


_layer_norm = library_kernel("layer_norm", _plain_layer_norm)
_rms_norm = library_kernel("rms_norm", _plain_rms_norm)
_add_layer_norm = library_kernel("add_layer_norm", _after_residual(_plain_layer_norm))
_add_rms_norm = library_kernel("add_rms_norm", _after_residual(_plain_rms_norm))
_group_norm = library_kernel("group_norm", lambda x, w, b, groups, eps: F.group_norm(x, groups, w, b, eps))
_instance_norm = library_kernel("instance_norm", _plain_instance_norm)
_instance_norm_with_statistics = library_kernel("tracking_norm", _instance_norm_and_statistics)
_instance_norm_from_running = library_kernel(
    "tracked_norm", lambda x, mean, var, w, b, eps: F.batch_norm(x, mean, var, w, b, eps=eps).contiguous()
)
_batch_norm = library_kernel("batch_norm", lambda *arguments: F.batch_norm(*arguments))
_softmax = library_kernel("softmax", lambda x, dim, dtype: F.softmax(x, dim, dtype=dtype))
_log_softmax = library_kernel("log_softmax", lambda x, dim, dtype: F.log_softmax(x, dim, dtype=dtype))


def _sum_needs_gradient(input: Tensor, residual: Tensor) -> bool:
    """Return whether the sum has to be a step of its own, for a hook on it to see its whole gradient."""
    return not is_tracing() and torch.is_grad_enabled() and (input.requires_grad or residual.requires_grad)


def _shape(shape: Sequence[int]) -> Sequence[int]:
    """Turn a list into a tuple, so that it can be a cache key. torch checks any other value itself."""
    return tuple(shape) if isinstance(shape, list) else shape


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Return `(input - mean) / sqrt(var + eps) * weight + bias`, over the trailing dimensions.

    Args:
        input: A tensor whose shape ends in `normalized_shape`.
        normalized_shape: The sizes of the trailing dimensions to normalise over.
        weight: An optional scale, of `normalized_shape`.
        bias: An optional shift, of `normalized_shape`.
        eps: A number that is added to the variance.
    """
    return _layer_norm((input, weight, bias), (_shape(normalized_shape), eps))


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Return `input / sqrt(mean(input ** 2) + eps) * weight`, with the mean over the trailing dimensions.

    Args:
        input: A tensor whose shape ends in `normalized_shape`.
        normalized_shape: The sizes of the trailing dimensions to normalise over.
        weight: An optional scale, of `normalized_shape`.
        eps: A number that is added to the mean square. With None, torch's default for the dtype is used.
    """
    return _rms_norm((input, weight), (_shape(normalized_shape), eps))


def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> TensorPair:
    """Add `residual` to `input`, and apply `layer_norm` to the sum.

    That takes one kernel, unless the sum needs a gradient. The other arguments are those of `layer_norm`.

    Returns:
        The normalised sum, and the sum itself, which is the next block's residual.
    """
    if _sum_needs_gradient(input, residual):
        total = input + residual
        return layer_norm(total, normalized_shape, weight, bias, eps), total
    return _add_layer_norm((input, residual, weight, bias), (_shape(normalized_shape), eps))


def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> TensorPair:
    """Add `residual` to `input`, and apply `rms_norm` to the sum.

    That takes one kernel, unless the sum needs a gradient. The other arguments are those of `rms_norm`.

    Returns:
        The normalised sum, and the sum itself, which is the next block's residual.
    """
    if _sum_needs_gradient(input, residual):
        total = input + residual
        return rms_norm(total, normalized_shape, weight, eps), total
    return _add_rms_norm((input, residual, weight), (_shape(normalized_shape), eps))


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Return `input` with each sample's groups of channels normalised, and each channel scaled and shifted.

    Args:
        input: A tensor of shape `(batch, channels, ...)`.
        num_groups: The number of groups, which must divide the number of channels.
        weight: An optional scale for each channel.
        bias: An optional shift for each channel.
        eps: A number that is added to the variance.
    """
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
    """Return `input` with each channel of each sample normalised, scaled and shifted.

    Args:
        input: A tensor of shape `(batch, channels, ...)`.
        running_mean: Each channel's running mean, or None.
        running_var: Each channel's running variance, or None.
        weight: An optional scale for each channel.
        bias: An optional shift for each channel.
        use_input_stats: Whether to use the input's own statistics and update any running ones in place. If
            False, the running statistics are used.
        momentum: The weight of the new statistics when the running ones are updated.
        eps: A number that is added to the variance.
    """
    if running_mean is None and running_var is None and use_input_stats:
        return _instance_norm((input, weight, bias), (eps,))
    if (
        running_mean is None
        or running_var is None
        or not (input.numel() and running_mean.shape == running_var.shape == input.shape[1:2])
    ):
        return F.instance_norm(input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)
    if not use_input_stats:
        return _instance_norm_from_running((input, running_mean, running_var, weight, bias), (eps,))
    result, var, mean = _instance_norm_with_statistics((input, weight, bias), (eps,))
    for running, latest in ((running_mean, mean), (running_var, var)):
        running.detach().lerp_(latest.mean(0).to(running.dtype), momentum)
    return result


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Return `input` with each channel normalised over the whole batch, scaled and shifted.

    Args:
        input: A tensor of shape `(batch, channels, ...)`.
        running_mean: Each channel's running mean, or None.
        running_var: Each channel's running variance, or None.
        weight: An optional scale for each channel.
        bias: An optional shift for each channel.
        training: Whether to use the batch's statistics and update any running ones in place. If False, the
            running statistics are used.
        momentum: The weight of the new statistics when the running ones are updated.
        eps: A number that is added to the variance.
    """
    return _batch_norm((input, running_mean, running_var, weight, bias), (training, momentum, eps))


def softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """Return `exp(input) / sum(exp(input))`, with the sum along one dimension.

    Args:
        input: A tensor of any shape.
        dim: The dimension to normalise along.
        _stacklevel: Ignored. It keeps `dtype` in the position that it has in torch.
        dtype: A dtype to cast the input to first.
    """
    return _softmax((input,), (dim, dtype))


def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """Return `input - log(sum(exp(input)))`, with the sum along one dimension.

    Args:
        input: A tensor of any shape.
        dim: The dimension to normalise along.
        _stacklevel: Ignored. It keeps `dtype` in the position that it has in torch.
        dtype: A dtype to cast the input to first.
    """
    return _log_softmax((input,), (dim, dtype))
