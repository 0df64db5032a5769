"""Fusion for the library's own functions.

They depend on nothing but their arguments, so they needn't run again to be recognised, and
torch.compile can keep each one as a single operator.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from opcost.fusion.kernel import PLAIN_TYPES, Kernel, Tensors
from opcost.fusion.traced import Traced, trace
from opcost.fusion.tracing import Tree, Unsupported, autocast_state, local
from opcost.torch_private.kernels import (
    any_autocast,
    has_plain_memory,
    in_forward_mode,
    intercepted,
    matcher,
    needs_torch_operators,
)

MAX_SHORTCUTS = 4096
R = TypeVar("R")
Operands = tuple[torch.Tensor | None, ...]
READY_MADE: dict[str, ReadyMade] = {}


class Shortcut(NamedTuple):
    """A call that has been seen before."""

    matches: Callable[..., bool]
    autocast: Any
    needs: tuple[bool, ...]
    kernel: Kernel
    launch: Callable[[Tensors], Tensors]


class ReadyMade:
    def __init__(self, name: str, definition: Callable[..., Any]) -> None:
        self.name, self.definition = name, definition
        self._tree = Tree(may_mutate=True)
        self._shortcuts: dict[Any, tuple[Shortcut, ...]] = {}

    def run(self, operands: Operands, *options: Any) -> Any:
        """An operand other than the first may be None."""
        if is_dynamo_compiling():
            from opcost.fusion.opaque import call

            return call(self.name, operands, options)
        if local.run:  # inside a fused function, this becomes part of its kernel
            return self.definition(*operands, *options)
        tensors: Any = operands
        try:
            key = (tensors[0].shape, options)
            if len(operands) > 1:
                tensors = [t for t in operands if t is not None]
                key += (*[t is None for t in operands],)
            shortcuts = self._shortcuts.get(key, ())
        except (AttributeError, TypeError, RuntimeError):  # no tensor, a symbol or a nested tensor
            key, shortcuts = None, ()
        for matches, autocast, needs, kernel, launch in shortcuts:
            if matches(*tensors) and not in_forward_mode() and (not autocast or autocast == autocast_state()):
                outputs = (
                    kernel.train(tensors, needs) if needs and torch.is_grad_enabled() else launch(tensors)
                )
                return outputs[0] if len(outputs) == 1 else tuple(outputs)
        return self._run_anew(operands, options, key)

    def _run_anew(self, operands: Operands, options: tuple[Any, ...], key: Any) -> Any:
        traced = None
        if not needs_torch_operators():
            with suppress(Unsupported):
                traced = trace(self._tree, self.definition, (*operands, *map(_concrete, options)), {})
        if traced is None:
            return self.definition(*operands, *options)
        if key is not None and (shortcut := _shortcut(traced, [t for t in operands if t is not None])):
            if len(self._shortcuts) >= MAX_SHORTCUTS:
                self._shortcuts.clear()
            self._shortcuts[key] = (shortcut, *self._shortcuts.get(key, ())[:7])
        return traced.finish()


def ready_made(name: str, definition: Callable[..., R]) -> Callable[..., R]:
    """Fuse `definition(*operands, *options)`, to be called as `kernel(operands, *options)`."""
    READY_MADE[name] = ReadyMade(name, definition)
    return READY_MADE[name].run


def _concrete(option: Any) -> Any:
    if isinstance(option, tuple):
        return tuple(map(_concrete, option))
    if isinstance(option, torch.SymInt | torch.SymFloat):
        return int(option) if isinstance(option, torch.SymInt) else float(option)
    return option


def _shortcut(traced: Traced, tensors: list[torch.Tensor]) -> Shortcut | None:
    """For a kernel that takes just these tensors, and whose outputs are just what is returned."""
    translation, kernel = traced.ending.translation, traced.ending.kernel
    if intercepted() or not all(type(t) in PLAIN_TYPES and has_plain_memory(t) for t in tensors):
        return None
    straight = translation.sources == tuple((at, ()) for at in range(len(tensors)))
    if (
        not straight
        or translation.overwritten
        or translation.returned != tuple(range(len(kernel.program.outputs)))
    ):
        return None
    needs = tuple(t.requires_grad for t in tensors)
    # A call that is recorded for backward runs another kernel, so this one isn't compiled yet.
    launch = kernel.run if any(needs) and torch.is_grad_enabled() else kernel.launch_for(tensors)
    if launch is None or tensors[0].is_meta:
        return None
    return Shortcut(
        matcher(tensors), any_autocast() and autocast_state(), needs if any(needs) else (), kernel, launch
    )
