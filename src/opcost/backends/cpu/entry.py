"""The entry points from Python into kernels. They are generated builtins, since ctypes costs microseconds."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from llvmlite import ir

from opcost.backends.cpu import target
from opcost.backends.cpu.buffers import IDLE_WORKSPACE
from opcost.backends.cpu.builder import I1, I32, I64, FunctionBuilder, IRValue, address_of, constant
from opcost.backends.cpu.integers import Int, IntLike, IntVariable, word
from opcost.backends.cpu.job import LINE, Fault, JobHead
from opcost.backends.cpu.team import CLAIM_BYTES, FAULT_OFFSET, Team, each_job, emit_worker
from opcost.backends.fallback import LoadError
from opcost.backends.storages import TOO_SMALL

_METH_FASTCALL = 0x80
_TOO_SMALL = ctypes.create_string_buffer(TOO_SMALL.encode())
_OUT_OF_RANGE = ctypes.create_string_buffer(b"index out of range in self")
_LIBRARIES = ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll")


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def _torch_function(function: str) -> int:
    """Return the address of a function of torch's stable C interface."""
    folder = Path(torch.__file__).parent / "lib"
    for name in [*(str(folder / name) for name in _LIBRARIES if (folder / name).exists()), *_LIBRARIES]:
        try:
            return address_of(getattr(ctypes.CDLL(name), function))
        except (OSError, AttributeError):
            continue
    raise LoadError(
        f"torch {torch.__version__} doesn't export its thread pool: kernels need torch 2.10 or newer"
    )


class _Builtin:
    """Emits a builtin whose arguments are the addresses of some `records`, and then tensors."""

    def __init__(self, module: ir.Module, records: int) -> None:
        self._worker = emit_worker(module)
        self.b = b = FunctionBuilder(module, "run", I64, ("self", "args", "count"))
        _, args, count = b.words
        self.records = [b.call_python("PyLong_AsVoidPtr", b.word_at(args, at)) for at in range(records)]
        self._tensors, self._count = args + 8 * records, count - records
        self._addresses, self._storages = b.stack_words(count), b.stack_words(count)
        self._held = IntVariable(b, 0)

    def read_addresses(self, extent_of: Callable[[Int], Int]) -> None:
        """Read the addresses, as `storages.hold` does. A tensor whose extent is 0 is new, and isn't held."""
        b, position = self.b, IntVariable(self.b, 0)
        with b.while_below(position, self._count) as index:
            tensor, extent = self._tensors + index * 8, extent_of(index)
            position.add(1)
            held = self._storages + self._held.get() * 8
            with b.if_then(extent > 0):
                b.write_words(held, [self._call(torch.Tensor.untyped_storage, tensor)])
                self._held.add(1)
            address = self._number(torch.Tensor.data_ptr, tensor)
            b.write_words(self._addresses + index * 8, [address])
            with b.if_then(extent > 0):
                offset = address - self._number(torch.UntypedStorage.data_ptr, held)
                room = self._number(torch.UntypedStorage.nbytes, held) - extent
                with b.if_then(b.or_(offset < 0, room < offset), likely=False):
                    self._raise_unless_replaced(tensor, held)
                    self._held.add(-1)
                    position.set(index)

    def _raise_unless_replaced(self, tensor: Int, held: Int) -> None:
        """Raise for a storage that is too small, or let go of it if the tensor now has another."""
        b, latest = self.b, self._call(torch.Tensor.untyped_storage, tensor)
        b.call_python("Py_DecRef", latest)
        with b.if_then(latest.equals(b.word_at(held))):
            self._raise(RuntimeError, _TOO_SMALL)
        b.call_python("Py_DecRef", b.word_at(held))

    def _call(self, method: object, argument: Int) -> Int:
        """Call a method on the object that `argument` points to, and leave the builtin if it raises."""
        result = self.b.call_python("PyObject_VectorcallDict", self.b.imported(id(method)), argument, 1, 0)
        with self.b.if_then(result.equals(0), likely=False):
            self._return(0)
        return result

    def _number(self, method: object, argument: Int) -> Int:
        result = self._call(method, argument)
        number = self.b.call_python("PyLong_AsVoidPtr", result)
        self.b.call_python("Py_DecRef", result)
        return number

    def _return(self, result: IntLike) -> None:
        """Let go of the storages, and return an object, or 0 for the error that is set."""
        with self.b.for_range(0, self._held.get()) as index:
            self.b.call_python("Py_DecRef", self.b.word_at(self._storages, index))
        self.b.ret(word(result))

    def _raise(self, kind: type[Exception], message: ctypes.Array[ctypes.c_char]) -> None:
        b = self.b
        b.call_python("PyErr_SetString", b.imported(id(kind)), b.imported(ctypes.addressof(message)))
        self._return(0)

    def run(
        self, steps: IntLike, values: Int, frozen: IntLike, grains: Int, workspace: Int, is_long: IRValue
    ) -> None:
        """Run the jobs of a `Team`, without the GIL if that `is_long`, and then return None or raise.

        `grains` and `workspace` are the largest in any of the jobs' heads.
        """
        b, threads = self.b, self._threads(grains)
        stride = (workspace + (2 * CLAIM_BYTES - 1)) & -CLAIM_BYTES
        block, memory = IntVariable(b, 0), IntVariable(b, 0)
        with b.if_then(b.or_(threads > 1, workspace > 0)):
            block.set(self._take_block(threads * stride + LINE))
            memory.set((b.call_python("PyBytes_AsString", block.get()) + (LINE - 1)) & -LINE)
        team = b.stack(2 * CLAIM_BYTES)
        b.write_words(team, Team(steps, values, self._addresses, frozen, threads, memory.get(), stride))
        state = IntVariable(b, 0)
        with b.if_then(is_long):
            state.set(b.call_python("PyEval_SaveThread"))
        with b.if_else(threads > 1) as (together, alone):
            with together:
                b.write_words(team + CLAIM_BYTES, [0])
                with b.for_range(0, threads) as thread:
                    b.write_words(memory.get() + thread * stride, [0])
                parallel_for = b.imported(_torch_function("torch_parallel_for"))
                b.invoke(parallel_for, [0, threads, 1, b.address(self._worker), team])
            with alone:
                b.call(self._worker, [word(0), word(1), team])
        with b.if_then(is_long):
            b.call_python("PyEval_RestoreThread", state.get())
        with b.if_then(block.get() > 0):
            b.call_python("PyList_SetItem", b.imported(id(IDLE_WORKSPACE)), 0, block.get())
        with b.if_then(b.word_at(team + FAULT_OFFSET).equals(Fault.INDEX_OUT_OF_RANGE), likely=False):
            self._raise(IndexError, _OUT_OF_RANGE)
        b.call_python("Py_IncRef", b.imported(id(None)))
        self._return(b.imported(id(None)))

    def _threads(self, grains: Int) -> Int:
        """Return how many of torch's threads to use for work of this many grains."""
        b, count = self.b, self.b.stack(8)
        b.write_words(count, [1])
        with b.if_then(grains > 1):
            b.invoke(b.imported(_torch_function("torch_get_num_threads")), [count])
        return Int(b, b.zext(b.read(count.pointer, 0, I32), I64)).at_most(grains).at_least(1)

    def _take_block(self, size: Int) -> Int:
        """Return a `bytes` of at least this size to work in, which is the idle one if that will do."""
        b, idle = self.b, self.b.imported(id(IDLE_WORKSPACE))
        block = IntVariable(b, b.call_python("PySequence_GetItem", idle, 0))
        b.call_python("PyList_SetItem", idle, 0, b.call_python("PyBytes_FromStringAndSize", 0, 0))
        with b.if_then(b.call_python("PyBytes_Size", block.get()) < size, likely=False):
            b.call_python("Py_DecRef", block.get())
            block.set(b.call_python("PyBytes_FromStringAndSize", 0, size))
            with b.if_then(block.get().equals(0)):
                self._return(0)
        return block.get()


def _emit_run_job(module: ir.Module) -> None:
    """Emit the builtin that `job_runner` returns, which runs one job."""
    builtin = _Builtin(module, records=2)
    b, (record, extents) = builtin.b, builtin.records
    builtin.read_addresses(lambda index: b.word_at(extents, index))
    job = b.read_record(JobHead, record)
    builtin.run(0, record, 0, job.grains, job.workspace, job.grains > 1)


def _emit_run_jobs(module: ir.Module) -> None:
    """Emit the builtin that `sequence_runner` returns, which runs many jobs in a row."""
    builtin = _Builtin(module, records=3)
    b, (steps, values, frozen) = builtin.b, builtin.records
    builtin.read_addresses(lambda index: b.word_at(values, b.word_at(steps, b.word_at(steps) + index)))
    grains, workspace = IntVariable(b, 0), IntVariable(b, 0)
    with each_job(b, steps, values) as (_, record):
        job = b.read_record(JobHead, record)
        grains.set(grains.get().at_least(job.grains))
        workspace.set(workspace.get().at_least(job.workspace))
    builtin.run(steps, values, frozen, grains.get(), workspace.get(), constant(I1, 1))


_definitions: list[_MethodDef] = []  # a builtin doesn't own its definition


def _load(emit: Callable[[ir.Module], None]) -> Callable[..., None]:
    emit(module := ir.Module("opcost"))
    definition = _MethodDef(b"run", target.load(module, "run"), _METH_FASTCALL, None)
    _definitions.append(definition)
    new = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCFunction_NewEx", ctypes.pythonapi))
    run: Callable[..., None] = new(ctypes.addressof(definition), None, None)
    return run


@cache
def job_runner() -> Callable[..., None]:
    """`run(job.address, address of extents, *operands, scratch)`, which releases the GIL for a long job.

    The extents give the bytes that the job uses of each tensor, or 0 for one that was allocated for the call.
    A job with no scratch blocks needs no tensor for them.
    """
    return _load(_emit_run_job)


@cache
def sequence_runner() -> Callable[..., None]:
    """`run(address of steps, address of values, end of frozen addresses, *tensors)`, which runs many jobs.

    The steps hold what no size changes, and refer by index to the values for the rest. They start with their
    length in words and the most operands in one step. A step is the index of its job's address, its number of
    operands, and for each operand a tensor and the indices of two offsets in bytes, which are added. After
    that length comes the index of each tensor's extent, as `job_runner` takes it.

    A negative tensor counts back from the end of the frozen addresses, whose memory the caller holds and has
    checked. The jobs run without the GIL.
    """
    return _load(_emit_run_jobs)
