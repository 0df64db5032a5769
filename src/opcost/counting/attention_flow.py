"""Following attention through the operators of a forward pass, to find the work that an engine would skip.

Model code spells attention in ways that no serving kernel does: it copies the cache, expands latent keys for
every head, and computes scores that a mask or a top-k selection then hides. None of that shows in one
operator. So the storages on the way carry a tag, and the attention at the end takes back what it didn't need.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from opcost.costs import Cost
from opcost.counting.memory import FROM_WEIGHTS, LiveStorage
from opcost.counting.rules import masks
from opcost.reports.report import Phase
from opcost.runtime.tensors import distinct_bytes
from opcost.torch_private.dispatch import unobserved

EntryKey = tuple[Phase, str, str]  # A phase, a module and an operator.
Operand = tuple[Tensor, LiveStorage]

BATCHED_PRODUCTS = ("aten.bmm", "aten.baddbmm")
_SOFTMAX = ("aten._softmax", "aten._safe_softmax")
_ADDING = ("aten.add", "aten.add_", "aten.baddbmm")
_FILLING = ("aten.masked_fill", "aten.masked_fill_")
_ALL = Fraction(1)
_CHUNK_TOKENS = 2048  # An engine runs a long prompt, or many prompts, in chunks of about this size.


class _Expansion(NamedTuple):
    """A layer's product with cached rows, as when latent attention makes each head's keys and values."""

    entry: EntryKey
    macs: int
    latent: int  # The width of a cached row.


@dataclass
class _Cached:
    """The tag of a copy of cache entries from earlier steps. Attention empties it."""

    reads: dict[tuple[EntryKey, int], tuple[int, int]]  # Bytes and bits of an element, by reader and storage.
    expansions: set[_Expansion] = field(default_factory=set)


@dataclass(frozen=True)
class _Scores:
    """The tag of a product of two activations, which may turn out to be attention's scores."""

    products: tuple[tuple[EntryKey, int], ...]  # The MACs that made them.
    keys: int  # The size of the last axis.
    cached: tuple[_Cached, ...]
    visible: Fraction = _ALL
    is_normalized: bool = False


@dataclass(frozen=True)
class _Selection:
    """The tag of the best keys for each query, and of any mask that is made from them."""

    visible: Fraction


_Tag = _Cached | _Scores | _Selection | None


class _Attention(NamedTuple):
    """The sizes of one attention call."""

    queries: int
    keys: int
    pairs: int  # Over all heads and sequences.
    depth: int  # The MACs of one pair.
    visible: Fraction


class AttentionFlow:
    """A tracker of the MACs and reads that a forward pass spends on attention without need."""

    def __init__(self, reads: Counter[EntryKey], cache_bits: float | None) -> None:
        """``reads`` holds each entry's bytes read. The cache's move to the attention that uses them."""
        self.spared_macs: Counter[EntryKey] = Counter()
        self.attention_entries: set[EntryKey] = set()
        self.working_bytes = 0  # The input and output of the largest product with weights.
        self.chunk_bytes = 0  # The same for a whole chunk of tokens, which is the most that they can be.
        self._reads, self._cache_bits = reads, cache_bits

    def read_cache(self, entry: EntryKey, tensor: Tensor, block: LiveStorage, size: int) -> None:
        """Tag a cache tensor of an earlier step, of which ``entry`` is the first to read ``size`` bytes."""
        block.tag = _Cached({(entry, block.key): (size, 8 * tensor.element_size())})

    def refund(self, block: LiveStorage) -> None:
        """Take back the reads of the cache that went into a storage."""
        if isinstance(block.tag, _Cached):
            self._move_reads(("forward", "", ""), [block.tag], Fraction(0))

    def follow(
        self, entry: EntryKey, cost: Cost, inputs: Sequence[Operand], results: Sequence[Operand]
    ) -> None:
        """Tag the results of an operator, given the tags of its inputs."""
        _, _, op = entry
        if cost.macs:
            tag = self._after_product(entry, cost, inputs, results[0][0])
        elif op == "aten.topk":
            tag = self._after_top_k(inputs[0], results[0][0])
        else:
            tag = _after_other(op, cost, inputs, results[0][0])
        for _, block in results:
            block.tag = tag

    def _after_product(self, entry: EntryKey, cost: Cost, inputs: Sequence[Operand], out: Tensor) -> _Tag:
        _, _, op = entry
        cached = tuple(block.tag for _, block in inputs if isinstance(block.tag, _Cached))
        activations = [tensor for tensor, block in inputs if block.kind not in FROM_WEIGHTS]
        if "attention" in op and len(inputs) >= 3 and inputs[0][0].dim() == 4:
            self._attend_fused(entry, cost, [tensor for tensor, _ in inputs], cached)
        elif not activations and op in BATCHED_PRODUCTS:  # An adapter is merged into stacked weights.
            self.spared_macs[entry] += cost.macs
        elif len(activations) < len(inputs):
            if cached and "mm" in op:
                expansion = _Expansion(entry, cost.macs, activations[0].size(-1))
                return _merged([*cached, _Cached({}, {expansion})])
            is_weight_on_left = "mm" in op and inputs[-1][1].kind not in FROM_WEIGHTS
            self._note_working_memory(activations, out, feature_dim=-2 if is_weight_on_left else -1)
        elif op in BATCHED_PRODUCTS:
            return self._after_scores_product(entry, cost, inputs, out, cached)
        return None

    def _note_working_memory(self, activations: list[Tensor], out: Tensor, feature_dim: int) -> None:
        size = distinct_bytes(activations, out)
        rows = out.numel() // out.size(feature_dim) if out.dim() >= -feature_dim and not out.is_nested else 1
        chunk = size * _CHUNK_TOKENS // rows
        self.working_bytes = max(self.working_bytes, min(size, chunk))
        self.chunk_bytes = max(self.chunk_bytes, chunk)

    def _after_scores_product(
        self, entry: EntryKey, cost: Cost, inputs: Sequence[Operand], out: Tensor, cached: tuple[_Cached, ...]
    ) -> _Scores | None:
        """Finish attention at the product of its weights and values, or else start what may be its scores."""
        (left, left_block), (_, right_block) = inputs[-2:]
        scores, earlier = left_block.tag, right_block.tag
        if isinstance(scores, _Scores) and scores.is_normalized and left.numel():
            products = (*scores.products, (entry, cost.macs))
            self._spare_hidden(products, scores.visible)
            depth = sum(macs for _, macs in products) // left.numel()
            sizes = _Attention(left.size(-2), left.size(-1), left.numel(), depth, scores.visible)
            self._attend(entry, sizes, (*scores.cached, *cached))
            return None
        scores = _Scores(((entry, cost.macs),), out.size(-1), cached)
        if isinstance(earlier, _Scores) and not earlier.is_normalized and len(earlier.products) == 1:
            # A weighted sum of the heads' scores, by which an indexer ranks the keys.
            scores = replace(earlier, products=earlier.products + scores.products)
        return _masked(scores, inputs[0], False) if len(inputs) == 3 else scores

    def _after_top_k(self, operand: Operand, best: Tensor) -> _Selection | None:
        """Finish an indexer at its choice of keys, and tag that choice with the share of pairs it leaves."""
        tensor, block = operand
        scores = block.tag
        if not isinstance(scores, _Scores) or tensor.dim() < 2 or not tensor.numel():
            return None
        if best.shape[:-1] != tensor.shape[:-1]:
            return None
        self._spare_hidden(scores.products, scores.visible)
        self._move_reads(scores.products[0][0], scores.cached, _ALL)
        queries, keys = tensor.shape[-2:]
        return _Selection(_selected_share(queries, keys, best.size(-1), is_causal=scores.visible < 1))

    def _attend_fused(
        self, entry: EntryKey, cost: Cost, tensors: list[Tensor], cached: Sequence[_Cached]
    ) -> None:
        self.attention_entries.add(entry)
        query, key, value, *others = tensors
        if cached:
            depth = query.size(-1) + value.size(-1)
            # A step of one token may lay the heads of a group out as its queries, but not in its mask.
            queries = others[0].size(-2) if others and others[0].dim() > 1 else query.size(-2)
            visible = 1 - Fraction(cost.masked_macs, cost.macs)
            self._attend(entry, _Attention(queries, key.size(-2), cost.macs // depth, depth, visible), cached)

    def _attend(self, entry: EntryKey, sizes: _Attention, cached: Sequence[_Cached]) -> None:
        """Charge attention for the cache entries that it sees, and for latent ones in the cheaper form."""
        self.attention_entries.add(entry)
        if expansions := _merged(cached).expansions:
            self._absorb(entry, sizes, expansions)
        self._move_reads(entry, cached, sizes.visible)  # At best, all the queries see the same keys.

    def _absorb(self, entry: EntryKey, sizes: _Attention, expansions: set[_Expansion]) -> None:
        """Multiply the queries and results by the expanding matrices, in place of every cached row."""
        latent = max(expansion.latent for expansion in expansions)
        expanding = sum(expansion.macs for expansion in expansions)
        expanded_depth = expanding * sizes.queries // (latent * sizes.pairs)
        added = int(sizes.pairs * sizes.visible) * (2 * latent - expanded_depth)
        unneeded = 1 - Fraction(sizes.queries, sizes.keys)
        if added < expanding * unneeded:
            self.spared_macs[entry] -= added
            for expansion in expansions:
                self.spared_macs[expansion.entry] += int(expansion.macs * unneeded)

    def _move_reads(self, entry: EntryKey, cached: Sequence[_Cached], share: Fraction) -> None:
        for (reader, _), (size, bits) in _merged(cached).reads.items():
            self._reads[reader] -= size
            self._reads[entry] += round(size * share * (self._cache_bits or bits) / bits)
        for tag in cached:
            tag.reads.clear()
            tag.expansions.clear()

    def _spare_hidden(self, products: Sequence[tuple[EntryKey, int]], visible: Fraction) -> None:
        for entry, macs in products:
            self.attention_entries.add(entry)
            self.spared_macs[entry] += int(macs * (1 - visible))


def _after_other(op: str, cost: Cost, inputs: Sequence[Operand], out: Tensor) -> _Tag:
    """Return the tag for the result of an operator that is no product."""
    tags = [block.tag for _, block in inputs if block.tag is not None]
    scores = next((tag for tag in tags if isinstance(tag, _Scores)), None)
    if scores is not None:
        if op == "aten.amax" and 1 < inputs[0][0].size(-1) < scores.keys and out.dim():
            return replace(scores, keys=out.size(-1))  # The best score of each block of keys.
        if not out.dim() or (out.size(-1) < scores.keys and out.numel() < inputs[0][0].numel()):
            return None
        if op in _SOFTMAX:
            return replace(scores, is_normalized=True)
        if scores.is_normalized or not (op in _ADDING or op in _FILLING or op == "aten.where"):
            return scores
        true_hides = op in _FILLING or (op == "aten.where" and inputs[-1][1].tag is scores)
        for operand in inputs:
            scores = _masked(scores, operand, true_hides)
        return scores
    if selection := next((tag for tag in tags if isinstance(tag, _Selection)), None):
        if op == "aten.cat" and out.numel():  # Selected keys beside a window's, say.
            shares = ((_visible(part), part[0].numel()) for part in inputs)
            visible = sum(size * (_ALL if share is None else share) for share, size in shares)
            selection = _Selection(Fraction(visible, out.numel()))
        masks.note_selection(out, selection.visible)
        return selection
    cached = [tag for tag in tags if isinstance(tag, _Cached)]
    is_copy = not (cost.ops or cost.special)
    return _merged(cached) if cached and is_copy else None


def _masked(scores: _Scores, operand: Operand, true_hides: bool) -> _Scores:
    """Return ``scores`` without the pairs that an operand hides, if it is a mask that can be read."""
    mask, block = operand
    if isinstance(block.tag, _Scores) or mask.dim() < 2 or mask.size(-1) != scores.keys or mask.requires_grad:
        return scores
    visible = _visible(operand, true_hides)
    return scores if visible is None else replace(scores, visible=min(scores.visible, visible))


def _visible(operand: Operand, true_hides: bool = False) -> Fraction | None:
    with unobserved(), torch.no_grad():
        return masks.visible_share(operand[0], true_hides=true_hides)


def _merged(tags: Sequence[_Cached]) -> _Cached:
    reads = {source: amount for tag in tags for source, amount in tag.reads.items()}
    return _Cached(reads, {expansion for tag in tags for expansion in tag.expansions})


def _selected_share(queries: int, keys: int, chosen: int, *, is_causal: bool) -> Fraction:
    """Return the share of pairs that is left when each query keeps at most ``chosen`` of the keys it sees.

    Under a causal mask the last query sees every key. Keys may be fewer than queries, if each pools several.
    """
    if not is_causal:
        return Fraction(chosen, keys)
    span = max(queries, keys)
    seen = np.arange(span - queries + 1, span + 1) * keys // span
    return Fraction(int(seen.clip(max=chosen).sum()), queries * keys)
