"""Counting a whole training step, with the optimizer's state already allocated."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn, optim

from opcost.counting import Counter
from opcost.errors import OpcostError
from opcost.loaders.failures import suggest
from opcost.reports import Report
from opcost.runtime.call import Call

_NAMES = ("AdamW", "Adam", "SGD", "RMSprop", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam")
_OPTIMIZERS: dict[str, Callable[..., optim.Optimizer]] = {
    **{name.lower(): getattr(optim, name) for name in _NAMES},
    "sgd-momentum": partial(optim.SGD, momentum=0.9),
}


def optimizer_named(text: str) -> Callable[..., optim.Optimizer]:
    """Return the optimizer class that ``--optimizer`` names."""
    name = text.strip().lower().replace("_", "-")
    if name not in _OPTIMIZERS:
        fix = suggest(name, _OPTIMIZERS, f"use one of {', '.join(_OPTIMIZERS)}")
        raise OpcostError(f"--optimizer can't be {text!r}; {fix}")
    return _OPTIMIZERS[name]


def count_step(
    make: Callable[..., optim.Optimizer] | None,
    model: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    *,
    backward: bool,
    **options: Any,
) -> Report:
    """Count a model's call, then a step of the optimizer that ``make`` builds, if there is one.

    Unlike `count`, this changes the model. ``options`` go to `Counter`.
    """
    weights = (
        [weight for weight in model.parameters() if weight.requires_grad]
        if isinstance(model, nn.Module)
        else []
    )
    if make and not weights:
        raise OpcostError("the model has no parameter to train; leave out --optimizer")
    optimizer = make(weights) if make else None
    if optimizer:  # A first step on zero gradients allocates its state.
        with Counter():  # A counter's cache makes operators on meta tensors faster.
            for weight in weights:
                weight.grad = torch.zeros_like(weight)
            optimizer.step()
            optimizer.zero_grad()
    call = Call.of(model, args, kwargs, backward)
    with Counter(model, **options) as counter:
        call.run()
        if optimizer:
            optimizer.step()
    report = counter.report
    return replace(report, setup=replace(report.setup, inputs=call.setup().inputs))
