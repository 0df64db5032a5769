"""Turn a tape into a program."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from opcost.compiler.graph import NO_AXES, Axes, Node, cast, detach, rewrite, tensor, walk
from opcost.compiler.program import KINDS, Dims, Program, Slot
from opcost.errors import FuseError
from opcost.fusion.operators import name_of
from opcost.fusion.pointwise import POINTWISE
from opcost.fusion.reductions import REDUCING
from opcost.fusion.tape import Entry, Ref, Site
from opcost.fusion.values import Context, Scope, Value, dtype_name
from opcost.fusion.views import CUTS, VIEWS
from opcost.torch_private.dispatch import schema_of

# Integers are held as float64, which is exact for these as long as they stay under 2^53.
_INTEGER_WORK = frozenset(
    (
        "add",
        "sub",
        "rsub",
        "mul",
        "sum",
        "clamp",
        "clamp_min",
        "clamp_max",
        "where",
        "_to_copy",
        "scalar_tensor",
    )
)


class Source(NamedTuple):
    """One of the function's tensors, or a view of it that torch can take."""

    position: int
    views: tuple[tuple[Entry, int], ...] = ()

    def fetch(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        value = tensors[self.position]
        for entry, index in self.views:
            result = entry.op(value, *entry.args[1:], **entry.kwargs)
            value = result if isinstance(result, torch.Tensor) else result[index]
        return value


@dataclass(frozen=True)
class Translation:
    program: Program
    sizes: tuple[int, ...]
    numbers: tuple[float, ...]
    sources: tuple[Source, ...]
    """Where each of the program's inputs comes from."""
    returned: tuple[int | Source, ...]
    """Each tensor that the function returns: an output of the program, or what it was given."""
    overwritten: tuple[tuple[int, int], ...]
    """Each tensor that it changes in place, with the output that has its new values."""
    dims: dict[Ref, Dims]


@contextmanager
def _blaming(site: Site) -> Iterator[None]:
    try:
        yield
    except FuseError as error:
        raise site.error(error) from None


class _Translator:
    def __init__(self, given: Sequence[Ref]) -> None:
        self.scope, self.axes = (scope := Scope()), scope.axes
        self.values: dict[Ref, Value] = {}
        self.sources = {ref: Source(position) for position, ref in enumerate(given)}
        self.leaves: list[Ref] = []
        self.reductions: list[tuple[Axes, Site]] = []
        self.viewed: set[Ref] = set()
        self.changed: dict[Ref, Site] = {}
        for ref in given:
            self._read(ref)

    def _read(self, ref: Ref) -> None:
        dims = self.axes.fresh(ref.spec.shape)
        leaf = tensor(len(self.leaves), KINDS[dtype_name(ref.spec.dtype)], (dim[0] for dim in dims))
        self.values[ref] = Value(leaf, dims, ref.spec.dtype)
        self.leaves.append(ref)

    def add(self, entry: Entry) -> None:
        name, spec = name_of(entry.op), entry.results[0].spec
        args = [self._value(arg) for arg in entry.args]
        kwargs = {key: self._value(value) for key, value in entry.kwargs.items()}
        c = Context(self.scope, spec.dtype, spec.shape)
        if name in VIEWS or name in CUTS:
            self._view(entry, name, c, args, kwargs)
            return
        if not (
            spec.dtype.is_floating_point
            or spec.dtype == torch.bool
            or (spec.dtype == torch.int64 and name in _INTEGER_WORK)
        ):
            raise FuseError(f"it computes in {spec.dtype}")
        if name in POINTWISE:
            dims = self.axes.broadcast(*(v.dims for v in (*args, *kwargs.values()) if isinstance(v, Value)))
            results: Sequence[tuple[Node, Dims]] = [(POINTWISE[name](c, *args, **kwargs), dims)]
        else:
            results = REDUCING[name](c, *args, **kwargs)
        if c.reduced is not None:
            self.reductions.append((c.reduced, entry.site))
        for ref, (node, dims) in zip(entry.results, results, strict=False):
            node = cast(node, KINDS[dtype_name(ref.spec.dtype)])
            self.values[ref] = Value(detach(node) if entry.detached else node, dims, ref.spec.dtype)
            self.check_distinct(dims)
        if name == "detach":
            self.viewed |= {entry.args[0], *entry.results}
        if schema_of(entry.op).writes:
            self.values[entry.args[0]] = self.values[entry.results[0]]
            self.changed[entry.args[0]] = entry.site

    def _value(self, argument: Any) -> Any:
        if isinstance(argument, complex):
            raise FuseError("it has a complex number")
        return self.values[argument] if isinstance(argument, Ref) else argument

    def _view(self, entry: Entry, name: str, c: Context, args: list[Any], kwargs: dict[str, Any]) -> None:
        base, x = entry.args[0], args[0]
        self.viewed |= {base, *entry.results}
        for index, ref in enumerate(entry.results):
            if base in self.sources and not entry.detached:
                position, views = self.sources[base]
                self.sources[ref] = Source(position, (*views, (entry, index)))
            if name in VIEWS or ref.spec.shape == base.spec.shape:
                dims = VIEWS[name](c, *args, **kwargs) if name in VIEWS else x.dims
                self.values[ref] = Value(detach(x.node) if entry.detached else x.node, dims, x.dtype)
            elif ref in self.sources:
                self._read(ref)
            else:
                raise FuseError("it takes part of a computed tensor (slice the argument first)")

    def check_distinct(self, dims: Dims) -> None:
        axes = self.axes.resolve(axis for dim in dims for axis in dim)
        if len(set(axes)) < len(axes):
            raise FuseError("it pairs two different dimensions of one tensor (is keepdim=True missing?)")

    def row(self) -> Axes:
        """The axes that all the reductions share."""
        if not self.reductions:
            return NO_AXES
        sets = [self.axes.resolve(axes) for axes, _ in self.reductions]
        long = [{axis for axis in axes if self.axes.sizes[axis] != 1} for axes in sets]
        for axes, (_, site) in zip(long, self.reductions, strict=True):
            if axes != long[0]:
                first = self.reductions[0][1]
                raise site.error(f"it reduces other dimensions than `{first.operation}` on line {first.line}")
        return frozenset(axis for axes in sets for axis in axes) or frozenset([self.axes.new(1)])

    def share_loops(self, refs: Sequence[Ref]) -> bool:
        """Give tensors that never meet the same axes, where they broadcast. False if loops would multiply."""
        largest = max(
            (v.dims for v in self.values.values()), key=lambda dims: math.prod(map(self.axes.size, dims))
        )

        def axes_of(dims: Dims) -> set[int]:
            return set(self.axes.resolve(axis for dim in dims for axis in dim))

        for dims in sorted((self.values[ref].dims for ref in refs), key=len, reverse=True):
            pairs = zip(
                map(self.axes.size, reversed(dims)), map(self.axes.size, reversed(largest)), strict=False
            )
            if not axes_of(dims) & axes_of(largest) and all(a in (1, b) for a, b in pairs):
                self.axes.broadcast(largest, dims)
        return all(self.axes.size(axes_of(self.values[ref].dims) - axes_of(largest)) == 1 for ref in refs)


def translate(given: Sequence[Ref], entries: Sequence[Entry], returned: Sequence[Ref]) -> Translation:
    t = _Translator(given)
    for entry in entries:
        with _blaming(entry.site):
            t.add(entry)
    for ref in t.changed.keys() & t.viewed:
        raise t.changed[ref].error("it changes in place a tensor that shares its memory with another")
    changed = [ref for ref in given if ref in t.changed]
    written = list(dict.fromkeys([*(ref for ref in returned if ref not in t.sources), *changed]))
    for entry in entries:
        if unknown := [ref for ref in entry.results if ref in written and ref not in t.values]:
            raise entry.site.error(f"its result {entry.results.index(unknown[0])} isn't computed")
    used = sorted({n.attr for n in walk(t.values[ref].node for ref in written) if n.op == "input"})
    # A kernel learns its device from an input, even one that it doesn't read.
    read = [t.leaves[index] for index in used or range(len(given[:1]))]
    if written and not t.share_loops([*read, *written]):
        raise entries[-1].site.error("the function works on tensors whose shapes have no loops in common")
    for entry in entries:
        with _blaming(entry.site):
            for ref in entry.results:
                t.check_distinct(t.values[ref].dims if ref in t.values else ())

    row = t.row()
    live = t.axes.resolve(axis for value in t.values.values() for dim in value.dims for axis in dim)
    number = {axis: index for index, axis in enumerate(dict.fromkeys([*live, *row]))}
    dims = {
        ref: tuple(tuple(number[axis] for axis in t.axes.resolve(dim)) for dim in value.dims)
        for ref, value in t.values.items()
    }
    inputs, outputs = (
        tuple(Slot(dtype_name(ref.spec.dtype), dims[ref], ref.spec.order) for ref in refs)
        for refs in (read, written)
    )
    row = frozenset(number[axis] for axis in row)

    def settle(node: Node) -> Node:
        if node.op == "input":
            return inputs[used.index(node.attr)].leaf(used.index(node.attr))
        return Node(node.op, node.args, node.kind, row) if isinstance(node.attr, frozenset) else node

    return Translation(
        Program(inputs, outputs, rewrite((t.values[ref].node for ref in written), settle), row),
        tuple(t.axes.sizes[axis] for axis in number),
        tuple(t.scope.numbers),
        tuple(t.sources[ref] for ref in read),
        tuple(t.sources[ref] if ref in t.sources else written.index(ref) for ref in returned),
        tuple((t.sources[ref].position, written.index(ref)) for ref in changed),
        dims,
    )
