"""The micro-kernel, which multiplies rows of activations by one float32 panel, a register tile at a time.

Activations are read in place, through a table of row addresses. A convolution has one such table for each tap
of its filter, and the entries for its padding point at a row of zeros.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from llvmlite import ir

from opcost.backends.cpu.builder import F32, I1, IRValue, constant
from opcost.backends.cpu.integers import Int, IntLike, IntVariable
from opcost.backends.cpu.products.machine import TILE_ROWS, Machine
from opcost.backends.cpu.products.prefetch import Prefetcher
from opcost.backends.cpu.products.routine import RoutineBuilder


class MicroKernelArguments(NamedTuple):
    """The micro-kernel's arguments. Offsets and strides are in bytes."""

    addresses: IntLike
    """The address of a table that holds, for each segment, the addresses of `rows` float32 rows."""
    offset: IntLike
    """The bytes to add to each row's address."""
    rows: IntLike
    segments: IntLike
    length: IntLike
    """The number of terms in each segment."""
    panel: IntLike
    segment_stride: IntLike
    term_stride: IntLike
    """`segment_stride` and `term_stride` are the panel's steps to the next segment and to the next term."""
    sums: IntLike
    sums_stride: IntLike
    accumulate: IntLike
    """Above 0 if the products are added to the sums, and 0 if they replace the sums."""
    cursor: IntLike
    """The address of the prefetch cursor, which says what to fetch while the loop runs."""


def unrolled(machine: Machine) -> int:
    """Return the number of terms in one step of the micro-kernel's unrolled inner loop."""
    return 16 // machine.vectors


def even_tiles(f: RoutineBuilder, rows: Int, tallest: int) -> Iterator[tuple[IntVariable, int]]:
    """Emit a loop for each height of tile, and inside it yield the next row, for the caller to advance.

    Tiles get nearly equal heights, as a last tile of one or two rows couldn't hide the adds' latency.
    """
    count, row = rows.ceil_div(tallest), IntVariable(f, 0)
    low = rows // count
    tall_rows = (rows - low * count) * (low + 1)
    for height in range(tallest, 0, -1):
        end = f.choose(low.equals(height), rows, f.choose(low.equals(height - 1), tall_rows, 0))
        with f.while_below(row, end):
            yield row, height


def emit_microkernel(machine: Machine, vectors: int, paired: bool) -> ir.Module:
    """Emit the micro-kernel for a panel of which only the first `vectors` vectors of columns are used."""
    f = RoutineBuilder(machine, MicroKernelArguments, paired)
    prefetcher, is_retry = Prefetcher(f, f.arguments.cursor), f.variable(constant(I1, 0))
    for row, height in even_tiles(f, f.arguments.rows, TILE_ROWS):
        _tile(f, row.get(), height, vectors, prefetcher, is_retry)
        row.add(f.choose(f.get(is_retry), 0, height))
    prefetcher.save()
    return f.finish()


def _tile(
    f: RoutineBuilder, first: Int, height: int, vectors: int, prefetcher: Prefetcher, is_retry: IRValue
) -> None:
    """Emit one register tile: sum all terms for `height` rows from row `first`, and store the results.

    Each block of terms is summed from zero, so two blocks can overflow to opposite infinities, where one long
    sum would keep the first. A tile that ends in NaN therefore sets `is_retry`, and stores nothing. It is
    then summed again, from the infinities that its sums already hold.
    """
    args, lanes = f.arguments, f.lanes
    sums = [[f.zeros(lanes) for _ in range(vectors)] for _ in range(height)]
    with f.if_then(f.get(is_retry), likely=False):
        zero = constant(F32, 0, lanes)
        for total, address, offset in _cells(f, first, sums):
            earlier = f.load_at(address, lanes, offset=offset)
            f.store(f.select(f.fcmp_ordered("==", f.fsub(earlier, earlier), zero), zero, earlier), total)
    with f.for_range(0, args.segments) as segment:
        table = args.addresses + (segment * args.rows + first) * 8
        rows = [(f.word_at(table, row) + args.offset).pointer for row in range(height)]
        panel = f.variable((args.panel + segment * args.segment_stride).pointer)
        for start, terms in f.strip_mine(args.length, [unrolled(f.machine), 1]):
            if terms > 1:
                prefetcher.step()
            offset = start * 4
            addresses = [f.at(row, offset) for row in rows]
            for term in range(terms):
                _add_term(f, sums, addresses, term, f.get(panel))
                f.store(f.at(f.get(panel), args.term_stride), panel)
    cells = _cells(f, first, sums)
    with f.if_then(args.accumulate > 0):
        for total, address, offset in cells:
            f.store(f.fadd(f.get(total), f.load_at(address, lanes, offset=offset)), total)
        has_nan = f.has_nan([f.get(total) for total, _, _ in cells])
        f.store(f.and_(has_nan, f.not_(f.get(is_retry))), is_retry)
    with f.if_then(f.not_(f.get(is_retry)), likely=True):
        for total, address, offset in cells:
            f.store_at(f.get(total), address, offset)


def _cells(f: RoutineBuilder, first: Int, sums: list[list[IRValue]]) -> list[tuple[IRValue, IRValue, int]]:
    """Return each of a tile's accumulators, with the address of its row of sums and its offset there."""
    cells = []
    for row, totals in enumerate(sums):
        address = (f.arguments.sums + (first + row) * f.arguments.sums_stride).pointer
        cells += [(total, address, 4 * f.lanes * at) for at, total in enumerate(totals)]
    return cells


def _add_term(
    f: RoutineBuilder, sums: list[list[IRValue]], rows: list[IRValue], term: int, panel: IRValue
) -> None:
    """Emit one rank-1 update: add each row's activation times the panel's weights to the tile's sums."""
    weights = [f.load_at(panel, f.lanes, offset=4 * f.lanes * at) for at in range(len(sums[0]))]
    for row, totals in zip(rows, sums, strict=True):
        activation = f.broadcast(row, f.lanes, 4 * term)
        for total, weight in zip(totals, weights, strict=True):
            f.accumulate(total, activation, weight)
    f.compiler_barrier()
