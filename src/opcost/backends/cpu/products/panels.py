"""Pack weights into panels, the layout in which the micro-kernel reads them.

A panel holds, for each term in turn, the register tile's columns side by side. `pack_panels` packs a whole
frozen weight once. `copy_panel` and `transpose_panel` emit code that packs one small panel during a call, and
that panel stays in the first-level cache until it has been used.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from opcost.backends.cpu.builder import F32, I16, I32, SCALAR, IRValue, constant, indices, vector
from opcost.backends.cpu.integers import Int, IntLike
from opcost.backends.cpu.memory import Stream
from opcost.backends.cpu.primitives import STORAGE
from opcost.backends.cpu.products.operands import ITEMSIZE
from opcost.backends.cpu.products.routine import RoutineBuilder
from opcost.compiler.layout import ceil_div


def pack_panels(
    weight: torch.Tensor, panel: int, empty: Callable[..., torch.Tensor] = torch.Tensor.new_empty
) -> torch.Tensor:
    """Copy a (..., k, n) weight to shape (..., panels, k, panel), in its dtype. Zeros pad the last panel."""
    *batch, k, n = weight.shape
    whole, weight = n // panel, weight.detach()
    packed = empty(weight, (*batch, ceil_div(n, panel), k, panel))
    packed[..., :whole, :, :] = weight[..., : whole * panel].unflatten(-1, (whole, panel)).transpose(-2, -3)
    if rest := n % panel:
        packed[..., whole, :, :rest] = weight[..., whole * panel :]
        packed[..., whole, :, rest:] = 0
    return packed


def copy_panel(
    f: RoutineBuilder, dtype: str, source: Int, stride: Int, terms: IntLike, columns: Int, panel: Int
) -> None:
    """Emit code that packs one float32 panel from weights whose columns are adjacent.

    `stride` is the bytes from one term to the next in `source`, and `panel` is the address to write to.
    """
    width = f.machine.panel
    with f.if_else(columns.equals(width)) as (whole, partly):
        with whole, f.for_range(0, terms) as term:
            f.store_at(f.load_floats(source + term * stride, width, dtype), panel + term * (4 * width))
        with partly, f.for_range(0, columns, f.lanes) as column:
            span = f.memory.span(column, columns)
            with f.for_range(0, terms) as term:
                loaded = f.memory.load(Stream((source + term * stride).pointer, STORAGE[dtype]), span)
                f.store_at(f.primitives.decode(loaded, dtype), panel + term * (4 * width) + column * 4)


def transpose_panel(
    f: RoutineBuilder,
    dtype: str,
    source: Int,
    stride: Int,
    terms: IntLike,
    columns: Int,
    panel: Int,
    row_bytes: IntLike = None,
) -> None:
    """Emit code that packs one float32 panel from weights whose terms are adjacent.

    `stride` is the bytes from one column to the next in `source`, and `panel` is the address to write to.
    The rows written lie `row_bytes` apart, which by default is a panel's width. Each column is read 16 bytes
    at a time, so that no shuffle has to cross a 128-bit lane.
    """
    size, row_bytes = ITEMSIZE[dtype], row_bytes or 4 * f.machine.panel
    with f.for_range(0, columns, f.lanes) as first:
        # Lanes beyond the last column repeat it, and their sums are never read.
        starts = [(source + (first + lane).at_most(columns - 1) * stride).pointer for lane in range(f.lanes)]
        for term, count in f.strip_mine(terms, [16 // size, SCALAR]):
            offset, address = term * size, (panel + first * 4 + term * row_bytes).pointer
            if count == SCALAR:
                with f.for_range(0, (columns - first).at_most(f.lanes)) as lane:
                    f.store_at(
                        f.load_floats(source + (first + lane) * stride, SCALAR, dtype, offset),
                        address,
                        lane * 4,
                    )
                continue
            quads = [f.load_at(start, 4, F32, offset) for start in starts]
            words = _transpose_quads(f, [f.joined(quads[row::4]) for row in range(4)])
            values = words if size == 4 else [half for pair in words for half in _halves(f, pair, dtype)]
            for row, value in enumerate(values):
                f.store_at(value, address, row * row_bytes)


def _transpose_quads(f: RoutineBuilder, rows: list[IRValue]) -> list[IRValue]:
    """Transpose the 4 x 4 block in each 128-bit lane of four vectors."""

    def mix(pair: list[IRValue], pattern: tuple[int, ...]) -> IRValue:
        picks = [quad + at % 4 + at // 4 * f.lanes for quad in range(0, f.lanes, 4) for at in pattern]
        return f.shuffle_vector(*pair, indices(picks))

    low, high = ([mix(rows[at : at + 2], p) for at in (0, 2)] for p in ((0, 4, 1, 5), (2, 6, 3, 7)))
    return [mix(pair, p) for pair in (low, high) for p in ((0, 1, 4, 5), (2, 3, 6, 7))]


def _halves(f: RoutineBuilder, pairs: IRValue, dtype: str) -> list[IRValue]:
    """Split lanes that each hold two 16-bit floats into two float32 vectors: the firsts and the seconds."""
    words, shift = f.bitcast(pairs, vector(I32, f.lanes)), constant(I32, 16, f.lanes)
    if dtype == "bfloat16":
        halves = f.shl(words, shift), f.and_(words, constant(I32, -(2**16), f.lanes))
        return [f.bitcast(half, pairs.type) for half in halves]
    halves = words, f.lshr(words, shift)
    return [f.primitives.decode(f.trunc(half, vector(I16, f.lanes)), dtype) for half in halves]
