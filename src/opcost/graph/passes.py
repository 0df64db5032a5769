"""Passes that simplify a graph before it is partitioned."""

from __future__ import annotations

from collections import ChainMap
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from opcost.graph.aliasing import Aliasing
from opcost.graph.builder import GraphBuilder
from opcost.graph.complex_products import expand_complex_products
from opcost.graph.functionalize import functionalize
from opcost.graph.gradients import mark_gradients
from opcost.graph.layout import choose_layouts
from opcost.graph.nodes import (
    arguments_of,
    aten_name,
    first_arg,
    inline_view,
    is_aten,
    is_barrier,
    is_getitem,
    is_pure,
    is_tensor,
    may_raise,
    notes_of,
    origin_of,
    past_views,
    requires_grad,
    spec_of,
    view_parent,
    written_by,
)
from opcost.lowering.fragment import hashable_key, leaves
from opcost.lowering.products import ATTENTION
from opcost.lowering.sizes import Symbolic
from opcost.torch_private.kernels import modes_disabled, without_autocast

aten = torch.ops.aten
MAX_CONSTANT_ELEMENTS = 2**20


def simplify(graph: Graph, whole_model: bool) -> None:
    """Run the passes on a graph, in place. Only a `whole_model` has constants folded and layouts changed."""
    mark_gradients(graph)
    functionalize(graph)
    expand_complex_products(graph)
    remove_dead_nodes(graph)
    if whole_model:
        _drop_empty_cat_inputs(graph)
        _eliminate_common_subexpressions(graph)
        _use_grouped_query_attention(graph)
        remove_dead_nodes(graph)
        choose_layouts(graph)
        _fold_constants(graph)
        remove_dead_nodes(graph)
    _use_cached_aranges(graph)
    mark_gradients(graph)
    _inline_views(graph)


def _use_cached_aranges(graph: Graph) -> None:
    """Mark each private `arange` that wasn't folded to be fetched from a cache, so that it is no step."""
    found = [node for node in graph.nodes if node.target is aten.arange.default and is_tensor(node)]
    if not found:
        return
    for node in filter(Aliasing(graph).is_private, found):
        node.kwargs = {"dtype": spec_of(node).dtype, "device": spec_of(node).device}
        notes_of(node).on_demand = True


def remove_dead_nodes(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        if not node.users and is_pure(node) and not may_raise(node):
            graph.erase_node(node)


def is_deterministic(node: Node) -> bool:
    """Return whether a node is a pure call that always gives the same values for the same operands."""
    return is_pure(node) and node.op == "call_function" and "empty" not in aten_name(node)


def _is_empty_constant(value: Node) -> bool:
    return is_tensor(value) and 0 in spec_of(value).shape and not requires_grad(value)


def _drop_empty_cat_inputs(graph: Graph) -> None:
    """Remove the parts of each `cat` that have no elements, such as an empty key-value cache."""
    for node in graph.nodes:
        if aten_name(node) == "cat" and is_tensor(node):
            parts = [part for part in arguments_of(node)["tensors"] if not _is_empty_constant(part)]
            if parts and all(
                is_tensor(part) and spec_of(part).dtype == spec_of(node).dtype for part in parts
            ):
                if len(parts) > 1:
                    node.update_arg(0, parts)
                else:
                    node.target, node.args, node.kwargs = aten.clone.default, (parts[0],), {}


def _eliminate_common_subexpressions(graph: Graph) -> None:
    """Make equal calls once, where no fence lies between and nothing changes them."""
    aliasing = Aliasing(graph)
    known: dict[Any, Node] = {}
    for node in graph.nodes:
        if aliasing.is_fence(node):
            known.clear()
        if not (is_deterministic(node) and (is_aten(node) or is_getitem(node))):
            continue
        if origin_of(node).needs_grad and view_parent(node) is None:
            continue  # One backward pass would free what another needs.
        tensors = [node, *(user for user in node.users if is_getitem(user))]
        if any(map(aliasing.may_change, node.all_input_nodes)):
            continue
        if not all(aliasing.is_private(t) or (view_parent(t) and _is_only_read(t)) for t in tensors):
            continue
        key = (
            node.target,
            hashable_key((node.args, node.kwargs), lambda value: value),
            origin_of(node).needs_grad,
        )
        if (earlier := known.setdefault(key, node)) is not node:
            node.replace_all_uses_with(earlier)
            graph.erase_node(node)


def _is_only_read(view: Node) -> bool:
    """Return whether all of a view's users are ATen operators that write to nothing."""
    return all(is_aten(user) and not written_by(user) for user in view.users)


def _use_grouped_query_attention(graph: Graph) -> None:
    """Give attention its keys and values from before their heads were repeated.

    The attention kernel reads one key and value head for each group of queries, so the copies aren't needed.
    """
    aliasing, position = Aliasing(graph), {node: index for index, node in enumerate(graph.nodes)}

    def may_change(value: Node, start: Node, end: Node) -> bool:
        writes = aliasing.writes.get(aliasing.base(value), ())
        is_written = any(position[start] < position[write] < position[end] for write in writes)
        return is_written or aliasing.barrier_reaches(value)

    for node in graph.nodes:
        if aten_name(node) == ATTENTION and not origin_of(node).needs_grad:
            key, value = (_before_repeating(part) for part in node.args[1:3])
            if not (key and value) or any(map(aliasing.may_change, node.all_input_nodes)):
                continue
            # A static cache is written before its heads are repeated.
            copies = (aliasing.base(part) for part in node.all_input_nodes if part in node.args[1:3])
            if any(may_change(part, copy, node) for copy in copies for part in (key, value)):
                continue
            if spec_of(key).shape[1] == spec_of(value).shape[1]:
                node.args = (node.args[0], key, value, *node.args[3:])


def _before_repeating(heads: Any) -> Node | None:
    """Return x if `heads` is `x[:, :, None].expand(...).reshape(...)` or `x.repeat_interleave(n, 1)`."""
    node = heads
    for name in ("view.default", "clone", "expand", "unsqueeze"):
        while aten_name(node) in ("slice", "alias") and spec_of(node).shape == spec_of(first_arg(node)).shape:
            node = first_arg(node)
        if aten_name(node) != name or (name == "unsqueeze" and node.args[1] != 2):
            return None
        node = first_arg(node)
    before, after = spec_of(node).shape, spec_of(heads).shape
    return node if len(before) == 4 and (before[0], *before[2:]) == (after[0], *after[2:]) else None


def _fold_constants(graph: Graph) -> None:
    """Compute the calls that depend on no input now, and replace them with constants."""
    aliasing, builder = Aliasing(graph), GraphBuilder(graph)
    values: dict[Node, Any] = {}
    for node in list(graph.nodes):
        if not (is_deterministic(node) and is_tensor(node)):
            continue
        operands = ChainMap(_stand_ins(node), values)
        if not all(operand in operands for operand in node.all_input_nodes):
            continue
        spec, arguments = spec_of(node), (node.args, tuple(node.kwargs.values()))
        if any(isinstance(leaf, Symbolic) for leaf in leaves((arguments, spec.shape))):
            continue
        if spec.elements > MAX_CONSTANT_ELEMENTS or not aliasing.is_private(node):
            continue
        args, kwargs = map_arg((node.args, node.kwargs), operands.__getitem__)
        try:
            with modes_disabled(), without_autocast(), torch.no_grad():
                value = node.target(*args, **kwargs)
        except (RuntimeError, IndexError):  # It raises when the graph runs, as in eager code.
            continue
        if (tuple(value.shape), value.stride(), value.dtype) == spec[:3]:
            with graph.inserting_before(node):
                constant = builder.constant(value)
            values[constant] = value
            node.replace_all_uses_with(constant)
            graph.erase_node(node)


def _stand_ins(call: Node) -> dict[Node, torch.Tensor]:
    """Return an empty tensor for the `x` of a call such as `x.new_ones(3)`, which doesn't read it."""
    if aten_name(call) not in ("new_ones", "new_zeros", "new_full") or not is_tensor(x := first_arg(call)):
        return {}
    with modes_disabled():
        return {x: torch.empty(0, dtype=spec_of(x).dtype, device=spec_of(x).device)}


def _inline_views(graph: Graph) -> None:
    """Inline each view whose strides are known.

    An inlined view is made only when torch needs it. With gradients, a view isn't inlined if it is used
    beyond a fence or if its memory is written to, as it could differ if it were made later.
    """
    aliasing, epochs, epoch = Aliasing(graph), {}, 0
    for node in graph.nodes:
        epochs[node] = epoch
        if aliasing.is_fence(node):
            epoch += 1
    needs_grad = epoch and any(origin_of(node).needs_grad for node in graph.nodes)
    for node in graph.nodes:
        if view_parent(node) is None or is_getitem(node):
            continue
        views = [user for user in node.users if is_getitem(user)] or [node]
        later = [user for view in views for user in view.users if epochs[user] != epochs[node]]
        is_shown = any(user.op == "output" or is_barrier(user) for user in past_views(later))
        crosses = (later and needs_grad) or (is_shown and requires_grad(aliasing.base(views[0])))
        writes = aliasing.writes.get(aliasing.base(views[0]), ())
        is_rebased = writes and any(origin_of(call).needs_grad for call in (node, *writes))
        specs = [view.meta["val"] for view in views]
        if crosses or is_rebased or not all(map(inline_view, views)):
            for view, spec in zip(views, specs, strict=True):
                view.meta["val"] = spec
                notes_of(view).offset = None
            notes_of(node).offset = None
