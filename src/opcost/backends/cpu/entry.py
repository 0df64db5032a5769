"""The way from Python into kernels: one generated builtin function, as ctypes costs microseconds."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from llvmlite import ir

from opcost.backends.cpu import target
from opcost.backends.cpu.builder import I32, I64, POINTER, VOID, Builder, Value, address_of, word
from opcost.backends.cpu.kernel import CONTEXT_STAGE, CONTEXT_STARVED, CONTEXT_TABLE, CONTEXT_TENSORS
from opcost.backends.cpu.plan import Word
from opcost.errors import OpcostError

_METH_FASTCALL = 0x80
_DATA_PTR = "data_ptr"
_NO_MEMORY = ctypes.create_string_buffer(b"a kernel was given a tensor that has no memory")
_LIBRARIES = ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll")


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def _parallel_for() -> int:
    """torch's own `parallel_for`, from its stable C interface."""
    folder = Path(torch.__file__).parent / "lib"
    for name in [*(str(folder / name) for name in _LIBRARIES if (folder / name).exists()), *_LIBRARIES]:
        try:
            return address_of(ctypes.CDLL(name).torch_parallel_for)
        except (OSError, AttributeError):
            continue
    raise OpcostError(
        f"torch {torch.__version__} doesn't export its thread pool: kernels need torch 2.10 or newer"
    )


def _module() -> ir.Module:
    module = ir.Module("opcost")
    b = Builder(module, "run", I64, {"self": I64, "args": POINTER, "count": I64})
    _, args, count = b.function.args
    python = b.call_python
    table = python("PyLong_AsVoidPtr", POINTER, b.read(args, 0))
    context = b.alloca(I64, b.add(count, word(CONTEXT_TENSORS)))
    context.type = POINTER
    b.store(table, b.at(context, CONTEXT_TABLE, I64))
    b.store(word(0), b.at(context, CONTEXT_STARVED, I64))
    with b.loop(1, count) as index:
        number = python("PyObject_VectorcallMethod", I64, id(_DATA_PTR), b.at(args, index, I64), 1, 0)
        with b.if_then(b.same(number, 0), likely=False):
            b.ret(word(0))
        address = python("PyLong_AsVoidPtr", I64, number)
        python("Py_DecRef", VOID, number)
        with b.if_then(b.same(address, 0), likely=False):
            python("PyErr_SetString", VOID, id(OpcostError), ctypes.addressof(_NO_MEMORY))
            b.ret(word(0))
        b.store(address, b.at(context, b.add(index, word(CONTEXT_TENSORS - 1)), I64))

    head = {name: b.read(table, int(name)) for name in Word}
    kernel, blocks, grain = head[Word.KERNEL], head[Word.BLOCKS], head[Word.GRAIN]

    def stages(run: Callable[[], Value]) -> None:
        with b.loop(head[Word.FIRST_STAGE], b.add(head[Word.LAST_STAGE], word(1))) as stage:
            b.store(stage, b.at(context, CONTEXT_STAGE, I64))
            run()

    with b.if_else(b.less(blocks, grain)) as (brief, long):
        with brief:
            stages(lambda: b.call_address(kernel, VOID, word(0), blocks, context))
        with long:
            state = python("PyEval_SaveThread", POINTER)
            stages(lambda: b.call_address(_parallel_for(), I32, word(0), blocks, grain, kernel, context))
            python("PyEval_RestoreThread", VOID, state)
    with b.if_then(b.less(0, b.read(context, CONTEXT_STARVED)), likely=False):
        b.ret(python("PyErr_NoMemory", I64))
    python("Py_IncRef", VOID, id(None))
    b.ret(word(id(None)))
    return module


_definitions: list[_MethodDef] = []  # a builtin doesn't own its definition


@cache
def entry() -> Callable[..., None]:
    """`run(address of a table, *tensors)`. It releases the GIL for all but the briefest kernels."""
    definition = _MethodDef(b"run", target.load(_module(), "run"), _METH_FASTCALL, None)
    _definitions.append(definition)
    new = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCFunction_NewEx", ctypes.pythonapi))
    run: Callable[..., None] = new(ctypes.addressof(definition), None, None)
    return run
