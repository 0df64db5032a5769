"""Let kernels take in-place operators, where nothing can tell a write from a new tensor.

A write stays a write, which torch runs in its place in the graph, unless it covers all that is left to read
of its memory. torch's own functionalisation would also rewrite writes through views, as copies of the whole
base. But it is sound only above autograd, and autograd records these graphs as they run.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from opcost.graph.aliasing import Aliasing
from opcost.graph.builder import GraphBuilder
from opcost.graph.nodes import (
    NodeOrigin,
    aten_name,
    first_arg,
    is_aten,
    is_getitem,
    is_pure,
    is_tensor,
    is_through_data,
    may_raise,
    notes_of,
    origin_of,
    requires_grad,
    spec_of,
    view_chain,
    view_parent,
    without_detaches,
    written_by,
)
from opcost.lowering.operators import COMPUTE_OPS, name_of
from opcost.torch_private.dispatch import Operator, overloads_of, schema_of

aten = torch.ops.aten
# In place, these operators compute in the wider of their operands' dtypes.
_PROMOTING = ("add", "sub", "mul", "div")
# Autograd gives the overwritten value of these a gradient of zeros, where a kernel would give it none.
_OVERWRITING = ("zero", "fill", "copy")


@cache
def functional_variant(op: Operator) -> Operator | None:
    """Return an in-place operator's functional form, as `add` for `add_`, if kernels take it."""
    schema = schema_of(op)
    if name_of(op) not in COMPUTE_OPS or not schema.name.endswith("_"):
        return None
    signature = [(p.type, p.keyword_only) for p in schema.parameters]
    variants = [variant for variant in overloads_of(schema.name[:-1]) if not schema_of(variant).writes]
    alike = (t for t in variants if [(p.type, p.keyword_only) for p in schema_of(t).parameters] == signature)
    return next(alike, None)


def _has_functional_form(write: Node) -> bool:
    """Return whether an in-place call's functional form gives the same values, gradients and errors."""
    if not (is_aten(write) and functional_variant(write.target)):
        return False
    if not all(map(is_tensor, write.all_input_nodes)):
        return False
    own, name = spec_of(first_arg(write)).dtype, aten_name(write)
    if name in _OVERWRITING:
        return not origin_of(write).needs_grad
    dtypes = [spec_of(node).dtype for node in write.all_input_nodes]
    if name in _PROMOTING and all(dtype.is_floating_point for dtype in dtypes):
        return True
    # Integers may be divided by zero, which has to raise before anything is written.
    return own.is_floating_point and all(torch.promote_types(dtype, own) == own for dtype in dtypes)


def _functional_dtype(write: Node) -> torch.dtype:
    """Return the dtype in which an in-place call computes, before it rounds to its target's."""
    specs = [spec_of(node) for node in write.all_input_nodes]
    if aten_name(write) not in _PROMOTING or len(specs) == 1:
        return specs[0].dtype
    return torch.result_type(*(torch.empty([1] * len(s.shape), dtype=s.dtype, device="meta") for s in specs))


def _same_tensor(target: Node) -> list[Node]:
    """Return a value and those that it is a `detach` of, which differ only to autograd."""
    chain = view_chain(target)
    return chain[: chain.index(without_detaches(target)) + 1]


class _WriteBack(NamedTuple):
    """A `copy_` that is yet to be added. Its target is an input, or that input's `detach` or `.data`."""

    target: Node
    value: Node
    origin: NodeOrigin


class _Functionalizer:
    """Rewrites the writes of one graph, in their order.

    A changed input gets its new value by a `copy_`. That is put off while only plain arithmetic reads the
    input, so that a chain of updates, as in an optimizer, becomes one kernel.
    """

    def __init__(self, graph: Graph) -> None:
        self.builder, self.aliasing = GraphBuilder(graph), Aliasing(graph)
        self.position = {node: index for index, node in enumerate(graph.nodes)}
        writes = {write for found in self.aliasing.writes.values() for write in found}
        self.replaced = set(filter(self._may_replace, writes))
        self.same_tensors = {write: _same_tensor(first_arg(write)) for write in self.replaced}
        self.renamed: dict[Node, Node] = {}
        """The newest value of each temporary that was written to."""
        self.pending: dict[Node, _WriteBack] = {}
        """The inputs that are out of date."""

    def _may_replace(self, write: Node) -> bool:
        """Return whether a write can make a new tensor instead."""
        if not _has_functional_form(write):
            return False
        target = first_arg(write)
        base = self.aliasing.base(target)
        overlapping = (node for node in write.all_input_nodes if self.aliasing.base(node) is base)
        if any(without_detaches(node) is not without_detaches(target) for node in overlapping):
            return False  # torch either raises or reads elements that it has just written.
        if base.op != "placeholder":
            return base not in self.aliasing.exposed and self._is_last_alias(target, write)
        if self._may_alias_inputs(node for node in write.all_input_nodes if node is not target):
            return False
        if origin_of(write).needs_grad:
            return target is base
        return without_detaches(target) is base

    def _may_alias_inputs(self, values: Iterable[Node]) -> bool:
        """Return whether a barrier has had one of these values, which may then be a view of any input."""
        return not self.aliasing.exposed.isdisjoint(map(self.aliasing.base, values))

    def _is_last_alias(self, target: Node, write: Node) -> bool:
        """Return whether a temporary's memory is read only through `target` after this write."""
        aliases, now = self.aliasing.aliases[self.aliasing.base(target)], self.position[write]
        # The new tensor has no gaps and nothing around it.
        if not spec_of(target).is_dense or "as_strided" in map(aten_name, aliases):
            return False
        if any(map(requires_grad, aliases)):
            # Autograd treats these writes specially: it may not see them, or it may forbid them.
            views = view_chain(target)[:-1]
            if any(is_getitem(view) or aten_name(view) == "detach" for view in views):
                return False
            if len({origin_of(node).needs_grad for node in (write, *views)}) > 1:
                return False
            if not origin_of(write).needs_grad:
                return False
        same = _same_tensor(target)
        if sum(any(user.op == "output" for user in alias.users) for alias in same) > 1:
            return False  # The caller would get one object for two.
        older = (alias for alias in aliases if self.position[alias] < now and alias not in same)
        return all(self.position[user] <= now for alias in older for user in alias.users)

    def run(self) -> None:
        """Replace the chosen writes, and point each later use of a target at its newest value."""
        graph = self.builder.graph
        for node in self.position:
            with graph.inserting_before(node):
                target = first_arg(node) if node in self.replaced else None
                self._read_newest_values(node)
                if target is not None:
                    self._replace(node, target)
        for write in self.replaced:
            graph.erase_node(write)

    def _read_newest_values(self, node: Node) -> None:
        """Give a node its operands' newest values, after bringing the inputs up to date if it can tell."""
        if self.pending and aten_name(node) != "detach":
            stale = [x for x in node.all_input_nodes if self.aliasing.base(x) in self.pending]
            if self._needs_inputs_written(node, stale):
                self._write_back()
            else:
                for operand in stale:
                    node.replace_input_with(operand, self.pending[self.aliasing.base(operand)].value)
        for operand in node.all_input_nodes:
            if operand in self.renamed:
                node.replace_input_with(operand, self.renamed[operand])

    def _needs_inputs_written(self, node: Node, stale: list[Node]) -> bool:
        """Return whether a node could tell that inputs are out of date. `stale` are its operands that are."""
        if node not in self.replaced and (not is_pure(node) or may_raise(node)):
            return True
        if self._may_alias_inputs(node.all_input_nodes):
            return True
        if not stale:
            return False
        if aten_name(node) not in COMPUTE_OPS or origin_of(node).needs_grad:
            return True
        return any(view_parent(without_detaches(operand)) is not None for operand in stale)

    def _replace(self, write: Node, target: Node) -> None:
        """Add the call that replaces a write. `target` is the tensor that the write named at first."""
        spec, origin, (x, *rest) = spec_of(target), origin_of(write), write.args
        base = self.aliasing.base(target)
        if not spec.is_dense:
            spec = spec.dense()
        is_recorded_input = base.op == "placeholder" and origin.needs_grad
        if is_recorded_input:  # Backward may need the value that is about to be overwritten.
            old = self.builder.apply(aten.clone.default, spec, origin, x)
            x, *rest = (old if isinstance(v, Node) and v is target else v for v in write.args)
        wide = spec._replace(dtype=_functional_dtype(write))
        op = functional_variant(write.target)
        assert op is not None
        value = self.builder.apply(op, wide, origin, x, *rest, **write.kwargs)
        if wide.dtype != spec.dtype:
            value = self.builder.apply(aten._to_copy.default, spec, origin, value, dtype=spec.dtype)
        if base.op != "placeholder":
            self.renamed |= dict.fromkeys(self.same_tensors[write], value)
            return
        if base in self.pending and is_through_data(target):
            target = self.pending[base].target  # An earlier write may have to move the input's version.
        self.pending[base] = _WriteBack(target, value, origin)
        if is_recorded_input:
            self._write_back()

    def _write_back(self) -> None:
        """Add the `copy_` that gives each changed input its newest value."""
        for target, value, origin in self.pending.values():
            copy = self.builder.write(aten.copy_.default, origin, target, value)
            notes_of(copy).is_write_back = True
        self.pending.clear()


def functionalize(graph: Graph) -> None:
    """Replace a graph's in-place operators with functional ones, where the difference can't be observed."""
    if any(map(written_by, graph.nodes)):
        _Functionalizer(graph).run()
