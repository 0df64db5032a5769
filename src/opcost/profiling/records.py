"""What a profile records of a run: each operator call, and the tensors that pass between calls."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from opcost.costs import Cost
from opcost.measure.timers import Timing
from opcost.reports.measurement import Bound
from opcost.runtime.scopes import Place
from opcost.source_lines import SourceLine
from opcost.torch_private.dispatch import Operator, schema_of


@dataclass(eq=False)
class TensorInfo:
    """A tensor between two writes, without its data."""

    shape: tuple[int, ...]
    stride: tuple[int, ...] | None  # None for a sparse or nested tensor.
    dtype: torch.dtype
    device: torch.device
    bytes: int
    requires_grad: bool = False
    is_view: bool = False
    weight: str = ""  # The last part of its name, if it is a parameter or buffer, or a view of one.
    producer: OperatorCall | None = None
    consumers: list[OperatorCall] = field(default_factory=list)  # In the forward pass.
    returned: bool = False  # By the model.

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.shape)) or 'scalar'}:{str(self.dtype).removeprefix('torch.')}"


@dataclass(eq=False, repr=False)
class OperatorCall:
    """One call of one operator. Its arguments have a TensorInfo in place of each tensor."""

    op: Operator
    place: Place
    args: list[Any]
    kwargs: dict[str, Any]
    inputs: list[TensorInfo]
    cost: Cost | None  # None when it has no rule.
    source: SourceLine
    outputs: list[TensorInfo] = field(default_factory=list)
    returns_many: bool = False
    grad_enabled: bool = False
    effects: list[OperatorCall] = field(default_factory=list)  # The backward steps that this one caused.
    samples: list[float] = field(default_factory=list)
    seconds: float = 0.0  # From `settle_times`.
    floor_seconds: float | None = None
    bound: Bound | None = None
    speedup: float | None = None

    @property
    def name(self) -> str:
        return schema_of(self.op).name

    @property
    def is_free(self) -> bool:
        """Whether it neither computes nor moves anything, as a view."""
        cost = self.cost
        return cost is not None and not (cost.bytes or cost.macs or cost.ops or cost.special)


def settle_times(steps: Iterable[OperatorCall]) -> None:
    """Give each step its median, scaled so that the calls of one operator add up to their joint median.

    Page faults fall on other calls in every run. Each call's own median would leave them out.
    """
    groups: dict[Hashable, list[OperatorCall]] = defaultdict(list)
    for step in steps:
        step.seconds = timing_of([step]).median
        groups[step.place.phase, step.name].append(step)
    for group in groups.values():
        if apart := sum(step.seconds for step in group):
            scale = timing_of(group).median / apart
            for step in group:
                step.seconds *= scale


def timing_of(steps: Iterable[OperatorCall]) -> Timing:
    """The time of some steps together, run by run."""
    return Timing(tuple(map(sum, zip(*(step.samples for step in steps), strict=True))))
