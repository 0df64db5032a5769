"""Testing on each call that a model's modules are as they were traced.

Dynamo would walk a tree of C++ objects that is far larger than the modules, and which each call's kernels
push out of the CPU's caches. A `ModuleGuard` walks only the modules and their weights. It looks again at what
a dict holds only if that dict has changed.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, compress, groupby
from operator import is_, itemgetter, ne
from typing import Any, NamedTuple

import torch

from opcost.torch_private.dynamo_module_tests import (
    ATOMS,
    DICTS,
    FRAME,
    MISSING,
    ModuleTests,
    Test,
    is_constant,
    value_at,
)
from opcost.torch_private.kernels import tensor_guards

_C: Any = torch._C
_Picker = Callable[[list[Any]], Sequence[Any]]
_BUILTINS = (tuple, list, *DICTS, *ATOMS)  # Their instances can't be given another class.
# No two dicts share a version, and a change gives a dict a new one. Python 3.13.0 hides some changes.
version_of_dict: Callable[[dict[Any, Any]], object] = _C._dynamo.guards.dict_version
if sys.version_info[:3] == (3, 13, 0):
    version_of_dict = lambda _: object()  # noqa: E731

MEASURES: dict[Test, Callable[[Any], Any]] = {
    Test.TYPE: type,
    Test.PRESENCE: lambda value: value is not MISSING,
    Test.CONSTANT: lambda value: is_constant(value) and repr(value),  # 1 isn't 1.0, and -0.0 isn't 0.0.
    Test.LENGTH: lambda value: len(value) if type(value) in (tuple, list, *DICTS) else None,
    Test.KEYS: lambda value: type(value) in DICTS and list(value),
    Test.NO_HOOKS: lambda value: type(value) in DICTS and not value,
}
"""What each test compares."""


class _Checked(NamedTuple):
    """The state in which the dicts' items last passed their tests."""

    versions: list[Any]
    hooks: list[list[Any]]
    """The empty dicts of hooks that each dict holds."""
    all_hooks: list[Any]


class _Walk:
    """Fetches the values at some places, in a few rounds that each need no Python loop."""

    def __init__(self, tests: ModuleTests, wanted: Iterable[int]) -> None:
        depths = {FRAME: 0}

        def depth(place: int) -> int:
            if place not in depths:
                depths[place] = depth(tests.places[place][0]) + 1
            return depths[place]

        def turn(place: int) -> tuple[int, bool]:
            return depth(place), tests.places[place][1] is None

        for place in wanted:
            depth(place)
        order = sorted(depths, key=turn)
        self._positions = {place: at for at, place in enumerate(order)}
        self._rounds = []
        for (_, reads_vars), places in groupby(order[1:], turn):
            parents, keys = zip(*(tests.places[place] for place in places), strict=True)
            self._rounds.append((self.picker(parents), None if reads_vars else keys))

    def picker(self, places: Iterable[int]) -> _Picker:
        """Return a function that picks these places' values from the result of a walk."""
        positions = [self._positions[place] for place in places]
        return itemgetter(*positions) if len(positions) > 1 else lambda values: [values[p] for p in positions]

    def __call__(self, variables: dict[str, Any]) -> list[Any]:
        values = [variables]
        for parents, keys in self._rounds:
            values += map(dict.__getitem__, parents(values), keys) if keys else map(vars, parents(values))
        return values


class ModuleGuard:
    """Tests that a frame's modules are like those of the frame that it was made on. It holds none of them."""

    def __init__(self, tests: ModuleTests, variables: dict[str, Any]) -> None:
        values, tensors = tests.values_in(variables), tests.tested[Test.TENSOR]
        self._tests, self._tensors = tests, tensor_guards([values[place] for place in tensors])
        self._expected = {
            test: {place: measure(values[place]) for place in tests.tested[test]}
            for test, measure in MEASURES.items()
        }
        always: dict[Test, dict[int, Any]] = defaultdict(dict)
        items: dict[int, list[tuple[Any, Test, Any]]] = defaultdict(list)
        for test, expectations in self._expected.items():
            for place, expected in expectations.items():
                parent, key = tests.places[place]
                if _may_change_in_place(test, values[place]):
                    always[test][place] = expected
                else:
                    items[parent].append((key, test, expected))
        self._walk = walk = _Walk(tests, chain(tensors, items, *tests.same, *always.values()))
        self._always = [(MEASURES[t], walk.picker(e), list(e.values())) for t, e in always.items()]
        self._same = [walk.picker(pair[side] for pair in tests.same) for side in (0, 1)]
        self._weights, self._dicts, self._items = walk.picker(tensors), walk.picker(items), [*items.values()]
        self._checked = _Checked([None] * len(items), [[]] * len(items), [])

    def holds(self, variables: dict[str, Any]) -> bool:
        """Return whether every test passes."""
        try:
            values = self._walk(variables)
            dicts = self._dicts(values)
            versions = list(map(version_of_dict, dicts))
        except (KeyError, TypeError):
            return False
        checked: _Checked | None = self._checked
        if checked and checked.versions != versions:
            checked = self._check_changed(dicts, versions, checked)
        return (
            checked is not None
            and not any(checked.all_hooks)
            and all(list(map(measure, pick(values))) == expected for measure, pick, expected in self._always)
            and all(map(is_, self._same[0](values), self._same[1](values)))
            and self._tensors.check(*self._weights(values))
        )

    def _check_changed(self, dicts: Sequence[Any], versions: list[Any], last: _Checked) -> _Checked | None:
        """Test the items of the dicts that have new versions. Return the new state, unless a test fails."""
        hooks = list(last.hooks)
        for index in compress(range(len(dicts)), map(ne, versions, last.versions)):
            hooks[index] = []
            for key, test, expected in self._items[index]:
                if MEASURES[test](value := value_at(dicts[index], key)) != expected:
                    return None
                if test is Test.NO_HOOKS:
                    hooks[index].append(value)
        self._checked = checked = _Checked(versions, hooks, list(chain.from_iterable(hooks)))
        return checked

    def failures(self, variables: dict[str, Any]) -> Iterator[str]:
        """Yield the tests that fail, in words like those of Dynamo's guards."""
        tests, values = self._tests, self._tests.values_in(variables)
        for test, expectations in self._expected.items():
            for place, expected in expectations.items():
                if MEASURES[test](values[place]) != expected:
                    yield _condition(test, tests.name_of(place), expected)
        for place, other in tests.same:
            if values[place] is not values[other]:
                yield f"{tests.name_of(place)} is {tests.name_of(other)}"
        places = tests.tested[Test.TENSOR]
        weights, names = [values[place] for place in places], list(map(tests.name_of, places))
        if (verdict := self._tensors.check_verbose(*weights, tensor_check_names=names)) is not True:
            yield str(verdict)


def _may_change_in_place(test: Test, value: Any) -> bool:
    """Return whether a test may come to fail while the same object stays in its place."""
    if test is Test.TYPE:
        return type(value) not in _BUILTINS
    return test in (Test.LENGTH, Test.KEYS) and type(value) is not tuple


def _condition(test: Test, name: str, expected: Any) -> str:
    if test is Test.PRESENCE:
        return f"{name} is {'set' if expected else 'not set'}"
    if test is Test.TYPE:
        return f"{name} is of type {expected.__name__}"
    if test is Test.CONSTANT:
        return f"{name} == {expected}"
    if test is Test.LENGTH:
        return f"len({name}) == {expected}"
    if test is Test.KEYS:
        return f"list({name}) == {expected}"
    return f"not {name}"
