"""Turn a set of graph nodes into a `FusionGroup`, or find the reason why no one kernel can hold them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node

from opcost.graph.builder import GraphBuilder
from opcost.graph.gradients import GradientFlow
from opcost.graph.nodes import (
    aten_name,
    base_and_offset,
    first_arg,
    inline_view,
    is_inlined_view,
    notes_of,
    origin_of,
    producer,
    readers,
    result_index,
    results_of,
    spec_of,
)
from opcost.graph.regions import FusionGroup
from opcost.lowering.fragment import (
    AtenCall,
    Fragment,
    StridedSpec,
    TensorRef,
    hashable_key,
    leaves,
    map_leaves,
)
from opcost.lowering.inputs import positions_dtype
from opcost.lowering.products import FACTOR_POSITIONS
from opcost.lowering.refusals import Reason, Refusal, Unsupported
from opcost.lowering.sources import Accumulator, InputSource, Positions, ViewOp
from opcost.lowering.translation import Translation, translate
from opcost.lowering.views import SLICES


class _FragmentExtractor:
    """Copies some of a graph's calls into a `Fragment`, with a `key` that equal fragments share."""

    def __init__(
        self, calls: Sequence[Node], members: Collection[Node], roots: Collection[Node], share_views: bool
    ) -> None:
        self._members, self._roots, self._share_views = members, roots, share_views
        self._refs: dict[Node, tuple[int, TensorRef]] = {}
        self._count = 0
        self.fragment_inputs: list[Node] = []
        self.nodes: list[Node] = []
        """The node behind each of the fragment's calls. These include the views that were taken inside."""
        self._results: list[tuple[TensorRef, ...]] = []
        self.key: list[Any] = []
        for call in calls:
            self._add(call)
        self.outputs = [
            value
            for call in calls
            for value in results_of(call)
            if any(reader not in members for reader in readers(value))
        ]
        # In the graph's own order, so that a small function can be just its kernel.
        if all(node.op == "placeholder" for node in self.fragment_inputs):
            self.fragment_inputs.sort()
        if all(any(user.op == "output" for user in value.users) for value in self.outputs):
            self.outputs.sort(key=list(leaves(calls[0].graph.output_node().args)).index)
        self.key += [self._refs[value][0] for value in (*self.fragment_inputs, *self.outputs)]

    @property
    def fragment(self) -> Fragment:
        fragment_inputs, outputs = (
            [self._refs[node][1] for node in nodes] for nodes in (self.fragment_inputs, self.outputs)
        )
        return Fragment(fragment_inputs, list(map(self._call, self.nodes, self._results)), outputs)

    def _call(self, call: Node, results: tuple[TensorRef, ...]) -> AtenCall:
        args, kwargs = map_leaves(_arguments(call), lambda v: self._refs[v][1] if isinstance(v, Node) else v)
        return AtenCall(call.target, args, kwargs, results)  # type: ignore[arg-type]

    def _new(self, spec: StridedSpec) -> tuple[int, TensorRef]:
        """Return the number and the reference of a new tensor of the fragment."""
        self._count += 1
        self.key.append(spec)
        return self._count, TensorRef(spec)

    def _is_inside(self, view: Node) -> bool:
        """Return whether a view becomes a call of the fragment rather than an input of it."""
        if not is_inlined_view(view):
            return False
        if producer(base_and_offset(view)[0]) in self._members:
            return True
        if view in self._roots:  # A hook on the view has to see this kernel's gradient.
            return False
        if not self._share_views or aten_name(producer(view)) not in SLICES:
            return self._share_views
        # Halves of a tensor that is also read whole can be read from that, as in a rotary embedding.
        whole = first_arg(producer(view))
        is_half = 2 * spec_of(view).elements == spec_of(whole).elements
        return is_half and any(user in self._members for user in whole.users)

    def _ref(self, node: Node) -> tuple[int, TensorRef]:
        """Return a value's number and reference, adding it as a view or an input when it is new."""
        if node not in self._refs:
            if self._is_inside(node):
                self._add(producer(node))
            else:
                self.fragment_inputs.append(node)
                self._refs[node] = self._new(spec_of(node))
        return self._refs[node]

    def _add(self, call: Node) -> None:
        """Add one call to the fragment."""
        key = hashable_key(_arguments(call), lambda v: (Node, self._ref(v)[0]) if isinstance(v, Node) else v)
        self.key += call.target, key
        specs = call.meta["val"]
        values = {result_index(value): value for value in results_of(call)}
        results = [
            self._new(spec_of(values[index]) if index in values else spec)
            for index, spec in enumerate([specs] if isinstance(specs, StridedSpec) else specs)
        ]
        self._refs |= {value: results[index] for index, value in values.items()}
        self._results.append(tuple(ref for _, ref in results))
        self.nodes.append(call)


def _arguments(call: Node) -> tuple[Any, Any]:
    """Return a call's arguments and keywords. A product's factors are None, as only its sums are read."""
    if factors := FACTOR_POSITIONS.get(aten_name(call)):
        return tuple(None if at in factors else arg for at, arg in enumerate(call.args)), call.kwargs
    return call.args, call.kwargs


class GroupBuilder:
    """Makes the fusion groups of one graph. Layers repeat, so each distinct fragment is translated once."""

    def __init__(self, graph: Graph, gradients: GradientFlow, share_views: bool) -> None:
        """Set `share_views` to read a tensor's views as one input, which then gets one gradient."""
        self._builder, self._gradients = GraphBuilder(graph), gradients
        self._sharing_choices = (True, False) if share_views else (False,)
        self._translations: dict[Any, Translation | Reason] = {}
        self._added_nodes: dict[Any, list[Node]] = {}

    def group(self, calls: Sequence[Node]) -> FusionGroup | Reason:
        """Return calls, given in the graph's order, as one group, or the reason why they can't be one."""
        members = set(calls)
        for share_views in self._sharing_choices:
            found = _FragmentExtractor(calls, members, self._gradients.roots, share_views)
            if not self._gradients.share_backward(found.outputs):
                return Reason(Refusal.GRADIENT, "has results whose gradients the caller can tell apart")
            if (key := tuple(found.key)) not in self._translations:
                self._translations[key] = _try_translate(found.fragment)
            if not isinstance(translation := self._translations[key], Reason):
                products = [
                    found.nodes[s.call_index] for s in translation.sources if isinstance(s, Accumulator)
                ]
                return FusionGroup(list(calls), translation, found.fragment_inputs, found.outputs, products)
            reason = translation
        return reason

    def add_inputs(self, group: FusionGroup) -> None:
        """Add the views and `arange`s that a group reads to the graph, and set its `inputs`.

        Its program also learns which of its tensors backward may not read.
        """
        with self._builder.graph.inserting_before(group.nodes[-1]):
            sources = (s for s in group.translation.sources if not isinstance(s, Accumulator))
            group.inputs = [self._input(source, group) for source in sources]
        if any(origin_of(node).needs_grad for node in group.nodes):
            tensors = enumerate([*group.inputs, *group.outputs])
            unsaved = frozenset(
                at for at, x in tensors if not self._gradients.may_save(x, group.nodes, group.outputs)
            )
            program = replace(group.translation.program, unsaved=unsaved)
            group.translation = replace(group.translation, program=program)

    def _input(self, source: InputSource | Positions, group: FusionGroup) -> Node:
        """Return the node for one input of a group's program, adding it to the graph if needed."""
        if isinstance(source, InputSource):
            node = group.fragment_inputs[source.position]
            for view in source.views:
                node = self._view(node, view, any(origin_of(call).needs_grad for call in group.nodes))
            return node
        device, dtype = spec_of(group.outputs[0]).device, positions_dtype(source.length)
        if (key := (source, device)) not in self._added_nodes:
            spec, origin = StridedSpec((source.length,), (1,), dtype, device), origin_of(group.nodes[0])
            arange, options = torch.ops.aten.arange.default, {"dtype": dtype, "device": device}
            node = self._builder.apply(
                arange, spec, origin._replace(needs_grad=False), source.length, **options
            )
            notes_of(node).on_demand = True
            self._added_nodes[key] = [node]
        return self._added_nodes[key][0]

    def _view(self, x: Node, view: ViewOp, needs_grad: bool) -> Node:
        """Return an inlined view of `x`. A split's parts share one call, so backward joins them at once."""
        key = x, view.op, hashable_key(view.args, lambda value: value), needs_grad
        if key not in self._added_nodes:
            specs = [spec_of(x)._replace(shape=shape) for shape in view.shapes]
            self._added_nodes[key] = self._builder.call(view.op, (x, *view.args), {}, specs, origin_of(x))
            if not all(map(inline_view, self._added_nodes[key])):
                raise AssertionError(f"a kernel's view of {x} has no strides")
        return self._added_nodes[key][view.result]


def _try_translate(fragment: Fragment) -> Translation | Reason:
    """Return a fragment's translation, or the reason why it has none."""
    try:
        return translate(fragment)
    except Unsupported as error:
        return error.reason
