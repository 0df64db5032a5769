"""Calls whose Python needn't run again, as all that it can depend on is quick to compare."""

from __future__ import annotations

import dis
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from operator import is_
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch

from opcost.fusion.traced import Traced
from opcost.graph.autograd import Tensors
from opcost.graph.kernel import PLAIN_TYPES, CacheEntry
from opcost.torch_private.kernels import plain_grad_mode

_MOST_SHAPES = 64
_END = object()  # of the keywords, or an attribute that is missing
_CONSTANTS = (bool, int, float, str, type(None), torch.dtype)
_NAMESPACES = (torch, torch.nn, torch.nn.functional)
_HARMLESS = {"nn", "functional", *(name for name, v in vars(torch).items() if type(v) is torch.dtype)}
_TESTS_A_VALUE = ("IF_TRUE", "IF_FALSE", "_NOT", "TO_BOOL", "CONTAINS")


class _Reads(NamedTuple):
    """The names that some code uses."""

    globals: tuple[str, ...]
    members: tuple[str, ...]
    """The attributes of a method's own module."""
    attributes: frozenset[str]
    """Those of anything else."""
    branches: bool


class _Shortcut(NamedTuple):
    given: int
    """How many of the first arguments are tensors, besides a method's module."""
    tensor_members: tuple[str, ...]
    reads: _Reads
    """Its members are those that are constants."""
    others: tuple[Any, ...]
    """All but the tensors that the call could see. A later call must have the very same objects."""
    route: CacheEntry
    assemble: Callable[[Tensors], Any]


def _is_constant(value: Any) -> bool:
    return type(value) in _CONSTANTS or (type(value) is tuple and all(map(_is_constant, value)))


def _is_steady(value: Any) -> bool:
    return _is_constant(value) or any(value is namespace for namespace in _NAMESPACES)


@lru_cache(maxsize=256)
def _reads_of(code: CodeType, is_method: bool) -> _Reads | None:
    """None if the code stores a name, has inner functions, or does more with its module than read from it."""
    if code.co_freevars or CodeType in map(type, code.co_consts) or (is_method and not code.co_argcount):
        return None
    steps, own = list(dis.get_instructions(code)), code.co_varnames[0] if is_method else None
    members = []
    for step, following in pairwise(steps):
        names = step.argval if type(step.argval) is tuple else (step.argval,)
        if "FAST" in step.opname and own in names:
            if "STORE" in step.opname or own in names[:-1] or following.opname != "LOAD_ATTR":
                return None
            members.append(following)
    named = [step for step in steps if step.opcode in dis.hasname and step not in members]
    if not all(step.opname.startswith("LOAD_") for step in named):
        return None
    return _Reads(
        tuple({step.argval for step in named if step.opname == "LOAD_GLOBAL"}),
        tuple({step.argval for step in members}),
        frozenset(step.argval for step in named if step.opname != "LOAD_GLOBAL"),
        any(word in step.opname and "NONE" not in step.opname for step in steps for word in _TESTS_A_VALUE),
    )


def _split(args: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    """A method's module or None, and the other arguments."""
    return (args[0], args[1:]) if args and isinstance(args[0], torch.nn.Module) else (None, args)


class Shortcuts:
    """For a function that is given tensors and then constants, and names only torch and traced operations.

    A module's method may also read that module's parameters, buffers and constants.
    """

    def __init__(self, function: Any) -> None:
        self._function = function
        self._known: dict[Any, _Shortcut] = {}

    def find(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[_Shortcut, Tensors] | None:
        """The shortcut for a call, and its kernel's operands."""
        if not self._known:
            return None
        module, args = _split(args)
        if not (args and type(args[0]) in PLAIN_TYPES and not args[0].is_nested):
            return None
        if (found := self._known.get((type(module), args[0].shape))) is None:
            return None
        given, members, reads, others, (recording, matches, _), _ = found
        now = self._others(module, args[given:], kwargs, reads)
        if len(args) < given or len(now) != len(others) or not all(map(is_, now, others)):
            return None
        tensors: Sequence[Any] = (
            [*args[:given], *[getattr(module, name, _END) for name in members]] if members else args[:given]
        )
        return (found, tensors) if plain_grad_mode() is recording and matches(*tensors) else None

    def _others(self, module: Any, rest: Sequence[Any], kwargs: dict[str, Any], reads: _Reads) -> Any:
        function = self._function
        state = function.__code__, function.__defaults__, torch.get_default_dtype()
        members = [getattr(module, name, _END) for name in reads.members] if reads.members else ()
        named = map(function.__globals__.get, reads.globals)
        return *state, *named, *members, *kwargs, *kwargs.values(), _END, *rest

    def note(self, args: Sequence[Any], kwargs: dict[str, Any], traced: Traced) -> None:
        """Keep a shortcut for calls like this one, if there can be one."""
        function, kernel, tensors = self._function, traced.compiled.kernel, traced.run.tensors
        module, args = _split(args)
        reads = type(function) is FunctionType and _reads_of(function.__code__, module is not None)
        if not (kernel and reads) or any(hasattr(type(module), name) for name in reads.members):
            return
        values = {name: getattr(module, name, _END) for name in reads.members}
        constant = tuple(name for name, value in values.items() if _is_constant(value))
        by_id = {id(value): name for name, value in values.items() if name not in constant}
        given = len(tensors) - (len(values) - len(constant))
        if not (
            0 < given <= len(args)
            and traced.compiled.positions == tuple(range(len(tensors)))
            and all(map(is_, args, tensors[:given]))
            and all(id(tensor) in by_id and tensor.is_floating_point() for tensor in tensors[given:])
            and not (by_id and reads.branches)  # A member is a real tensor, whose value a branch could test.
            and _is_constant(
                (*args[given:], *kwargs.values(), function.__defaults__, function.__kwdefaults__)
            )
            and reads.attributes
            <= _HARMLESS.union(s.site.operation for s in traced.run.step.path() if s.site)
            and all(_is_steady(function.__globals__.get(name, function)) for name in reads.globals)
            and (route := kernel.cache_entry(tensors))
        ):
            return
        if len(self._known) >= _MOST_SHAPES:
            self._known.clear()
        members, reads = tuple(by_id[id(t)] for t in tensors[given:]), reads._replace(members=constant)
        others = self._others(module, args[given:], kwargs, reads)
        self._known[type(module), args[0].shape] = _Shortcut(
            given, members, reads, others, route, traced.assemble
        )
