"""Rules for the scaling and the bias of matrix products and convolutions.

A back end computes the sums of products. Each rule takes those as `sums`, and then the operator's arguments.
"""

from __future__ import annotations

from collections.abc import Callable

from opcost.compiler.graph import Node
from opcost.lowering.values import OpContext, TensorExpr


def _add_bias(
    c: OpContext, sums: TensorExpr, bias: TensorExpr, a: None, b: None, beta: float = 1, alpha: float = 1
) -> Node:
    """Lower `addmm` or `baddbmm` as `alpha * sums + beta * bias`."""
    scaled = sums.node if alpha == 1 else sums.node * c.wide(alpha)
    if beta == 0:  # Then even a NaN in the bias is ignored.
        return scaled
    c.scope.axes.broadcast(sums.dims, bias.dims)
    return scaled + (c(bias) if beta == 1 else c(bias) * c.wide(beta))


def _convolution(
    c: OpContext, sums: TensorExpr, x: None, weight: None, bias: TensorExpr | None, *_: object
) -> Node:
    """Add a convolution's bias along the channels of its sums."""
    if bias is None:
        return sums.node
    c.scope.axes.broadcast(sums.dims[1:2], bias.dims)
    return sums.node + c(bias)


PRODUCTS: dict[str, Callable[..., Node]] = {
    **dict.fromkeys(("mm.default", "bmm.default"), lambda c, sums, a, b: sums.node),
    **dict.fromkeys(("addmm.default", "baddbmm.default"), _add_bias),
    "convolution.default": _convolution,
}
ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
FACTOR_POSITIONS = {name: (1, 2) if "add" in name else (0, 1) for name in PRODUCTS}
"""The positions of the two arguments that each product multiplies. A fragment has None there."""
