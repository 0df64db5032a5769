"""Replace in-place operators with functional ones, wherever the difference can't be observed."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch.fx import Graph, Node

from opcost.graph.aliasing import Aliasing
from opcost.graph.builder import GraphBuilder
from opcost.graph.nodes import aten_name, first_arg, is_aten, is_tensor, origin_of, spec_of, written_by
from opcost.lowering.operators import COMPUTE_OPS, name_of
from opcost.torch_private.dispatch import overloads_of, schema_of

aten = torch.ops.aten
# In place, these operators compute in the wider of their operands' dtypes.
_PROMOTING = ("add", "sub", "mul", "div")
THROUGH_DATA = "data"
"""The value of `meta["detached"]` for a write to `x.data`, which leaves x's version as it is."""


@cache
def functional_variant(op: Any) -> Any:
    """Return an in-place operator's functional form, as `add` for `add_`, if kernels take it."""
    schema = schema_of(op)
    if name_of(op) not in COMPUTE_OPS or not schema.name.endswith("_"):
        return None
    signature = [(p.type, p.keyword_only) for p in schema.parameters]
    variants = [variant for variant in overloads_of(schema.name[:-1]) if not schema_of(variant).writes]
    alike = (t for t in variants if [(p.type, p.keyword_only) for p in schema_of(t).parameters] == signature)
    return next(alike, None)


def _has_functional_form(write: Node) -> bool:
    """Return whether an in-place call's functional form gives the same values and errors."""
    if not (
        is_aten(write) and functional_variant(write.target) and all(map(is_tensor, write.all_input_nodes))
    ):
        return False
    own, name = spec_of(first_arg(write)).dtype, aten_name(write)
    dtypes = [spec_of(node).dtype for node in write.all_input_nodes]
    if name == "copy" or (name in _PROMOTING and all(dtype.is_floating_point for dtype in dtypes)):
        return True
    if not own.is_floating_point and (name == "div" or float in map(type, write.args)):
        return False  # torch refuses to put such a result in integers.
    return all(torch.promote_types(dtype, own) == own for dtype in dtypes)


def _functional_dtype(write: Node) -> torch.dtype:
    """Return the dtype in which an in-place call computes, before it rounds to its target's."""
    specs = [spec_of(node) for node in write.all_input_nodes]
    if aten_name(write) not in _PROMOTING or len(specs) == 1:
        return specs[0].dtype
    return torch.result_type(*(torch.empty([1] * len(s.shape), dtype=s.dtype, device="meta") for s in specs))


class _Functionalizer:
    """Chooses the writes of a graph that can be made functional, and rewrites them in `run`."""

    def __init__(self, graph: Graph) -> None:
        self.builder, self.aliasing = GraphBuilder(graph), Aliasing(graph)
        self.position = {node: index for index, node in enumerate(graph.nodes)}
        self.fences = [node for node in graph.nodes if self.aliasing.is_fence(node)]
        writes = {write for found in self.aliasing.writes.values() for write in found}
        self.replaced = {write for write in writes if self._may_replace(write)}
        for base in self.aliasing.written_inputs:
            if not self._may_defer(base):
                self.replaced.difference_update(self.aliasing.writes[base])

    def _may_replace(self, write: Node) -> bool:
        """Return whether a write can make a new tensor, as no older alias is used after it."""
        if not _has_functional_form(write):
            return False
        target, now = first_arg(write), self.position[write]
        base = self.aliasing.base(target)
        if base in self.aliasing.exposed or self.aliasing.has_unknown_aliases(base):
            return False
        # The new tensor has no gaps, so a view of it would have other strides than were traced.
        is_alone = base.op == "placeholder" and len(self.aliasing.aliases[base]) == 1
        if not (spec_of(target).is_dense or is_alone):
            return False
        # A change under no_grad keeps the tensor's history, which a new tensor would lack.
        hidden = write.meta.get("detached") or (
            origin_of(base).needs_grad and not origin_of(write).needs_grad
        )
        if hidden and base.op != "placeholder" and not target.meta.get("detached"):
            return False
        older = (alias for alias in self.aliasing.aliases[base] if self.position[alias] < now)
        return all(
            self.position[user] <= now for alias in older if alias is not target for user in alias.users
        )

    def _may_defer(self, base: Node) -> bool:
        """Return whether all the writes to an input can become one later copy."""
        writes, views = self.aliasing.writes[base], self.aliasing.aliases[base][1:]
        returned = any(user.op == "output" for view in views for user in view.users)
        plain = all(write in self.replaced and first_arg(write) is base for write in writes)
        alike = len({write.meta.get("detached") for write in writes}) == 1
        return plain and alike and not (views and (returned or self.fences))

    def run(self) -> None:
        """Replace the chosen writes, and point each later use of a target at its newest value."""
        graph = self.builder.graph
        latest: dict[Node, Node] = {}
        pending: dict[Node, Node] = {}  # This maps each input that is out of date to its last write.
        for node in self.position:
            with graph.inserting_before(node):
                if node.op == "output" or self.aliasing.is_fence(node):
                    for target, write in pending.items():
                        self._write_back(target, latest.pop(target), write)
                    pending.clear()
                target = first_arg(node) if node in self.replaced else node
                for operand in node.all_input_nodes:
                    if operand in latest:
                        node.replace_input_with(operand, latest[operand])
                if node in self.replaced:
                    latest[target] = self._add_functional_call(node, target)
                    if target.op == "placeholder":
                        pending[target] = node
        for write in self.replaced:
            graph.erase_node(write)

    def _add_functional_call(self, write: Node, target: Node) -> Node:
        """Add the call that replaces a write, and return the target's new value."""
        spec, origin, (x, *rest) = spec_of(target), origin_of(write), write.args
        if write.meta.get("detached"):
            x = self.builder.apply(aten.detach.default, spec, origin, x)
        spec = spec if spec.is_dense else spec.dense()
        wide = spec._replace(dtype=_functional_dtype(write))
        variant = self.builder.apply(functional_variant(write.target), wide, origin, x, *rest, **write.kwargs)
        variant.meta["functionalized"] = True
        if wide.dtype == spec.dtype:
            return variant
        return self.builder.apply(aten._to_copy.default, spec, origin, variant, dtype=spec.dtype)

    def _write_back(self, target: Node, value: Node, write: Node) -> None:
        """Add the `copy_` that gives a changed input its new value."""
        self.builder.call(aten.copy_.default, (target, value), {}, [], origin_of(write))
        [copy] = (user for user in value.users if written_by(user) == [target] and user not in self.position)
        copy.meta |= {"write_back": True, "detached": write.meta.get("detached", False)}


def _write_through_detach(graph: Graph) -> None:
    """Turn each write to an input's `.data` or `.detach()` into a detached write to the input."""
    for alias in list(graph.nodes):
        if aten_name(alias) != "detach" or (x := first_arg(alias)).op != "placeholder":
            continue
        if any(written_by(user) == [alias] for user in alias.users):
            for user in list(alias.users):
                if written_by(user) == [alias]:
                    user.replace_input_with(alias, x)
                    user.meta["detached"] = THROUGH_DATA if "data" in origin_of(alias).operation else True
                else:
                    with graph.inserting_before(user):
                        fresh = GraphBuilder(graph).apply(alias.target, spec_of(x), origin_of(alias), x)
                    user.replace_input_with(alias, fresh)


def functionalize(graph: Graph) -> None:
    """Replace a graph's in-place operators with functional ones where possible.

    An input that is changed gets its last value by one `copy_`, before the next fence or the end of the
    graph.
    """
    if any(map(written_by, graph.nodes)):
        _write_through_detach(graph)
        _Functionalizer(graph).run()
