"""Fusion for the library's own functions.

They depend on nothing but their arguments, so they needn't run again to be recognised, and
torch.compile can keep each one as a single operator.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from itertools import compress
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from opcost.errors import FuseError
from opcost.fusion.traced import Traced, trace
from opcost.fusion.tracing import Tree, Unsupported, local
from opcost.graph.autograd import Runner
from opcost.graph.kernel import MAX_CACHE_ENTRIES, CacheEntry
from opcost.torch_private.kernels import needs_torch_operators, plain_grad_mode

MAX_SHORTCUTS = 4096
R = TypeVar("R")
Operands = tuple[torch.Tensor | None, ...]
Options = tuple[Any, ...]
Shortcut = tuple[Options | None, bool, Callable[..., bool], Runner]
"""The options of a call that has been seen before, and its route."""
READY_MADE: dict[str, ReadyMade] = {}


class ReadyMade:
    __slots__ = ("_latest", "_shortcuts", "_tree", "definition", "name")

    def __init__(self, name: str, definition: Callable[..., Any]) -> None:
        self.name, self.definition = name, definition
        self._tree = Tree()
        self._shortcuts: dict[Any, tuple[Shortcut, ...]] = {}
        self._latest: Shortcut = (None, False, bool, tuple)

    def run(self, operands: Operands, options: Options = ()) -> Any:
        """An operand other than the first may be None."""
        if is_dynamo_compiling():
            from opcost.fusion.opaque import call

            return call(self.name, operands, options)
        wanted, recording, matches, run = self._latest
        if not (plain_grad_mode() is recording and options == wanted and matches(*operands)):
            if (found := self._recall(operands, options)) is None:
                return self._run_anew(operands, options)
            run = found
        outputs = run(operands)  # type: ignore[arg-type]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _recall(self, operands: Operands, options: Options) -> Runner | None:
        state = plain_grad_mode()
        for shortcut in self._shortcuts.get(_key(operands, options), ()):
            _, recording, matches, run = shortcut
            if state is recording and matches(*operands):
                self._latest = shortcut
                return run
        return None

    def _run_anew(self, operands: Operands, options: Options) -> Any:
        traced = None
        # Inside a fused function, the definition becomes part of that function's kernel.
        if not (local.run or needs_torch_operators()):
            with suppress(Unsupported, FuseError):
                traced = trace(self._tree, self.definition, (*operands, *map(_concrete, options)), {})
        if traced is None:
            return self.definition(*operands, *options)
        if traced.run.symbolic:
            outputs = traced.compiled.run_symbolically(traced.run.tensors)
            return self.definition(*operands, *options) if outputs is None else traced.assemble(outputs)
        if (key := _key(operands, options)) and (route := _route(traced, operands)):
            if len(self._shortcuts) >= MAX_SHORTCUTS:
                self._shortcuts.clear()
            self._shortcuts[key] = ((options, *route), *self._shortcuts.get(key, ())[: MAX_CACHE_ENTRIES - 1])
        return traced.finish()


def ready_made(name: str, definition: Callable[..., R]) -> Callable[..., R]:
    """Fuse `definition(*operands, *options)`, to be called as `kernel(operands, options)`."""
    READY_MADE[name] = ReadyMade(name, definition)
    return READY_MADE[name].run


def _key(operands: Any, options: Options) -> Any:
    try:
        hash(key := (operands[0].shape, options))
    except (AttributeError, TypeError, RuntimeError):  # no tensor, a symbol or a nested tensor
        return None
    return key


def _concrete(option: Any) -> Any:
    if isinstance(option, tuple):
        return tuple(map(_concrete, option))
    if isinstance(option, torch.SymInt | torch.SymFloat):
        return int(option) if isinstance(option, torch.SymInt) else float(option)
    return option


def _route(traced: Traced, operands: Operands) -> CacheEntry | None:
    """For a kernel that takes just these operands, and whose outputs are just what is returned."""
    kernel, tensors = traced.compiled.kernel, [t for t in operands if t is not None]
    if kernel is None or traced.compiled.positions != tuple(range(len(tensors))):
        return None
    # With integers, the result's dtype would follow torch's default, which may change.
    if not all(isinstance(t, torch.Tensor) and t.is_floating_point() for t in tensors):
        return None
    route = kernel.cache_entry(tensors)
    return _skipping_absent(route, operands) if route and len(tensors) < len(operands) else route


def _skipping_absent(route: CacheEntry, operands: Operands) -> CacheEntry:
    present = [t is not None for t in operands]

    def matches(*operands: Any) -> bool:
        return [t is not None for t in operands] == present and route.guard(*compress(operands, present))

    return CacheEntry(route.grad_enabled, matches, lambda operands: route.run([*compress(operands, present)]))
