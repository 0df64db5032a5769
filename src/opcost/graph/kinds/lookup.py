"""Embedding lookups."""

from __future__ import annotations

from torch.fx import Node

from opcost.backends.cpu import products
from opcost.graph.kinds.record import (
    JobCall,
    Kind,
    operand,
)
from opcost.graph.nodes import arguments_of, spec_of
from opcost.graph.regions import Region
from opcost.lowering.refusals import Reason, Refusal
from opcost.lowering.sizes import product
from opcost.lowering.strides import merged_stride


def _check(call: Node) -> Reason | None:
    if merged_stride(*spec_of(arguments_of(call)["indices"])[:2]) is None:
        return Reason(Refusal.SHAPES, "has indices that don't lie evenly in memory")
    return None


def _lookup(region: Region) -> list[JobCall]:
    """Describe an `embedding` as a job that copies one row for each index."""
    given, [out] = arguments_of(region.nodes[0]), region.outputs
    table, indices = given["weight"], given["indices"]
    rows, width = spec_of(table).shape
    index_stride = merged_stride(*spec_of(indices)[:2])
    assert index_stride is not None
    matrices = operand(table), operand(indices, [index_stride]), operand(out, (width, 1))
    arguments = product(spec_of(indices).shape), rows, width, *matrices
    return [JobCall(products.lookup_job, arguments, [table, indices, out])]


LOOKUP = Kind(_lookup, noun="a lookup", operators=("embedding",), check=_check)
