"""Variances and standard deviations, with or without the mean."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opcost.functional.out import into
from opcost.fusion.ready_made import ready_made

Dims = int | Sequence[int] | None
Pair = tuple[Tensor, Tensor]


def _statistic(function: Callable[..., Any]) -> Callable[..., Any]:
    name = function.__name__

    def definition(x: Tensor, dim: Any, correction: float | None, keepdim: bool, **out: Tensor) -> Any:
        return function(x, dim, correction=correction, keepdim=keepdim, **out)

    kernel = ready_made(name, definition)

    def call(
        x: Tensor,
        dim: Dims,
        unbiased: bool | None,
        keepdim: bool,
        correction: float | None,
        aliases: dict[str, Any],
        out: Tensor | None = None,
    ) -> Any:
        if aliases:  # torch takes NumPy's names too
            if unknown := [key for key in aliases if key not in ("axis", "keepdims")]:
                raise TypeError(f"{name}() got an unexpected keyword argument {unknown[0]!r}")
            dim, keepdim = aliases.get("axis", dim), aliases.get("keepdims", keepdim)
        if unbiased is None and isinstance(dim, bool):  # torch's older form, var(x, unbiased)
            dim, unbiased = None, dim
        if unbiased is not None:
            if correction is not None or not isinstance(unbiased, bool):
                raise TypeError(f"{name}() takes a number as `correction` or a bool as `unbiased`")
            correction = int(unbiased)
        options = (tuple(dim) if isinstance(dim, list) else dim, correction, keepdim)
        result = kernel((x,), options)
        return result if out is None else into(out, result, partial(definition, x, *options))

    return call


_var, _var_mean = _statistic(torch.var), _statistic(torch.var_mean)
_std, _std_mean = _statistic(torch.std), _statistic(torch.std_mean)


def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    out: Tensor | None = None,
    **aliases: Any,
) -> Tensor:
    """The sum of squared deviations over `n - correction`. The correction is 1 unless given."""
    result: Tensor = _var(input, dim, unbiased, keepdim, correction, aliases, out)
    return result


def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    out: Tensor | None = None,
    **aliases: Any,
) -> Tensor:
    """The square root of `var`. Where it is 0, so is its gradient."""
    result: Tensor = _std(input, dim, unbiased, keepdim, correction, aliases, out)
    return result


def var_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    **aliases: Any,
) -> Pair:
    """`var` and the mean, from one pass through memory."""
    result: Pair = _var_mean(input, dim, unbiased, keepdim, correction, aliases)
    return result


def std_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    **aliases: Any,
) -> Pair:
    """`std` and the mean, from one pass through memory."""
    result: Pair = _std_mean(input, dim, unbiased, keepdim, correction, aliases)
    return result
