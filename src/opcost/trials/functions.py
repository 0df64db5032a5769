"""Trials of one function of tensors against another, such as a graph against Dynamo's or a fused snippet."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from opcost.measure.agreement import random_like
from opcost.runtime.call import Call
from opcost.runtime.snapshot import Snapshot
from opcost.runtime.tensors import named_tensors
from opcost.torch_private.dispatch import unobserved
from opcost.trials.discovery import Participants
from opcost.trials.trial import Change, Trial

Application = tuple[Callable[..., Any], Sequence[Any]]
"""A function and its arguments."""


def function_trial(
    original: Application, changed: Application, module: nn.Module | None = None, runs_graphs: bool = False
) -> Trial:
    """Return a trial of two functions, with a backward pass if gradients are on.

    The functions may write to their arguments and use ``module``, and must have no other effect.
    """
    backward = torch.is_grad_enabled()
    # This call is never run. It only tells the snapshot and the trial what the functions may change.
    state = Call(len if module is None else module, (original[1], changed[1]), {}, backward)
    weights = [weight for weight in state.state if weight.requires_grad and backward]
    theirs = partial(_applied, *original, weights, backward, incoming=[])
    ours = partial(_applied, *changed, weights, backward, incoming=[])
    return Trial(Participants(state), Change(ours, runs_graphs=runs_graphs), Snapshot(state), theirs)


@contextmanager
def _applied(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    weights: list[Tensor],
    backward: bool,
    incoming: list[Tensor],
) -> Iterator[Call]:
    """Give a call of a function, whose backward pass stops at its arguments and weights."""
    with unobserved():
        operands = list(arguments)
        edges = [get_gradient_edge(weight) for weight in weights]
        for index, value in enumerate(operands):
            if backward and isinstance(value, Tensor) and value.requires_grad:
                operands[index] = _Alias.apply(value.detach().requires_grad_())
                edges.append(get_gradient_edge(operands[index]))
    yield _FunctionCall(function, tuple(operands), {}, backward, edges=edges, incoming=incoming)


class _Alias(torch.autograd.Function):
    """Gives a leaf's memory as a result, which code may write to in place, as it may to a layer's."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        return None


@dataclass(frozen=True)
class _FunctionCall(Call):
    """A call whose backward pass is only its own operators' work, and may have nothing to start from."""

    edges: Sequence[GradientEdge] = ()
    incoming: list[Tensor] = field(default_factory=list)  # Filled by the first run, for all of them.

    def roots(self, output: Any) -> tuple[list[Tensor], list[Tensor]]:
        roots = [tensor for _, tensor in named_tensors(output) if tensor.requires_grad]
        if len(roots) != len(self.incoming):
            with unobserved():
                self.incoming[:] = random_like(roots)
        return roots, self.incoming

    def run_backward(self, output: Any) -> None:
        roots, incoming = self.roots(output)
        if roots and self.edges:
            torch.autograd.grad(roots, self.edges, incoming, allow_unused=True)
