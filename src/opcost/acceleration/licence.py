"""The calls on which a kernel may stand in for its modules."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from opcost.fusion.traced import Traced


class Case(NamedTuple):
    """What fixes a call's result, and what autograd saves of it, whatever its shapes and numbers."""

    operators: tuple[str, ...]
    needs: tuple[bool, ...] = ()
    """Which of its tensors need a gradient. Empty if none does."""

    @staticmethod
    def of(traced: Traced) -> Case:
        steps = traced.run.step.path()
        return Case(tuple(str(entry.op) for step in steps for entry in step.entries), needs_of(traced))


def needs_of(traced: Traced) -> tuple[bool, ...]:
    needs = tuple([tensor.requires_grad for tensor in traced.run.tensors]) if torch.is_grad_enabled() else ()
    return needs if True in needs else ()


@dataclass
class Licence:
    """The calls on which a kernel has been shown to be right, and worth its overhead."""

    formats: set[tuple[str, torch.dtype]] = field(default_factory=set)
    """Of the first tensor argument: its device's type and its dtype."""
    fewest_elements: float = math.inf
    slower_shapes: set[tuple[int, ...]] = field(default_factory=set)
    cases: set[Case] = field(default_factory=set)

    @property
    def trains(self) -> bool:
        return any(case.needs for case in self.cases)

    def covers(self, x: Tensor) -> bool:
        """The quick part, which needs no trace."""
        return (
            x.numel() >= self.fewest_elements
            and ("cpu" if x.is_cpu else x.device.type, x.dtype) in self.formats
            and x.shape not in self.slower_shapes
            and (not (x.requires_grad and torch.is_grad_enabled()) or self.trains)
        )

    def allows(self, case: Case) -> bool:
        return case in self.cases


class Unlimited(Licence):
    """For a kernel on trial."""

    def covers(self, x: Tensor) -> bool:
        return True

    def allows(self, case: Case) -> bool:
        return True
