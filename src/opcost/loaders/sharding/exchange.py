"""The collectives of a split layer, each paired with the one that its gradient needs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from opcost.compiler.layout import ceil_div
from opcost.torch_private import fake_ranks

_Step = Callable[[Tensor], Tensor]


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: _Step, backward: _Step) -> Tensor:
        ctx.step = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.step(gradient), None, None


def _exchange(
    x: Tensor, ranks: int, forward: Callable[..., Tensor], backward: Callable[..., Tensor]
) -> Tensor:
    if ranks == 1:
        return x
    result: Tensor = _Exchange.apply(x, partial(forward, ranks=ranks), partial(backward, ranks=ranks))
    return result


def _same(x: Tensor, ranks: int) -> Tensor:
    return x.view_as(x)


def _own_columns(x: Tensor, ranks: int) -> Tensor:
    return x[..., : ceil_div(x.size(-1), ranks)]


def _all_columns(x: Tensor, ranks: int) -> Tensor:
    return torch.cat(fake_ranks.all_gather(x.contiguous(), ranks).chunk(ranks), -1)


def shared(x: Tensor, ranks: int) -> Tensor:
    """Mark an input that every rank has whole, so that the ranks' gradients for it are added up."""
    return _exchange(x, ranks, _same, fake_ranks.all_reduce)


def summed(x: Tensor, ranks: int) -> Tensor:
    """Add up the ranks' partial results."""
    return _exchange(x, ranks, fake_ranks.all_reduce, _same)


def gathered(x: Tensor, ranks: int, width: int) -> Tensor:
    """Join the ranks' slices of the last axis, whose whole size is ``width``."""
    return _exchange(x, ranks, _all_columns, _own_columns)[..., :width]


def scattered(x: Tensor, ranks: int) -> Tensor:
    """Keep this rank's slice of the last axis."""
    return _exchange(x, ranks, _own_columns, _all_columns)


def swapped(x: Tensor, ranks: int) -> Tensor:
    """Send each rank an equal share of the rows, and receive as many."""
    return _exchange(x, ranks, fake_ranks.all_to_all, fake_ranks.all_to_all)


def resize(module: nn.Module, name: str, axis: int, size: int) -> None:
    """Replace a module's parameter, if it has that one, by this rank's slice along an axis."""
    if (whole := getattr(module, name, None)) is not None:
        shape = list(whole.shape)
        shape[axis] = size
        setattr(module, name, nn.Parameter(whole.new_empty(shape), whole.requires_grad))
