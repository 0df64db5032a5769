"""Trace one call of a function to its kernels, and run those kernels in the function's place."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

from opcost.errors import FuseError
from opcost.fusion.arguments import ListArgument, bind_to_proxies, check_not_stored, write_back
from opcost.fusion.compiled import CompiledTrace, refusal_after
from opcost.fusion.kept import give_values, without_stand_ins
from opcost.fusion.proxy import KeptProxy, Proxy, current, release
from opcost.fusion.trace_tree import TraceTree
from opcost.fusion.tracer import Tracer
from opcost.fusion.watchers import RealWork
from opcost.graph.autograd import TensorSequence, picker
from opcost.graph.guarded_cache import OptionalTensors
from opcost.lowering.fragment import TensorRef
from opcost.torch_private.dispatch import Args, Kwargs
from opcost.torch_private.function_modes import remove_function_mode
from opcost.torch_private.kernels import flatten, transforms_active, unflatten

Assembler = Callable[[TensorSequence], Any]
"""Makes a function's result from the tensors in it."""
_PENDING = object()
_ONLY = itemgetter(0)


@dataclass(frozen=True, slots=True)
class Replay:
    """A call without its Python, as the cache holds it. Its result is `assemble(run(tensors))`."""

    run: Callable[..., TensorSequence]
    assemble: Assembler
    values: Sequence[object]
    """The objects whose ids are in the call's key, and must stay theirs."""


@dataclass(slots=True)
class TracedCall:
    """One call of a function whose Python has run, and whose kernels have yet to run."""

    compiled: CompiledTrace
    tracer: Tracer
    assemble: Assembler
    other_results: tuple[object, ...]
    """The items of the result that no kernel computes."""
    ran_real_work: bool
    """Whether the Python ran operators at once, on tensors that are no proxies."""
    kept: Sequence[KeptProxy]
    """The proxies that the function has stored somewhere. Their values follow its results."""

    def finish(self) -> Any:
        """Run the kernels, and return the function's result."""
        try:
            values = self.compiled.run(self.tracer.tensors)
        except BaseException:
            self.tracer.rescue(self.kept)
            raise
        if self.kept:
            count = len(values) - len(self.kept)
            moved = give_values([proxy for proxy, _ in self.kept], values[count:], self.tracer.tensors)
            values = [moved.get(id(value), value) for value in values[:count]]
        return self.assemble(values)

    def replay(self, tensors: OptionalTensors, values: Sequence[object] = ()) -> Replay | None:
        """Return how to repeat this call on tensors like `tensors`, or None if the kernels aren't all of it.

        Each tensor that the function used must be among `tensors`, once, and the others must be None.
        """
        used = self.tracer.tensors
        given = [id(tensor) for tensor in tensors if tensor is not None]
        if self.ran_real_work or self.kept or sorted(given) != sorted(map(id, used)):
            return None
        run = self.compiled.runner_for(used)
        ids = list(map(id, tensors))
        places = [ids.index(id(tensor)) for tensor in used]
        if places == list(range(len(tensors))):
            return Replay(run, self.assemble, values)
        pick = picker(places)
        return Replay(lambda tensors: run(pick(tensors)), self.assemble, values)


class PlainCall(NamedTuple):
    """One call of a function that torch has run, as no kernel takes its tensors or its use of autograd."""

    result: Any


def trace(
    tracer: Tracer, function: Callable[..., object], args: Args, kwargs: Kwargs
) -> TracedCall | PlainCall:
    """Call a function on proxies, and find or compile the kernels for the path that it takes.

    Raises `FuseError` for code that no kernel can run.
    """
    kept: list[KeptProxy] = []
    try:
        return _trace(tracer, function, args, kwargs, kept)
    except BaseException:
        tracer.rescue(kept)
        raise


def _trace(
    tracer: Tracer, function: Callable[..., object], args: Args, kwargs: Kwargs, kept: list[KeptProxy]
) -> TracedCall | PlainCall:
    """Do `trace`'s work, and add to `kept` the proxies that outlive the function, even if it fails."""
    outer = current.tracer
    real_work = RealWork(tracer.check_unread)
    lists: list[ListArgument] = []
    try:
        call = bind_to_proxies(tracer, function, args, kwargs, lists)
        if tracer.is_plain:
            return PlainCall(function(*args, **kwargs))
        current.tracer = tracer
        try:
            with real_work.pushed():
                result = call()
        finally:
            if lists:
                write_back(tracer, lists, function, [*args, *kwargs.values()])
        if tracer.is_plain:
            return PlainCall(without_stand_ins(result))
        returned, assemble, other_results = _flatten_result(result, lists)
        tracer.check_unchanged()
        if lists:
            call = result = None  # type: ignore[assignment]
            check_not_stored(lists)
    except FuseError as error:
        tracer.refusal = tracer.refusal or copy.copy(error)
    except Exception:
        if tracer.may_run and tracer.deferred_reads:
            tracer.run_plainly()  # Eager code would have made the writes that came before the error.
        raise
    finally:
        current.tracer = outer
        # A proxy that is still referred to counts as kept.
        call = result = None  # type: ignore[assignment]
        lists.clear()
        if tracer.deferred_reads:
            remove_function_mode(tracer.deferred_reads)
        kept += release(tracer.proxies)
    if tracer.refusal:
        raise refusal_after(tracer.node, tracer.refusal)
    if kept:
        returned += tuple(ref for _, ref in kept)
    return TracedCall(_compiled(tracer, returned), tracer, assemble, other_results, real_work.has_run, kept)


def compile_call(
    tree: TraceTree, function: Callable[..., object], args: Args, kwargs: Kwargs
) -> CompiledTrace:
    """Return the kernels for a call, and run them only if the function has stored a tensor."""
    traced = trace(Tracer(tree, may_run=False), function, args, kwargs)
    assert isinstance(traced, TracedCall)
    if traced.kept:
        traced.finish()
    return traced.compiled


def _compiled(tracer: Tracer, outputs: tuple[TensorRef, ...]) -> CompiledTrace:
    """Return the kernels that compute these tensors of the tracer's path, and compile them if they're new."""
    node, tracked = tracer.node, _tracked(tracer)
    compiled = node.compiled.get((outputs, tracked))
    if compiled is None:
        tracer.tree.note_new_trace()
        compiled = node.compiled.setdefault((outputs, tracked), CompiledTrace(node, outputs, tracked))
    return compiled


def _tracked(tracer: Tracer) -> tuple[bool, ...]:
    """Return whether each of a call's tensors needs a gradient, or nothing if gradients are off."""
    if not tracer.grad_enabled:
        return ()
    if transforms_active():  # Under vmap a tensor doesn't say whether the one inside it needs a gradient.
        return tuple([tensor.is_floating_point() for tensor in tracer.tensors])
    return tuple([tensor.requires_grad for tensor in tracer.tensors])


def _flatten_result(
    result: object, lists: list[ListArgument]
) -> tuple[tuple[TensorRef, ...], Assembler, tuple[object, ...]]:
    """Return the proxies in a result, a function that rebuilds it from real tensors, and its other items."""
    if type(result) is Proxy:
        return (result.ref,), _ONLY, ()
    if type(result) is tuple and all(type(item) is Proxy for item in result):
        return tuple([item.ref for item in result]), tuple, ()
    originals = {id(each.given): each.original for each in lists}
    leaves, structure = flatten(result, lambda part: id(part) in originals)
    leaves = [originals.get(id(leaf), leaf) for leaf in leaves]
    others = [_PENDING if type(leaf) is Proxy else leaf for leaf in leaves]

    def assemble(tensors: TensorSequence) -> object:
        pending = iter(tensors)
        return unflatten([next(pending) if leaf is _PENDING else leaf for leaf in others], structure)

    refs = tuple([leaf.ref for leaf in leaves if type(leaf) is Proxy])
    return refs, assemble, tuple([leaf for leaf in others if leaf is not _PENDING])
