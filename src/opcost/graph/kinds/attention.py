"""Scaled dot-product attention."""

from __future__ import annotations

import math
from typing import Any

from torch.fx import Node

from opcost.backends.cpu import products
from opcost.graph.kinds.record import (
    OTHER_OPTIONS,
    JobCall,
    Kind,
    broadcast_strides,
    check_rank,
    check_second_result,
    operand,
    padded,
)
from opcost.graph.nodes import arguments_of, spec_of
from opcost.graph.regions import Region
from opcost.lowering.products import ATTENTION
from opcost.lowering.refusals import Reason
from opcost.lowering.sizes import Symbolic, hint


def _check(call: Node) -> Reason | None:
    if arguments_of(call)["dropout_p"]:
        return OTHER_OPTIONS
    return check_second_result(call) or check_rank(call, 4)


def _attention(region: Region) -> list[JobCall]:
    """Describe an attention call as a job. The default scale is symbolic if the head size is."""
    given, [out] = arguments_of(region.nodes[0]), region.outputs
    q, k, v, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
    (batch, heads, queries, width), (_, kv_heads, keys, value_width) = spec_of(q).shape, spec_of(v).shape
    scale = given["scale"]
    if scale is None:
        scale = 1 / math.sqrt(hint(width))
        if isinstance(width, Symbolic):
            scale = Symbolic.of(f"1 / math.sqrt({width})", scale)
    sizes: Any = batch, heads, kv_heads, queries, keys, width, value_width, scale, given["is_causal"]
    matrices = [operand(node, padded(broadcast_strides(node), 4, 0)) for node in (q, k, v, out)]
    masking = None if mask is None else operand(mask, padded(broadcast_strides(mask), 4, 0))
    operands = [q, k, v, out] if mask is None else [q, k, v, mask, out]
    return [JobCall(products.attention_job, (products.AttentionShape(*sizes), *matrices, masking), operands)]


SCALED_DOT_PRODUCT = Kind(_attention, noun="attention", operators=(ATTENTION,), check=_check)
