"""Dynamo's variables and sources, described so that one layer's can be compared with another's.

An outline says all that traced code can learn about a variable. It names a node by its number within the
layer's call, and an attribute by its path from the layer.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from torch._dynamo import variables
from torch._dynamo.source import LocalSource
from torch._dynamo.variables import builder, lists
from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew
from torch._guards import Source
from torch.fx import Node

from opcost.torch_private.dynamo_graphs import example_of
from opcost.torch_private.dynamo_module_tests import is_constant
from opcost.torch_private.dynamo_repeats import Indescribable, described

_FILES: Any = variables
_IN_GRAPH = (_FILES.TensorVariable, _FILES.SymNodeVariable)
_CONTAINERS = (_FILES.TupleVariable, _FILES.ListVariable, lists.SizeVariable, _FILES.ConstDictVariable)
LAYER = LocalSource("layer")
"""The start of each path from a layer."""


def is_new(variable: Any) -> bool:
    """Return whether a variable is a mutable object that the traced frame has made."""
    return isinstance(variable.mutation_type, AttributeMutationNew | ValueMutationNew)


class Rebased(dict[Source, Any]):
    """Maps each source that starts from one base to its like from another, and other sources to None."""

    def __init__(self, old: Source, new: Source) -> None:
        super().__init__({old: new})

    def __missing__(self, source: Source) -> Source | None:
        parts = {name: self[part] for name, part in vars(source).items() if isinstance(part, Source)}
        moved = {name: part for name, part in parts.items() if part is not None}
        self[source] = rebased = replace(source, **moved) if moved else None
        return rebased


@dataclass(frozen=True)
class Numbered:
    """A node that the call was given, or made."""

    number: int


@dataclass(frozen=True)
class Attribute:
    """A weight of the layer's, or one of its settings that nothing has looked at yet."""

    path: Source


@dataclass(frozen=True)
class _Shared:
    """A constant, or an object that is the same for each layer."""

    key: Hashable
    variable: Any = field(compare=False)


@dataclass(frozen=True)
class _Value:
    """A tensor or a size in the graph."""

    serial: int
    """Which of the call's variables it is, in the order in which they were first outlined."""
    number: int
    layout: Hashable
    first_alias: int
    """The number of the first node that gave the same tensor."""


@dataclass(frozen=True)
class _Container:
    serial: int
    kind: type
    keys: tuple[Any, ...]
    items: tuple[Any, ...]


class Outliner:
    """Outlines the variables of one call of a layer, and makes variables from another call's outlines."""

    def __init__(self, tx: Any, layer: Source) -> None:
        self._tx = tx
        self.paths, self.sources = Rebased(layer, LAYER), Rebased(LAYER, layer)
        self.nodes: list[Node] = []
        self.numbers: dict[Node, int] = {}
        self.settings: set[Source] = set()
        """The places of the settings that the layer has handed to methods."""
        self._aliases: dict[int, int] = {}
        self._outlined: list[Any] = []
        self._serials: dict[int, int] = {}
        self._variables: dict[int, Any] = {}  # By serial.
        self._first_outlines: dict[int, Hashable] = {}

    def append(self, node: Node) -> None:
        """Give a node the next number."""
        self.numbers[node] = len(self.nodes)
        self.nodes.append(node)

    def has_outlined(self, variable: Any) -> bool:
        """Return whether code outside the layer has a variable too."""
        return any(variable is known.unwrap() for known in self._outlined)

    def outline(self, variable: Any) -> Hashable:
        """Describe a variable, and leave it lazy if it is.

        Raises `Indescribable` if that can't be done, or if it has changed since it was first outlined.
        """
        variable = variable.unwrap()
        self._outlined.append(variable)
        kind, source = type(variable), variable.source
        if source is not None and self.paths[source] is None:
            return _Shared(source, variable)
        if kind is _FILES.LazyConstantVariable:
            return Attribute(self.paths[source])
        if kind is _FILES.ConstantVariable:
            return _Shared(repr(variable.value), kind.create(variable.value))
        if source is None and kind is _FILES.UserDefinedObjectVariable:
            return _Shared(id(variable), variable)
        if source is not None or kind not in (*_IN_GRAPH, *_CONTAINERS):
            raise Indescribable
        serial = self._serials.setdefault(id(variable), len(self._serials))
        self._variables[serial] = variable
        outline = self._value(serial, variable) if kind in _IN_GRAPH else self._container(serial, variable)
        if self._first_outlines.setdefault(serial, outline) != outline:
            raise Indescribable
        return outline

    def outline_call(self, args: Any, kwargs: Any) -> Hashable:
        return tuple(map(self.outline, args)), tuple((k, self.outline(v)) for k, v in kwargs.items())

    def _value(self, serial: int, variable: Any) -> Hashable:
        if self._tx.output.side_effects.has_pending_mutation(variable):
            raise Indescribable
        node = variable.as_proxy().node
        if node not in self.numbers:
            self.append(node)
        example, number = example_of(node), self.numbers[node]
        return _Value(serial, number, described(example, []), self._aliases.setdefault(id(example), number))

    def _container(self, serial: int, variable: Any) -> Hashable:
        keys, items = (), variable.items
        if type(variable) is _FILES.ConstDictVariable:
            if any(type(key.vt) is not _FILES.ConstantVariable for key in items):
                raise Indescribable
            keys, items = tuple(key.vt.value for key in items), items.values()
        if not is_constant(keys):
            raise Indescribable
        return _Container(serial, type(variable), keys, tuple(map(self.outline, items)))

    def variable(self, outline: Any) -> Any:
        """Return this call's variable for an outline, which is made if the call has none yet."""
        if isinstance(outline, _Shared):
            return outline.variable
        if isinstance(outline, Attribute):
            source = self.sources[outline.path]
            return _FILES.VariableTracker.build(
                self._tx, self._tx.output.resolve_source_value(source), source
            )
        if outline.serial not in self._variables:
            self._variables[outline.serial] = self._new_variable(outline)
        return self._variables[outline.serial]

    def _new_variable(self, outline: _Value | _Container) -> Any:
        if isinstance(outline, _Value):
            tx, node = self._tx, self.nodes[outline.number]
            proxy = tx.output.current_tracer.proxy(node)
            return builder.handle_traced_output(example_of(node), tx, proxy, {}, None, _FILES.TensorVariable)
        items: Any = list(map(self.variable, outline.items))
        if outline.kind is _FILES.ConstDictVariable:
            items = dict(zip(map(_FILES.ConstantVariable.create, outline.keys), items, strict=True))
        return outline.kind(items, mutation_type=ValueMutationNew())

    def arguments(self, outline: Any) -> tuple[list[Any], dict[str, Any]]:
        """Return the variables for what `outline_call` returned."""
        args, kwargs = outline
        return list(map(self.variable, args)), {name: self.variable(value) for name, value in kwargs}

    def with_new_settings(self, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
        """Give each of the layer's settings among the arguments a new variable, so its own stays lazy."""

        def renewed(variable: Any) -> Any:
            if not isinstance(outline := self.outline(variable), Attribute):
                return variable
            self.settings.add(variable.source)
            return self.variable(outline)

        return list(map(renewed, args)), {name: renewed(value) for name, value in kwargs.items()}
