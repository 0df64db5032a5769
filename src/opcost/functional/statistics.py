"""Variances and standard deviations, with or without the mean."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opcost.fusion.ready_made import ready_made

Dims = int | Sequence[int] | None
Pair = tuple[Tensor, Tensor]


def _statistic(function: Callable[..., Any]) -> Callable[..., Any]:
    kernel = ready_made(
        function.__name__,
        lambda x, dim, correction, keepdim: function(x, dim, correction=correction, keepdim=keepdim),
    )

    def call(x: Tensor, dim: Dims, unbiased: bool | None, keepdim: bool, correction: float | None) -> Any:
        if unbiased is None and isinstance(dim, bool):  # torch's older form, var(x, unbiased)
            dim, unbiased = None, dim
        if unbiased is not None:
            if correction is not None or not isinstance(unbiased, bool):
                raise TypeError(
                    f"{function.__name__}() takes a number as `correction` or a bool as `unbiased`"
                )
            correction = int(unbiased)
        return kernel((x,), (tuple(dim) if isinstance(dim, list) else dim, correction, keepdim))

    return call


_var, _std, _var_mean, _std_mean = map(_statistic, (torch.var, torch.std, torch.var_mean, torch.std_mean))


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    if out is None:
        return result
    if result.requires_grad:
        raise RuntimeError("functions with out=... arguments don't support automatic differentiation")
    return out.resize_(result.shape).copy_(result)


def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The sum of squared deviations over `n - correction`. The correction is 1 unless given."""
    return _into(out, _var(input, dim, unbiased, keepdim, correction))


def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The square root of `var`. Where it is 0, so is its gradient."""
    return _into(out, _std(input, dim, unbiased, keepdim, correction))


def var_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Pair:
    """`var` and the mean, from one pass through memory."""
    pair: Pair = _var_mean(input, dim, unbiased, keepdim, correction)
    return pair


def std_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Pair:
    """`std` and the mean, from one pass through memory."""
    pair: Pair = _std_mean(input, dim, unbiased, keepdim, correction)
    return pair
