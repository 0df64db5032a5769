"""In forward mode, second derivatives of torch's layer and instance norms are wrong, so we spell them out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from opcost.fusion.proxy import TorchFunction
from opcost.torch_private.dispatch import Args, Kwargs
from opcost.torch_private.kernels import in_forward_mode


def _spelled_out(
    eager: Tensor,
    x: Tensor,
    dims: range,
    eps: float,
    weight: Tensor | None,
    bias: Tensor | None,
    pad: int = 0,
) -> Tensor:
    """In forward mode, compute the norm from simple operators. Otherwise return torch's result, `eager`.

    `pad` is how many of x's dimensions follow those of the weight and the bias.
    """
    if not (in_forward_mode() and x.numel()):
        return eager
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    centred = wide - wide.mean(tuple(dims), keepdim=True)
    result = centred * torch.rsqrt(centred.square().mean(tuple(dims), keepdim=True) + eps)
    if weight is not None:
        result = result * weight.view(weight.shape + (1,) * pad)
    if bias is not None:
        result = result + bias.view(bias.shape + (1,) * pad)
    return result.to(eager.dtype).contiguous()


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`F.layer_norm`, with right derivatives in forward mode."""
    eager = F.layer_norm(input, normalized_shape, weight, bias, eps)
    return _spelled_out(eager, input, range(-len(normalized_shape), 0), eps, weight, bias)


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
    """`F.instance_norm`, with right derivatives in forward mode."""
    eager = F.instance_norm(input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)
    if not use_input_stats:
        return eager
    return _spelled_out(eager, input, range(2, input.dim()), eps, weight, bias, pad=input.dim() - 2)


class ForwardModeNorms(TorchFunctionMode):
    """Replaces torch's layer and instance norms while a fused function runs as plain torch code."""

    def __torch_function__(
        self, func: TorchFunction, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if func is F.layer_norm:
            func = layer_norm
        elif func is F.instance_norm:
            func = instance_norm
        return func(*args, **kwargs or {})
