"""Variances and standard deviations, with or without the mean."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opcost.functional.out import write_out
from opcost.fusion.library import library_kernel

ReducedDims = int | Sequence[int] | None
TensorPair = tuple[Tensor, Tensor]


def _statistic(function: Callable[..., Any]) -> Callable[..., Any]:
    """Build the kernel for `torch.var` or a relative, and wrap it to take all of torch's argument forms."""
    name = function.__name__

    def definition(
        x: Tensor, dim: ReducedDims, correction: float | None, keepdim: bool, **out: Tensor
    ) -> Any:
        return function(x, dim, correction=correction, keepdim=keepdim, **out)

    kernel = library_kernel(name, definition)

    def call(
        x: Tensor,
        dim: ReducedDims,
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
        return result if out is None else write_out(out, result, partial(definition, x, *options))

    return call


_var, _var_mean = _statistic(torch.var), _statistic(torch.var_mean)
_std, _std_mean = _statistic(torch.std), _statistic(torch.std_mean)


def var(
    input: Tensor,
    dim: ReducedDims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    out: Tensor | None = None,
    **aliases: Any,
) -> Tensor:
    """Return the variance: the sum of `n` squared deviations from the mean, divided by `n - correction`.

    Args:
        input: A tensor of any shape.
        dim: The dimension or dimensions to reduce. None reduces all of them.
        unbiased: The older way to set `correction`: True is 1, and False is 0.
        keepdim: Whether the reduced dimensions stay in the result, with size 1.
        correction: What to subtract from `n`. It is 1 unless given.
        out: A tensor to write the result to.
        **aliases: NumPy's names `axis` and `keepdims`, which torch takes too.
    """
    result: Tensor = _var(input, dim, unbiased, keepdim, correction, aliases, out)
    return result


def std(
    input: Tensor,
    dim: ReducedDims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    out: Tensor | None = None,
    **aliases: Any,
) -> Tensor:
    """Return the standard deviation, the square root of `var`, whose arguments it takes.

    Where the result is 0, so is its gradient.
    """
    result: Tensor = _std(input, dim, unbiased, keepdim, correction, aliases, out)
    return result


def var_mean(
    input: Tensor,
    dim: ReducedDims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    **aliases: Any,
) -> TensorPair:
    """Return the variance and the mean, from one pass through memory. The arguments are those of `var`."""
    result: TensorPair = _var_mean(input, dim, unbiased, keepdim, correction, aliases)
    return result


def std_mean(
    input: Tensor,
    dim: ReducedDims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    **aliases: Any,
) -> TensorPair:
    """Return the standard deviation and the mean, from one pass through memory.

    Arguments are as for `var`.
    """
    result: TensorPair = _std_mean(input, dim, unbiased, keepdim, correction, aliases)
    return result
