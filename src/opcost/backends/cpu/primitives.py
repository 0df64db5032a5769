"""This module emits the graph's primitives and dtype conversions, on scalars and vectors alike."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from opcost.backends.cpu.builder import (
    BF16,
    F16,
    F32,
    F64,
    I1,
    I8,
    I16,
    I32,
    I64,
    TYPES,
    FunctionBuilder,
    IRType,
    IRValue,
    constant,
    element_of,
    indices,
    mangled,
    vector,
    width_of,
)
from opcost.backends.cpu.target import Target
from opcost.compiler.operands import POSITION

# This table gives the LLVM type that each dtype has in memory.
STORAGE = {"float32": F32, "float64": F64, "bfloat16": I16, "float16": I16, "bool": I8}
STORAGE |= {"uint8": I8, "int8": I8, "int16": I16, "int32": I32, "int64": I64, POSITION: I8}


def _like(value: IRValue, element: IRType) -> IRType:
    """Return the type with this element type and the value's width."""
    return vector(element, width_of(value))


def _filled(value: IRValue, number: float) -> IRValue:
    """Return a constant of the value's type, with `number` in every lane."""
    return constant(element_of(value), number, width_of(value))


class Primitives:
    """This class emits primitives. `table[op](node, *operands)` emits one op of `graph.PRIMITIVES`."""

    def __init__(self, builder: FunctionBuilder, target: Target) -> None:
        self.b, self.target = builder, target
        b = builder
        self.table: dict[str, Callable[..., IRValue]] = {
            "add": lambda node, x, y: b.fadd(x, y) if node.compute_dtype[0] == "f" else b.add(x, y),
            "sub": lambda node, x, y: b.fsub(x, y) if node.compute_dtype[0] == "f" else b.sub(x, y),
            "mul": lambda node, x, y: b.fmul(x, y),
            "div": lambda node, x, y: b.fdiv(x, y),
            "fma": lambda node, x, y, z: self.fma(x, y, z),
            "neg": lambda node, x: b.fneg(x),
            "abs": lambda node, x: self._math("fabs", x),
            "sqrt": lambda node, x: self._math("sqrt", x),
            "floor": lambda node, x: self._floor(x),
            "lt": lambda node, x, y: b.fcmp_ordered("<", x, y),
            "le": lambda node, x, y: b.fcmp_ordered("<=", x, y),
            "eq": lambda node, x, y: b.fcmp_ordered("==", x, y),
            "ne": lambda node, x, y: b.fcmp_unordered("!=", x, y),
            "and": lambda node, x, y: b.and_(x, y),
            "or": lambda node, x, y: b.or_(x, y),
            "xor": lambda node, x, y: b.xor(x, y),
            "shl": lambda node, x, y: b.shl(x, y),
            "shr": lambda node, x, y: b.ashr(x, y),
            "where": lambda node, c, x, y: b.select(c, x, y),
            "cast": lambda node, x: self.convert(x, TYPES[node.compute_dtype]),
            "bitcast": lambda node, x: b.bitcast(x, _like(x, TYPES[node.compute_dtype])),
            "round": lambda node, x: self._round(x, node.attr),
        }

    def _math(self, name: str, *args: IRValue) -> IRValue:
        """Call the LLVM intrinsic with this name, such as "sqrt", for the arguments' type."""
        return self.b.intrinsic(f"llvm.{name}.{mangled(args[0].type)}", args[0].type, *args)

    def convert(self, x: IRValue, element: IRType) -> IRValue:
        """Widen x to float64 or narrow it to float32, as `element` says."""
        convert = self.b.fpext if element == F64 else self.b.fptrunc
        return convert(x, _like(x, element))

    def fma(self, x: IRValue, y: IRValue, z: IRValue) -> IRValue:
        """Emit x * y + z. On a CPU with no such instruction, it is computed in float64."""
        if self.target.fma:
            return self._math("fma", x, y, z)
        # The product of two float32 values is exact in float64.
        wide = [self.convert(value, F64) for value in (x, y, z)]
        return self.convert(self.b.fadd(self.b.fmul(wide[0], wide[1]), wide[2]), element_of(x))

    def _floor(self, x: IRValue) -> IRValue:
        """Emit floor(x). On baseline x86, which has no such instruction, add and compare instead."""
        if not self.target.x86 or self.target.has("avx2"):
            return self._math("floor", x)
        b, size = self.b, self._math("fabs", x)
        big = _filled(x, 2.0**23 if element_of(x) == F32 else 2.0**52)
        near = self._math("copysign", b.fsub(b.fadd(size, big), big), x)
        below = b.select(b.fcmp_ordered(">", near, x), b.fsub(near, _filled(x, 1)), near)
        return b.select(b.fcmp_ordered("<", size, big), below, x)

    def decode(self, raw: IRValue, dtype: str, integers_as: str = "f64") -> IRValue:
        """Convert a value as loaded from a tensor of this dtype to its compute dtype, or to `integers_as`."""
        b = self.b
        if dtype == "bool":
            return b.icmp_unsigned("!=", raw, _filled(raw, 0))
        before_avx512 = self.target.x86 and self.target.lanes < 16
        if dtype == "int64" and integers_as == "f64" and width_of(raw) and before_avx512:
            return self._decode_int64(raw)
        if "int" in dtype:
            convert = b.uitofp if dtype == "uint8" else b.sitofp
            return convert(raw, _like(raw, TYPES[integers_as]))
        if dtype == "bfloat16":
            wide = b.zext(raw, _like(raw, I32))
            return b.bitcast(b.shl(wide, _filled(wide, 16)), _like(raw, F32))
        if dtype == "float16" and self.target.half:
            return b.fpext(b.bitcast(raw, _like(raw, F16)), _like(raw, F32))
        return self._decode_half(raw) if dtype == "float16" else raw

    def encode(self, x: IRValue, dtype: str) -> IRValue:
        """Convert a computed value to the form that a tensor of this dtype stores, rounding to nearest."""
        b, storage = self.b, _like(x, STORAGE[dtype])
        if dtype == "bool":
            return b.zext(x, storage)
        if "int" in dtype:
            return b.fptoui(x, storage) if dtype == "uint8" else b.fptosi(x, storage)
        if dtype == "bfloat16" and self.target.has("avx512bf16") and width_of(x) >= 16:
            return self._encode_bfloat16_avx512(x)
        if dtype == "bfloat16":
            return self._encode_bfloat16(x)
        if dtype == "float16" and self.target.half:
            return b.bitcast(b.fptrunc(x, _like(x, F16)), storage)
        return self._encode_half(x) if dtype == "float16" else x

    def _round(self, x: IRValue, dtype: str) -> IRValue:
        """Round a float32 to the precision of a 16-bit dtype, and keep it as a float32."""
        if dtype != "bfloat16":
            return self.decode(self.encode(x, dtype), dtype)
        rounded = self._round_bfloat16(x)
        return self.b.bitcast(self.b.and_(rounded, _filled(rounded, -(2**16))), x.type)

    def _round_bfloat16(self, x: IRValue) -> IRValue:
        """Return 32-bit integers whose upper halves are the bfloat16 values nearest to x."""
        b, raw = self.b, self.b.bitcast(x, _like(x, I32))
        odd = b.and_(b.lshr(raw, _filled(raw, 16)), _filled(raw, 1))
        rounded = b.add(b.add(raw, _filled(raw, 0x7FFF)), odd)
        return b.select(b.fcmp_unordered("!=", x, x), _filled(raw, -1), rounded)

    def _encode_bfloat16(self, x: IRValue) -> IRValue:
        rounded = self._round_bfloat16(x)
        return self.b.trunc(self.b.ashr(rounded, _filled(rounded, 16)), _like(x, I16))

    def _encode_bfloat16_avx512(self, x: IRValue) -> IRValue:
        """Convert to bfloat16 with AVX-512's instructions, unless x has a subnormal, which they'd flush."""
        b = self.b
        halves = [b.piece(x, start, 16) for start in range(0, width_of(x), 16)]
        if len(halves) == 1:
            pieces = [b.intrinsic("llvm.x86.avx512bf16.cvtneps2bf16.512", vector(BF16, 16), x)]
        else:
            name, pairs = "llvm.x86.avx512bf16.cvtne2ps2bf16.512", zip(halves[1::2], halves[::2], strict=True)
            pieces = [b.intrinsic(name, vector(BF16, 32), *pair) for pair in pairs]
        encoded = b.variable(b.joined([b.bitcast(piece, _like(piece, I16)) for piece in pieces]))
        name, subnormal = "llvm.x86.avx512.fpclass.ps.512", constant(I32, 0x20)
        found = reduce(b.or_, [b.intrinsic(name, vector(I1, 16), half, subnormal) for half in halves])
        with b.if_then(b.across("or", found), likely=False):
            b.store(self._encode_bfloat16(x), encoded)
        return b.get(encoded)

    def _decode_int64(self, raw: IRValue) -> IRValue:
        """Convert to float64 with one rounding. Before AVX-512, x86 has no vector instruction for that.

        Each 32-bit half is put into the last bits of a power of two, and those powers are subtracted again.
        """
        b, wide = self.b, _like(raw, F64)
        low = b.bitcast(b.or_(b.and_(raw, _filled(raw, 2**32 - 1)), _filled(raw, 0x433 << 52)), wide)
        high = b.bitcast(b.xor(b.lshr(raw, _filled(raw, 32)), _filled(raw, 0x453 << 52 | 2**31)), wide)
        return b.fadd(b.fsub(high, _filled(high, 2.0**84 + 2.0**63 + 2.0**52)), low)

    def whole_number(self, x: IRValue) -> IRValue:
        """Convert a float64 that holds a whole number under 2^51 in size to an integer, by its bits."""
        b, bits = self.b, self.b.bitcast(self.b.fadd(x, _filled(x, 1.5 * 2.0**52)), _like(x, I64))
        return b.sub(bits, _filled(bits, 0x4338 << 48))

    def _decode_half(self, raw: IRValue) -> IRValue:
        """Convert float16 bits to float32 on a CPU with no instruction for it.

        Shifted into a float32's fields, a float16 is 2^112 times too small, subnormal or not.
        """
        b, wide = self.b, self.b.sext(raw, _like(raw, I32))
        fields = b.shl(b.and_(wide, _filled(wide, 0x7FFF)), _filled(wide, 13))
        size = b.bitcast(fields, _like(raw, F32))
        size = b.bitcast(b.fmul(size, _filled(size, 2.0**112)), wide.type)
        special = b.icmp_signed(">=", fields, _filled(wide, 0x7C00 << 13))
        size = b.select(special, b.or_(fields, _filled(wide, 0x7F800000)), size)
        return b.bitcast(b.or_(size, b.and_(wide, _filled(wide, -(2**31)))), _like(raw, F32))

    def _encode_half(self, x: IRValue) -> IRValue:
        """Convert float32 to float16 bits, rounding to nearest even, on a CPU with no instruction for it."""
        b, size = self.b, self._math("fabs", x)
        raw = b.bitcast(size, _like(x, I32))
        odd = b.and_(b.lshr(raw, _filled(raw, 13)), _filled(raw, 1))
        normal = b.lshr(b.add(b.add(raw, _filled(raw, 0xFFF - (112 << 23))), odd), _filled(raw, 13))
        # Beside 0.5, a float32's last place is that of a subnormal float16.
        tiny = b.and_(b.bitcast(b.fadd(size, _filled(x, 0.5)), raw.type), _filled(raw, 0x7FF))
        half = b.select(b.fcmp_ordered("<", size, _filled(x, 2.0**-14)), tiny, normal)
        half = b.select(b.fcmp_ordered(">=", size, _filled(x, 65520)), _filled(raw, 0x7C00), half)
        half = b.select(b.fcmp_unordered("!=", x, x), _filled(raw, 0x7E00), half)
        sign = b.and_(b.lshr(b.bitcast(x, raw.type), _filled(raw, 16)), _filled(raw, 0x8000))
        return b.trunc(b.or_(half, sign), _like(x, I16))

    def combine(self, op: str, total: IRValue, x: IRValue) -> IRValue:
        """Combine two partial results of a reduction, lane by lane."""
        b = self.b
        if op in ("sum", "squares"):
            return b.fadd(total, x)
        wins = b.fcmp_ordered(">", x, total)
        return b.select(b.or_(wins, b.fcmp_unordered("!=", x, x)) if op == "max" else wins, x, total)

    def partial(self, op: str, x: IRValue, element: IRType, width: int) -> IRValue:
        """Reduce a vector of operands to `width` partial results of type `element`."""
        b = self.b
        if op == "squares":
            first, *rest = (b.piece(x, start, width) for start in range(0, width_of(x), width))
            return reduce(lambda total, y: self.fma(y, y, total), rest, b.fmul(first, first))
        x = self._halve(op, x, width)
        return x if element_of(x) == element else self.convert(x, element)

    def running_sums(self, x: IRValue, carry: IRValue) -> tuple[IRValue, IRValue]:
        """Return the cumulative sums of a vector's lanes, starting from the scalar `carry`, and the last."""
        b, width, pieces = self.b, min(width_of(x), max(self.target.lanes // 2, 2)), []
        for start in range(0, width_of(x), width):
            piece, distance = b.piece(x, start, width), 1
            while distance < width:
                earlier = indices(range(width - distance, 2 * width - distance))
                piece = b.fadd(piece, b.shuffle_vector(_filled(piece, 0), piece, earlier))
                distance *= 2
            pieces.append(b.fadd(piece, b.splat(carry, width)))
            carry = b.fadd(b.extract_element(piece, constant(I32, width - 1)), carry)
        return b.joined(pieces), carry

    def finish(self, op: str, partials: IRValue) -> IRValue:
        """Reduce a vector of partial results to one scalar."""
        return self.b.extract_element(self._halve(op, partials, 1), constant(I32, 0))

    def _halve(self, op: str, x: IRValue, width: int) -> IRValue:
        """Combine a vector's two halves again and again, until `width` lanes are left."""
        while (count := width_of(x) // 2) >= width:
            x = self.combine(op, self.b.piece(x, 0, count), self.b.piece(x, count, count))
        return x
