"""Cost rules for attention on every back end, and for torch's fused transformer layers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress, zip_longest
from typing import Any

from torch import Tensor

from opcost.costs import Cost
from opcost.counting.known_values import values_of
from opcost.counting.registry import formula
from opcost.counting.rules import masks
from opcost.counting.rules.activations import gelu_of, softmax_gradient_of, softmax_of
from opcost.counting.rules.common import needing_gradient, with_bytes, work
from opcost.counting.rules.norms import layer_norm_of
from opcost.counting.rules.sampling import DROPOUT, DROPOUT_GRADIENT
from opcost.runtime.tensors import distinct_bytes, size
from opcost.torch_private.tensor_state import nested_shapes

_FORWARD = (
    "for each pair of a query and a key in each head: d_k + d_v MACs, a scaling, the mask's addition, "
    "and its share of softmax and dropout. Masked pairs count, and are also reported apart"
)
_BACKWARD = (
    "for each pair of a query and a key in each head: d_v MACs for the gradient of v, d_v for that of the "
    "scores, and d_k each for those of q and k, as far as they are needed; and softmax's gradient"
)
_BOTTOM_RIGHT = 2  # The memory-efficient kernel's number for a causal mask that ends at the last key.


@dataclass(frozen=True)
class ScoreMatrices:
    """The sizes of one attention call's score matrices, summed over heads and sequences.

    A row is one query, and a pair is one query with one key. A depth is the size of a head's vectors.
    """

    rows: int
    pairs: int
    hidden_pairs: int
    key_depth: int
    value_depth: int
    has_bias: bool = False
    has_dropout: bool = False

    def forward(self) -> Cost:
        each = work(1 + self.has_bias) + DROPOUT * self.has_dropout
        products = self._products(self.key_depth + self.value_depth)
        return products + each * self.pairs + softmax_of(self.pairs, self.rows)

    def backward(self, needs_input_grad: Sequence[bool]) -> Cost:
        """Return the backward cost, given which of q, k, v and the bias need a gradient."""
        query, key, value, *bias = needs_input_grad
        cost = self._products(self.key_depth * (query + key) + self.value_depth * value)
        if query or key or any(bias):
            each = work(1) + DROPOUT_GRADIENT * self.has_dropout
            cost += self._products(self.value_depth) + each * self.pairs
            cost += softmax_gradient_of(self.pairs, self.rows)
        return cost

    def _products(self, depth: int) -> Cost:
        return Cost(macs=self.pairs * depth, masked_macs=self.hidden_pairs * depth)


def _scores(named: dict[str, Any], *, heads_first: bool = True, bottom_right: bool = False) -> ScoreMatrices:
    """Measure the score matrices from any attention back end's arguments, which go by several names."""
    query, value = named["query"], named["value"]
    mask = _mask(named)
    rows = pairs = hidden = 0
    sequences = _sequences(named, heads_first)
    for heads, queries, keys in sequences:
        rows += heads * queries
        pairs += heads * queries * keys
        band = _band(named, keys - queries, bottom_right)
        hidden += heads * masks.outside_band(queries, keys, *band)
    if mask is not None and len(sequences) == 1:
        seen = masks.within_band(mask, queries, keys, *band) if hidden else mask
        if seen is not None:
            hidden = masks.hidden_by(seen, pairs)
    has_bias, has_dropout = mask is not None, bool(named.get("dropout_p"))
    return ScoreMatrices(rows, pairs, hidden, query.size(-1), value.size(-1), has_bias, has_dropout)


def _band(named: dict[str, Any], more_keys: int, bottom_right: bool) -> tuple[int | None, int | None]:
    """Return the first and last key that a query sees, relative to its own index. None means no limit."""
    mask_type, window = named.get("custom_mask_type") or 0, named.get("window_size")
    sides = named.get("window_size_left"), named.get("window_size_right")
    if isinstance(window, int):  # The memory-efficient kernel's includes the query's own key.
        sides = window - 1, None
    elif window:
        sides = window[0], window[1]
    left, right = (None if side is None or side < 0 else side for side in sides)
    if named.get("is_causal") or mask_type:
        right = 0
    offset = more_keys if bottom_right or mask_type == _BOTTOM_RIGHT else 0
    first = None if left is None else offset - left
    last = None if right is None else offset + right
    return first, last


def _sequences(named: dict[str, Any], heads_first: bool) -> list[tuple[int, int, int]]:
    """Return (number of matrices, queries, keys) for each size of score matrix in the call."""
    query, key = named["query"], named["key"]
    if query.is_nested:
        shapes = zip(nested_shapes(query), nested_shapes(key), strict=True)
        return [(math.prod(q[:-2]), q[-2], k[-2]) for q, k in shapes]
    starts = _first_of(named, "cum_seq_q", "cu_seqlens_q", "cu_seq_q")
    if starts is not None and starts.numel() > 1 and (query.dim() == 3 or not heads_first):
        queries = masks.packed_lengths(starts, query.size(-3), _first_of(named, "max_q", "max_seqlen_q"))
        used = _first_of(named, "seqused_k", "seqlen_k")
        key_starts = _first_of(named, "cum_seq_k", "cu_seqlens_k", "cu_seq_k")
        longest = _first_of(named, "max_k", "max_seqlen_k")
        if used is not None and (lengths := values_of(used)) is not None:
            keys = lengths.tolist()
        elif key_starts is not None:
            keys = masks.packed_lengths(key_starts, math.prod(key.shape[:-2]), longest)
        else:
            keys = masks.packed_lengths(starts.new_empty(starts.shape), len(queries) * longest, longest)
        return [(query.size(-2), *lengths) for lengths in zip(queries, keys, strict=True)]
    if not heads_first:
        return [(query.size(0) * query.size(2), query.size(1), key.size(1))]
    # Grouped queries have more heads than their keys; any other axis that differs is broadcast from 1.
    axes = zip_longest(query.shape[-3::-1], key.shape[-3::-1], named["value"].shape[-3::-1], fillvalue=1)
    return [(math.prod(max(axis) if min(axis) else 0 for axis in axes), query.size(-2), key.size(-2))]


def _first_of(named: dict[str, Any], *names: str) -> Any:
    return next((named[name] for name in names if named.get(name) is not None), None)


def _mask(named: dict[str, Any]) -> Tensor | None:
    mask: Tensor | None = _first_of(named, "attn_mask", "attn_bias", "bias")
    return mask


def _operands(named: dict[str, Any]) -> list[Tensor]:
    operands = [named["query"], named["key"], named["value"]]
    if (mask := _mask(named)) is not None:
        operands.append(mask)
    return operands


def _result_bytes(scores: ScoreMatrices, query: Tensor) -> int:
    return scores.rows * scores.value_depth * query.element_size()


def _forward(named: dict[str, Any], scores: ScoreMatrices) -> Cost:
    return with_bytes(scores.forward(), reads=_operands(named), extra=_result_bytes(scores, named["query"]))


def _gradient(named: dict[str, Any], scores: ScoreMatrices) -> Callable[[Sequence[bool]], Cost]:
    """Return attention's backward cost and bytes, as a function of which operands need a gradient."""
    operands = _operands(named)
    read = distinct_bytes(operands) + 2 * _result_bytes(scores, named["query"])  # With its gradient.
    sizes = [tensor.numel() * tensor.element_size() for tensor in operands]

    def cost(needs_input_grad: Sequence[bool]) -> Cost:
        return scores.backward(needs_input_grad) + Cost(bytes=read + sum(compress(sizes, needs_input_grad)))

    return cost


def attention_gradient(named: dict[str, Any]) -> Callable[[Sequence[bool]], Cost]:
    """Return attention's backward cost, as a function of which of q, k, v and the mask need a gradient.

    The function keeps no tensor alive.
    """
    return _gradient(named, _scores(named))


def _register_back_end(forward: str, backward: str, **layout: bool) -> None:
    """Register an attention back end's forward and backward operators. ``layout`` goes to `_scores`."""

    @formula(forward, _FORWARD, by_shape=False)
    def _(*, arguments: dict[str, Any]) -> Cost:
        return _forward(arguments, _scores(arguments, **layout))

    @formula(backward, _BACKWARD, by_shape=False)
    def _(*, arguments: dict[str, Any]) -> Cost:
        return _gradient(arguments, _scores(arguments, **layout))(needing_gradient(_operands(arguments)))


_HEADS_FIRST = [
    f"_scaled_dot_product_{kernel}"
    for kernel in (
        "flash_attention_for_cpu",
        "efficient_attention",
        "cudnn_attention",
        "fused_attention_overrideable",
    )
] + ["scaled_dot_product_attention"]
_register_back_end(
    " ".join([*_HEADS_FIRST, "_scaled_dot_product_attention_math_for_mps _cudnn_attention_forward"]),
    " ".join(f"{name}_backward" for name in [*_HEADS_FIRST, "_cudnn_attention"]),
)
_register_back_end(
    "_scaled_dot_product_flash_attention", "_scaled_dot_product_flash_attention_backward", bottom_right=True
)
_register_back_end("_efficient_attention_forward", "_efficient_attention_backward", heads_first=False)
_register_back_end(
    "_flash_attention_forward _flash_attention_forward_no_dropout_inplace torch_attn._varlen_attn "
    "torch_attn._varlen_attn_out",
    "_flash_attention_backward torch_attn._varlen_attn_backward",
    heads_first=False,
    bottom_right=True,
)


def _flex_scores(
    named: dict[str, Any], block_mask: Sequence[Any], mask_buffers: Sequence[Any]
) -> ScoreMatrices:
    """Measure flex attention's score matrices, evaluating its ``mask_mod`` to count the hidden pairs."""
    query = named["query"]

    def is_seen(sequence: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Any:
        return block_mask[-1](sequence, head, row, column, *mask_buffers)

    hidden = masks.hidden_by_function(is_seen, (*query.shape[:3], named["key"].size(2)), query)
    return replace(_scores(named), hidden_pairs=hidden)


@formula(
    "higher_order.flex_attention",
    "as scaled_dot_product_attention, with the pairs that mask_mod hides reported apart. score_mod is left "
    "out",
    by_shape=False,
)
def flex_attention(
    query: Tensor, key: Tensor, value: Tensor, score_mod: Any, block_mask: Any, *rest: Any
) -> Cost:
    named = {"query": query, "key": key, "value": value}
    return _forward(named, _flex_scores(named, block_mask, rest[3] if len(rest) > 3 else ()))


@formula("higher_order.flex_attention_backward", _BACKWARD, by_shape=False)
def flex_attention_backward(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Cost:
    named = {"query": query, "key": key, "value": value}
    scores = _flex_scores(named, rest[6], rest[10] if len(rest) > 10 else ())
    return _gradient(named, scores)(needing_gradient([query, key, value]))


def _lengths(x: Tensor) -> list[int]:
    """Return the length of each sequence in a batch, which may be nested."""
    return [shape[0] for shape in nested_shapes(x)] if x.is_nested else [x.size(1)] * x.size(0)


def _projection(tokens: int, inputs: int, outputs: int) -> Cost:
    return Cost(macs=tokens * inputs * outputs, ops=tokens * outputs)


@formula("_native_multi_head_attention", "the four projections with their biases, and attention")
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    *,
    mask: Tensor | None,
    need_weights: bool = False,
    average_attn_weights: bool = False,
) -> Cost:
    queries, keys = _lengths(query), _lengths(key)
    pairs = heads * sum(q * k for q, k in zip(queries, keys, strict=True))
    hidden = 0 if mask is None else masks.hidden_by(mask, pairs, true_hides=True)
    depth = width // heads
    scores = ScoreMatrices(heads * sum(queries), pairs, hidden, depth, depth, has_bias=mask is not None)
    averaging = work(pairs if need_weights and average_attn_weights else 0)
    return _projection(2 * sum(queries) + 2 * sum(keys), width, width) + scores.forward() + averaging


@formula(
    "_transformer_encoder_layer_fwd",
    "multi-head attention, two linear layers and their activation, two residual additions and two layer "
    "norms",
)
def encoder_layer(
    x: Tensor, width: int, heads: int, *, use_gelu: bool, ffn_weight_1: Tensor, mask: Tensor | None
) -> Cost:
    tokens, inner = sum(_lengths(x)), ffn_weight_1.size(0)
    activation = (gelu_of("none") if use_gelu else work(1)) * (tokens * inner)
    feed_forward = _projection(tokens, width, inner) + activation + _projection(tokens, inner, width)
    add_and_norm = work(size(x)) + layer_norm_of(size(x), tokens, affine=2)
    attention = multi_head_attention(x, x, x, width, heads, mask=mask)
    return attention + feed_forward + add_and_norm * 2


@formula("_transform_bias_rescale_qkv", "one addition for each element, and a scaling for each of q")
def bias_and_rescale(qkv: Tensor) -> Cost:
    return work(size(qkv) + size(qkv) // 3)
