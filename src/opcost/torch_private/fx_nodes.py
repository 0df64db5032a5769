"""Adding a node to an fx graph quickly."""

from __future__ import annotations

from typing import Any

from torch.fx import Graph, Node


def add_node(graph: Graph, op: str, target: Any, args: Any, kwargs: Any, name: str | None = None) -> Node:
    """Do as `Graph.create_node` does, without its search of the arguments, which takes half of its time."""
    node = graph.create_node(op, target, name=name)
    node._update_args_kwargs(tuple(args), dict(kwargs))
    return node
