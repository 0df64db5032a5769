"""Replace work in place by work that makes new tensors, wherever nobody can tell the difference."""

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
_PROMOTING = ("add", "sub", "mul", "div")
THROUGH_DATA = "data"
"""In place of True for a write that is hidden from autograd, if it leaves the version as it is too."""


@cache
def functional_variant(op: Any) -> Any:
    """The operator that gives the result of this in-place one as a new tensor, if kernels take it."""
    schema = schema_of(op)
    if name_of(op) not in COMPUTE_OPS or not schema.name.endswith("_"):
        return None
    signature = [(p.type, p.keyword_only) for p in schema.parameters]
    variants = [variant for variant in overloads_of(schema.name[:-1]) if not schema_of(variant).writes]
    alike = (t for t in variants if [(p.type, p.keyword_only) for p in schema_of(t).parameters] == signature)
    return next(alike, None)


def _has_functional_form(write: Node) -> bool:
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
    """Arithmetic in place with a wider operand is done in the wider dtype, and then rounded."""
    specs = [spec_of(node) for node in write.all_input_nodes]
    if aten_name(write) not in _PROMOTING or len(specs) == 1:
        return specs[0].dtype
    return torch.result_type(*(torch.empty([1] * len(s.shape), dtype=s.dtype, device="meta") for s in specs))


class _Functionalizer:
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
        """No other view of the tensor is used later, so only this one has to see the new values."""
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
        """Whether an input can take its new values later, in one copy."""
        writes, views = self.aliasing.writes[base], self.aliasing.aliases[base][1:]
        returned = any(user.op == "output" for view in views for user in view.users)
        plain = all(write in self.replaced and first_arg(write) is base for write in writes)
        alike = len({write.meta.get("detached") for write in writes}) == 1
        return plain and alike and not (views and (returned or self.fences))

    def run(self) -> None:
        graph = self.builder.graph
        latest: dict[Node, Node] = {}
        pending: dict[Node, Node] = {}  # The inputs that are out of date, each with its last write.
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
        self.builder.call(aten.copy_.default, (target, value), {}, [], origin_of(write))
        [copy] = (user for user in value.users if written_by(user) == [target] and user not in self.position)
        copy.meta |= {"write_back": True, "detached": write.meta.get("detached", False)}


def _write_through_detach(graph: Graph) -> None:
    """Make a write to `x.data` or `x.detach()` of an input a write to x that is hidden from autograd."""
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
    """An input that is changed gets its last value by a copy, before the next barrier or the end."""
    if any(map(written_by, graph.nodes)):
        _write_through_detach(graph)
        _Functionalizer(graph).run()
