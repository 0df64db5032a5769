"""Run a function on stand-ins for its tensors, to learn which kernel does its work.

A fused function's Python runs on every call, so it sees today's globals and attributes. Only its
tensor operations are put off. Each sequence of them is a path through a tree of steps, and a known
step costs one look-up.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from opcost.backends import backend_for
from opcost.compiler.program import KINDS
from opcost.errors import FuseError
from opcost.fusion.kernel import KNOWN_TYPES, PLAIN_TYPES
from opcost.fusion.results import Spec
from opcost.fusion.tape import ESCAPED, Entry, Recorder, Ref, Site
from opcost.fusion.values import dtype_name
from opcost.torch_private.kernels import (
    any_autocast,
    forward_grad_enabled,
    intercepted,
    undisturbed,
    without_data,
)

MAX_STEPS = 20_000  # a function whose shapes or numbers never repeat starts its tree again here
_NEEDS_A_TENSOR = frozenset(
    (
        "requires_grad",
        "requires_grad_",
        "grad",
        "grad_fn",
        "is_leaf",
        "register_hook",
        "retain_grad",
        "backward",
    )
) | {"data_ptr", "untyped_storage", "numpy", "tolist", "__array__", "__deepcopy__", "__reduce_ex__"}


class _Local(threading.local):
    run: Run | None = None


local = _Local()


class StandIn(torch.Tensor):
    """A tensor with a shape and no values."""

    ref: Ref

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if local.run is None:
            raise FuseError(ESCAPED)
        return local.run.call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise FuseError(ESCAPED)

    def __repr__(self, **_: Any) -> str:
        return f"<{self.ref.spec.dtype} tensor of shape {self.ref.spec.shape}, inside a fused function>"


def _shortcut(name: str) -> Callable[..., Any]:
    """torch would get to `__torch_function__` too, but a microsecond later."""
    func = getattr(torch.Tensor, name)
    return lambda *args, **kwargs: StandIn.__torch_function__(func, (), args, kwargs)


for _name in ("add", "sub", "mul", "truediv", "pow"):
    for _spelling in (f"__{_name}__", f"__r{_name}__"):
        setattr(StandIn, _spelling, _shortcut(_spelling))


def _stand_in(ref: Ref) -> StandIn:
    tensor = without_data(StandIn, *ref.spec, ref.device)
    tensor.ref = ref
    return tensor


class Unsupported(Exception):
    """A tensor of a kind that kernels don't take. The function then runs as plain torch."""


@dataclass(eq=False)
class Step:
    """What one call of a torch function added to the tape."""

    before: Step | None
    result: Any
    entries: Sequence[Entry] = ()
    given: Sequence[StandIn] = ()
    """The stand-ins for real tensors that appear here for the first time."""
    after: dict[Hashable, Any] = field(default_factory=dict)

    def path(self) -> list[Step]:
        steps = [self]
        while steps[-1].before:
            steps.append(steps[-1].before)
        return steps[::-1]


class Tree:
    """The steps that one function has been seen to take."""

    def __init__(self, may_mutate: bool) -> None:
        self.may_mutate = may_mutate
        self.root, self.size = Step(None, None), 0

    def grow(self, step: Step, key: Hashable, branch: Any) -> Any:
        self.size += 1
        if self.size > MAX_STEPS:
            self.root, self.size = Step(None, None), 0
        return step.after.setdefault(key, branch)


class Run:
    """One call of the function."""

    def __init__(self, tree: Tree) -> None:
        self.tree, self.step = tree, tree.root
        self.tensors: list[torch.Tensor] = []
        """The real tensors that it has met, as arguments or captured."""
        self._positions: dict[int, int] = {}
        self.symbolic = intercepted()
        """Whether sizes may be torch.compile's symbols."""
        self._inside = False
        self._recording = torch.is_grad_enabled()
        self._forward_grad = forward_grad_enabled()

    def _key(self, value: Any) -> Any:
        kind = type(value)
        if kind is StandIn:
            return value.ref
        if kind is float:
            return value.hex()
        if kind is tuple or kind is list:
            return kind, *[self._key(item) for item in value]
        if isinstance(value, torch.Tensor):
            position = self._positions.setdefault(id(value), len(self.tensors))
            if position == len(self.tensors):
                self.tensors.append(value)
            if value.layout is not torch.strided or value.is_nested:
                raise Unsupported
            if self.symbolic or kind not in PLAIN_TYPES:
                self.symbolic = True
                return position, kind, Spec.of(value), value.device
            return position, value.shape, value.stride(), value.dtype, value.device
        return (kind, repr(value)) if kind is slice else (kind, value)

    def call(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._inside:  # a torch function that is written in Python, at one of the shortcuts
            return func(*args, **kwargs)
        known = len(self.tensors)
        key = (
            func,
            tuple([self._key(value) for value in args]),
            tuple([(name, self._key(value)) for name, value in kwargs.items()]) if kwargs else None,
            self._recording and not torch.is_grad_enabled() and (True, forward_grad_enabled()),
            any_autocast() and autocast_state(),
        )
        try:
            step = self.step.after.get(key)
        except TypeError:
            raise Site.here(_name_of(func)).error("an argument is no tensor, number or shape") from None
        self.step = step or self.tree.grow(self.step, key, self._record(func, args, kwargs, known))
        return self.step.result

    def _record(
        self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], known: int
    ) -> Step:
        site = Site.here(_name_of(func))
        detached = self._recording and not torch.is_grad_enabled()
        if site.operation in _NEEDS_A_TENSOR or site.operation == "__set__":
            raise site.error("inside a kernel there is no such tensor")
        if detached and self._forward_grad and not forward_grad_enabled():
            raise site.error("it is inside an autograd.Function, whose own backward would be lost")
        if not all(map(_has_kernels, self.tensors[known:])):
            raise Unsupported
        path = self.step.path()
        specs = [(Spec.of(tensor), tensor.device) for tensor in self.tensors[known:]]
        with undisturbed():
            fresh = [_stand_in(Ref(*spec)) for spec in specs]
            given = [*(tensor for step in path for tensor in step.given), *fresh]
            live = {tensor.ref for tensor in given} | {r for s in path for e in s.entries for r in e.results}

            def stand_in(ref: Ref) -> StandIn:
                live.add(ref)
                return _stand_in(ref)

            def ref_of(tensor: torch.Tensor) -> Ref:
                if not isinstance(tensor, StandIn):
                    raise site.error("it makes a tensor of its own (make it first, and pass it in)")
                if tensor.ref not in live:
                    raise site.error(ESCAPED)
                return tensor.ref

            def swapped(value: Any) -> Any:
                if type(value) in (tuple, list):
                    return type(value)(map(swapped, value))
                real = isinstance(value, torch.Tensor) and not isinstance(value, StandIn)
                return given[self._positions[id(value)]] if real else value

            recorder = Recorder(site, detached, self.tree.may_mutate, stand_in, ref_of)
            with recorder.pushed(), self._within_a_call():
                result = func(
                    *swapped(tuple(args)), **{name: swapped(value) for name, value in kwargs.items()}
                )
        return Step(self.step, result, recorder.entries, fresh)

    @contextmanager
    def _within_a_call(self) -> Iterator[None]:
        self._inside = True
        try:
            yield
        finally:
            self._inside = False


def _name_of(func: Any) -> str:
    name: str = getattr(func, "__name__", str(func))
    return str(func.__self__.__name__) if name == "__get__" else name


def autocast_state() -> tuple[Any, ...]:
    return tuple(
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")
    )


def _has_kernels(tensor: torch.Tensor) -> bool:
    known = (
        type(tensor) in KNOWN_TYPES and dtype_name(tensor.dtype) in KINDS and 0 not in Spec.of(tensor).shape
    )
    return known and (tensor.is_meta or backend_for(tensor.device) is not None)
