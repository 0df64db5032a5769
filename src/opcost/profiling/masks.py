"""Telling whether an attention mask is the causal one, which ``is_causal=True`` can replace."""

from __future__ import annotations

import torch

from opcost.runtime.tensors import is_strided
from opcost.torch_private.dispatch import Args, Kwargs, Operator, schema_of

_HIDING_BIAS = -1e4  # Added to a score, this or less leaves a weight of 0.


def has_causal_mask(op: Operator, args: Args, kwargs: Kwargs) -> bool:
    """Whether an attention call's mask lets each query see the keys up to its own, and changes no score."""
    schema = schema_of(op)
    if not schema.name.startswith("aten._scaled_dot_product_"):
        return False
    named = schema.bind(args, kwargs)
    mask = named.get("attn_mask", named.get("attn_bias"))
    if mask is None or named.get("is_causal") or mask.requires_grad or not is_strided(mask):
        return False
    queries, keys = named["query"].size(-2), named["key"].size(-2)
    if queries != keys or queries < 2:  # With a cache, a causal mask ends at the last key, unlike is_causal.
        return False
    seen = torch.ones(queries, keys, dtype=torch.bool, device=mask.device).tril()
    if mask.dtype == torch.bool:
        return bool((mask == seen).all())
    return bool(torch.where(seen, mask == 0, mask <= _HIDING_BIAS).all())
