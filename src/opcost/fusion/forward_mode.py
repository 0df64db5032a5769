"""In forward mode, second derivatives of torch's layer and instance norms are wrong, so we spell them out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from opcost.torch_private.kernels import in_forward_mode


def _spelled_out(eager: Tensor, x: Tensor, dims: range, eps: float, *affine: Any, pad: int = 0) -> Tensor:
    """In forward mode, compute the norm from simple operators. Otherwise return torch's result, `eager`.

    `affine` is the weight and the bias, and `pad` is how many of x's dimensions follow theirs.
    """
    if not (in_forward_mode() and x.numel()):
        return eager
    weight, bias = (t if t is None else t.view(*t.shape, *[1] * pad) for t in affine)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    centred = wide - wide.mean(tuple(dims), keepdim=True)
    result: Tensor = centred * torch.rsqrt(centred.square().mean(tuple(dims), keepdim=True) + eps)
    result = result if weight is None else result * weight
    return (result if bias is None else result + bias).to(eager.dtype).contiguous()


def layer_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """`F.layer_norm`, with right derivatives in forward mode."""
    eager = F.layer_norm(input, normalized_shape, weight, bias, eps)
    return _spelled_out(eager, input, range(-len(normalized_shape), 0), eps, weight, bias)


def instance_norm(
    input: Tensor,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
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
    """Replaces those two norms while a fused function runs as plain torch code."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        replacement = (
            layer_norm if func is F.layer_norm else instance_norm if func is F.instance_norm else func
        )
        return replacement(*args, **kwargs or {})
