"""Counting MACs for those gradients of matrix products that torch computes in some other way."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import Tensor

from opcost.costs import Cost
from opcost.counting.rules.products import macs
from opcost.runtime.tensors import is_sparse, size
from opcost.torch_private import autograd_graph as graph
from opcost.torch_private.dispatch import Args

# The backward nodes that compute an outer product with `mul`, each with the ranks of its two factors.
_OUTER_PRODUCTS = {
    "MvBackward0": {1, 2},
    "AddmvBackward0": {1, 2},
    "DotBackward0": {0, 1},
    "VdotBackward0": {0, 1},
}
_SPARSE_PRODUCT = "SparseAddmmBackward0"


def is_running() -> bool:
    """Return whether the running autograd node is a product's gradient that `as_product` has to correct."""
    node = type(graph.running_node()).__name__
    return node in _OUTER_PRODUCTS or node == _SPARSE_PRODUCT


def as_product(name: str, args: Args, out: Any, cost: Cost) -> Cost:
    """Correct the cost of an operator inside a product's gradient to the MACs of the product it computes."""
    node = graph.running_node()
    factors = [value for value in args if isinstance(value, Tensor)]
    if name == "aten.mul" and {x.dim() for x in factors} == _OUTER_PRODUCTS.get(type(node).__name__):
        return replace(macs(size(out), out), bytes=cost.bytes)
    if name == "aten.mm" and not any(map(is_sparse, factors)):
        # torch makes a sparse operand's gradient in full, and then keeps the stored places.
        for sparse in filter(is_sparse, graph.saved_tensors(node)):
            if sparse.shape == out.shape:
                return replace(macs(size(sparse) * factors[0].size(-1), out), bytes=cost.bytes)
    return cost
