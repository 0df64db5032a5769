"""Which of a graph's tensors share memory, and who can reach or change it.

Inputs are taken not to overlap. Where that matters, as one of them is written to, the runner checks it.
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
    """A base is the value that owns some memory. It describes the graph as it was when this was made."""

    def __init__(self, graph: Graph) -> None:
        self._bases: dict[Node, Node] = {}
        self.aliases: dict[Node, list[Node]] = defaultdict(list)
        """For each base, itself and its views."""
        self.writes: dict[Node, list[Node]] = defaultdict(list)
        self.returned: set[Node] = set()
        self.exposed: set[Node] = set()
        """The bases that code which we can't see has had, or has made. It may keep them, or change them."""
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
        """Whether anything outside the graph can reach a value's memory."""
        base = self.base(node)
        return base.op == "placeholder" or base in self.returned or base in self.exposed

    def is_written(self, node: Node) -> bool:
        return self.base(node) in self.writes

    def is_private(self, node: Node) -> bool:
        """Whether a value is made here, never changes and never leaves, so that only its elements matter."""
        return not (self.escapes(node) or self.is_written(node))

    def is_fence(self, node: Node) -> bool:
        """Whether no work may move across a node: a barrier, or a write that may reach unknown aliases."""
        return is_barrier(node) or any(map(self.has_unknown_aliases, written_by(node)))

    def has_unknown_aliases(self, node: Node) -> bool:
        base = self.base(node)
        return self._has_unknown_aliases and (base.op == "placeholder" or base in self.exposed)

    @property
    def written_inputs(self) -> list[Node]:
        return [base for base in self.writes if base.op == "placeholder" and is_tensor(base)]


def _is_foreign(call: Node) -> bool:
    """Whether it is another library's operator."""
    return not (is_aten(call) or is_opaque(call) or is_getitem(call))
