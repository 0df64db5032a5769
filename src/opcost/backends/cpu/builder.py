"""This module adds loops, variables, records and vector types to llvmlite's IR builder.

A record is a NamedTuple of 64-bit integers, or words. A planner fills a record with ints and appends it to a
kernel's table. The emitter reads the same type back with `read_record`, and finds an `Int` in each field.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, TypeVar

from llvmlite import ir

from opcost.backends.cpu.integers import Int, IntLike, IntVariable, word
from opcost.backends.cpu.symbols import import_slot

IRValue = Any  # llvmlite has no type annotations.
IRType = Any
RecordT = TypeVar("RecordT", bound=NamedTuple)


class _BFloat16Type(ir.Type):  # type: ignore[misc]
    """This class adds LLVM's `bfloat` type, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat16Type)

    def __hash__(self) -> int:
        return hash(_BFloat16Type)


BF16 = _BFloat16Type()
I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
POINTER, VOID = ir.PointerType(), ir.VoidType()
TYPES = {"f32": F32, "f64": F64, "i32": I32, "i64": I64, "bool": I1}
SCALAR = 0
"""`SCALAR` is the width of a value that isn't a vector."""


def vector(element: IRType, width: int) -> IRType:
    """Return the vector type of this width, or the element type itself if the width is `SCALAR`."""
    return ir.VectorType(element, width) if width else element


def width_of(value: IRValue) -> int:
    """Return a value's number of lanes, or `SCALAR` if it isn't a vector."""
    return int(getattr(value.type, "count", SCALAR))


def element_of(value: IRValue) -> IRType:
    """Return the type of a vector's elements, or a scalar's own type."""
    return getattr(value.type, "element", value.type)


def bits(element: IRType) -> int:
    """Return the size of an integer or float type in bits."""
    return int(element.intrinsic_name[1:])


def mangled(ir_type: IRType) -> str:
    """Spell a type as the names of LLVM's intrinsics do, such as "v8f32"."""
    if isinstance(ir_type, ir.VectorType):
        return f"v{ir_type.count}{mangled(ir_type.element)}"
    return "p0" if isinstance(ir_type, ir.PointerType) else str(ir_type.intrinsic_name)


class _Splat(ir.Value):  # type: ignore[misc]
    """A splat is a vector of one constant. llvmlite's own spells out every lane, which slows compiling."""

    def __init__(self, one: IRValue, width: int) -> None:
        self.type, self._text = vector(one.type, width), f"splat ({one})"

    def get_reference(self) -> str:
        return self._text


def constant(element: IRType, value: float, width: int = SCALAR) -> IRValue:
    """Return a scalar constant, or a vector with that constant in each of `width` lanes."""
    return _constant(element.intrinsic_name, repr(value), width)


@cache
def _constant(element: str, value: str, width: int) -> IRValue:
    """Build a constant once. The value comes as its repr, so that -0.0 and 0.0 are different keys."""
    ir_type = {t.intrinsic_name: t for t in (I1, I8, I16, I32, I64, F32, F64)}[element]
    one = ir.Constant(ir_type, float(value) if element[0] == "f" else int(value))
    return _Splat(one, width) if width else one


def indices(numbers: Sequence[int], element: IRType = I32) -> IRValue:
    """Return a constant vector of these integers, such as a shuffle takes."""
    return ir.Constant(vector(element, len(numbers)), list(numbers))


def size_of(kind: type[NamedTuple]) -> int:
    """Return the size in bytes of a record of this type."""
    return 8 * len(kind._fields)


def address_of(function: Any) -> int:
    """Return the address of a ctypes function."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class FunctionBuilder(ir.IRBuilder):  # type: ignore[misc]
    """A function builder adds one function to a module, and emits that function's body."""

    def __init__(self, module: ir.Module, name: str, result: IRType, arguments: Sequence[str]) -> None:
        function = ir.Function(module, ir.FunctionType(result, [I64] * len(arguments)), name)
        function.attributes.add("nounwind")
        for argument, label in zip(function.args, arguments, strict=True):
            argument.name = label
        self.words = [Int(self, argument) for argument in function.args]
        """The function's arguments, which are all words."""
        self._variables = ir.IRBuilder(function.append_basic_block("variables"))
        super().__init__(function.append_basic_block("start"))
        self._variables.position_before(self._variables.branch(self.block))

    def array(self, element: IRType, count: int) -> IRValue:
        """Allocate an array on the stack for the whole call, aligned to a cache line."""
        allocation = self._variables.alloca(ir.ArrayType(element, count))
        allocation.align, allocation.type = 64, POINTER
        return allocation

    def variable(self, initial: IRValue) -> IRValue:
        """Allocate a mutable variable with an initial value. Read it with `get`, and set it with `store`."""
        allocation = self._variables.alloca(initial.type)
        allocation.type = POINTER
        self.store(initial, allocation)
        return allocation

    def get(self, variable: IRValue) -> IRValue:
        return self.load(variable, typ=variable.allocated_type)

    def at(self, pointer: IRValue, index: IRValue | int, element: IRType = I8) -> IRValue:
        """Return the address `index` elements beyond `pointer`. By default the elements are bytes."""
        return self.gep(pointer, [word(index)], source_etype=element)

    def read(self, pointer: IRValue, index: IntLike, element: IRType) -> IRValue:
        """Load `pointer[index]`."""
        return self.load(self.at(pointer, index, element), typ=element)

    def invoke(self, address: IntLike, arguments: Sequence[IntLike]) -> None:
        """Emit a call of the compiled routine at `address`."""
        self.call_address(word(address), VOID, *map(word, arguments))

    def word_at(self, address: Int, index: IntLike = 0) -> Int:
        """Load the word at this index of the array at `address`."""
        return Int(self, self.read(address.pointer, index, I64))

    def read_record(self, kind: type[RecordT], address: Int) -> RecordT:
        """Load the record of type `kind` that lies at `address`."""
        pointer = address.pointer
        words: list[Any] = [Int(self, self.read(pointer, index, I64)) for index in range(size_of(kind) // 8)]
        return kind(*words)

    def write_words(self, address: Int, words: Sequence[IntLike]) -> None:
        """Store the words one after another, from `address` on."""
        pointer = address.pointer
        for index, number in enumerate(words):
            self.store(word(number), self.at(pointer, index, I64))

    def address(self, pointer: IRValue) -> Int:
        """Return an LLVM pointer as a word."""
        return Int(self, self.ptrtoint(pointer, I64))

    def stack(self, size: int) -> Int:
        """Reserve `size` bytes on the stack, and return their address."""
        return self.address(self.array(I8, size))

    def stack_words(self, count: Int) -> Int:
        """Reserve words on the stack, as many as are known only at run time, and return their address."""
        return self.address(self.alloca(I64, count))

    def choose(self, condition: IRValue, chosen: IntLike, other: IntLike) -> Int:
        """Emit `chosen if condition else other` for integers, with no branch."""
        return Int(self, self.select(condition, word(chosen), word(other)))

    def clear(self, address: Int, size: IntLike) -> None:
        """Set `size` bytes at `address` to zero."""
        self.intrinsic(
            "llvm.memset.p0.i64", VOID, address.pointer, constant(I8, 0), word(size), constant(I1, 0)
        )

    def intrinsic(self, name: str, result: IRType, *args: IRValue) -> IRValue:
        """Call an intrinsic or an external function by name, declaring it on first use."""
        signature = ir.FunctionType(result, [arg.type for arg in args])
        declared = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return self.call(declared, args)

    def imported(self, address: int) -> Int:
        """Return an address in this process. It is stored at loading, so the code suits any process."""
        return Int(self, self.load(import_slot(self.module, address), typ=I64))

    def call_address(self, address: IRValue, result: IRType, *args: IRValue) -> IRValue:
        """Call the native function at an address."""
        signature = ir.FunctionType(result, [arg.type for arg in args])
        return self.call(self.inttoptr(address, signature.as_pointer()), args)

    def call_python(self, name: str, *args: IntLike) -> Int:
        """Call a function of Python's C API by name. Its result means something only if it fills a word."""
        function = self.imported(address_of(getattr(ctypes.pythonapi, name)))
        return Int(self, self.call_address(function, I64, *map(word, args)))

    def splat(self, value: IRValue, width: int) -> IRValue:
        """Broadcast a scalar to a vector of this width."""
        one = self.insert_element(ir.Constant(vector(value.type, 1), ir.Undefined), value, constant(I32, 0))
        return self.shuffle_vector(one, one, ir.Constant(vector(I32, width), None))

    def piece(self, value: IRValue, start: int, count: int) -> IRValue:
        """Extract `count` lanes of a vector, from lane `start` on."""
        if count == width_of(value):
            return value
        return self.shuffle_vector(value, value, indices(range(start, start + count)))

    def reversed(self, value: IRValue) -> IRValue:
        """Reverse the order of a vector's lanes."""
        return self.shuffle_vector(value, value, indices(range(width_of(value))[::-1]))

    def across(self, op: str, flags: IRValue) -> IRValue:
        """Reduce a vector of booleans with "and" or "or". A scalar is returned as it is."""
        if not width_of(flags):
            return flags
        return self.intrinsic(f"llvm.vector.reduce.{op}.{mangled(flags.type)}", I1, flags)

    def joined(self, values: Sequence[IRValue]) -> IRValue:
        """Concatenate vectors of one type. Their number must be a power of two."""
        if len(values) == 1:
            return values[0]
        low, high = self.joined(values[: len(values) // 2]), self.joined(values[len(values) // 2 :])
        return self.shuffle_vector(low, high, indices(range(2 * width_of(low))))

    @contextmanager
    def while_below(self, counter: IntVariable, end: IntLike) -> Iterator[Int]:
        """Emit `while counter < end` around the `with` block, which must advance the counter itself."""
        body, done = self.append_basic_block("loop"), self.append_basic_block("done")
        self.cbranch(counter.get() < end, body, done)
        self.position_at_end(body)
        yield counter.get()
        self.cbranch(counter.get() < end, body, done)
        self.position_at_end(done)

    @contextmanager
    def for_range(self, begin: IntLike, end: IntLike, step: IntLike = 1) -> Iterator[Int]:
        """Emit `for index in range(begin, end, step)` around the `with` block. The step must be positive."""
        counter = IntVariable(self, begin)
        with self.while_below(counter, end) as index:
            yield index
            counter.set(index + step)
