"""Regions: the nodes that one of our kernels runs, and their translation."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch
from torch.fx import Graph, Node

from opcost.compiler.graph import walk
from opcost.errors import FuseError
from opcost.graph.nodes import (
    Builder,
    aten_name,
    first,
    is_item,
    is_transparent,
    locate,
    origin_of,
    producer,
    readers,
    settle_view,
    spec_of,
    values_of,
)
from opcost.lowering.fragment import Entry, Fragment, Ref, Spec, key_of, leaves, mapped
from opcost.lowering.products import FACTORS
from opcost.lowering.reading import positions_dtype
from opcost.lowering.sizes import hint, product
from opcost.lowering.sources import Accumulator, Positions, Source, View
from opcost.lowering.translation import Translation, translate
from opcost.lowering.views import CUTS

Kind = Literal["kernel", "product", "convolution", "attention", "pooling", "lookup", "concatenation"]

log = logging.getLogger("opcost")


@dataclass(eq=False)
class Group:
    """Calls that translate to one program."""

    nodes: list[Node]
    translation: Translation
    given: list[Node]
    outputs: list[Node]
    products: list[Node]
    """The calls behind the program's accumulators."""
    inputs: list[Node] = field(default_factory=list)
    """The program's other inputs, once `Translator.bind` has made them."""
    packed: list[Node] = field(default_factory=list)
    """Packed copies of the products' weights, if they are frozen."""

    @property
    def points(self) -> int:
        """The size of its iteration space, in the call that was traced."""
        return hint(product(self.translation.sizes[axis] for axis in self.translation.program.axes))

    @cached_property
    def is_costly(self) -> bool:
        """Whether its work is too much to repeat for each element that its results are broadcast to."""
        program = self.translation.program
        slow = any(node.op in ("call", "sqrt", "div") for node in walk(program.results))
        return slow or bool(program.row) or any(slot.index_map for slot in program.inputs)


@dataclass(eq=False)
class Region:
    """One job of ours. Products that share an input are several groups; attention and its like have none."""

    kind: Kind
    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node]
    groups: list[Group] = field(default_factory=list)
    in_place: list[Node] = field(default_factory=list)
    """For a kernel whose outputs are the new values of the graph's inputs, the copies that say so."""

    @property
    def trains(self) -> bool:
        return any(origin_of(node).trains for node in self.nodes)


@dataclass(eq=False)
class TorchCall:
    """A node that is left to torch."""

    node: Node
    reason: str

    @property
    def nodes(self) -> list[Node]:
        return [self.node]

    @property
    def inputs(self) -> list[Node]:
        return self.node.all_input_nodes

    @property
    def outputs(self) -> list[Node]:
        return values_of(self.node)

    @property
    def trains(self) -> bool:
        return origin_of(self.node).trains


Step = Region | TorchCall


def factors_of(call: Node) -> list[Node]:
    """The two tensors that a product or a convolution multiplies."""
    return [call.args[at] for at in FACTORS[aten_name(call)]]  # type: ignore[misc]


class _Extraction:
    """Some calls as a fragment, with a key that equal fragments share."""

    def __init__(self, calls: Sequence[Node], members: Collection[Node], share_views: bool) -> None:
        self._members, self._share_views = members, share_views
        self._refs: dict[Node, tuple[int, Ref]] = {}
        self._count = 0
        self.given: list[Node] = []
        self.entries: list[Entry] = []
        self.calls: list[Node] = []
        self.key: list[Any] = []
        for call in calls:
            self._add(call)
        self.outputs = [
            value
            for call in calls
            for value in values_of(call)
            if any(reader not in members for reader in readers(value))
        ]
        # In the graph's own order, so that a small function can be just its kernel.
        if all(node.op == "placeholder" for node in self.given):
            self.given.sort()
        if all(any(user.op == "output" for user in value.users) for value in self.outputs):
            self.outputs.sort(key=list(leaves(calls[0].graph.output_node().args)).index)
        self.key += [self._refs[value][0] for value in (*self.given, *self.outputs)]

    @property
    def fragment(self) -> Fragment:
        given, returned = ([self._refs[node][1] for node in nodes] for nodes in (self.given, self.outputs))
        return Fragment(given, self.entries, returned)

    def _new(self, spec: Spec) -> tuple[int, Ref]:
        self._count += 1
        self.key.append(spec)
        return self._count, Ref(spec)

    def _is_inside(self, view: Node) -> bool:
        """A view of a tensor from outside is an input of its own, unless views are shared."""
        if not is_transparent(view) or view.meta.get("observable"):
            return False
        if producer(locate(view)[0]) in self._members:
            return True
        if not self._share_views or aten_name(producer(view)) not in CUTS:
            return self._share_views
        # Halves of a tensor that is also read whole can be read from that, as in a rotary embedding.
        whole = first(producer(view))
        is_half = 2 * spec_of(view).elements == spec_of(whole).elements
        return is_half and any(user in self._members for user in whole.users)

    def _ref(self, node: Node) -> tuple[int, Ref]:
        if node not in self._refs:
            if self._is_inside(node):
                self._add(producer(node))
            else:
                self.given.append(node)
                self._refs[node] = self._new(spec_of(node))
        return self._refs[node]

    def _add(self, call: Node) -> None:
        factors = FACTORS.get(aten_name(call), ())
        arguments = tuple(None if at in factors else arg for at, arg in enumerate(call.args)), call.kwargs
        key = key_of(arguments, lambda v: (Node, self._ref(v)[0]) if isinstance(v, Node) else v)
        self.key += call.target, key
        args, kwargs = mapped(arguments, lambda v: self._ref(v)[1] if isinstance(v, Node) else v)
        specs = call.meta["val"]
        values = {value.args[1] if is_item(value) else 0: value for value in values_of(call)}
        results = [
            self._new(spec_of(values[index]) if index in values else spec)
            for index, spec in enumerate([specs] if isinstance(specs, Spec) else specs)
        ]
        self._refs |= {value: results[index] for index, value in values.items()}  # type: ignore[index]
        self.entries.append(Entry(call.target, args, kwargs, tuple(ref for _, ref in results)))
        self.calls.append(call)


class Translator:
    """Translates sets of a graph's calls. Layers repeat, so each distinct set is translated once."""

    def __init__(self, graph: Graph, share_views: bool) -> None:
        """With `share_views`, a tensor's views are one input, so that one kernel gives its whole gradient."""
        self._builder = Builder(graph)
        self._tries = (True, False) if share_views else (False,)
        self._known: dict[Any, Translation | str] = {}
        self._made: dict[Any, list[Node]] = {}

    def group(self, calls: Sequence[Node]) -> Group | str:
        """The calls, which are in the graph's order, as one program; or why they can't be."""
        members = set(calls)
        if any(_hides_a_gradient(operand, members) for call in calls for operand in call.all_input_nodes):
            return "the caller may hook or ask for the gradient of a tensor inside it"
        for share_views in self._tries:
            found = _Extraction(calls, members, share_views)
            if (key := tuple(found.key)) not in self._known:
                self._known[key] = _translated(found.fragment)
            if not isinstance(translation := self._known[key], str):
                products = [found.calls[s.entry] for s in translation.sources if isinstance(s, Accumulator)]
                return Group(list(calls), translation, found.given, found.outputs, products)
            reason = translation
        return reason

    def bind(self, group: Group) -> None:
        """Add the views and constants that a group's program reads to the graph."""
        with self._builder.graph.inserting_before(group.nodes[-1]):
            sources = (s for s in group.translation.sources if not isinstance(s, Accumulator))
            group.inputs = [self._input(source, group) for source in sources]

    def _input(self, source: Source | Positions, group: Group) -> Node:
        if isinstance(source, Source):
            node = group.given[source.position]
            for view in source.views:
                node = self._view(node, view)
            return node
        device, dtype = spec_of(group.outputs[0]).device, positions_dtype(source.length)
        if (key := (source, device)) not in self._made:
            spec, origin = Spec((source.length,), (1,), dtype, device), origin_of(group.nodes[0])
            arange, options = torch.ops.aten.arange.default, {"dtype": dtype, "device": device}
            node = self._builder.apply(arange, spec, origin._replace(trains=False), source.length, **options)
            node.meta["on_demand"] = True
            self._made[key] = [node]
        return self._made[key][0]

    def _view(self, x: Node, view: View) -> Node:
        """The parts of one split come from one call, so that backward joins their gradients in one step."""
        if (key := (x, view.op, key_of(view.args, lambda value: value))) not in self._made:
            specs = [spec_of(x)._replace(shape=shape) for shape in view.shapes]
            self._made[key] = self._builder.call(view.op, (x, *view.args), {}, specs, origin_of(x))
            if not all(map(settle_view, self._made[key])):
                raise FuseError(f"a kernel's view of {first(producer(self._made[key][0]))} has no strides")
        return self._made[key][view.result]


def _hides_a_gradient(operand: Node, members: Collection[Node]) -> bool:
    """Whether reading this inside a kernel would bypass a tensor whose gradient the caller can observe."""
    is_observable = operand.meta.get("observable", False)
    while is_transparent(operand):
        operand = first(producer(operand))
        is_observable |= operand.meta.get("observable", False)
    return bool(is_observable) and producer(operand) in members


def _translated(fragment: Fragment) -> Translation | str:
    try:
        return translate(fragment)
    except FuseError as error:
        return str(error)
    except (TypeError, AttributeError, KeyError) as error:
        # An overload with other arguments than its rule's, or a symbol where the rule needs a number.
        log.debug("no kernel for %s", [entry.op for entry in fragment.entries], exc_info=error)
        return "it has arguments that kernels don't take"
