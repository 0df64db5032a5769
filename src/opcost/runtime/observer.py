"""The base class of the dispatch modes that watch a model's operators run."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from opcost.runtime.scopes import Place, Scopes
from opcost.runtime.shared import SharedContext
from opcost.runtime.tensors import tensors_in
from opcost.torch_private import scripted
from opcost.torch_private.autograd_graph import AutogradNode
from opcost.torch_private.compiled import compiler_paused
from opcost.torch_private.dispatch import Args, Kwargs, Mode, Operator, schema_of
from opcost.torch_private.distributed import is_planning_shards
from opcost.torch_private.tensor_state import PLAIN_TYPES, inner_tensors


class Observer(Mode):
    """A dispatch mode that passes each operator to `observe`, with its phase and module.

    Observing changes no kernel and turns off no fast path, except that compiled code runs eagerly.
    """

    def __init__(
        self, model: nn.Module | None, on_node: Callable[[AutogradNode], None] | None = None
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.scopes = Scopes(model, on_node)
        self._has_seen_wrapper = False

    def observe(self, place: Place, op: Operator, args: Args, kwargs: Kwargs, inputs: list[Tensor]) -> Any:
        """Run the operator with ``dispatch.run`` and return its result. ``inputs`` are its tensors."""
        raise NotImplementedError

    def left_range(self) -> None:
        """Handle the end of a ``record_function`` range. The default does nothing."""

    @contextmanager
    def observing(self) -> Iterator[None]:
        """Observe the operators that this thread runs inside the block."""
        with (
            _eager.held(),
            _recursion_limit.held(),
            _thread_settings.held(),
            self.scopes.tracking(),
            self.pushed(),
        ):
            yield

    def dispatch(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        """Track ``record_function`` ranges, let tensor subclasses unwrap, and send the rest to `observe`."""
        schema = schema_of(op)
        name = schema.name
        if name.startswith(("prim.", "profiler.")):  # Metadata queries on fake tensors, and ranges.
            if name.startswith("profiler._record_function_enter"):
                self.scopes.enter_range(args[0])
            elif name == "profiler._record_function_exit":
                self.scopes.leave_range()
                self.left_range()
            return op(*args, **kwargs)
        inputs = tensors_in(*args, *kwargs.values())
        for tensor in inputs:
            is_wrapper = type(tensor) not in PLAIN_TYPES and inner_tensors(tensor) is not None
            if is_wrapper and not name.startswith("higher_order."):
                self._has_seen_wrapper = True
                return NotImplemented  # The subclass runs first, and we see the operators that it calls.
        if self._has_seen_wrapper and is_planning_shards():
            return op(*args, **kwargs)
        return self.observe(self.scopes.locate(inputs, is_view=schema.is_view), op, args, kwargs, inputs)


@contextmanager
def _force_eager() -> Iterator[None]:
    """Run compiled code eagerly, or Dynamo would permanently skip each function it meets under a mode."""
    with compiler_paused():
        # Our hooks expect the extra call that torch warns of.
        warnings.filterwarnings(
            "ignore", re.escape("Using `torch.compile(module)` when there are global hooks")
        )
        filters: Any = warnings.filters
        ours = filters[0]
        try:
            yield
        finally:
            if ours in filters:
                filters.remove(ours)


@contextmanager
def _raised_recursion_limit() -> Iterator[None]:
    """Raise the recursion limit, so that a deep model that runs unobserved also runs observed.

    With hooks, torch takes four frames for a module's call instead of three, and our modes add more.
    """
    limit = sys.getrecursionlimit()
    raised = limit * 4 // 3 + 200
    sys.setrecursionlimit(raised)
    try:
        yield
    finally:
        if sys.getrecursionlimit() == raised:
            sys.setrecursionlimit(limit)


@contextmanager
def _operators_in_view() -> Iterator[None]:
    """Keep TorchScript from fusing operators, and autograd from running a GPU's in a thread with no modes."""
    with scripted.unoptimised(), torch.autograd.set_multithreading_enabled(False):
        yield


_thread_settings = SharedContext(_operators_in_view, per_thread=True)
_recursion_limit = SharedContext(_raised_recursion_limit, per_thread=False)
_eager = SharedContext(_force_eager, per_thread=False)
compiled_code_running_eagerly = _eager.held
