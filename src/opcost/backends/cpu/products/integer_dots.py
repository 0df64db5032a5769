"""The 8-bit dot product of each instruction set. Each gives exact sums, and none can saturate.

A dot product adds four neighbouring products of weights and activations into each 32-bit lane. Activations
are from -127 to 127. A weight is stored with an `offset` added, where the instruction takes it unsigned.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from opcost.backends.cpu.builder import I16, I32, IRValue, constant, vector
from opcost.backends.cpu.products.machine import TILE_ROWS, Machine
from opcost.backends.cpu.products.routine import RoutineBuilder


class DotProduct(NamedTuple):
    """How a CPU multiplies weights of one width. The operands are vectors of bytes."""

    offset: int
    rows: int
    """The height of the register tile."""
    add: Callable[[RoutineBuilder, IRValue, IRValue, IRValue], IRValue]
    """Emits a running total, plus the products of weights and activations."""
    narrow_totals: bool = False
    """Whether the totals of a group stay in 16 bits, until `add_pairs` widens them."""
    narrow_pairs: bool = False
    """Whether two products are added in 16 bits. Two neighbouring activations may then add up to only 128."""


def dot_product(machine: Machine, bits: int) -> DotProduct | None:
    """Return the dot product for weights of 8 or 4 bits, or None if this CPU has none."""
    target, offset = machine.target, 2 ** (bits - 1)
    if target.has("avx512vnni") and machine.lanes == 16:
        return DotProduct(offset, TILE_ROWS, _add_vnni)
    if target.has("dotprod"):
        return DotProduct(offset if bits == 4 else 0, TILE_ROWS, _add_sdot)
    if (machine.lanes, target.has("avx512bw")) == (16, True) or (machine.lanes == 8 and target.has("avx2")):
        if bits == 4:
            return DotProduct(offset, TILE_ROWS - 1, _add_nibbles, narrow_totals=True)
        return DotProduct(offset, TILE_ROWS - 1, _add_bytes, narrow_pairs=True)
    return None


def _add_vnni(f: RoutineBuilder, total: IRValue, weights: IRValue, activations: IRValue) -> IRValue:
    # LLVM converts these operands, if its version of the intrinsic takes bytes.
    words = [f.bitcast(operand, total.type) for operand in (weights, activations)]
    return f.intrinsic("llvm.x86.avx512.vpdpbusd.512", total.type, total, *words)


def _add_sdot(f: RoutineBuilder, total: IRValue, weights: IRValue, activations: IRValue) -> IRValue:
    return f.intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, weights, activations)


def _add_nibbles(f: RoutineBuilder, total: IRValue, weights: IRValue, activations: IRValue) -> IRValue:
    """Add in 16 bits. A lane gets 16 products in a group, which come to at most 16 x 15 x 127 = 30,480."""
    return f.add(total, _multiply_bytes(f, weights, activations))


def _add_bytes(f: RoutineBuilder, total: IRValue, weights: IRValue, activations: IRValue) -> IRValue:
    """Add in 32 bits. With `narrow_pairs`, two products come to at most 255 x 128 = 32,640."""
    return f.add(total, add_pairs(f, _multiply_bytes(f, weights, activations)))


def _multiply_bytes(f: RoutineBuilder, unsigned: IRValue, signed: IRValue) -> IRValue:
    """Emit the products of two vectors of bytes, with each two neighbours added in 16 bits."""
    name = "llvm.x86.avx2.pmadd.ub.sw" if f.lanes == 8 else "llvm.x86.avx512.pmaddubs.w.512"
    return f.intrinsic(name, vector(I16, 2 * f.lanes), unsigned, signed)


def add_pairs(f: RoutineBuilder, halves: IRValue) -> IRValue:
    """Add each two neighbouring 16-bit lanes into one of 32 bits."""
    name = "llvm.x86.avx2.pmadd.wd" if f.lanes == 8 else "llvm.x86.avx512.pmaddw.d.512"
    return f.intrinsic(name, vector(I32, f.lanes), halves, constant(I16, 1, 2 * f.lanes))
