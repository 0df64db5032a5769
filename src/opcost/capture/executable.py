"""A compiled graph as plain data, which holds no address and no weight, and so can be saved.

A `Link` of it packs the weights, loads the machine code and writes the function that runs it.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.fx import Graph, GraphModule

from opcost.capture.tracing import trace
from opcost.compiler.program import Program, parse
from opcost.fusion import opaque
from opcost.graph.nodes import origin_of
from opcost.graph.partition import partition
from opcost.graph.regions import GraphStep
from opcost.graph.support import Policy
from opcost.torch_private import dynamo_graphs, pickling
from opcost.torch_private.fingerprint import Unsaveable

log = logging.getLogger("opcost")


class Executable(NamedTuple):
    """One of Dynamo's graphs, with the ATen graph that it became and the steps that run that."""

    module: GraphModule
    graph: Graph
    steps: list[GraphStep]

    @staticmethod
    def of(module: GraphModule, quantizes: bool = False) -> Executable:
        """Trace and partition a graph. This raises what `trace` does."""
        log.info("tracing a graph of %d calls", len(module.graph.nodes))
        graph = trace(module)
        log.info("partitioning a graph of %d operators", len(graph.nodes))
        return Executable(module, graph, partition(graph, Policy(quantizes=quantizes)))

    def dumps(self) -> bytes:
        """Return the executable as bytes, or raise `Unsaveable`. Linking adds nodes, so call this first."""
        calls, nodes = list(self.module.graph.nodes), list(self.graph.nodes)
        for call in calls:
            is_foreign = call.op == "call_function" and not _is_ours(call.target)
            if is_foreign or call.op in ("get_attr", "call_module"):
                raise Unsaveable(f"its graph holds {call.name}, which isn't one of torch's operators")
        owners = [dynamo_graphs.module_of(call) for call in calls]
        return pickling.dumps(
            (calls, owners, nodes, [node.meta for node in nodes], self.steps),
            reducers={Program: lambda program: (parse, (program.text,))},
            constants=[node.meta["constant"] for node in nodes if node.op == "get_attr"],
        )

    @staticmethod
    def loads(data: bytes, module_ids: Mapping[int, int]) -> Executable:
        """Rebuild an executable. ``module_ids`` gives each module's id by the one that it was saved under."""
        calls, owners, nodes, metas, steps = pickling.loads(data)
        for call, (path, module_id) in zip(calls, owners, strict=True):
            dynamo_graphs.set_module_of(call, path, module_ids.get(module_id, 0))
        for node, meta in zip(nodes, metas, strict=True):
            node.meta = meta
            meta["origin"] = origin_of(node)._replace(module_id=module_ids.get(origin_of(node).module_id, 0))
        return Executable(dynamo_graphs.lazy_module(calls[0].graph), nodes[0].graph, steps)


def _is_ours(target: Any) -> bool:
    """Return whether a call's behaviour depends on torch and opcost alone."""
    return target is opaque.call or (
        dynamo_graphs.is_torchs(target) and not dynamo_graphs.is_control_flow(target)
    )
