"""Library kernels: the fused functions behind `opcost.functional`.

Unlike a user's function, these depend on nothing but their arguments. So their options are the cache's key,
and torch.compile can keep each one as a single operator.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling

from opcost.errors import FuseError
from opcost.fusion.proxy import is_tracing
from opcost.fusion.registry import LIBRARY_KERNELS, Operands, Options, RegisteredKernel
from opcost.fusion.trace_tree import TraceTree
from opcost.fusion.traced import PlainCall, Replay, trace
from opcost.fusion.tracer import Tracer
from opcost.graph.guarded_cache import GuardedCache
from opcost.torch_private.kernels import needs_torch_operators

MAX_SHAPES = 4096
R = TypeVar("R")


class LibraryKernel(Generic[R]):
    """One function of the library, with the calls that it has seen."""

    __slots__ = ("_cache", "_definition", "_name", "_tree")

    def __init__(self, name: str, definition: Callable[..., R]) -> None:
        self._name, self._definition = name, definition
        self._tree = TraceTree()
        self._cache = GuardedCache[Replay](MAX_SHAPES)

    def run(self, operands: Operands, options: Options = ()) -> R:
        """Call the function on its tensors, of which any but the first may be None, and its other options."""
        result: R
        if is_dynamo_compiling():
            from opcost.fusion.opaque import call

            result = call(self._name, operands, options)
        elif replay := self._cache.find(operands, options):
            result = replay.assemble(replay.run(operands))
        else:
            result = cast("R", self._trace_and_run(operands, options))
        return result

    def _trace_and_run(self, operands: Operands, options: Options) -> object:
        """Trace the definition, cache the call and run its kernels, or else run plain torch."""
        # Inside a fused function, the definition becomes part of that function's kernel.
        if is_tracing() or needs_torch_operators():
            return self._definition(*operands, *options)
        tracer = Tracer(self._tree, takes_symbols=True)
        try:
            traced = trace(tracer, self._definition, (*operands, *map(_concrete, options)), {})
        except FuseError:
            traced = None
        if traced is None:
            return self._definition(*operands, *options)
        if isinstance(traced, PlainCall):
            return traced.result
        if tracer.symbolic:
            outputs = traced.compiled.run_symbolically(tracer.tensors)
            return self._definition(*operands, *options) if outputs is None else traced.assemble(outputs)
        # For integers, the result's dtype would follow torch's default, which isn't in the key.
        is_float = isinstance(operands[0], torch.Tensor) and operands[0].is_floating_point()
        if is_float and (replay := traced.replay(operands)):
            self._cache.add(operands, options, replay)
        return traced.finish()


def library_kernel(name: str, definition: Callable[..., R]) -> Callable[..., R]:
    """Fuse `definition(*operands, *options)`, to be called as `kernel(operands, options)`."""
    run = LibraryKernel(name, definition).run
    LIBRARY_KERNELS[name] = RegisteredKernel(definition, run)
    return run


def _concrete(option: object) -> object:
    """Replace torch's symbolic numbers in an option by their values."""
    if isinstance(option, tuple):
        return tuple(map(_concrete, option))
    if isinstance(option, torch.SymInt):
        return int(option)
    if isinstance(option, torch.SymFloat):
        return float(option)
    return option
