"""Alias analysis: which of a graph's tensors share memory, and who can reach or change that memory.

The analysis assumes that inputs don't overlap. If an input is written to, the generated function checks that
at each call.
"""

from __future__ import annotations

from collections import defaultdict

from torch.fx import Graph, Node

from opcost.graph.nodes import (
    is_aten,
    is_barrier,
    is_getitem,
    is_opaque,
    is_tensor,
    producer,
    view_parent,
    written_by,
)


class Aliasing:
    """The aliases in a graph at one moment. Nodes that are added later count as their own bases.

    A *base* is a value that owns its memory, as opposed to a view. The sets and dicts here hold bases.
    """

    def __init__(self, graph: Graph) -> None:
        self._bases: dict[Node, Node] = {}
        self.aliases: dict[Node, list[Node]] = defaultdict(list)
        """For each base, the base itself and then its views."""
        self.writes: dict[Node, list[Node]] = defaultdict(list)
        """For each base, the calls that write to it or to one of its views."""
        self.returned: set[Node] = set()
        self.exposed: set[Node] = set()
        """The bases that a barrier or another library's operator takes or makes, and so may keep."""
        for node in graph.nodes:
            parent = view_parent(node)
            base = self._bases[node] = node if parent is None else self._bases[parent]
            self.aliases[base].append(node)
            for target in written_by(node):
                self.writes[self._bases[target]].append(node)
            if node.op == "output":
                self.returned.update(map(self.base, node.all_input_nodes))
            elif is_barrier(node) or (node.op == "call_function" and _is_foreign(producer(node))):
                self.exposed.update([node, *map(self.base, node.all_input_nodes)])
        self._has_unknown_aliases = any(
            is_barrier(base) and base.users and (base.all_input_nodes or is_tensor(base))
            for base in self.exposed
        )

    def base(self, node: Node) -> Node:
        return self._bases.get(node, node)

    def escapes(self, node: Node) -> bool:
        """Return whether anything outside the graph can reach a value's memory."""
        base = self.base(node)
        return base.op == "placeholder" or base in self.returned or base in self.exposed

    def is_written(self, node: Node) -> bool:
        """Return whether any operator of the graph writes to a value's memory."""
        return self.base(node) in self.writes

    def is_private(self, node: Node) -> bool:
        """Return whether a value neither escapes nor changes, so passes may choose its memory."""
        return not (self.escapes(node) or self.is_written(node))

    def is_fence(self, node: Node) -> bool:
        """Return whether no work may move across a node: a barrier, or a write with unknown aliases."""
        return is_barrier(node) or any(map(self.has_unknown_aliases, written_by(node)))

    def has_unknown_aliases(self, node: Node) -> bool:
        """Return whether some barrier's result may be a view of this value."""
        base = self.base(node)
        return self._has_unknown_aliases and (base.op == "placeholder" or base in self.exposed)

    @property
    def written_inputs(self) -> list[Node]:
        return [base for base in self.writes if base.op == "placeholder" and is_tensor(base)]


def _is_foreign(call: Node) -> bool:
    """Return whether a call is of an operator from outside ATen, such as a custom one."""
    return not (is_aten(call) or is_opaque(call) or is_getitem(call))
