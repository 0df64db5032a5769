"""Random operations in a fused function. These read no value, so torch draws their numbers at once.

So a seed gives eager's numbers in eager's order. The kernel reads the mask or the noise as one more tensor.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _blank(x: Tensor) -> Tensor:
    """Make an uninitialised real tensor with a proxy's layout."""
    shape, strides, dtype, device = vars(x)["ref"].spec
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _like(function: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Call a function such as `rand_like` on a real tensor in place of the proxy."""
    return function(_blank(input), *args, **kwargs)


def _dropout(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, **named: bool
) -> Any:
    """Draw the mask as eager torch does on the input's device, and apply it to the proxy."""
    if not (named.get("train", training) and 0 < p < 1):
        return NotImplemented
    blank = _blank(input)
    p = float(p)  # With a tensor for p, `bernoulli_` would draw in another way.
    if blank.is_cpu or inplace:
        kept = torch.empty_like(blank, dtype=torch.bool).bernoulli_(1 - p)
    else:  # torch's fused kernel draws in its own way.
        kept = torch.native_dropout(blank, p, True)[1]
    scale = 1 / (1 - p)
    return input.mul_(kept).mul_(scale) if inplace else input * kept * scale


def _channel_dropout(
    function: Callable[..., Tensor],
    rank: int,
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
) -> Any:
    """Drop whole channels: run torch's function on one element for each, and scale the proxy by that."""
    shape, _, dtype, device = vars(input)["ref"].spec
    if not training or len(shape) != rank:
        return NotImplemented
    scales = function(torch.ones(*shape[:2], *[1] * (rank - 2), dtype=dtype, device=device), p)
    return input.mul_(scales) if inplace else input * scales


RANDOM_OPS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.empty_like: partial(_like, torch.empty_like),
    torch.rand_like: partial(_like, torch.rand_like),
    torch.randn_like: partial(_like, torch.randn_like),
    torch.randint_like: partial(_like, torch.randint_like),
    torch.dropout: _dropout,
    functional.dropout: _dropout,
    functional.dropout1d: partial(_channel_dropout, functional.dropout1d, 3),
    functional.dropout2d: partial(_channel_dropout, functional.dropout2d, 4),
    functional.dropout3d: partial(_channel_dropout, functional.dropout3d, 5),
}
"""Replacements, by torch function. Each returns NotImplemented to have the call traced as any other."""
