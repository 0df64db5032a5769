"""Rewrite `view_as_real(a * b)` on complex tensors as real arithmetic, which kernels can fuse.

Rotary embeddings are often written this way.
"""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from opcost.graph.aliasing import Aliasing
from opcost.graph.builder import GraphBuilder
from opcost.graph.nodes import aten_name, first_arg, is_tensor, origin_of, spec_of, view_parent
from opcost.lowering.fragment import StridedSpec
from opcost.lowering.strides import VIEW_LAYOUTS

aten = torch.ops.aten


def _is_unconjugated(x: object) -> bool:
    """Return whether `x` is a complex tensor that no view has conjugated."""
    if not (isinstance(x, Node) and is_tensor(x) and spec_of(x).dtype.is_complex):
        return False
    parent = view_parent(x)
    return (
        parent is None
        or aten_name(x) == "view_as_complex"
        or (aten_name(x) in VIEW_LAYOUTS and _is_unconjugated(parent))
    )


def _real_and_imaginary(builder: GraphBuilder, x: Node) -> list[Node]:
    """Add the views that take a complex tensor's real and imaginary parts, and return them."""
    shape, strides, dtype, device = spec_of(x)
    part = StridedSpec(shape, tuple(2 * stride for stride in strides), dtype.to_real(), device)
    if aten_name(x) == "view_as_complex":
        pairs = first_arg(x)
    else:
        spec = part._replace(shape=(*shape, 2), strides=(*part.strides, 1))
        pairs = builder.apply(aten.view_as_real.default, spec, origin_of(x), x)
    return builder.call(aten.unbind.int, (pairs, len(shape)), {}, [part, part], origin_of(x))


def expand_complex_products(graph: Graph) -> None:
    """Replace each complex product that is only viewed as real with (ac - bd, ad + bc)."""
    if not (views := [node for node in graph.nodes if aten_name(node) == "view_as_real"]):
        return
    builder, aliasing = GraphBuilder(graph), Aliasing(graph)
    for node in views:
        if aten_name(product := first_arg(node)) != "mul":
            continue
        if not (len(product.users) == 1 and is_tensor(node) and all(map(_is_unconjugated, product.args))):
            continue
        if aliasing.may_change(node) or any(
            spec_of(x).dtype != spec_of(product).dtype for x in product.all_input_nodes
        ):
            continue
        origin, spec = origin_of(product), spec_of(product)._replace(dtype=spec_of(node).dtype)
        column = spec._replace(shape=(*spec.shape, 1), strides=(*spec.strides, 1))
        with graph.inserting_before(product):
            (a, b), (c, d) = (_real_and_imaginary(builder, x) for x in product.args)  # type: ignore[arg-type]
            parts = []
            for op, pairs in ((aten.sub.Tensor, ((a, c), (b, d))), (aten.add.Tensor, ((a, d), (b, c)))):
                terms = [builder.apply(aten.mul.Tensor, spec, origin, *pair) for pair in pairs]
                total = builder.apply(op, spec, origin, *terms)
                parts.append(builder.apply(aten.unsqueeze.default, column, origin, total, -1))
            node.replace_all_uses_with(builder.apply(aten.cat.default, spec_of(node), origin, parts, -1))
