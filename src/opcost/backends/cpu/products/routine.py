"""Build native routines whose arguments, addresses included, are all 64-bit integers.

A record is a NamedTuple of such words. A planner fills one with ints and lays it in a table; an emitter reads
the same type back, and finds an `Int` in each field.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, TypeVar

from llvmlite import ir

from opcost.backends.cpu import target
from opcost.backends.cpu.builder import (
    F32,
    I1,
    I8,
    I32,
    I64,
    SCALAR,
    VOID,
    Builder,
    Type,
    Value,
    bits,
    constant,
    element_of,
    indices,
    mangled,
    vector,
    word,
)
from opcost.backends.cpu.job import CONTEXT_FAULT, CONTEXT_TABLE, CONTEXT_TENSORS, LINE, Fault, Head
from opcost.backends.cpu.memory import Memory, Span
from opcost.backends.cpu.primitives import STORAGE, Primitives
from opcost.backends.cpu.products.integers import Int, IntLike, IntVariable, llvm_value
from opcost.backends.cpu.products.machine import Machine, grain

NAME = "routine"
RecordT = TypeVar("RecordT", bound=tuple[Any, ...])


class RoutineBuilder(Builder):
    """Builds a module of one function, which takes the fields of a record and returns nothing."""

    def __init__(self, machine: Machine, arguments: Any) -> None:
        super().__init__(ir.Module("opcost"), NAME, VOID, dict.fromkeys(arguments._fields, I64))
        self.machine, self.lanes = machine, machine.lanes
        self.primitives, self.memory = Primitives(self, machine.target), Memory(self, machine.target)
        self.arguments = arguments(*(Int(self, argument) for argument in self.function.args))

    def finish(self) -> ir.Module:
        self.ret_void()
        return self.module

    def invoke(self, address: IntLike, arguments: Sequence[IntLike]) -> None:
        self.call_address(llvm_value(address), VOID, *map(llvm_value, arguments))

    def word_at(self, address: Int, index: IntLike = 0) -> Int:
        return Int(self, self.read(address.pointer, llvm_value(index)))

    def read_record(self, kind: type[RecordT], address: Int) -> RecordT:
        pointer = address.pointer
        words: list[Any] = [Int(self, self.read(pointer, index)) for index in range(size_of(kind) // 8)]
        return kind(*words)

    def write_words(self, address: Int, words: Sequence[IntLike]) -> None:
        pointer = address.pointer
        for index, number in enumerate(words):
            self.store(llvm_value(number), self.at(pointer, index, I64))

    def stack(self, size: int) -> Int:
        """The address of so many bytes on the stack."""
        return Int(self, self.ptrtoint(self.array(I8, size), I64))

    def choose(self, condition: Value, chosen: IntLike, other: IntLike) -> Int:
        return Int(self, self.select(condition, llvm_value(chosen), llvm_value(other)))

    @contextmanager
    def while_below(self, counter: IntVariable, end: IntLike) -> Iterator[Int]:
        """while counter < end. The body moves the counter."""
        with self.advance(counter.slot, llvm_value(end)) as index:
            yield Int(self, index)

    @contextmanager
    def for_range(self, begin: IntLike, end: IntLike, step: IntLike = 1) -> Iterator[Int]:
        """for index in range(begin, end, step), for a step above 0."""
        counter = IntVariable(self, begin)
        with self.while_below(counter, end) as index:
            yield index
            counter.set(index + step)

    def strip_mine(self, length: IntLike, widths: Sequence[int]) -> Iterator[tuple[Int, int]]:
        """Cover a length with a loop for each width in turn. Yields inside each: the index and the width."""
        counter = IntVariable(self, 0)
        for width in dict.fromkeys(widths):
            with self.while_below(counter, length - (max(width, 1) - 1)) as index:
                yield index, width
                counter.set(index + max(width, 1))

    def span(self, start: Int, end: IntLike) -> Span:
        """One vector's lanes from `start`, without those from `end` on."""
        left = (end - start).at_most(self.lanes)
        limit = self.splat(self.trunc(left.value, I32), self.lanes)
        mask = self.icmp_signed("<", indices(range(self.lanes)), limit)
        return Span(start.value, self.lanes, mask, left.equals(self.lanes))

    def for_spans(self, length: Int, vectors: int, body: Callable[[Span], None]) -> None:
        """Cover a length with steps of this many whole vectors, if any, and then masked steps of one."""
        wide = vectors * self.lanes
        bulk = length & -wide
        if wide:
            with self.for_range(0, bulk, wide) as start:
                body(Span(start.value, wide))
        with self.for_range(bulk, length, self.lanes) as start:
            body(self.span(start, length))

    def _pointer(self, address: Int | Value, offset: IntLike) -> Value:
        return self.at(address.pointer if isinstance(address, Int) else address, llvm_value(offset))

    def load_at(self, address: Int | Value, width: int, element: Type = F32, offset: IntLike = 0) -> Value:
        """Load a vector, or a scalar, from `offset` bytes beyond an address or a pointer."""
        return self.load(self._pointer(address, offset), typ=vector(element, width), align=1)

    def load_floats(self, address: Int | Value, width: int, dtype: str, offset: IntLike = 0) -> Value:
        """Load values, and widen them to float32."""
        return self.primitives.decode(self.load_at(address, width, STORAGE[dtype], offset), dtype)

    def store_at(self, value: Value, address: Int | Value, offset: IntLike = 0) -> None:
        self.store(value, self._pointer(address, offset), align=bits(element_of(value)) // 8)

    def broadcast(self, address: Int | Value, width: int, offset: IntLike = 0) -> Value:
        value = self.load_at(address, SCALAR, F32, offset)
        return self.splat(value, width) if width else value

    def zeros(self, width: int) -> Value:
        """A variable that starts as float32 zeros."""
        return self.variable(constant(F32, 0, width))

    def multiply_add(self, x: Value, y: Value, z: Value) -> Value:
        return self.intrinsic(f"llvm.fmuladd.{mangled(x.type)}", x.type, x, y, z)

    def accumulate(self, variable: Value, x: Value, y: Value) -> None:
        self.store(self.multiply_add(x, y, self.get(variable)), variable)

    def compiler_barrier(self) -> None:
        """Stop LLVM from moving loads above this point, where their values would crowd out the sums."""
        self.asm(ir.FunctionType(VOID, []), "", "~{memory}", [], side_effect=True)

    def clear(self, address: Int, size: IntLike) -> None:
        self.intrinsic(
            "llvm.memset.p0.i64", VOID, address.pointer, constant(I8, 0), llvm_value(size), constant(I1, 0)
        )

    def prefetch(self, address: Int | Value, offset: IntLike = 0, level: int = 2) -> None:
        """Ask for a line in this level of cache. The hint can't fault."""
        hints = [constant(I32, hint) for hint in (0, 4 - level, 1)]
        self.intrinsic("llvm.prefetch.p0", VOID, self._pointer(address, offset), *hints)


class _JobKernelArguments(NamedTuple):
    begin: Int
    end: Int
    context: Int


class JobKernelBuilder(RoutineBuilder):
    """A routine that a job calls on a range of blocks."""

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine, _JobKernelArguments)
        self.begin, self.end, self.context = self.arguments
        self.table = self.word_at(self.context, CONTEXT_TABLE) + 8 * len(Head)
        """The address of the words after the table's head."""
        self.tensors = self.context + 8 * CONTEXT_TENSORS

    def tensor(self, index: IntLike) -> Int:
        return self.word_at(self.tensors, index)

    def fail_if(self, condition: Value, fault: Fault) -> None:
        with self.if_then(condition, likely=False):
            self.write_words(self.context + 8 * CONTEXT_FAULT, [fault])
            self.ret_void()

    @contextmanager
    def workspace(self, *sizes: IntLike) -> Iterator[list[Int]]:
        """Blocks of these sizes in bytes, each on a cache line, that only this thread uses."""
        offsets = [Int(self, word(0))]
        for size in sizes:
            offsets.append((offsets[-1] + size + (LINE - 1)) & -LINE)
        memory = Int(self, self.call_python("PyMem_RawMalloc", I64, (offsets.pop() + LINE).value))
        self.fail_if(memory.equals(0), Fault.NO_MEMORY)
        start = (memory + (LINE - 1)) & -LINE
        yield [start + offset for offset in offsets]
        self.call_python("PyMem_RawFree", VOID, memory.value)


@cache
def compile_routine(emit: Callable[..., ir.Module], machine: Machine, *variant: Any) -> int:
    """The address of the routine that `emit(machine, *variant)` builds."""
    return target.load(emit(machine, *variant), NAME)


def table_head(kernel: int, blocks: int, cycles: float) -> list[int]:
    """The first words of the table of a kernel with one stage, whose blocks each take about `cycles`."""
    return [kernel, 0, 0, blocks, grain(cycles)]


def size_of(kind: Any) -> int:
    """The bytes in a record of this type."""
    return 8 * len(kind._fields)


def float_bits(number: float) -> int:
    """A float64 as a word."""
    return int(struct.unpack("q", struct.pack("d", number))[0])
