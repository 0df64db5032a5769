"""Putting replacements into a model, and taking them out.

A swap is an instance attribute named ``forward``. The module keeps its class, parameters and hooks, and a
copy or a pickle of the model gets swaps that are bound to its own modules.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

import torch
from torch import nn

from opcost.acceleration.replacement import Replacement
from opcost.torch_private.module_state import REPLICATE


class Forward:
    """A module's forward, with kernels for all of it or, in a Sequential, for runs of its children."""

    __slots__ = ("module", "replacements")  # See Replacement.

    def __init__(self, module: nn.Module, replacements: Iterable[Replacement]) -> None:
        self.module, self.replacements = module, list(replacements)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The original, whose signature ``inspect`` then gives."""
        return MethodType(type(self.module).forward, self.module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # torch.compile fuses the plain code itself.
        if torch.compiler.is_compiling() or not self.replacements:
            return type(self.module).forward(self.module, *args, **kwargs)
        if self.replacements[0].modules[0] is self.module:
            return self.replacements[0](*args, **kwargs)
        return self._in_sequence(*args, **kwargs)

    def _in_sequence(self, input: Any) -> Any:
        pending = tuple(self.module)  # type: ignore[arg-type, var-annotated]
        while pending:
            # Children may have been added, removed or replaced since, so a run is known by its members.
            run = next((r for r in self.replacements if r.modules == pending[: len(r.modules)]), None)
            input = (run or pending[0])(input)
            pending = pending[len(run.modules) if run else 1 :]
        return input

    def install(self) -> None:
        vars(self.module).update({"forward": self, REPLICATE: self.replicate})

    def remove(self) -> None:
        attributes = vars(self.module)
        if attributes.get("forward") is self:
            del attributes["forward"]
        if getattr(attributes.get(REPLICATE), "__self__", None) is self:
            del attributes[REPLICATE]

    def retire(self) -> None:
        """Remove it for good. If another library has wrapped it since, it now passes calls straight on."""
        self.replacements.clear()
        self.remove()

    def replicate(self) -> nn.Module:
        """DataParallel copies a module's attributes, which would tie each replica to the first device."""
        replica: nn.Module = getattr(type(self.module), REPLICATE)(self.module)
        for name in ("forward", REPLICATE):
            del vars(replica)[name]
        return replica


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
