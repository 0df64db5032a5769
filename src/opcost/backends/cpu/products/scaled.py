"""The routines for weights that are int8 values with a scale for each group of terms, as torchao stores them.

A few columns at a time are turned into float32 on the stack, and then multiplied by the float32 routines. A
weight's three tensors follow each other among the kernel's: the integers (n, k), the scales and the zeros.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from llvmlite import ir

from opcost.backends.cpu.builder import F32, I8, SCALAR, vector
from opcost.backends.cpu.integers import Int, IntLike, IntVariable
from opcost.backends.cpu.products.block import BlockArguments, block_routine, stream_rows
from opcost.backends.cpu.products.gemv import AHEAD, STREAMS, GemvArguments, emit_dots
from opcost.backends.cpu.products.machine import Machine
from opcost.backends.cpu.products.operands import ITEMSIZE, Scaling
from opcost.backends.cpu.products.routine import RoutineBuilder, compile_routine

STREAMED_TERMS = 1024  # the most terms of a column that are widened at once for the matrix-vector routine


class _Variant(NamedTuple):
    scale_dtype: str
    has_zeros: bool


def scaled_routine(machine: Machine, scaling: Scaling) -> int:
    """Return the address of the block routine for weights with such scales."""
    return _routine(machine, _Variant(scaling.dtype, scaling.has_zeros))


@cache
def _routine(machine: Machine, variant: _Variant) -> int:
    gemv = compile_routine(
        _emit_gemv, machine, variant, compile_routine(emit_dots, machine, "float32", False)
    )
    return compile_routine(_emit_block, machine, variant, block_routine(machine, "float32", "terms"), gemv)


def _emit_block(machine: Machine, variant: _Variant, float_block: int, gemv: int) -> ir.Module:
    f, width = RoutineBuilder(machine, BlockArguments), machine.panel
    args: BlockArguments = f.arguments
    with f.if_then(args.panel.equals(0)):
        stream_rows(f, args, "terms", gemv)
        f.ret_void()
    stride = 4 * (machine.depth + 16)  # `even_block` rounds a block's length up.
    floats = f.stack(width * stride)
    with f.for_range(0, args.columns, width) as first:
        columns = (args.columns - first).at_most(width)
        with f.for_range(0, columns) as column:
            source = args.weights + (first + column) * args.stride
            _widen(f, variant, source, args.length, floats + column * stride)
        own = args._replace(weights=floats, stride=stride, columns=columns, sums=args.sums + first * 4)
        f.invoke(f.imported(float_block), own)
    return f.finish()


def _emit_gemv(machine: Machine, variant: _Variant, dots: int) -> ir.Module:
    f, stride = RoutineBuilder(machine, GemvArguments), 4 * STREAMED_TERMS
    args: GemvArguments = f.arguments
    floats = f.stack(STREAMS * stride)
    with f.for_range(0, args.columns, STREAMS) as first, f.for_range(0, args.terms, STREAMED_TERMS) as term:
        columns, terms = (args.columns - first).at_most(STREAMS), (args.terms - term).at_most(STREAMED_TERMS)
        with f.for_range(0, columns) as column:
            source = args.weights + (first + column) * args.stride + term
            _widen(f, variant, source, terms, floats + column * stride)
        own = args._replace(offset=args.offset + term * 4, terms=terms, weights=floats, stride=stride)
        f.invoke(f.imported(dots), own._replace(columns=columns, sums=args.sums + first * 4))
    return f.finish()


def _widen(f: RoutineBuilder, variant: _Variant, source: Int, terms: IntLike, floats: Int) -> None:
    """Emit `(integers - zero) * scale` for some neighbouring terms. Their address tells their groups."""
    args, size = f.arguments, ITEMSIZE[variant.scale_dtype]
    integers, scales, zeros = (f.word_at(args.tensors, at) for at in range(3))
    position, done = source - integers, IntVariable(f, 0)
    group = IntVariable(f, position // args.group)
    with f.while_below(done, terms) as start:
        number = group.get()
        end = ((number + 1) * args.group - position).at_most(terms)
        scale = f.load_floats(scales + number * size, SCALAR, variant.scale_dtype)
        zero = f.sitofp(f.load_at(zeros + number, SCALAR, I8), F32) if variant.has_zeros else None
        for term, width in f.strip_mine(end - start, [32, SCALAR]):
            address = source + start + term
            f.prefetch(address, STREAMS * AHEAD, level=1)
            value = f.sitofp(f.load_at(address, width, I8), vector(F32, width))
            if zero:
                value = f.fsub(value, f.splat(zero, width) if width else zero)
            f.store_at(f.fmul(value, f.splat(scale, width) if width else scale), floats + (start + term) * 4)
        done.set(end)
        group.add(1)
