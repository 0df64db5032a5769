"""Build and compile the routines that make up the product kernels."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, reduce
from itertools import accumulate
from typing import Any, NamedTuple

from llvmlite import ir

from opcost.backends.cpu.builder import (
    BF16,
    F32,
    I32,
    SCALAR,
    VOID,
    FunctionBuilder,
    IRType,
    IRValue,
    bits,
    constant,
    element_of,
    mangled,
    size_of,
    vector,
    width_of,
)
from opcost.backends.cpu.integers import Int, IntLike, IntVariable
from opcost.backends.cpu.job import (
    CONTEXT_FAULT,
    CONTEXT_TABLE,
    CONTEXT_TENSORS,
    CONTEXT_WORKSPACE,
    Fault,
    Head,
    whole_lines,
)
from opcost.backends.cpu.memory import Memory
from opcost.backends.cpu.primitives import STORAGE, Primitives
from opcost.backends.cpu.products.machine import Machine, grain
from opcost.backends.cpu.recipes import load_routine

NAME = "routine"
MOST_BUFFERS = 8  # in a thread's workspace


class RoutineBuilder(FunctionBuilder):
    """Builds an LLVM module with one function, whose arguments are the fields of a record type.

    The function returns nothing. `arguments` is the record, with an `Int` in each field.
    """

    def __init__(self, machine: Machine, arguments: Any, paired: bool = False) -> None:
        """If `paired`, each lane of a product's operands holds two bfloat16 terms in place of one float32."""
        super().__init__(ir.Module("opcost"), NAME, VOID, arguments._fields)
        self.machine, self.lanes, self.paired = machine, machine.lanes, paired
        self.primitives, self.memory = Primitives(self, machine.target), Memory(self, machine.target)
        self.arguments = arguments(*self.words)

    def finish(self) -> ir.Module:
        """End the function, and return its module."""
        self.ret_void()
        return self.module

    def strip_mine(self, length: IntLike, widths: Sequence[int]) -> Iterator[tuple[Int, int]]:
        """Cover `range(length)` with one loop for each width, where each loop takes what the last one left.

        The generator yields the index and the width once inside each loop, for the caller to emit its body. A
        width of `SCALAR` steps by one.
        """
        counter = IntVariable(self, 0)
        for width in dict.fromkeys(widths):
            with self.while_below(counter, length - (max(width, 1) - 1)) as index:
                yield index, width
                counter.set(index + max(width, 1))

    def _pointer(self, address: Int | IRValue, offset: IntLike) -> IRValue:
        return self.at(address.pointer if isinstance(address, Int) else address, offset)

    def load_at(
        self, address: Int | IRValue, width: int, element: IRType = F32, offset: IntLike = 0
    ) -> IRValue:
        """Load `width` elements, or one if that is `SCALAR`, from `offset` bytes past an address."""
        return self.load(self._pointer(address, offset), typ=vector(element, width), align=1)

    def load_floats(self, address: Int | IRValue, width: int, dtype: str, offset: IntLike = 0) -> IRValue:
        """Load `width` values of this dtype, and widen them to float32."""
        return self.primitives.decode(self.load_at(address, width, STORAGE[dtype], offset), dtype)

    def store_at(self, value: IRValue, address: Int | IRValue, offset: IntLike = 0) -> None:
        """Store a vector or a scalar at `offset` bytes past an address."""
        self.store(value, self._pointer(address, offset), align=bits(element_of(value)) // 8)

    def broadcast(self, address: Int | IRValue, width: int, offset: IntLike = 0) -> IRValue:
        """Load one float32 value, and repeat it in `width` lanes."""
        value = self.load_at(address, SCALAR, F32, offset)
        return self.splat(value, width) if width else value

    def zeros(self, width: int) -> IRValue:
        """Create a variable of `width` float32 lanes that starts at zero."""
        return self.variable(constant(F32, 0, width))

    def multiply_add(self, x: IRValue, y: IRValue, z: IRValue) -> IRValue:
        """Emit `x * y + z`, as one fused instruction where the CPU has it."""
        return self.intrinsic(f"llvm.fmuladd.{mangled(x.type)}", x.type, x, y, z)

    def accumulate(self, variable: IRValue, x: IRValue, y: IRValue) -> None:
        """Emit `variable += x * y`."""
        add = self._add_pairs if self.paired else self.multiply_add
        self.store(add(x, y, self.get(variable)), variable)

    def _add_pairs(self, x: IRValue, y: IRValue, total: IRValue) -> IRValue:
        """Emit a float32 total, plus the products of the two bfloat16 values in each lane of x and y."""
        if not (width := width_of(total)):
            vectors = (self.splat(value, self.lanes) for value in (x, y, total))
            return self.extract_element(self._add_pairs(*vectors), constant(I32, 0))
        sums = []
        for start in range(0, width, self.lanes):
            own, *factors = (self.piece(value, start, self.lanes) for value in (total, x, y))
            pairs = [self.bitcast(factor, vector(BF16, 2 * self.lanes)) for factor in factors]
            sums.append(self.intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", own.type, own, *pairs))
        return self.joined(sums)

    def has_nan(self, vectors: Sequence[IRValue]) -> IRValue:
        """Emit a test of whether any lane of these vectors is NaN. One comparison tests two of them."""
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[0]], strict=False)
        return self.across("or", reduce(self.or_, [self.fcmp_unordered("uno", a, b) for a, b in pairs]))

    def compiler_barrier(self) -> None:
        """Stop LLVM from moving later loads above this point, where they would push sums out of registers."""
        self.asm(ir.FunctionType(VOID, []), "", "~{memory}", [], side_effect=True)

    def prefetch(self, address: Int | IRValue, offset: IntLike = 0, level: int = 2) -> None:
        """Prefetch one line into this level of cache. An invalid address does no harm."""
        hints = [constant(I32, hint) for hint in (0, 4 - level, 1)]
        self.intrinsic("llvm.prefetch.p0", VOID, self._pointer(address, offset), *hints)


class _JobKernelArguments(NamedTuple):
    begin: Int
    end: Int
    context: Int


class JobKernelBuilder(RoutineBuilder):
    """Builds a job's kernel: a routine that each thread calls to run the blocks from `begin` to `end`."""

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine, _JobKernelArguments)
        self.begin, self.end, self.context = self.arguments
        self.table = self.word_at(self.context, CONTEXT_TABLE) + (size_of(Head) + 8 * MOST_BUFFERS)
        """The address at which the planner's records start, just after `table_head`'s words."""
        self.tensors = self.context + 8 * CONTEXT_TENSORS

    def tensor(self, index: IntLike) -> Int:
        """Load the address of the kernel's tensor with this index."""
        return self.word_at(self.tensors, index)

    def fail_if(self, condition: IRValue, fault: Fault) -> None:
        """Emit a check that reports the fault and leaves the kernel if the condition holds."""
        with self.if_then(condition, likely=False):
            self.write_words(self.context + 8 * CONTEXT_FAULT, [fault])
            self.ret_void()

    def workspace(self, count: int) -> list[Int]:
        """Return the addresses of this thread's buffers, whose sizes the planner gave to `table_head`."""
        start, offsets = self.word_at(self.context, CONTEXT_WORKSPACE), self.table - 8 * MOST_BUFFERS
        return [start + self.word_at(offsets, index) for index in range(count)]


@cache
def compile_routine(emit: Callable[..., ir.Module], machine: Machine, *variant: Hashable) -> int:
    """Compile the routine that `emit(machine, *variant)` builds, once, and return its address."""
    return load_routine(emit, (machine, *variant), NAME)


def table_head(
    kernel: int, blocks: int, cycles: float, buffers: Sequence[int] = (), stages: int = 1
) -> list[int]:
    """Return the start of a kernel's table: its `Head`, and where its buffers lie in a workspace.

    Each block takes about `cycles`. `buffers` gives the size in bytes of each buffer that a thread needs.
    """
    *offsets, size = accumulate(map(whole_lines, buffers), initial=0)
    padding = [0] * (MOST_BUFFERS - len(offsets))
    return [*Head(kernel, 0, stages - 1, blocks, grain(cycles), size), *offsets, *padding]


def float_bits(number: float) -> int:
    """Return a float64's bits as an integer, so that a table can hold it."""
    return int(struct.unpack("q", struct.pack("d", number))[0])
