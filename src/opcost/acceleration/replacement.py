"""The kernel that stands in for a module, and the choice, on each call, between it and the original."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from opcost.acceleration.effects import ModuleState
from opcost.counting.scopes import Scopes
from opcost.counting.tensors import tensors_in
from opcost.errors import FuseError
from opcost.fusion.kernel import PLAIN_TYPES
from opcost.fusion.traced import Traced, trace
from opcost.fusion.tracing import Tree, Unsupported, local
from opcost.torch_private.dispatch import Args, Kwargs
from opcost.torch_private.kernels import needs_torch_operators, transforms_active
from opcost.torch_private.module_state import global_hooks, has_hooks, trainable, with_descendants

SIMPLE_TYPES = frozenset((type(None), bool, int, float, str, torch.dtype, torch.device))
CHANGES_STATE = "it changes its own state, or draws random numbers"
_MOST_SITUATIONS = 1024

GradientCase = tuple[tuple[str, ...], tuple[bool, ...]]
"""The operators that a call runs and which of its tensors need a gradient. These fix what autograd saves."""


class Unfit(Exception):
    """Why a module stays as it is, in words for the user."""


@dataclass
class Licence:
    """The calls on which a kernel has been shown to be right, and worth its overhead."""

    formats: set[tuple[str, torch.dtype]] = field(default_factory=set)
    """Of the first tensor argument: its device's type and its dtype."""
    fewest_elements: float = math.inf
    slower_shapes: set[tuple[int, ...]] = field(default_factory=set)
    gradient_cases: set[GradientCase] = field(default_factory=set)

    def covers(self, x: Tensor) -> bool:
        return (
            x.numel() >= self.fewest_elements
            and (x.device.type, x.dtype) in self.formats
            and x.shape not in self.slower_shapes
        )


class Replacement:
    """One module's forward, or the calls of neighbours in a Sequential, as one kernel.

    The modules' Python runs on every call, so it follows their attributes. The first call in each new
    situation is watched, and if the code can't be fused there, or does more than compute, the original runs.
    """

    # With no __dict__, a Snapshot of the model neither resets the caches nor touches their stand-in tensors.
    __slots__ = ("_fits", "_tree", "licence", "modules")

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self.__setstate__((tuple(modules), Licence()))

    def __getstate__(self) -> tuple[tuple[nn.Module, ...], Licence]:
        return self.modules, self.licence

    def __setstate__(self, state: tuple[tuple[nn.Module, ...], Licence]) -> None:
        self.modules, self.licence = state
        self._tree = Tree(may_mutate=True)
        self._fits: dict[Hashable, bool] = {}

    def original(self, /, *args: Any, **kwargs: Any) -> Any:
        first, *others = self.modules
        if not others:
            return type(first).forward(first, *args, **kwargs)
        x = first(*args)
        for module in others:
            x = module(x)
        return x

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        traced = self.trace_if_licensed(args, kwargs)
        return self.original(*args, **kwargs) if traced is None else traced.finish()

    def trace_if_licensed(self, args: Args, kwargs: Kwargs) -> Traced | None:
        if local.run or needs_torch_operators() or transforms_active():
            return None
        x = next(iter(tensors_in(*args, *kwargs.values())), None)
        if x is None or type(x) not in PLAIN_TYPES or x.is_nested or not self.licence.covers(x):
            return None
        family = with_descendants(self.modules)
        if self.hides_hooks(family):
            return None
        situation = _situation(family, args, kwargs)
        fits = self._fits.get(situation)
        if fits is False:
            return None
        try:
            traced = self.trace(args, kwargs) if fits else self.trace_watched(args, kwargs)
        except Exception:  # If the fault is the caller's, the original raises it again in its own words.
            traced = None
        if (
            traced
            and not fits
            and (case := gradient_case(traced))
            and case not in self.licence.gradient_cases
        ):
            traced = None
        if len(self._fits) >= _MOST_SITUATIONS:
            self._fits.clear()
        self._fits[situation] = traced is not None
        return traced

    def hides_hooks(self, family: Sequence[nn.Module]) -> bool:
        """Whether a hook would be given a tensor that exists only inside the kernel."""
        inner = family[1:] if len(self.modules) == 1 else family
        # The counter's hooks need no values, and observing mustn't change which kernels run.
        return bool(inner) and (
            any(map(has_hooks, inner))
            or any(not isinstance(getattr(hook, "__self__", None), Scopes) for hook in global_hooks())
        )

    def trace(self, args: Args, kwargs: Kwargs) -> Traced:
        return trace(self._tree, self.original, args, kwargs)

    def trace_watched(self, args: Args, kwargs: Kwargs) -> Traced:
        """Trace a call and leave the modules as they were, or raise ``Unfit``."""
        values = (*args, *kwargs.values())
        if not all(map(is_plain_argument, values)):
            raise Unfit("it takes more than tensors and numbers")
        state = ModuleState(with_descendants(self.modules))
        try:
            traced = self.trace(args, kwargs)
        except Unsupported:
            raise Unfit("no kernel takes its tensors") from None
        except FuseError as error:
            raise Unfit(str(error).splitlines()[0]) from None
        finally:
            changed = state.put_back()
        given = set(map(id, tensors_in(*values)))
        overwritten = {id(traced.run.tensors[at]) for at, _ in traced.ending.translation.overwritten}
        if changed or overwritten - given:
            raise Unfit(CHANGES_STATE)
        return traced


def is_plain_argument(value: Any) -> bool:
    if type(value) in (tuple, list, torch.Size):
        return all(type(item) in SIMPLE_TYPES for item in value) or all(type(t) in PLAIN_TYPES for t in value)
    return type(value) in SIMPLE_TYPES or type(value) in PLAIN_TYPES


def gradient_case(traced: Traced) -> GradientCase | None:
    """None if autograd records nothing of the call."""
    needs = tuple(tensor.requires_grad for tensor in traced.run.tensors)
    if not (torch.is_grad_enabled() and any(needs)):
        return None
    return tuple(str(entry.op) for step in traced.run.step.path() for entry in step.entries), needs


def describe_arguments(args: Args, kwargs: Kwargs) -> Hashable:
    """All but the tensors' values."""
    return *kwargs, *[_describe(value) for value in (*args, *kwargs.values())]


def _describe(value: Any) -> Hashable:
    kind = type(value)
    if kind in PLAIN_TYPES and value.layout is torch.strided and not value.is_nested:
        return value.shape, value.stride(), value.dtype, value.requires_grad
    if kind is tuple or kind is list:
        return tuple(map(_describe, value))
    return (kind, value) if kind in SIMPLE_TYPES else kind


def _situation(family: Sequence[nn.Module], args: Args, kwargs: Kwargs) -> Hashable:
    """What may send the modules' Python another way. Attributes go by identity, which is quick."""
    recording = torch.is_grad_enabled()
    key: list[Hashable] = [describe_arguments(args, kwargs), recording]
    for module in family:
        key += map(id, vars(module).values())
        if recording:
            key += trainable(module)
    return tuple(key)
