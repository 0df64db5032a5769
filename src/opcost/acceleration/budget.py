"""Choosing which layers stay wider, so that a quantised model's error is within the tolerance.

Rounding errors of different layers are nearly independent, so their squares add. A *probe* rounds only some
layers, and so measures their part. Layers are then widened in the order of their error for each weight.
"""

from __future__ import annotations

import heapq
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence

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
    narrow, wide = 8, FLOAT
    if bits == 4 and error_of(Widths(8)) <= tolerance:
        narrow, wide = 4, 8
    ranked = {layer: sizes[layer] for layer in _ranked(sizes, narrow, probe)}
    return _mixed(tolerance, narrow, wide, ranked, error_of)


def _mixed(
    tolerance: float, narrow: int, wide: int, sizes: Mapping[Layer, int], error_of: ErrorOf
) -> Widths | None:
    """Widen the first layers that are enough for the tolerance. All of them together are."""

    def widths(layers: Sequence[Layer]) -> Widths:
        return Widths(narrow, {module: wide for layer in layers for module in layer})

    def fewest(layers: Sequence[Layer]) -> Sequence[Layer]:
        def is_enough(count: int) -> bool:
            return error_of(widths(layers[:count])._replace(packs_floats=False)) <= tolerance

        return layers[: bisect_left(range(len(layers)), True, lo=1, key=is_enough)]

    def size(layers: Sequence[Layer]) -> int:
        return sum(map(sizes.__getitem__, layers))

    chosen = fewest(list(sizes))
    # A large last layer, such as a language model's head, may be far more than was still needed.
    if size(chosen[-1:]) > size(chosen[:-1]) > 0:
        others = [layer for layer in sizes if layer != chosen[-1]]
        chosen = min(chosen, fewest([*others, chosen[-1]]), fewest([chosen[-1], *others]), key=size)
    return None if len(chosen) == len(sizes) and wide == FLOAT else widths(chosen)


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
