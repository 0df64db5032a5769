"""Counting the query-key pairs that an attention mask hides."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_mask

from opcost.compiler.layout import ceil_div
from opcost.counting import known_values
from opcost.counting.lazy_values import CPU, ValuesUnavailable
from opcost.counting.mask_tiles import count_above, count_in
from opcost.runtime.tensors import has_values, is_strided

# A float mask hides a pair at or below this, the mildest value that models use for minus infinity.
_HIDING_BIAS = -1e4
_PAIRS_AT_ONCE = 1 << 24
_UNREAD_MASK = (
    "An attention mask has no values to read here, so the unmasked figure includes the pairs it hides."
)
_UNREAD_LENGTHS = (
    "The lengths of packed sequences have no values to read here, so one is taken as the stated longest, "
    "and the rest as equal."
)

# The share of pairs that each meta mask from a top-k selection of keys leaves visible.
_selections: WeakKeyDictionary[torch.UntypedStorage, Fraction] = WeakKeyDictionary()


def note_selection(mask: Tensor, visible: Fraction) -> None:
    """Record how much a mask leaves visible, where it comes from scores that have no values."""
    if not has_values(mask) and is_strided(mask):
        _selections[mask.untyped_storage()] = visible


def above_diagonal(queries: int, keys: int, offset: int) -> int:
    """Count the pairs that are hidden when query i sees keys 0 to i + offset."""

    def triangle(side: int) -> int:
        return max(side, 0) * (side + 1) // 2

    # Row i hides keys - 1 - offset - i, kept within 0 and keys.
    top = keys - 1 - offset
    return triangle(top) - triangle(top - queries) - triangle(top - keys) + triangle(top - keys - queries)


def outside_band(queries: int, keys: int, first: int | None, last: int | None) -> int:
    """Count the pairs that are hidden when query i sees keys i + first to i + last. None means no limit."""
    before = 0 if first is None else queries * keys - above_diagonal(queries, keys, first - 1)
    return before + (0 if last is None else above_diagonal(queries, keys, last))


def hidden_by(mask: Tensor, pairs: int, *, true_hides: bool = False) -> int:
    """Count how many of ``pairs`` scores are hidden by a mask that broadcasts over them."""
    if not (pairs and is_strided(mask) and mask.numel()):
        return 0
    visible = visible_share(mask, true_hides=true_hides)
    if visible is None:
        known_values.note(_UNREAD_MASK)
        return 0
    return int(pairs * (1 - visible))


def visible_share(mask: Tensor, *, true_hides: bool = False) -> Fraction | None:
    """Return the share of scores that a mask leaves visible, or None if it can't be read."""
    if not (is_strided(mask) and mask.numel()):
        return None
    if not has_values(mask) and mask.untyped_storage() in _selections:
        return _selections[mask.untyped_storage()]
    if mask.dtype != torch.bool and not mask.is_floating_point():
        return Fraction(1)
    is_boolean = mask.dtype == torch.bool
    threshold = 0 if is_boolean else float(torch.tensor(_HIDING_BIAS, dtype=mask.dtype, device=CPU))
    above = _count_above(mask, threshold)
    if above is None:
        return None
    return Fraction(mask.numel() - above if is_boolean and true_hides else above, mask.numel())


def within_band(mask: Tensor, queries: int, keys: int, first: int | None, last: int | None) -> Tensor | None:
    """Return a boolean mask of the pairs that both ``mask`` and a band leave visible, if it can be read."""
    if not is_strided(mask) or (values := known_values.values_of(mask)) is None:
        known_values.note(_UNREAD_MASK)
        return None
    seen = values if values.dtype == torch.bool else values > _HIDING_BIAS
    seen = seen.expand(*seen.shape[:-2], queries, keys)
    return seen.tril(keys if last is None else last).triu(-queries if first is None else first)


def hidden_by_function(is_seen: Callable[..., Any], shape: tuple[int, int, int, int], query: Tensor) -> int:
    """Count the pairs that flex attention's ``mask_mod`` hides, evaluating some rows at a time."""
    batch, heads, queries, keys = shape
    device = query.device if has_values(query) else CPU
    step, visible = max(_PAIRS_AT_ONCE // max(keys, 1), 1), 0
    for start in range(0, queries, step):

        def from_start(
            sequence: Tensor, head: Tensor, row: Tensor, column: Tensor, start: int = start
        ) -> Any:
            return is_seen(sequence, head, row + start, column)

        try:
            seen = create_mask(from_start, batch, heads, min(step, queries - start), keys, device=device)
            visible += count_in(seen, 0)
        except (RuntimeError, AssertionError):  # mask_mod reads a tensor that has no values.
            if has_values(query):
                raise
            known_values.note(_UNREAD_MASK)
            return 0
    return batch * heads * queries * keys - visible


def packed_lengths(starts: Tensor, tokens: int, longest: int | None) -> list[int]:
    """Return the lengths of packed sequences from their start offsets, estimated if those have no values."""
    if (values := known_values.values_of(starts)) is not None:
        return [end - start for start, end in pairwise(values.tolist())]
    known_values.note(_UNREAD_LENGTHS)
    others = starts.numel() - 2
    first = min(longest or ceil_div(tokens, others + 1), tokens)
    return [first, *(min((tokens - first + index) // others, first) for index in range(others))]


def _count_above(mask: Tensor, threshold: float) -> int | None:
    """Count a real or meta mask's entries above ``threshold``, or return None if its values are unknown."""
    if has_values(mask):
        return count_in(mask, threshold)
    with suppress(ValuesUnavailable), known_values.evaluating():
        if (view := known_values.expression_of(mask)) is not None:
            return count_above(view, threshold) if mask.dim() > 1 else count_in(view.evaluate(), threshold)
    return None
