"""What the planning options have done to a model, which a count can't see in its tensors."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import nn

_ATTRIBUTE = "_opcost_plan"


@dataclass
class Plan:
    """The facts that a model from `opcost.build` carries, so that any count of it matches the command's."""

    size_notes: tuple[str, ...] = ()  # What the weights' size assumes.
    cache_dtype: str | None = None  # A key of CACHE_BITS. None leaves the cache in the model's dtype.
    narrow_dtypes: dict[str, str] = field(default_factory=dict)  # Of each module's quantised weights.
    whole_shapes: dict[str, torch.Size] = field(default_factory=dict)  # Of the parameters that ranks split.
    # The modules that run every head on each rank, where an engine shares the heads among this many ranks.
    unsplit_heads: dict[str, int] = field(default_factory=dict)
    # The linear layers that each rank runs whole, where an engine splits them among this many ranks.
    whole_layers: dict[str, int] = field(default_factory=dict)
    ranks: int | None = None  # In the whole cluster.
    data_ranks: int | None = None  # The groups of ranks that each have a batch of their own.
    expert_batches: int = 1  # How many of those batches share one set of experts.
    optimizer: torch.optim.Optimizer | None = None  # It takes a step after the backward pass.
    cluster: Callable[[], AbstractContextManager[object]] = nullcontext  # The model runs inside this.

    def sharers_of(self, module: str) -> int:
        """Return how many ranks could share the work that each of them does whole in a module."""
        return self.unsplit_heads.get(module) or self.whole_layers.get(module, 1)

    def attach_to(self, model: nn.Module) -> None:
        if self != Plan():
            setattr(model, _ATTRIBUTE, self)


def plan_of(model: nn.Module | None) -> Plan:
    """Return a model's plan, which is empty unless planning options were applied to it."""
    return getattr(model, "__dict__", {}).get(_ATTRIBUTE) or Plan()
