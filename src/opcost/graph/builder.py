"""Add nodes to a graph of ATen operators, with the `meta` entries that the passes expect."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from opcost.graph.nodes import Effects, NodeOrigin, PassNotes
from opcost.lowering.dequantize import DEQUANTIZE
from opcost.lowering.fragment import AtenCall, StridedSpec, TensorRef, map_leaves
from opcost.lowering.operators import name_of
from opcost.lowering.recurrent import RECURRENT
from opcost.torch_private.dispatch import Args, Operator, schema_of
from opcost.torch_private.fx_nodes import add_node

aten = torch.ops.aten
ResultSpecs = StridedSpec | tuple[StridedSpec | None, ...] | None


class GraphBuilder:
    """Adds nodes to a graph at its insertion point. `opcost.graph.nodes` lists their `meta` keys."""

    def __init__(self, graph: Graph | None = None) -> None:
        self.graph = graph or Graph()

    def _add(
        self,
        op: str,
        target: Operator | str,
        args: Args,
        kwargs: Mapping[str, object],
        name: str,
        **meta: object,
    ) -> Node:
        node = add_node(self.graph, op, target, args, kwargs, name)
        node.meta.update(meta, notes=PassNotes())
        return node

    def input(self, spec: StridedSpec | None, name: str = "input", requires_grad: bool = True) -> Node:
        meta = {"val": spec, "origin": NodeOrigin(), "requires_grad": requires_grad}
        return self._add("placeholder", name, (), {}, name, **meta)

    def constant(self, value: object) -> Node:
        spec = StridedSpec.of(value) if isinstance(value, torch.Tensor) else None
        return self._add(
            "get_attr", "constant", (), {}, "constant", val=spec, origin=NodeOrigin(), constant=value
        )

    def opaque(
        self,
        target: Operator,
        args: Args,
        kwargs: Mapping[str, object],
        spec: StridedSpec | None,
        origin: NodeOrigin,
        effects: Effects = Effects.UNKNOWN,
    ) -> Node:
        """Add a call that isn't decomposed."""
        meta = {"val": spec, "origin": origin, "opaque": True, "effects": effects}
        return self._add("call_function", target, args, kwargs, origin.operation or "call", **meta)

    def call(
        self,
        op: Operator,
        args: Args,
        kwargs: Mapping[str, object],
        specs: Sequence[StridedSpec],
        origin: NodeOrigin,
        returns_many: bool = False,
    ) -> list[Node]:
        """Add an operator call whose results have these specs, and return a node for each result."""
        schema = schema_of(op)
        returns_many = returns_many or len(specs) > 1 or (schema.returns_list and bool(specs))
        results: ResultSpecs = None
        if returns_many:
            results = tuple(specs)
        elif specs:
            results = specs[0]
        namespace, _, name = schema.name.partition(".")
        meta: dict[str, Any] = {
            "val": results,
            "origin": origin,
            "aten": namespace == "aten" or schema.name in (RECURRENT, DEQUANTIZE),
        }
        if not meta["aten"]:
            meta["effects"] = Effects.READS if schema.name == "opcost.require" else Effects.UNKNOWN
        call = self._add("call_function", op, args, kwargs, name, **meta)
        if not returns_many:
            return [call] * len(specs)
        return [
            self._add("call_function", operator.getitem, (call, index), {}, name, val=spec, origin=origin)
            for index, spec in enumerate(specs)
        ]

    def apply(
        self, op: Operator, spec: StridedSpec, origin: NodeOrigin, *args: object, **kwargs: object
    ) -> Node:
        """Add a call of an operator that has one result, and return its node."""
        return self.call(op, args, kwargs, [spec], origin)[0]

    def write(self, op: Operator, origin: NodeOrigin, *args: object) -> Node:
        """Add a call of an ATen operator that works in place, and return its node."""
        return self._add("call_function", op, args, {}, name_of(op), val=None, origin=origin, aten=True)

    def replay(self, calls: Sequence[AtenCall], nodes: dict[TensorRef, Any], origin: NodeOrigin) -> None:
        """Add recorded calls to the graph.

        `nodes` maps the calls' operands to their nodes, and gains the results. A call that ran with gradients
        off takes its operands through `detach`.
        """
        for call in calls:
            op = aten.view.default if call.op is aten._unsafe_view.default else call.op

            def operand(value: Any, detached: bool = call.detached) -> Any:
                if not isinstance(value, TensorRef):
                    return value
                if detached:
                    return self.apply(aten.detach.default, value.spec, origin, nodes[value])
                return nodes[value]

            args, kwargs = map_leaves((call.args, call.kwargs), operand)
            if call.through_data:
                data = origin._replace(operation="data")
                args = self.apply(aten.detach.default, call.args[0].spec, data, args[0]), *args[1:]
            new = [ref for ref in call.results if ref not in nodes]
            specs = [ref.spec for ref in call.results] if new else []
            results = self.call(op, args, kwargs, specs, origin, call.returns_many and bool(new))
            for ref, node in zip(call.results, results, strict=False):
                nodes.setdefault(ref, node)

    def output(self, values: Sequence[Any]) -> Graph:
        """Add the output node, and return the finished graph."""
        self.graph.output(tuple(values)).meta.update(origin=NodeOrigin(), notes=PassNotes())
        return self.graph
