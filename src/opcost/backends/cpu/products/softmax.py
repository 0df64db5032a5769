"""The online softmax of attention, in which a row's scores arrive one tile at a time.

Each row keeps its largest score so far, and the sum of exp(score - largest). When the largest score grows,
that sum and the row's output so far are scaled down to match.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from opcost.backends.cpu.builder import F32, TYPES, IRValue, constant, width_of
from opcost.backends.cpu.integers import Int
from opcost.backends.cpu.memory import Span
from opcost.backends.cpu.products.routine import RoutineBuilder
from opcost.compiler.function import inline
from opcost.compiler.graph import tensor, walk
from opcost.compiler.statistics import weight

UNROLL = 4
ScoreAdjuster = Callable[[IRValue, Span], IRValue]


def state_bytes(lanes: int) -> int:
    """Return the size of a row's state: one vector of its largest score, and one of its partial sums."""
    return 8 * lanes


def start_row(f: RoutineBuilder, state: Int) -> None:
    """Reset a row's state to a largest score of minus infinity and a sum of zero."""
    f.store_at(constant(F32, -math.inf, f.lanes), state)
    f.store_at(constant(F32, 0, f.lanes), state, 4 * f.lanes)


def scale_row(f: RoutineBuilder, scores: Int, visible: Int, adjust: ScoreAdjuster, peak_address: Int) -> None:
    """Apply `adjust`, the scale and mask, to the first `visible` scores in place, and store their maximum."""
    peak = f.variable(constant(F32, -math.inf, f.lanes))

    def step(span: Span) -> None:
        address = scores + span.start * 4
        value = adjust(f.load_at(address, span.width), span)
        if span.mask is not None:
            value = f.select(span.mask, value, constant(F32, -math.inf, span.width))
        f.store_at(value, address)
        largest = f.primitives.partial("peak", value, F32, f.lanes)
        f.store(f.primitives.combine("peak", f.get(peak), largest), peak)

    f.memory.for_spans(visible, UNROLL, step)
    f.store_at(f.splat(f.primitives.finish("peak", f.get(peak)), f.lanes), peak_address)


def exponentiate_row(
    f: RoutineBuilder, scores: Int, visible: Int, count: Int, peak_address: Int, state: Int
) -> IRValue:
    """Replace each score by exp(score - largest), update the row's state, and return the rescaling factor.

    Scores from `visible` to `count` become zero. The caller must multiply the row's output so far by the
    factor.
    """
    lanes, zero = f.lanes, constant(F32, 0, f.lanes)
    old = f.load_at(state, lanes)
    peak = f.primitives.combine("peak", old, f.load_at(peak_address, lanes))
    f.store_at(peak, state)
    shift = _shift(f, peak)
    total, scored = f.zeros(lanes), (visible + (lanes - 1)) & -lanes
    for key, width in f.strip_mine(scored, [UNROLL * lanes, lanes]):
        weights = _exponential(
            f, f.fsub(f.load_at(scores + key * 4, width), f.joined([shift] * (width // lanes)))
        )
        f.store_at(weights, scores + key * 4)
        f.store(f.fadd(f.get(total), f.primitives.partial("sum", weights, F32, lanes)), total)
    with f.for_range(scored, count, lanes) as key:
        f.store_at(zero, scores + key * 4)
    rescale = _exponential(f, f.fsub(old, shift))
    f.store_at(
        f.multiply_add(f.load_at(state, lanes, offset=4 * lanes), rescale, f.get(total)), state, 4 * lanes
    )
    return rescale


def merge_states(f: RoutineBuilder, state: Int, other: Int) -> tuple[IRValue, IRValue]:
    """Add to a row's state that of other keys, and return the factors for the two outputs."""
    lanes, peaks = f.lanes, [f.load_at(address, f.lanes) for address in (state, other)]
    peak = f.primitives.combine("peak", *peaks)
    ours, theirs = (_exponential(f, f.fsub(each, _shift(f, peak))) for each in peaks)
    added = f.fmul(f.load_at(other, lanes, offset=4 * lanes), theirs)
    f.store_at(peak, state)
    f.store_at(f.multiply_add(f.load_at(state, lanes, offset=4 * lanes), ours, added), state, 4 * lanes)
    return ours, theirs


def _shift(f: RoutineBuilder, peak: IRValue) -> IRValue:
    """Return what to subtract from the scores: their largest, or 0 if all are masked."""
    is_masked = f.fcmp_ordered("==", peak, constant(F32, -math.inf, f.lanes))
    return f.select(is_masked, constant(F32, 0, f.lanes), peak)


def row_total(f: RoutineBuilder, state: Int) -> IRValue:
    """Return the softmax denominator of a row, or 1 if every key was masked, so that the output is 0."""
    total = f.primitives.finish("sum", f.load_at(state, f.lanes, offset=4 * f.lanes))
    return f.select(f.fcmp_ordered("==", total, constant(F32, 0)), constant(F32, 1), total)


def _exponential(f: RoutineBuilder, x: IRValue) -> IRValue:
    """Emit exp(x) for x <= 0, by the same approximation that the softmax kernels use."""
    leaf = tensor(0, "f32", ())
    (root,), values = inline([weight(leaf)]), {leaf: x}
    for node in walk([root], [leaf]):
        if node.op == "const":
            values[node] = constant(TYPES[node.compute_dtype], node.attr, width_of(x))
        else:
            values[node] = f.primitives.table[node.op](node, *(values[arg] for arg in node.args))
    return values[root]
