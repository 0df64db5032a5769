"""The block routine for integer formats, which multiplies rounded activations by panels of rounded weights.

A register tile sums one group of terms exactly, in integers. It then scales those sums and adds them to the
float32 ones in memory. Groups are added in order in any tile, so a row's bits don't depend on its batch.
"""

from __future__ import annotations

from llvmlite import ir

from opcost.backends.cpu.builder import F32, I8, I16, I32, SCALAR, IRValue, constant, vector
from opcost.backends.cpu.integers import Int
from opcost.backends.cpu.job import LINE
from opcost.backends.cpu.products.block import BlockArguments
from opcost.backends.cpu.products.formats import CORRECTION_OFFSET, FORMATS, GROUP, QUAD, SCALE_OFFSET
from opcost.backends.cpu.products.gemv import FEW_ROWS
from opcost.backends.cpu.products.integer_dots import add_pairs, dot_product
from opcost.backends.cpu.products.machine import Machine
from opcost.backends.cpu.products.microkernel import even_tiles
from opcost.backends.cpu.products.prefetch import Prefetcher
from opcost.backends.cpu.products.routine import RoutineBuilder

AHEAD = 768  # the bytes by which prefetches lead the weights, where a few rows stream them from memory


def emit_integer_block(machine: Machine, dtype: str) -> ir.Module:
    """Emit the routine for packed weights of an integer format. Its terms are that format's steps."""
    return _IntegerEmitter(machine, dtype).emit()


class _IntegerEmitter:
    """Emits the routine, and holds the run-time values that its parts share."""

    def __init__(self, machine: Machine, dtype: str) -> None:
        self.f = f = RoutineBuilder(machine, BlockArguments)
        self.args: BlockArguments = f.arguments
        self.format, dot = FORMATS[dtype], dot_product(machine, FORMATS[dtype].bits)
        assert dot is not None
        self.dot, self.prefetcher = dot, Prefetcher(f, self.args.cursor)
        self.group_bytes = self.format.weight_bytes * machine.panel

    def emit(self) -> ir.Module:
        """Emit the loops over panels and over tiles."""
        f, args, panel = self.f, self.args, self.f.machine.panel
        with f.for_range(0, args.columns, panel) as column:
            weights = args.weights + column // panel * args.panel_stride
            for row, height in even_tiles(f, args.rows, self.dot.rows):
                first = row.get()
                self._tile(first, height, weights, args.sums + first * args.sums_stride + column * 4)
                row.add(height)
        self.prefetcher.save()
        return f.finish()

    def _tile(self, first: Int, height: int, weights: Int, sums: Int) -> None:
        """Emit the loop over all groups, for `height` rows from row `first` and one panel."""
        f, args = self.f, self.args
        lines = [(sums + args.sums_stride * row).pointer for row in range(height)]
        with f.if_then(args.accumulate.equals(0)):
            for line in lines:
                f.store_at(constant(F32, 0, f.machine.panel), line)
        with f.for_range(0, args.segments) as segment:
            table = args.addresses + (segment * args.rows + first) * 8
            rows = [(f.word_at(table, row) + args.offset).pointer for row in range(height)]
            start = weights + segment * args.segment_step * self.group_bytes
            with f.for_range(0, args.length) as group:
                self.prefetcher.step()
                offset = group * self.format.activation_bytes
                self._group([f.at(row, offset) for row in rows], start + group * self.group_bytes, lines)

    def _group(self, rows: list[IRValue], weights: Int, lines: list[IRValue]) -> None:
        """Emit one group's exact sums, and add them to the float32 sums at `lines`."""
        f, dot, lanes, vectors = self.f, self.dot, self.f.lanes, self.f.machine.vectors
        totals = [[self._first_total(row)] * vectors for row in rows]
        stored = GROUP * self.format.bits // 8 // QUAD
        for quad in range(stored):
            offset = (2 + quad * QUAD) * f.machine.panel
            if len(rows) <= FEW_ROWS:
                for line in range(0 if quad else -offset, QUAD * f.machine.panel, LINE):
                    f.prefetch(weights, offset + line + AHEAD, level=1)
            for half in range(8 // self.format.bits):
                columns = [self._weights(weights, offset + at * 4 * lanes, half) for at in range(vectors)]
                for row, own in zip(rows, totals, strict=True):
                    word = self._broadcast(row, (quad + half * stored) * QUAD)
                    activations = f.bitcast(word, vector(I8, 4 * lanes))
                    own[:] = [dot.add(f, *pair, activations) for pair in zip(own, columns, strict=True)]
                f.compiler_barrier()
        scales = [f.load_floats(weights, lanes, "bfloat16", at * 2 * lanes) for at in range(vectors)]
        for row, own, line in zip(rows, totals, lines, strict=True):
            row_scale = f.broadcast(row, lanes, SCALE_OFFSET)
            for at, (total, scale) in enumerate(zip(own, scales, strict=True)):
                if dot.narrow_totals:
                    total = f.add(add_pairs(f, total), self._broadcast(row, CORRECTION_OFFSET))
                scaled = f.fmul(f.sitofp(total, scale.type), scale)
                earlier = f.load_at(line, lanes, offset=at * 4 * lanes)
                f.store_at(f.multiply_add(scaled, row_scale, earlier), line, at * 4 * lanes)

    def _first_total(self, row: IRValue) -> IRValue:
        """Return the value that a row's totals start from, which cancels the weights' offset."""
        if self.dot.narrow_totals:
            return constant(I16, 0, 2 * self.f.lanes)
        return self._broadcast(row, CORRECTION_OFFSET) if self.dot.offset else constant(I32, 0, self.f.lanes)

    def _broadcast(self, row: IRValue, offset: int) -> IRValue:
        return self.f.splat(self.f.load_at(row, SCALAR, I32, offset), self.f.lanes)

    def _weights(self, weights: Int, offset: int, half: int) -> IRValue:
        """Load a vector of weights as bytes. In 4 bits, `half` chooses the low or the high ones."""
        f, width = self.f, 4 * self.f.lanes
        stored = f.load_at(weights, width, I8, offset)
        if self.format.bits == 8:
            return stored
        return f.lshr(stored, constant(I8, 4, width)) if half else f.and_(stored, constant(I8, 15, width))
