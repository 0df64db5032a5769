"""`@opcost.fuse`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, Protocol, TypeVar, cast

import torch

from opcost.errors import FuseError
from opcost.fusion.compiled import RUNS_PLAINLY
from opcost.fusion.forward_mode import ForwardModeNorms
from opcost.fusion.guards import Guards
from opcost.fusion.identity import compares_identities, reaches_arrays
from opcost.fusion.proxy import current
from opcost.fusion.trace_tree import MAX_TRACES, TraceTree
from opcost.fusion.traced import PlainCall, Replay, compile_call, trace
from opcost.fusion.tracer import Tracer
from opcost.graph.guarded_cache import GuardedCache
from opcost.torch_private.dispatch import Args, Kwargs
from opcost.torch_private.kernels import needs_torch_operators

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)


class Fused(Protocol[P, R_co]):
    """A function whose tensor operations run as one kernel."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def explain(self, *args: Any, emit: str = "graph", **kwargs: Any) -> str:
        """List the kernels that a call with these arguments runs, and any call that is left to torch.

        `emit` is "graph", "llvm", "asm", "triton" or "ptx".
        """


class _Analysis(NamedTuple):
    """What a function's code shows, for one class of first argument. A method may serve several classes."""

    guards: Guards | None
    """None if the function's Python has to run on every call."""
    compares_identities: bool
    reaches_arrays: bool


def fuse(function: Callable[P, R_co]) -> Fused[P, R_co]:
    """Run a function of elementwise operations and reductions as one kernel, and its gradient as another.

    The function is ordinary torch code. Where one kernel can't hold it, it becomes several.

    Args:
        function: A function or a method that takes and returns tensors.

    Returns:
        A function with the same arguments and results. Its `explain(*args, emit="graph")` lists the kernels.

    Raises:
        FuseError: When the result is called, for code that can't be fused, such as a matrix product or a
            branch on a value.
    """
    if not callable(function):
        raise TypeError(f"fuse takes a function, not {type(function).__name__}")
    tree, cache = TraceTree(), GuardedCache[Replay](MAX_TRACES)
    analyses: dict[type | None, _Analysis] = {}

    def analyse(args: Args, kwargs: Kwargs) -> _Analysis:
        first_class = type(args[0]) if args else None
        if first_class not in analyses:
            values = [*args, *kwargs.values()]
            analyses[first_class] = _Analysis(
                Guards.of(function, first_class),
                compares_identities(function, values),
                reaches_arrays(function, values),
            )
        return analyses[first_class]

    # A module's attributes aren't the wrapper's.
    @functools.wraps(function, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        # torch.compile fuses the plain code itself, and knows when it has to trace it again.
        if torch.compiler.is_compiling() or current.tracer:
            return function(*args, **kwargs)
        analysis = analyse(args, kwargs)
        if guards := analysis.guards:
            tensors, values, key = guards.read(args, kwargs)
            if replay := cache.find(tensors, key):
                return replay.assemble(replay.run(tensors))
        if needs_torch_operators():
            with ForwardModeNorms():
                return function(*args, **kwargs)
        if analysis.compares_identities:
            return function(*args, **kwargs)
        traced = trace(Tracer(tree, reaches_arrays=analysis.reaches_arrays), function, args, kwargs)
        if isinstance(traced, PlainCall):
            return traced.result
        if guards and guards.cover(values, traced) and (replay := traced.replay(tensors, values)):
            cache.add(tensors, key, replay)
        return traced.finish()

    def explain(*args: Any, emit: str = "graph", **kwargs: Any) -> str:
        if analyse(args, kwargs).compares_identities:
            raise FuseError(RUNS_PLAINLY)
        return compile_call(tree, function, args, kwargs).code(emit)

    fused.explain = explain  # type: ignore[attr-defined]
    return cast("Fused[P, R_co]", fused)
