"""Matrix-vector routines, for products of so few rows that reading the weights takes most of the time.

The weights are read once and widened in registers, with no packing. A core reads fastest from several long
streams that lie far apart, so both routines work on a few distant parts of the weights side by side. Short
chains of additions keep the error as low as that of torch's matrix-vector products.
"""

from __future__ import annotations

from typing import NamedTuple

from llvmlite import ir

from opcost.backends.cpu.builder import SCALAR, IRValue, width_of
from opcost.backends.cpu.integers import Int, IntLike
from opcost.backends.cpu.job import LINE
from opcost.backends.cpu.products.machine import Machine
from opcost.backends.cpu.products.operands import ITEMSIZE
from opcost.backends.cpu.products.routine import RoutineBuilder

FEW_ROWS = 4  # products of up to this many rows use these routines, and not the micro-kernel
MOST_COLUMNS = 2048  # the most columns in one call of a routine
STREAMS = 4  # the number of columns, or of panels, that are read side by side
CHAIN = 32  # the most terms that `_scaled_rows` sums in registers
BAND = 8  # the terms that it sums in registers where each term is a separate stream in memory
AHEAD = 256  # the bytes by which prefetches lead a stream; a longer lead was slower
SHORT_RUN = 1024  # in a run of up to this many adjacent bytes, much of that lead would fall past its end


class GemvArguments(NamedTuple):
    """The arguments of both routines. Offsets and strides are in bytes."""

    addresses: IntLike
    """The address of a table that holds the addresses of `rows` float32 rows."""
    offset: IntLike
    rows: IntLike
    terms: IntLike
    weights: IntLike
    stride: IntLike
    """The weights' step along whichever dimension, terms or columns, isn't the adjacent one."""
    panel_stride: IntLike
    columns: IntLike
    sums: IntLike
    """The address of the sums that the products are added to, in rows of `MOST_COLUMNS` values."""
    tensors: IntLike
    group: IntLike
    """Only the routine for scaled weights reads these."""


def emit_dots(machine: Machine, dtype: str, paired: bool) -> ir.Module:
    """Emit the routine for weights whose terms are adjacent, which takes a dot product for each column."""
    f, size = RoutineBuilder(machine, GemvArguments, paired), ITEMSIZE[dtype]
    args, lanes = f.arguments, f.lanes
    spacing, lead = args.columns.ceil_div(STREAMS), _lead(f, args.terms * size)
    with f.for_range(0, spacing) as first, f.for_range(0, args.rows) as row:
        activations = f.word_at(args.addresses, row) + args.offset
        numbers = [first + spacing * at for at in range(STREAMS)]
        columns = [args.weights + number.at_most(args.columns - 1) * args.stride for number in numbers]
        sums = [[f.zeros(lanes), f.zeros(lanes)] for _ in columns]
        rests = [f.zeros(SCALAR) for _ in columns]
        for term, width in f.strip_mine(args.terms, [2 * lanes, lanes, SCALAR]):
            if width > lanes:
                for column in columns:
                    _prefetch(f, column + term * size + lead, width * size)
            for at in range(0, max(width, 1), lanes):
                x = f.load_at(activations + term * 4, min(width, lanes), offset=4 * at)
                for column, pair, rest in zip(columns, sums, rests, strict=True):
                    weight = f.load_floats(column + term * size, min(width, lanes), dtype, size * at)
                    f.accumulate(pair[at // lanes] if width else rest, x, weight)
        for number, (low, high), rest in zip(numbers, sums, rests, strict=True):
            total = f.fadd(f.primitives.finish("sum", f.fadd(f.get(low), f.get(high))), f.get(rest))
            _add_to(f, row, number, total)
    return f.finish()


def _lead(f: RoutineBuilder, run: Int) -> Int:
    """Return the bytes by which prefetches lead, in weights that lie in runs of `run` bytes.

    What follows a short run may be another tensor's data, as one attention head's keys follow another's. So
    the prefetches then go to the next run.
    """
    stride = f.arguments.stride
    return f.choose(f.and_(run < SHORT_RUN + 1, run < stride), stride, AHEAD)


def _prefetch(f: RoutineBuilder, start: Int, size: int) -> None:
    """Prefetch `size` bytes from `start` into the first-level cache."""
    for line in range(0, size, LINE):
        f.prefetch(start, line, level=1)


def _add_to(f: RoutineBuilder, row: Int, column: Int, value: IRValue) -> None:
    """Add a scalar or a vector to the sums at this row and column."""
    address = f.arguments.sums + (row * MOST_COLUMNS + column) * 4
    f.store_at(f.fadd(f.load_at(address, width_of(value)), value), address)


def emit_scaled_rows(machine: Machine, dtype: str, paired: bool) -> ir.Module:
    """Emit the routine for weights whose columns are adjacent, at least within a panel.

    The routine scales each term's row of weights by that term's activation, and adds it to the sums, as AXPY
    does.
    """
    f, panel = RoutineBuilder(machine, GemvArguments, paired), machine.panel
    args = f.arguments
    by_panel = args.stride < args.panel_stride + 1
    # Where each panel is contiguous, distant panels are read side by side. Otherwise distant terms are: each
    # pass, or band, takes one term from each of BAND parts of the weights.
    bands = f.choose(by_panel, 1, args.terms.ceil_div(BAND))
    groups = args.columns // (STREAMS * panel)
    step, spacing = f.choose(by_panel, 1, STREAMS) * panel, f.choose(by_panel, groups, 1) * panel
    with f.for_range(0, bands) as band:
        with f.for_range(0, groups) as group:
            _scaled_rows(f, dtype, [group * step + spacing * at for at in range(STREAMS)], panel, band, bands)
        done = groups * (STREAMS * panel)
        for column, width in f.strip_mine(args.columns - done, [panel, f.lanes, SCALAR]):
            _scaled_rows(f, dtype, [done + column], width, band, bands)
    return f.finish()


def _scaled_rows(
    f: RoutineBuilder, dtype: str, columns: list[Int], width: int, begin: Int, step: Int
) -> None:
    """Emit the sums over every `step`th term from `begin`, for `width` columns at each of `columns`."""
    args, size, panel = f.arguments, ITEMSIZE[dtype], f.machine.panel
    starts = [
        args.weights + column // panel * args.panel_stride + column % panel * size for column in columns
    ]
    lead = f.choose(args.stride > args.panel_stride, _lead(f, args.columns * size), AHEAD)
    with f.for_range(begin, args.terms, step * CHAIN) as first, f.for_range(0, args.rows) as row:
        activations, sums = f.word_at(args.addresses, row) + args.offset, [f.zeros(width) for _ in columns]
        with f.for_range(first, (first + step * CHAIN).at_most(args.terms), step) as term:
            x, offset = f.broadcast(activations + term * 4, width), term * args.stride
            for start, total in zip(starts, sums, strict=True):
                _prefetch(f, start + offset + lead, width * size)
                f.accumulate(total, x, f.load_floats(start + offset, width, dtype))
        for column, total in zip(columns, sums, strict=True):
            _add_to(f, row, column, f.get(total))
