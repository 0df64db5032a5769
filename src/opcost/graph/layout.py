"""Keep images channels-last from one convolution to the next, and drop copies that only reorder.

Only tensors that never leave the graph change their layout, so the caller sees eager's strides.
"""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from opcost.graph.aliasing import Aliasing
from opcost.graph.builder import GraphBuilder
from opcost.graph.kinds import KINDS
from opcost.graph.kinds.record import Layout
from opcost.graph.nodes import (
    arguments_of,
    aten_name,
    first_arg,
    is_tensor,
    notes_of,
    origin_of,
    producer,
    requires_grad,
    results_of,
    spec_of,
    view_layout_of,
    view_parent,
)
from opcost.graph.regions import factors_of
from opcost.lowering.fragment import StridedSpec
from opcost.lowering.operators import COMPUTE_OPS
from opcost.lowering.sizes import hint
from opcost.lowering.strides import VIEW_LAYOUTS

aten = torch.ops.aten
_SHORT_ROW = 64  # On a shorter row, a kernel mostly waits for one step's result before the next.
_IMAGE_ORDER = 0, 2, 3, 1  # The dimensions of a channels-last image, the slowest first.


def _operators(layout: Layout) -> list[str]:
    return [operator for kind in KINDS.values() if kind.layout is layout for operator in kind.operators]


_CHANNELS_LAST = _operators(Layout.CHANNELS_LAST)
# These operators keep the layout of a channels-last image, as do all that generated kernels take.
_LAYOUT_PRESERVING = frozenset(
    {*_operators(Layout.AS_INPUT), "_adaptive_avg_pool2d", "constant_pad_nd", "reflection_pad2d"}
    | {"max_pool3d_with_indices"}
)
# These operators give the same values whatever the layout of their operands.
_ANY_LAYOUT = frozenset(
    {*_operators(Layout.UNCHANGED), *_CHANNELS_LAST, "cumsum", "index_select", "roll", "flip", "stack"}
)


def _order(spec: StridedSpec) -> list[int]:
    """Return the dimensions that are longer than 1 in memory order, the slowest first."""
    return [dim for dim in spec.order if spec.shape[dim] != 1]


def _is_costly_to_reorder(convolution: Node) -> bool:
    """Return whether channels-last images would cost torch's 2D convolution more than they save.

    It then copies its weight to that layout in forward and in backward, and the gradient is copied back.
    """
    x, weight = map(spec_of, factors_of(convolution))
    is_copied = not weight.same_layout(weight.dense(_IMAGE_ORDER))
    return is_copied and weight.elements > x.elements + spec_of(convolution).elements


def _merges_channels(images: Node) -> bool:
    """Return whether a view joins the channels to the pixels, which channels-last images need a copy for."""
    moved, reshape = spec_of(images).dense(_IMAGE_ORDER), VIEW_LAYOUTS["view.default"]
    views = [spec_of(user) for user in images.users if aten_name(user) == "view.default" and is_tensor(user)]
    return any(reshape(moved, view.shape, 0) is None for view in views)


def _reduces_few_channels(images: Node) -> bool:
    """Return whether a reduction runs over a few channels alone, which would give its kernel short rows."""
    dims = [arguments_of(user).get("dim") for user in images.users if aten_name(user) in COMPUTE_OPS]
    return hint(spec_of(images).shape[1]) < _SHORT_ROW and ([1] in dims or [-3] in dims)


class _LayoutPlanner:
    """Visits a graph's nodes in order, and gives new strides to the tensors that gain by it."""

    def __init__(self, graph: Graph) -> None:
        self.builder, self.aliasing = GraphBuilder(graph), Aliasing(graph)
        self.has_gradients = any(origin_of(node).needs_grad for node in graph.nodes)
        self.eager: dict[Node, StridedSpec] = {}
        """The spec that eager torch gives each tensor whose layout was changed."""
        self.copies: dict[tuple[Node, StridedSpec, bool], Node] = {}

    def visit(self, node: Node) -> None:
        """Choose the layout of a call's results, or restore that of its operands if it needs it."""
        if node.op != "call_function" or producer(node) is not node:
            return
        if self.aliasing.is_fence(node):
            self.copies.clear()
        name, moved = aten_name(node), [n for n in node.all_input_nodes if n in self.eager]
        if view_parent(node) is not None:
            if moved:
                self._propagate_to_view(node)
        elif name == "clone" and self._is_redundant_copy(node):
            self._drop_copy(node)
        elif name in _CHANNELS_LAST and spec_of(node).device.type == "cpu":
            self._convolution(node)
        elif name in COMPUTE_OPS or name in _LAYOUT_PRESERVING:
            for value in results_of(node):
                self._propagate(value, moved)
        elif name not in _ANY_LAYOUT:
            # Random numbers are drawn in memory order, and some operators trust their callers' `contiguous`.
            for operand in moved:
                self._read_from_copy(node, operand, self.eager[operand].dense())

    def _set_layout(self, value: Node, spec: StridedSpec) -> None:
        if not spec.same_layout(spec_of(value)):
            self.eager[value] = notes_of(value).eager_spec = spec_of(value)
        value.meta["val"] = spec

    def _read_from_copy(self, user: Node, operand: Node, spec: StridedSpec) -> None:
        """Make `user` read a copy of `operand` that is laid out as `spec` says."""
        key = operand, spec, origin_of(user).needs_grad
        if key not in self.copies or self.aliasing.may_change(operand):
            with self.builder.graph.inserting_before(user):
                self.copies[key] = self.builder.apply(aten.clone.default, spec, origin_of(user), operand)
        user.replace_input_with(operand, self.copies[key])

    def _propagate_to_view(self, call: Node) -> None:
        """Update the views of a changed tensor, or take them of a copy laid out as before."""
        views, parent = results_of(call), first_arg(call)
        if not all(map(view_layout_of, views)):
            self._read_from_copy(call, parent, self.eager[parent].dense())
        for view in views:
            if window := view_layout_of(view):
                self._set_layout(view, spec_of(view)._replace(strides=window.strides))

    def _convolution(self, node: Node) -> None:
        """Make a convolution's result channels-last, if nothing outside can see that."""
        x, rank = first_arg(node), len(spec_of(node).shape)
        needs_grad = origin_of(node).needs_grad
        if rank not in ((4,) if needs_grad else (3, 4, 5)) or not all(map(is_tensor, node.all_input_nodes)):
            return
        if rank == 5 and KINDS["convolution"].check(node):
            return
        channels_last = (0, *range(2, rank), 1)
        if needs_grad and (
            _is_costly_to_reorder(node) or _merges_channels(node) or _reduces_few_channels(node)
        ):
            if x in self.eager:
                self._read_from_copy(node, x, self.eager[x].dense())
        elif self.aliasing.is_private(node) and all(map(self._takes_any_layout, self._views_of(node))):
            self._set_layout(node, spec_of(node).dense(channels_last))
            # torch's convolution gives the layout that it is given.
            if needs_grad and not spec_of(x).same_layout(wanted := spec_of(x).dense(channels_last)):
                self._read_from_copy(node, x, wanted)

    def _views_of(self, node: Node) -> list[Node]:
        return self.aliasing.aliases[node][1:]

    @staticmethod
    def _takes_any_layout(view: Node) -> bool:
        """Return False for `as_strided`, whose values depend on its parent's layout."""
        return not is_tensor(view) or aten_name(view) != "as_strided"

    def _propagate(self, value: Node, moved: list[Node]) -> None:
        """Give a result the new layout of an operand whose old layout it shared.

        `moved` lists the operands whose layout was changed.
        """
        if not (is_tensor(value) and self.aliasing.is_private(value)):
            return
        spec = spec_of(value)
        alike = [
            operand
            for operand in moved
            if len(spec_of(operand).shape) == len(spec.shape)
            and [dim for dim in self.eager[operand].order if dim in _order(spec)] == _order(spec)
            and set(_order(spec_of(operand))) >= set(_order(spec))
        ]
        if alike and all(map(self._takes_any_layout, self._views_of(value))):
            self._set_layout(value, spec.dense(spec_of(alike[0]).order))

    def _is_redundant_copy(self, copy: Node) -> bool:
        """Return whether a `clone`'s users can read the original just as fast."""
        x = first_arg(copy)
        if not (is_tensor(x) and is_tensor(copy) and self.aliasing.is_private(copy)):
            return False
        if self.aliasing.may_change(x):
            return False
        if self.has_gradients and origin_of(copy).needs_grad != requires_grad(x):
            return False
        if self.has_gradients and self.aliasing.escapes(x):
            return False  # Autograd may save the copy, and the caller may then change the original.
        if spec_of(x).same_layout(spec_of(copy)):
            return all(map(self._takes_any_layout, self._views_of(copy)))
        if any(view_parent(user) is not None for user in copy.users) or 0 in spec_of(x).strides:
            return False
        fastest = _order(spec_of(x))[-1:]
        if fastest == _order(spec_of(copy))[-1:]:
            return True
        return fastest == [1] and all(aten_name(user) in _CHANNELS_LAST for user in copy.users)

    def _drop_copy(self, copy: Node) -> None:
        """Replace a `clone` with an alias of its operand."""
        with self.builder.graph.inserting_before(copy):
            alias = self.builder.apply(aten.alias.default, spec_of(copy), origin_of(copy), first_arg(copy))
        self._set_layout(alias, spec_of(first_arg(copy)))
        copy.replace_all_uses_with(alias)


def choose_layouts(graph: Graph) -> None:
    """Make convolutions and the work after them channels-last, and drop redundant copies."""
    layouts = _LayoutPlanner(graph)
    for node in list(graph.nodes):
        layouts.visit(node)
