"""An accelerated model's graphs, and the choice on each call between them and the original forward."""

from __future__ import annotations

import builtins
import logging
import threading
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType
from typing import Any

from torch import nn
from torch.fx import GraphModule

from opcost.capture.backend import CompiledGraph
from opcost.graph.freezing import FrozenValues, PackedWeights
from opcost.graph.observed import watch
from opcost.graph.runner import GraphFunction
from opcost.runtime.scopes import Scopes
from opcost.torch_private.dispatch import Args, Kwargs, any_active_mode
from opcost.torch_private.dynamo_frames import CapturedFunction, allow_any_thread_count, dynamo_disabled
from opcost.torch_private.kernels import intercepted, needs_torch_operators
from opcost.torch_private.module_state import global_hooks

_MOST_REASONS = 32

log = logging.getLogger("opcost")


def _forward(model: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    return type(model).forward(model, *args, **kwargs)


class _CallState(threading.local):
    counters: Collection[str] | None = None
    """While this thread is capturing, the names of the integer attributes that calls change."""
    miss: str | None = None
    """Why the call in progress ran original code, or "" if it hasn't. Between calls, this is None."""


class ModelGraphs:
    """The graphs of one acceleration. A deep copy of the model shares them, as weights are their inputs."""

    __slots__ = ("_shared", "_thread", "compiled", "is_preparing", "misses", "packed")

    def __init__(self, freeze: bool) -> None:
        self.packed, self.is_preparing = PackedWeights() if freeze else None, False
        self.compiled: list[CompiledGraph] = []
        self.misses: Counter[str] = Counter()
        self._shared: dict[type, CapturedFunction] = {}
        self._thread = _CallState()

    def __deepcopy__(self, memo: Any) -> ModelGraphs:
        return self

    def frozen(self) -> list[FrozenValues]:
        """The values that each graph has computed from frozen weights."""
        return [graph.frozen for graph in self.compiled if graph.frozen]

    def function_for(self, module: nn.Module) -> CapturedFunction:
        """The function that holds a module's graphs. Leaf modules of one class share it, to capture once."""
        is_leaf = next(module.children(), None) is None
        if not (is_leaf and (captured := self._shared.get(type(module)))):
            # Dynamo keeps graphs with the code, and their functions among its globals.
            names = {"__name__": __name__, "__builtins__": vars(builtins)}
            captured = CapturedFunction(
                FunctionType(_forward.__code__.replace(), names), self._backend(), self._note_miss
            )
            self._shared |= {type(module): captured} if is_leaf else {}
        return captured

    @contextmanager
    def capturing(self, counters: Collection[str]) -> Iterator[None]:
        """Let this thread's calls inside the block capture the graphs that they lack. No other call does."""
        self._thread.counters = counters
        try:
            yield
        finally:
            self._thread.counters = None

    def _backend(self) -> GraphFunction:
        def opcost(module: GraphModule, inputs: Sequence[Any]) -> GraphFunction:
            allow_any_thread_count()
            self.compiled.append(CompiledGraph(module, self.packed))
            return self.compiled[-1].__call__

        return opcost

    def _note_miss(self, reason: str) -> None:
        if self._thread.miss == "":
            self._thread.miss = reason

    def call(self, function: CapturedFunction, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        """Run a module through its graphs, or run the original and count a miss."""
        if (watcher := watch.watcher) is None:
            return self._call(function, module, args, kwargs, observed=False)
        with watcher.calling(module):
            return self._call(function, module, args, kwargs, observed=True)

    def _call(
        self, function: CapturedFunction, module: nn.Module, args: Args, kwargs: Kwargs, observed: bool
    ) -> Any:
        """Run one forward: capture it, run its graphs, or run the original and count the miss."""
        thread, obstacle = self._thread, _obstacle(observed)
        if thread.counters is not None and not obstacle:
            return function.capture(thread.counters, module, args, kwargs)
        # A layer with graphs of its own may run inside the model's call, which is still one miss.
        is_outermost, thread.miss = thread.miss is None, thread.miss or ""
        try:
            if not obstacle:
                return function.run(observed, module, args, kwargs)
            if not _is_counting():
                self._note_miss(obstacle)
            with dynamo_disabled():
                return _forward(module, args, kwargs)
        finally:
            if is_outermost:
                reason, thread.miss = thread.miss, None
                if reason:
                    self._count_miss(reason)

    def _count_miss(self, reason: str) -> None:
        if not (self.misses or self.is_preparing):
            log.warning(
                "an accelerated model ran its original code: %s. Later misses are counted in `misses`.",
                _explained(reason),
            )
        self.misses[reason if reason in self.misses or len(self.misses) < _MOST_REASONS else "other"] += 1


def _explained(reason: str) -> str:
    """Put a miss's reason, which may be the text of one of Dynamo's guards, in words that say what to do."""
    if "grad_mode" in reason:
        fix = "run inference under torch.no_grad(), and accelerate with backward=True to train"
        return f"gradients are on where the example had them off, or the reverse ({reason}); {fix}"
    if reason.startswith(("a ", "it ", "torch has")):
        return reason
    difference = (
        "this call differs from the example, as in its mode, its dtype or how its arguments are passed"
    )
    return f"{difference} (the failed guard is `{reason}`); pass such a call to the result's `add`"


def _is_ours(hook: Any) -> bool:
    return isinstance(getattr(hook, "__self__", None), Scopes)


def _is_counting() -> bool:
    """Whether a count is in progress. It runs the original on purpose, so that its figures don't change."""
    return any_active_mode() and any(map(_is_ours, global_hooks()))


def _obstacle(observed: bool) -> str:
    """A reason to run the original that Dynamo's guards can't see, or nothing if there is none."""
    if needs_torch_operators() or (intercepted() and not observed):
        return "a mode, a transform or a tracer has to see each operator"
    if (hooks := global_hooks()) and not all(map(_is_ours, hooks)):
        return "a global hook has to see each module"
    return ""
