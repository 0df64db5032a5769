"""Wrappers that let an emitter compute with run-time integers and addresses by Python's operators."""

from __future__ import annotations

from typing import Any

from opcost.backends.cpu.builder import POINTER, FunctionBuilder, IRValue, word

IntLike = Any
"""A Python int, or an `Int`. A table's record holds ints in a planner, and `Int`s in an emitter."""


class Int:
    """A 64-bit integer in generated code. Its operators emit instructions; comparisons give LLVM values."""

    def __init__(self, builder: FunctionBuilder, value: IRValue) -> None:
        self.b, self.value = builder, value

    def __add__(self, other: IntLike) -> Int:
        return Int(self.b, self.b.add(self.value, llvm_value(other)))

    def __sub__(self, other: IntLike) -> Int:
        return Int(self.b, self.b.sub(self.value, llvm_value(other)))

    def __rsub__(self, other: IntLike) -> Int:
        return Int(self.b, self.b.sub(llvm_value(other), self.value))

    def __mul__(self, other: IntLike) -> Int:
        return Int(self.b, self.b.mul(self.value, llvm_value(other)))

    def __floordiv__(self, other: IntLike) -> Int:
        """Divide as unsigned integers, so neither operand may be negative."""
        return Int(self.b, self.b.udiv(self.value, llvm_value(other)))

    def __mod__(self, other: IntLike) -> Int:
        return Int(self.b, self.b.urem(self.value, llvm_value(other)))

    def __and__(self, other: IntLike) -> Int:
        return Int(self.b, self.b.and_(self.value, llvm_value(other)))

    def __or__(self, other: IntLike) -> Int:
        return Int(self.b, self.b.or_(self.value, llvm_value(other)))

    def __lt__(self, other: IntLike) -> IRValue:
        return self.b.less(self.value, llvm_value(other))

    def __gt__(self, other: IntLike) -> IRValue:
        return self.b.less(llvm_value(other), self.value)

    def __ge__(self, other: IntLike) -> IRValue:
        return self.b.icmp_signed(">=", self.value, llvm_value(other))

    __radd__, __rmul__ = __add__, __mul__

    def equals(self, other: IntLike) -> IRValue:
        return self.b.same(self.value, llvm_value(other))

    def within(self, size: IntLike) -> IRValue:
        """Emit the test `0 <= self < size`."""
        return self.b.icmp_unsigned("<", self.value, llvm_value(size))

    def at_most(self, other: IntLike) -> Int:
        """Emit `min(self, other)`."""
        return Int(self.b, self.b.least(self.value, llvm_value(other)))

    def at_least(self, other: IntLike) -> Int:
        """Emit `max(self, other)`."""
        return Int(self.b, self.b.select(self < other, llvm_value(other), self.value))

    def ceil_div(self, other: IntLike) -> Int:
        return Int(self.b, self.b.udiv((self + other - 1).value, llvm_value(other)))

    @property
    def pointer(self) -> IRValue:
        """This address as an LLVM pointer."""
        return self.b.inttoptr(self.value, POINTER)


def llvm_value(number: IntLike) -> IRValue:
    """Return the LLVM value of an `Int`, or a 64-bit constant for a Python int."""
    return number.value if isinstance(number, Int) else word(int(number))


class IntVariable:
    """A mutable 64-bit integer in generated code, such as a loop counter."""

    def __init__(self, builder: FunctionBuilder, initial: IntLike) -> None:
        self.b, self.slot = builder, builder.variable(llvm_value(initial))

    def get(self) -> Int:
        return Int(self.b, self.b.get(self.slot))

    def set(self, number: IntLike) -> None:
        self.b.store(llvm_value(number), self.slot)

    def add(self, number: IntLike) -> None:
        self.set(self.get() + number)
