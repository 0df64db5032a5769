"""What a profile records of a run: each operator call, and the tensors that pass between calls."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from opcost.costs import Cost
from opcost.lowering.values import dtype_name
from opcost.measure.timers import Timing
from opcost.profiling.frames import FrameState
from opcost.reports.measurement import Bound
from opcost.runtime.scopes import Place
from opcost.runtime.tensors import distinct_bytes, is_strided
from opcost.source_lines import SourceLine
from opcost.torch_private.dispatch import Operator, schema_of


@dataclass(eq=False)
class TensorInfo:
    """A description of a tensor, without its data. A write in place gives the tensor a new one."""

    shape: tuple[int, ...]
    stride: tuple[int, ...] | None  # None for a sparse or nested tensor.
    dtype: torch.dtype
    device: torch.device
    bytes: int
    requires_grad: bool = False
    weight: str = ""  # The last part of its name, if it is a parameter or buffer, or a view of one.
    producer: OperatorCall | None = None
    consumers: list[OperatorCall] = field(default_factory=list)  # In the forward pass.
    returned: bool = False  # By the model.

    @staticmethod
    def of(tensor: Tensor, weight: str = "") -> TensorInfo:
        """Describe a tensor as it is now."""
        shape = (tensor.size(0),) if tensor.is_nested else tuple(tensor.shape)
        stride = tensor.stride() if is_strided(tensor) else None
        size = distinct_bytes(tensor)
        return TensorInfo(shape, stride, tensor.dtype, tensor.device, size, tensor.requires_grad, weight)

    def __str__(self) -> str:
        shape = "x".join(map(str, self.shape)) or "scalar"
        return f"{shape}:{dtype_name(self.dtype)}"


@dataclass(eq=False, repr=False)
class ModuleRun:
    """One call of one module."""

    module: nn.Module
    calls: list[OperatorCall] = field(default_factory=list)  # Of its forward pass, with its children's.
    has_products: bool = False
    arguments: list[Any] | None = None  # Constants and a TensorInfo for each tensor. None if it took others.
    keywords: tuple[str, ...] = ()  # The names of the last arguments.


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
    backward_calls: list[OperatorCall] = field(default_factory=list)  # Those that this one caused.
    frames: tuple[FrameState, ...] = ()  # The user's functions that it ran in, innermost first.
    module_runs: tuple[ModuleRun, ...] = ()  # The modules that it ran in, outermost first.
    kind: str = ""  # The class of its module, if it ran in one.
    begins: str | None = None  # The outermost module that has been called anew since the last operator.
    has_causal_mask: bool = False  # For attention: whether its mask tensor is just what is_causal gives.
    samples: list[float] = field(default_factory=list)
    seconds: float = 0.0  # From `settle_times`.
    floor_seconds: float | None = None
    bound: Bound | None = None
    speedup: float | None = None

    @property
    def name(self) -> str:
        return schema_of(self.op).name

    @property
    def signature(self) -> tuple[str, ...]:
        """The operator's name, with the shape and dtype of each input."""
        return (self.name, *map(str, self.inputs))

    @property
    def is_free(self) -> bool:
        """Whether the call neither computes nor moves anything, as a view doesn't."""
        cost = self.cost
        return cost is not None and not (cost.bytes or cost.macs or cost.ops or cost.special)


def settle_times(calls: Iterable[OperatorCall]) -> None:
    """Give each call its median, scaled so that the calls of one operator add up to their joint median.

    Page faults fall on other calls in every run. Each call's own median would leave them out.
    """
    groups: dict[Hashable, list[OperatorCall]] = defaultdict(list)
    for call in calls:
        call.seconds = timing_of([call]).median
        groups[call.place.phase, call.name].append(call)
    for group in groups.values():
        if apart := sum(call.seconds for call in group):
            scale = timing_of(group).median / apart
            for call in group:
                call.seconds *= scale


def timing_of(calls: Iterable[OperatorCall]) -> Timing:
    """Add up some calls' times, run by run."""
    return Timing(tuple(map(sum, zip(*(call.samples for call in calls), strict=True))))
