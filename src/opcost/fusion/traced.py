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
from opcost.fusion.proxy import Proxy, current, release
from opcost.fusion.trace_tree import TraceTree
from opcost.fusion.tracer import Tracer, UnsupportedTensor
from opcost.graph.autograd import TensorSequence
from opcost.lowering.fragment import TensorRef
from opcost.torch_private.function_modes import remove_function_mode
from opcost.torch_private.kernels import flatten, unflatten

_PENDING = object()
_ONLY = itemgetter(0)


@dataclass(slots=True)
class TracedCall:
    """One call of a function whose Python has run, and whose kernels have yet to run."""

    compiled: CompiledTrace
    tracer: Tracer
    assemble: Callable[[TensorSequence], Any]
    """Makes the function's result from the tensors in it."""
    other_results: tuple[Any, ...]
    """The items of the result that no kernel computes."""

    def finish(self) -> Any:
        """Run the kernels, and give the function's result."""
        return self.assemble(self.compiled.run(self.tracer.tensors))


def trace(
    tree: TraceTree, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> TracedCall:
    """Call a function on proxies, and find or compile the kernels for the path that it takes.

    Raises `UnsupportedTensor` for a tensor that no kernel takes, and `FuseError` for code that none can run.
    """
    tracer, outer = Tracer(tree), current.tracer
    current.tracer = tracer
    try:
        returned, assemble, other_results = _flatten_result(_call(tracer, function, args, kwargs))
    except FuseError as error:
        tracer.refusal = tracer.refusal or copy.copy(error)
    finally:
        current.tracer = outer
        if tracer.mutation_mode:
            remove_function_mode(tracer.mutation_mode)
        release(tracer.proxies)
    try:
        if tracer.refusal:
            raise (
                tracer.refusal
                if isinstance(tracer.refusal, UnsupportedTensor)
                else refusal_after(tracer.node, tracer.refusal)
            )
        tracer.check_unchanged()
        if (compiled := tracer.node.children.get(returned)) is None:
            tree.note_new_trace()
            compiled = tracer.node.children.setdefault(returned, CompiledTrace(tracer.node, returned))
    except FuseError:
        # Kernels take complex tensors only in a product that is viewed as real.
        if any(tensor.is_complex() for tensor in tracer.tensors):
            raise UnsupportedTensor from None
        raise
    return TracedCall(compiled, tracer, assemble, other_results)


def _call(tracer: Tracer, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call the function with a proxy for each tensor argument, and for each in a list or a tuple of tensors.

    A tensor that is nested deeper is found when the function uses it, as a captured one is.
    """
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
    proxies = iter(tracer.begin(tensors))
    for at in single:
        values[at] = next(proxies)
    for at in several:
        values[at] = type(values[at])(islice(proxies, len(values[at])))
    if not kwargs:
        return function(*values)
    return function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))


def _flatten_result(
    result: Any,
) -> tuple[tuple[TensorRef, ...], Callable[[TensorSequence], Any], tuple[Any, ...]]:
    """Give the proxies in a result, a function that rebuilds it from real tensors, and its other items."""
    if type(result) is Proxy:
        return (result.ref,), _ONLY, ()
    if type(result) is tuple and all(type(item) is Proxy for item in result):
        return tuple([item.ref for item in result]), tuple, ()
    leaves, structure = flatten(result)
    for leaf in leaves:
        attributes = [*getattr(leaf, "__dict__", {}).values(), *gc.get_referents(leaf)]
        if type(leaf) is not Proxy and Proxy in map(type, attributes):
            raise FuseError(
                f"a fused function returns tensors, or tuples, lists and dicts of them, not {type(leaf)}"
            )
    others = [_PENDING if type(leaf) is Proxy else leaf for leaf in leaves]

    def assemble(tensors: TensorSequence) -> Any:
        pending = iter(tensors)
        return unflatten([next(pending) if leaf is _PENDING else leaf for leaf in others], structure)

    refs = tuple([leaf.ref for leaf in leaves if type(leaf) is Proxy])
    return refs, assemble, tuple([leaf for leaf in others if leaf is not _PENDING])
