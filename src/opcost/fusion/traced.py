"""Trace one call of a function to its kernel, and run that kernel in the function's place."""

from __future__ import annotations

import copy
import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from typing import Any

import torch

from opcost.errors import FuseError
from opcost.fusion.compiled import CompiledTrace, refusal_after
from opcost.fusion.stand_ins import StandIn, give_back, local
from opcost.fusion.tracing import Run, Tree, Unsupported
from opcost.graph.autograd import Tensors
from opcost.lowering.fragment import Ref
from opcost.torch_private.kernels import flatten, unflatten

_PENDING = object()
_ONLY = itemgetter(0)


@dataclass(slots=True)
class Traced:
    """One call of a function, with its tensor operations still to do."""

    compiled: CompiledTrace
    run: Run
    assemble: Callable[[Tensors], Any]
    """Makes the function's result from the tensors in it."""

    def finish(self) -> Any:
        """Run the kernels, and give the function's result."""
        compiled, tensors = self.compiled, self.run.tensors
        if compiled.kernel is None:
            return self.assemble(compiled.function(*tensors))
        return self.assemble(compiled.kernel([*map(tensors.__getitem__, compiled.positions)]))


def trace(tree: Tree, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Traced:
    """It raises `Unsupported` for tensors that no kernel takes, and `FuseError` for code that none can do."""
    run, outer = Run(tree), local.run
    local.run = run
    try:
        returned, assemble = _take_apart(_call(run, function, args, kwargs))
    except FuseError as error:
        run.refusal = run.refusal or copy.copy(error)
    finally:
        local.run = outer
        if run.changed:
            run.changed.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        give_back(run.lent)
    try:
        if run.refusal:
            raise (
                run.refusal if isinstance(run.refusal, Unsupported) else refusal_after(run.step, run.refusal)
            )
        run.check_unchanged()
        if (compiled := run.step.after.get(returned)) is None:
            tree.note_new_trace()
            compiled = run.step.after.setdefault(returned, CompiledTrace(run.step, returned))
    except FuseError:
        # Kernels take complex tensors only in a product that is viewed as real.
        if any(tensor.is_complex() for tensor in run.tensors):
            raise Unsupported from None
        raise
    return Traced(compiled, run, assemble)


def _call(run: Run, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Tensors within other arguments are met later, as those that the function captures are."""
    values = [*args, *kwargs.values()]
    single, several, tensors = [], [], []
    for at, value in enumerate(values):
        if isinstance(value, torch.Tensor):
            single.append(at)
            tensors.append(value)
        elif type(value) in (tuple, list) and value and all(isinstance(t, torch.Tensor) for t in value):
            several.append(at)
    for at in several:
        tensors += values[at]
    stand_ins = iter(run.begin(tensors))
    for at in single:
        values[at] = next(stand_ins)
    for at in several:
        values[at] = type(values[at])(islice(stand_ins, len(values[at])))
    if not kwargs:
        return function(*values)
    return function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))


def _take_apart(result: Any) -> tuple[tuple[Ref, ...], Callable[[Tensors], Any]]:
    """The tensors in a function's result, and how to put real ones in their places."""
    if type(result) is StandIn:
        return (result.ref,), _ONLY
    if type(result) is tuple and all(type(item) is StandIn for item in result):
        return tuple([item.ref for item in result]), tuple
    leaves, structure = flatten(result)
    for leaf in leaves:
        attributes = [*getattr(leaf, "__dict__", {}).values(), *gc.get_referents(leaf)]
        if type(leaf) is not StandIn and StandIn in map(type, attributes):
            raise FuseError(
                f"a fused function returns tensors, or tuples, lists and dicts of them, not {type(leaf)}"
            )
    others = [_PENDING if type(leaf) is StandIn else leaf for leaf in leaves]

    def assemble(tensors: Tensors) -> Any:
        pending = iter(tensors)
        return unflatten([next(pending) if leaf is _PENDING else leaf for leaf in others], structure)

    return tuple([leaf.ref for leaf in leaves if type(leaf) is StandIn]), assemble
