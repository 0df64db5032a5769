"""Choosing which layers stay wider, so that a quantised model's error is within the tolerance.

Rounding errors of different layers are nearly independent, so their squares add. A *probe* rounds only some
layers, and so measures their part. Layers are then widened in the order of their error for each weight.
"""

from __future__ import annotations

import heapq
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import pairwise

from opcost.graph.widths import FLOAT, Layer, Widths

_MOST_PROBES = 48
ErrorOf = Callable[[Widths], float]


def widths_within(
    tolerance: float, bits: int, sizes: Mapping[Layer, int], error_of: ErrorOf, probe: ErrorOf
) -> Widths | None:
    """Return the narrowest widths that were found to meet the tolerance, or None if only floats do.

    `sizes` has each layer's number of weights. `probe` may be a quicker and rougher `error_of`.
    """
    if error_of(Widths(bits)) <= tolerance:
        return Widths(bits)
    for narrow, wide in pairwise(width for width in (4, 8, FLOAT) if width >= bits):
        if wide == FLOAT or error_of(Widths(wide)) <= tolerance:
            return _mixed(tolerance, narrow, wide, _ranked(sizes, narrow, probe), error_of)
    return None


def _mixed(
    tolerance: float, narrow: int, wide: int, layers: Sequence[Layer], error_of: ErrorOf
) -> Widths | None:
    """Widen the fewest of the first layers that meet the tolerance, which all of them together do."""

    def widths(count: int) -> Widths:
        return Widths(narrow, {module: wide for layer in layers[:count] for module in layer})

    is_enough = cache(lambda count: error_of(widths(count)._replace(packs_floats=False)) <= tolerance)
    count = bisect_left(range(len(layers)), True, lo=1, key=is_enough)
    return None if count >= len(layers) and wide == FLOAT else widths(count)


def _ranked(sizes: Mapping[Layer, int], bits: int, probe: ErrorOf) -> list[Layer]:
    """Sort the layers, the costliest first. The group with the most error is halved while probes are left."""
    costs = dict.fromkeys(sizes, 0.0)
    groups: list[tuple[float, list[Layer]]] = [(0.0, list(sizes))] if len(sizes) > 1 else []
    for _ in range(_MOST_PROBES // 2):
        if not groups:
            break
        _, group = heapq.heappop(groups)
        for half in (group[: len(group) // 2], group[len(group) // 2 :]):
            error = probe(
                Widths(FLOAT, {module: bits for layer in half for module in layer}, packs_floats=False)
            )
            costs |= dict.fromkeys(half, error * error / sum(sizes[layer] for layer in half))
            if len(half) > 1:
                heapq.heappush(groups, (-error, half))
    return sorted(sizes, key=lambda layer: -costs[layer])
