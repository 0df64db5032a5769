"""Trace one call of a function to its kernel, and run that kernel in the function's place."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from operator import is_, itemgetter
from sys import getrefcount
from typing import Any, NamedTuple

import torch

from opcost.errors import FuseError
from opcost.fusion.compiled import CompiledTrace, refusal_after
from opcost.fusion.identity import compares_identities, has_another_name
from opcost.fusion.kept import give_values, real_of, without_stand_ins
from opcost.fusion.proxy import Proxy, current, release
from opcost.fusion.trace_tree import TraceTree
from opcost.fusion.tracer import Tracer
from opcost.fusion.watchers import RealWork
from opcost.graph.autograd import TensorSequence
from opcost.lowering.fragment import TensorRef
from opcost.torch_private.function_modes import remove_function_mode
from opcost.torch_private.kernels import flatten, transforms_active, unflatten

_PENDING = object()
_ONLY = itemgetter(0)
_CHANGED_ELSEWHERE = (
    "can't fuse a function whose list argument changes, and is in its reach under another name (use one name)"
)
_LIST_KEPT = "can't fuse a function that stores its list argument (store a copy, or do that before the call)"


@dataclass(slots=True)
class TracedCall:
    """One call of a function whose Python has run, and whose kernels have yet to run."""

    compiled: CompiledTrace
    tracer: Tracer
    assemble: Callable[[TensorSequence], Any]
    """Makes the function's result from the tensors in it."""
    other_results: tuple[Any, ...]
    """The items of the result that no kernel computes."""
    ran_real_work: bool
    """Whether the Python ran operators at once, on tensors that are no proxies."""
    kept: Sequence[tuple[Proxy, TensorRef]]
    """The proxies that the function has stored somewhere. Their values follow its results."""

    def finish(self) -> Any:
        """Run the kernels, and give the function's result."""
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


class PlainCall(NamedTuple):
    """One call of a function that torch has run, as no kernel takes its tensors or its use of autograd."""

    result: Any


def trace(
    tree: TraceTree,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    may_run: bool = True,
) -> TracedCall | PlainCall:
    """Call a function on proxies, and find or compile the kernels for the path that it takes.

    Raises `FuseError` for code that no kernel can run, and without `may_run` in place of a `PlainCall`.
    """
    tracer = Tracer(tree, may_run)
    kept: list[tuple[Proxy, TensorRef]] = []
    try:
        return _trace(tracer, function, args, kwargs, kept)
    except BaseException:
        tracer.rescue(kept)
        raise


def _trace(
    tracer: Tracer,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    kept: list[tuple[Proxy, TensorRef]],
) -> TracedCall | PlainCall:
    """Do `trace`'s work, and add to `kept` the proxies that outlive the function, even if it fails."""
    outer = current.tracer
    real_work = RealWork(tracer.check_unread)
    call: Any
    lists: list[_ListArgument] = []
    try:
        call = _on_proxies(tracer, function, args, kwargs, lists)
        if _may_see_proxies(tracer.tree, function, args, kwargs):
            tracer.run_plainly()
        if tracer.is_plain:
            return PlainCall(function(*args, **kwargs))
        current.tracer = tracer
        try:
            with real_work.pushed():
                result = call()
        finally:
            _write_back_lists(tracer, lists, function, [*args, *kwargs.values()])
        if tracer.is_plain:
            return PlainCall(without_stand_ins(result))
        returned, assemble, other_results = _flatten_result(result, lists)
        tracer.check_unchanged()
        call = result = None
        if any(getrefcount(each.given) > _HELD_BY_TUPLE for each in lists):
            raise FuseError(_LIST_KEPT)
    except FuseError as error:
        tracer.refusal = tracer.refusal or copy.copy(error)
    except Exception:
        if tracer.may_run and tracer.deferred_reads:
            tracer.run_plainly()  # Eager code would have made the writes that came before the error.
        raise
    finally:
        current.tracer = outer
        call = result = None  # A proxy that is still referred to counts as kept.
        lists.clear()
        if tracer.deferred_reads:
            remove_function_mode(tracer.deferred_reads)
        kept += release(tracer.proxies)
    if tracer.refusal:
        raise refusal_after(tracer.node, tracer.refusal)
    key = returned + tuple([ref for _, ref in kept]), _tracked(tracer)
    if (compiled := tracer.node.children.get(key)) is None:
        tracer.tree.note_new_trace()
        compiled = tracer.node.children.setdefault(key, CompiledTrace(tracer.node, *key))
    return TracedCall(compiled, tracer, assemble, other_results, real_work.has_run, kept)


def compile_call(
    tree: TraceTree, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> CompiledTrace:
    """Return the kernels for a call, and run them only if the function has stored a tensor."""
    traced = trace(tree, function, args, kwargs, may_run=False)
    assert isinstance(traced, TracedCall)
    if traced.kept:
        traced.finish()
    return traced.compiled


def _may_see_proxies(
    tree: TraceTree, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> bool:
    """Return whether the code asks which object a tensor is. That is found once for a method's class."""
    owner = type(args[0]) if args else None
    if owner not in tree.compares_identities:
        tree.compares_identities[owner] = compares_identities(function, [*args, *kwargs.values()])
    return tree.compares_identities[owner]


def _tracked(tracer: Tracer) -> tuple[bool, ...]:
    """Return whether each of a call's tensors needs a gradient, or nothing if gradients are off."""
    if not tracer.grad_enabled:
        return ()
    if transforms_active():  # Under vmap a tensor doesn't say whether the one inside it needs a gradient.
        return tuple([tensor.is_floating_point() for tensor in tracer.tensors])
    return tuple([tensor.requires_grad for tensor in tracer.tensors])


class _ListArgument(NamedTuple):
    """A caller's list of tensors, and the list that the function is given in its place."""

    original: list[Any]
    given: list[Any]
    proxies: tuple[Proxy, ...]
    """What `given` held at first."""
    tensors: tuple[torch.Tensor, ...]
    """What `original` held at first."""


_HELD_BY_TUPLE = next(getrefcount(each.given) for each in [_ListArgument([], [], (), ())])


def _write_back_lists(
    tracer: Tracer, lists: list[_ListArgument], function: Callable[..., Any], args: Sequence[Any]
) -> None:
    """Make in the caller's lists the changes that the function made in its own."""
    for original, given, proxies, tensors in lists:
        is_changed = not _has_same_items(given, proxies)
        if not _has_same_items(original, tensors) or (
            is_changed and has_another_name(original, function, args)
        ):
            tracer.refusal = tracer.refusal or FuseError(_CHANGED_ELSEWHERE)
        elif is_changed and not tracer.refusal:
            real = dict(zip(map(id, proxies), tensors, strict=True))
            original[:] = [real.get(id(item), item) for item in given]


def _has_same_items(now: Sequence[Any], before: Sequence[Any]) -> bool:
    return len(now) == len(before) and all(map(is_, now, before))


def _on_proxies(
    tracer: Tracer,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    lists: list[_ListArgument],
) -> Callable[[], Any]:
    """Bind the function to a proxy for each tensor argument, and for each in a list or a tuple of tensors.

    A tensor that is nested deeper is found when the function uses it, as a captured one is. The lists that
    were replaced are added to `lists`.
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
    proxies = iter(tracer.begin(list(map(real_of, tensors))))
    for at in single:
        values[at] = next(proxies)
    for at in several:
        original, items = values[at], tuple(islice(proxies, len(values[at])))
        if type(original) is tuple:
            values[at] = items
        elif earlier := next((each for each in lists if each.original is original), None):
            values[at] = earlier.given
        else:
            values[at] = list(items)
            lists.append(_ListArgument(original, values[at], items, tuple(original)))
    if not kwargs:
        return partial(function, *values)
    return partial(function, *values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))


def _flatten_result(
    result: Any, lists: list[_ListArgument]
) -> tuple[tuple[TensorRef, ...], Callable[[TensorSequence], Any], tuple[Any, ...]]:
    """Give the proxies in a result, a function that rebuilds it from real tensors, and its other items."""
    if type(result) is Proxy:
        return (result.ref,), _ONLY, ()
    if type(result) is tuple and all(type(item) is Proxy for item in result):
        return tuple([item.ref for item in result]), tuple, ()
    originals = {id(each.given): each.original for each in lists}
    leaves, structure = flatten(result, lambda part: id(part) in originals)
    leaves = [originals.get(id(leaf), leaf) for leaf in leaves]
    others = [_PENDING if type(leaf) is Proxy else leaf for leaf in leaves]

    def assemble(tensors: TensorSequence) -> Any:
        pending = iter(tensors)
        return unflatten([next(pending) if leaf is _PENDING else leaf for leaf in others], structure)

    refs = tuple([leaf.ref for leaf in leaves if type(leaf) is Proxy])
    return refs, assemble, tuple([leaf for leaf in others if leaf is not _PENDING])
