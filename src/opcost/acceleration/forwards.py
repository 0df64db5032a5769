"""Putting replacements into a model, and taking them out.

A swap is an instance attribute named ``forward``, so the module keeps its class, parameters and hooks. As
that is bound to one module, a few more attributes keep it from being passed on to copies.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import MethodType
from typing import Any

import torch
from torch import nn

from opcost.acceleration.replacement import Replacement
from opcost.acceleration.shortcut import Transparent
from opcost.torch_private.module_state import REPLICATE
from opcost.torch_private.ownership import holds_alone

Modules = tuple[nn.Module, ...]
Step = tuple[Replacement | None, Modules]
"""Children of a Sequential, with their kernel if they have one."""

_OF_A_METHOD = frozenset(
    f"__{name}__"
    for name in ("name", "qualname", "code", "globals", "closure", "defaults", "kwdefaults", "func", "self")
)


class Forward(Transparent):
    """A module's forward, with kernels for all of it or, in a Sequential, for runs of its children."""

    __slots__ = ("__weakref__", "_attributes", "_steps", "module", "replacements")  # See Replacement.

    def __init__(self, module: nn.Module, replacements: Iterable[Replacement]) -> None:
        self.module, self.replacements = module, list(replacements)
        self._steps: tuple[Modules, list[Step]] = (), []
        self._attributes = {
            "forward": self,
            "__getstate__": self.plain_state,
            "__deepcopy__": self.deep_copy,
            REPLICATE: self.replicate,
        }

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The original, whose signature ``inspect`` then gives."""
        return MethodType(type(self.module).forward, self.module)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """torch.export, TorchScript and others look inside a forward, so it passes for the original."""
        return MethodType

    def __reduce__(self) -> tuple[Any, ...]:
        return Forward, (self.module, self.replacements)

    def __getattr__(self, name: str) -> Any:
        if name not in _OF_A_METHOD:
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # torch.compile fuses the plain code itself.
        if self.replacements and not torch.compiler.is_compiling():
            first = self.replacements[0]
            if first.modules[0] is not self.module:
                return self._in_sequence(*args, **kwargs)
            if plan := first.plan(args, kwargs):
                return plan()
        return type(self.module).forward(self.module, *args, **kwargs)

    def _in_sequence(self, input: Any) -> Any:
        children: tuple[nn.Module, ...] = tuple(self.module)  # type: ignore[arg-type]
        known, steps = self._steps
        if children != known:  # Children may be added, removed or replaced.
            self._steps = _, steps = children, list(_steps_of(children, self.replacements))
        box = [input]
        for run, modules in steps:
            if run and (plan := run.plan(box, {}, holds_alone(box))):
                box[0] = plan()
                del plan  # It holds the input, which may be the result too.
            else:
                for module in modules:
                    box[0] = module(box[0])
        return box[0]

    def install(self) -> None:
        vars(self.module).update(self._attributes)

    def remove(self) -> None:
        self._strip(vars(self.module))

    def retire(self) -> None:
        """Remove it for good. If another library has wrapped it since, it now passes calls straight on."""
        self.replacements.clear()
        self.remove()

    def _strip(self, attributes: dict[str, Any]) -> None:
        for name, value in self._attributes.items():
            if name in attributes and attributes[name] in (value, None):
                del attributes[name]

    def plain_state(self) -> Any:
        """A pickle holds no swap: it loads without opcost, perhaps where the timings don't hold."""
        state = type(self.module).__getstate__(self.module)
        if isinstance(state, dict):
            self._strip(state := dict(state))
        return state

    def deep_copy(self, memo: dict[int, Any]) -> nn.Module:
        """A copy with swaps of its own."""
        module, attributes = self.module, vars(self.module)
        if own := getattr(type(module), "__deepcopy__", None):
            return own(module, memo)  # type: ignore[no-any-return]
        attributes["__deepcopy__"] = None
        try:
            twin = copy.deepcopy(module, memo)
        finally:
            attributes["__deepcopy__"] = self._attributes["__deepcopy__"]
        if attributes.get("forward") is self:
            Forward(twin, copy.deepcopy(self.replacements, memo)).install()
        return twin

    def replicate(self) -> nn.Module:
        """DataParallel copies a module's attributes, which would tie each replica to the first device."""
        replica: nn.Module = getattr(type(self.module), REPLICATE)(self.module)
        self._strip(vars(replica))
        return replica


def _steps_of(children: Modules, runs: Sequence[Replacement]) -> Iterator[Step]:
    while children:
        run = next((run for run in runs if run.modules == children[: len(run.modules)]), None)
        taken = len(run.modules) if run else 1
        yield run, children[:taken]
        children = children[taken:]


def is_plain_sequential(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward


def installed_on(modules: Iterable[nn.Module]) -> list[Forward]:
    forwards = (vars(module).get("forward") for module in modules)
    return [forward for forward in forwards if isinstance(forward, Forward)]


def reinstall(forwards: Iterable[Forward]) -> None:
    """Put back the swaps of an earlier acceleration, unless that was undone meanwhile."""
    for forward in forwards:
        if forward.replacements and "forward" not in vars(forward.module):
            forward.install()
