"""Run a function on stand-ins for its tensors, to learn which kernel does its work.

A fused function's Python runs on every call, so it sees today's globals and attributes. Only its
tensor operations are put off. Each sequence of them is a path through a tree of steps, and a known
step costs one look-up.
"""

from __future__ import annotations

import copy
from collections import ChainMap
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.overrides import TorchFunctionMode

from opcost.backends import backend_for
from opcost.backends.cpu.buffers import return_free_memory
from opcost.compiler.program import COMPUTE_DTYPES
from opcost.errors import FuseError
from opcost.fusion.stand_ins import StandIn, Stock, escaped, local, stand_in
from opcost.fusion.tape import Recorder, Site
from opcost.graph.kernel import KNOWN_TYPES, PLAIN_TYPES
from opcost.lowering.decompositions import rewritten
from opcost.lowering.fragment import Entry, Ref, Spec
from opcost.lowering.values import dtype_name
from opcost.torch_private.dispatch import schema_of
from opcost.torch_private.kernels import (
    any_autocast,
    forward_grad_enabled,
    intercepted,
    matcher,
    undisturbed,
)
from opcost.torch_private.tensor_state import has_storage, version_of

__all__ = ["Run", "Step", "Tree", "Unsupported", "autocast_state", "is_tracing", "local"]

MOST_CALLS = 20_000  # of torch functions, in one call of a fused function
MOST_TRACES = 256  # a function whose shapes or numbers never repeat starts its tree again here
_NEEDS_A_TENSOR = frozenset(
    {"requires_grad", "requires_grad_", "grad", "grad_fn", "is_leaf", "register_hook", "retain_grad"}
    | {"backward", "data_ptr", "untyped_storage", "numpy", "tolist", "__array__", "__deepcopy__"}
    | {"__reduce_ex__", "__set__", "storage_offset"}
)


class Unsupported(Exception):
    """A tensor of a kind that kernels don't take. The function then runs as plain torch."""


@dataclass(eq=False, slots=True)
class Step:
    """What one call of a torch function added to the tape."""

    before: Step | None = None
    site: Site | None = None
    entries: Sequence[Entry] = ()
    given: Sequence[Ref] = ()
    """The real tensors that appear here for the first time."""
    stocks: Sequence[Stock] = ()
    """One for each tensor that it hands to the function for the first time."""
    place: int | None = None
    """If its result is one tensor, the place of that among all that the function has been handed."""
    result: Any = None
    """Otherwise, a tuple of places to be put into `container`, or a value with no tensors."""
    container: Any = None
    written: Sequence[int] = ()
    """The positions of the real tensors that it changes in place, itself or through a view."""
    matches: Callable[..., bool] | None = None
    """For a first step, a check for arguments that take it."""
    after: dict[Hashable, Any] = field(default_factory=dict)

    def path(self) -> list[Step]:
        steps = [self]
        while steps[-1].before:
            steps.append(steps[-1].before)
        return steps[::-1]


class Opening(NamedTuple):
    """The first step of a recent call, which a call with like arguments takes without a look-up."""

    situation: tuple[int, torch.dtype]
    """How many tensors it was given, and torch's default dtype."""
    matches: Callable[..., bool]
    step: Step


class Tree:
    """The steps that one function has been seen to take."""

    def __init__(self) -> None:
        self.root, self.traces = Step(), 0
        self.opening: Opening | None = None

    def note_new_trace(self) -> None:
        self.traces += 1
        if self.traces >= MOST_TRACES:
            self.root, self.traces, self.opening = Step(), 0, None
        if not self.traces % 16:
            return_free_memory()  # What a trace keeps lies between freed tensors, and pins them in the heap.


class _Index:
    """Look-ups for the steps that are being recorded, which a call on a known path never needs."""

    def __init__(self, last: Step) -> None:
        self.given: list[Ref] = []
        self.places: dict[Ref, int] = {}
        self.bases: dict[Ref, Ref] = {}
        self.last, self.length = last, 0
        for step in last.path():
            self.add(step)

    def add(self, step: Step) -> None:
        self.last, self.length = step, self.length + 1
        self.given += step.given
        for stock in step.stocks:
            self.places[stock.ref] = len(self.places)
        for entry in step.entries:
            if schema_of(entry.op).is_view:
                self.bases |= dict.fromkeys(entry.results, self.base(entry.args[0]))

    def base(self, ref: Ref) -> Ref:
        return self.bases.get(ref, ref)


class _ChangedTensors(TorchFunctionMode):
    """Real tensors get their new values only when the kernel runs, so work on them has to wait for it too."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run, self.memory = run, set[int]()

    def _is_changed(self, value: Any) -> bool:
        if type(value) in (tuple, list):
            return any(map(self._is_changed, value))
        return (
            type(value) in PLAIN_TYPES and has_storage(value) and id(value.untyped_storage()) in self.memory
        )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            not self._run.inside
            and StandIn not in types
            and self._is_changed([*args, *(kwargs or {}).values()])
        ):
            return self._run.call(func, args, kwargs)
        return func(*args, **kwargs or {})


class Run:
    """One call of the function."""

    __slots__ = (
        *("_forward_grad", "inside", "_index", "_recording", "_versions", "_watched", "changed"),
        *("lent", "refusal", "step", "symbolic", "tensors", "tree"),
    )

    def __init__(self, tree: Tree) -> None:
        self.tree, self.step = tree, tree.root
        self.tensors: list[Tensor] = []
        """The real tensors that it has met, as arguments or captured."""
        self.lent: list[StandIn] = []
        self.symbolic = False
        """Whether a size is one of torch.compile's symbols."""
        self.refusal: Exception | None = None
        """Kept, since the function may catch it and go on down a path that real tensors don't take."""
        self._versions: list[int] = []
        self._index: _Index | None = None
        self.changed: _ChangedTensors | None = None
        """The mode that is in force from the first change to a real tensor until the function returns."""
        self.inside = False
        self._watched = intercepted()
        self._recording = is_grad_enabled()
        self._forward_grad = forward_grad_enabled()

    def begin(self, tensors: list[Tensor]) -> Sequence[StandIn]:
        """The stand-ins for the function's arguments."""
        opening, situation = self.tree.opening, (len(tensors), torch.get_default_dtype())
        if opening and not self._watched and situation == opening.situation and opening.matches(*tensors):
            self.tensors, self.step = tensors, opening.step
            self._versions = list(map(version_of, tensors))
            self.lent = list(map(Stock.lend, opening.step.stocks))
            return self.lent
        stand_ins: Sequence[StandIn] = self.call(_arguments, (situation[1], *tensors), None)
        distinct = len(self.tensors) == len(tensors) > 0
        if distinct and not self._watched and PLAIN_TYPES.issuperset(map(type, tensors)):
            if not (self.step.matches and self.step.matches(*tensors)):
                self.step.matches = matcher(tensors)
            self.tree.opening = Opening(situation, self.step.matches, self.step)
        return stand_ins

    def call(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any] | None) -> Any:
        if self.inside:  # a torch function that is written in Python, at one of the stand-ins' own methods
            return func(*args, **kwargs or {})
        parts: list[Any] = [func]
        for value in args:
            parts.append(value.ref if type(value) is StandIn else self._key(value))
        if kwargs:
            for name, value in kwargs.items():
                parts += name, self._key(value)
        if is_grad_enabled() is not self._recording or any_autocast():
            parts += self._recording, is_grad_enabled(), forward_grad_enabled(), autocast_state()
        key = tuple(parts)
        try:
            step = self.step.after.get(key)
        except TypeError:
            raise Site.of(func).error("an argument is no tensor, number or shape") from None
        try:
            self.step = step = step or self.step.after.setdefault(key, self._record(func, args, kwargs or {}))
        except (FuseError, Unsupported) as error:
            self.refusal = copy.copy(error)  # Without the traceback, which holds the stand-ins.
            raise
        lent = self.lent
        for stock in step.stocks:
            lent.append(stock.lend())
        if step.written:
            self._watch_changed(step.written)
        if step.place is not None:
            return lent[step.place]
        return step.container(map(lent.__getitem__, step.result)) if step.container else step.result

    def _watch_changed(self, written: Sequence[int]) -> None:
        if self.changed is None:
            self.changed = _ChangedTensors(self)
            self.changed.__enter__()  # type: ignore[no-untyped-call]
        with undisturbed():
            tensors = (self.tensors[position] for position in written)
            self.changed.memory.update(id(t.untyped_storage()) for t in tensors if has_storage(t))

    def _key(self, value: Any) -> Any:
        kind = type(value)
        if kind is float:
            return value if value and value == value else (kind, value.hex())  # -0.0 isn't 0.0
        if kind is int or kind is bool:
            return kind, value
        if kind is StandIn:
            return value.ref
        if kind is tuple or kind is list:
            return kind, *map(self._key, value)
        if not isinstance(value, Tensor):
            return (kind, repr(value)) if kind is slice else (kind, value)
        if value.layout is not torch.strided or value.is_nested:
            raise Unsupported
        position = self._position(value)
        if position == len(self.tensors):
            self.tensors.append(value)
            self._versions.append(version_of(value))
        if kind in PLAIN_TYPES and not self._watched:
            return position, value.shape, value.stride(), value.dtype, value.device
        self.symbolic |= not all(type(size) is int for size in value.shape)
        return position, kind, Spec.of(value)

    def _position(self, tensor: Tensor) -> int:
        for position, known in enumerate(self.tensors):
            if known is tensor:
                return position
        return len(self.tensors)

    def behind(self, tensor: StandIn) -> Tensor | None:
        """The real tensor that it stands in for, unless it is a computed one."""
        given = (ref for step in self.step.path() for ref in step.given)
        return next((real for ref, real in zip(given, self.tensors, strict=False) if ref is tensor.ref), None)

    def check_unchanged(self) -> None:
        """The kernel reads its tensors after the function has returned, not where the code does."""
        if (versions := list(map(version_of, self.tensors))) != self._versions:
            sites = [step.site for step in self.step.path() for _ in step.given]
            for site, now, then in zip(sites, versions, self._versions, strict=False):
                if site and now != then:
                    raise site.error("the function goes on to change one of its tensors in place")

    def _record(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Step:
        if self._index is None or self._index.last is not self.step:
            self._index = _Index(self.step)
        site, index = Site.of(func), self._index
        if index.length > MOST_CALLS:
            raise site.error(
                f"the function has more than {MOST_CALLS:,} operations (fuse the body of its loop)"
            )
        detached = self._recording and not is_grad_enabled()
        if site.operation in _NEEDS_A_TENSOR:
            raise site.error("inside a kernel there is no such tensor")
        if detached and self._forward_grad and not forward_grad_enabled():
            raise site.error("it is inside an autograd.Function, whose own backward would be lost")
        new = self.tensors[len(index.given) :]
        if not all(map(_has_kernels, new)):
            raise Unsupported
        fresh = [Ref(Spec.of(tensor)) for tensor in new]
        given = [*index.given, *fresh]
        swapped = partial(self._swapped, site, given, index.places)
        recorder = Recorder(site, detached, stand_in)
        self.inside = True
        try:
            with undisturbed():
                args, kwargs = (
                    swapped(tuple(args)),
                    dict(zip(kwargs, map(swapped, kwargs.values()), strict=True)),
                )
                with recorder.pushed():
                    result = rewritten(func)(*args, **kwargs)
        finally:
            self.inside = False
        if any(schema_of(entry.op).name == "aten._conj" for entry in recorder.entries):
            raise Unsupported
        step = _handing_out(Step(self.step, site, recorder.entries, fresh), result, index.places)
        index.add(step)
        targets = {index.base(entry.args[0]) for entry in step.entries if schema_of(entry.op).writes}
        step.written = [position for position, ref in enumerate(given) if ref in targets]
        return step

    def _swapped(self, site: Site, given: Sequence[Ref], live: Container[Ref], value: Any) -> Any:
        """An argument with stand-ins of this recording's own, since torch may hold on to them."""
        if type(value) in (tuple, list):
            return type(value)(self._swapped(site, given, live, item) for item in value)
        if not isinstance(value, StandIn):
            return stand_in(given[self._position(value)]) if isinstance(value, Tensor) else value
        if value.ref not in live:
            raise escaped(site)
        return stand_in(value.ref)


def _arguments(default_dtype: torch.dtype, *tensors: Tensor) -> Sequence[Tensor]:
    """The first step of every path."""
    return tensors


_arguments.__name__ = "the call"


def _handing_out(step: Step, result: Any, places: dict[Ref, int]) -> Step:
    """Complete a step with the way to give this result again, in other stand-ins."""
    several = isinstance(result, tuple | list) and any(isinstance(item, Tensor) for item in result)
    if not (several or isinstance(result, Tensor)):
        step.result = result
        return step
    tensors = result if several else [result]
    if not all(isinstance(tensor, StandIn) for tensor in tensors):
        assert step.site is not None
        raise step.site.error("it gives something that a kernel can't")
    step.stocks = [Stock(ref) for ref in dict.fromkeys(t.ref for t in tensors) if ref not in places]
    places = ChainMap({stock.ref: len(places) + at for at, stock in enumerate(step.stocks)}, places)  # type: ignore[assignment]
    if several:
        kind = type(result)
        step.result = tuple(places[tensor.ref] for tensor in tensors)
        step.container = kind if kind in (tuple, list) else lambda items: kind(tuple(items))
    else:
        step.place = places[result.ref]
    return step


def is_tracing() -> bool:
    """Whether this thread is inside a fused function."""
    return local.run is not None


def autocast_state() -> tuple[Any, ...]:
    return tuple(
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")
    )


def _has_kernels(tensor: Tensor) -> bool:
    has_dtype = dtype_name(tensor.dtype.to_real()) in COMPUTE_DTYPES and not tensor.is_conj()
    known = type(tensor) in KNOWN_TYPES and has_dtype and 0 not in Spec.of(tensor).shape
    # A CPU number may stand beside CUDA tensors, and shouldn't load the CPU's back end.
    is_number = tensor.is_cpu and not tensor.dim()
    return known and (tensor.is_meta or is_number or backend_for(tensor.device) is not None)
