"""The optimizers that ``--optimizer`` names, with the state that earlier steps would have left."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor, nn, optim

from opcost.compiler.layout import ceil_div
from opcost.counting import Counter
from opcost.errors import OpcostError
from opcost.loaders.failures import suggest

_BLOCK = 256  # The values of a moment that share a scale.
_SMALLEST_QUANTISED = 4096


@torch.library.custom_op("opcost::adamw_8bit", mutates_args=("weight", "state"))
def _adamw_8bit(weight: Tensor, gradient: Tensor, state: list[Tensor]) -> None:
    """Stand for the kernel of 8-bit AdamW in a count, which restores the weights and so needs no update."""


class AdamW8bit(optim.Optimizer):
    """The state and the traffic of bitsandbytes' 8-bit AdamW, whose own kernels can't run on meta tensors."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__(weights, {})

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        for weight in self.param_groups[0]["params"]:
            if weight.grad is not None:
                own, gradient = (x.to_local() if hasattr(x, "to_local") else x for x in (weight, weight.grad))
                if not self.state[weight]:
                    self.state[weight] = _moments(own, "mean") | _moments(own, "square")
                _adamw_8bit(own, gradient, list(self.state[weight].values()))


def _moments(weight: Tensor, name: str) -> dict[str, Tensor]:
    """Return one moment's state: a byte for each weight with a scale for each block, or else floats."""
    size = weight.numel()
    if size < _SMALLEST_QUANTISED:
        return {name: weight.new_zeros(size, dtype=torch.float32)}
    scales = weight.new_zeros(ceil_div(size, _BLOCK), dtype=torch.float32)
    return {name: weight.new_zeros(size, dtype=torch.uint8), f"{name}_scales": scales}


_NAMES = ("AdamW", "Adam", "SGD", "RMSprop", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam")
_OPTIMIZERS: dict[str, Callable[..., optim.Optimizer]] = {
    **{name.lower(): getattr(optim, name) for name in _NAMES},
    "sgd-momentum": partial(optim.SGD, momentum=0.9),
    "adamw8bit": AdamW8bit,
}


def optimizer_named(text: str) -> Callable[..., optim.Optimizer]:
    """Return the optimizer class that ``--optimizer`` names."""
    name = text.strip().lower().replace("_", "-").replace("-8bit", "8bit")
    if name not in _OPTIMIZERS:
        fix = suggest(name, _OPTIMIZERS, f"use one of {', '.join(_OPTIMIZERS)}")
        raise OpcostError(f"--optimizer can't be {text!r}; {fix}")
    return _OPTIMIZERS[name]


def steady_optimizer(make: Callable[..., optim.Optimizer], model: nn.Module) -> optim.Optimizer:
    """Make an optimizer for the model's trainable weights, with its state allocated."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if not weights:
        raise OpcostError("the model has no parameter to train; leave out --optimizer")
    optimizer = make(weights)
    (group,) = optimizer.param_groups
    rate = group.get("lr")
    group["lr"] = 0.0  # Weight decay would move real weights.
    with Counter():  # A counter's cache makes operators on meta tensors faster.
        for weight in weights:
            weight.grad = torch.zeros_like(weight)
        optimizer.step()
        optimizer.zero_grad()
    group["lr"] = rate
    return optimizer
