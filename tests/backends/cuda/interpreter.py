"""Run the CUDA back end's kernels on CPU tensors, through Triton's interpreter.

The interpreter is mended where it differs from a GPU, and made stricter than one: an access outside
a tensor raises, and masked lanes and new buffers hold NaN.
"""

import dataclasses
import inspect
import warnings
from contextlib import ExitStack
from functools import cache, partial
from typing import ClassVar
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from opcost import backends
from opcost.backends.cuda.launch import LIMITS, CudaLaunch
from opcost.backends.cuda.toolchain import define

NUMBERS = {"i32": np.int32, "i64": np.int64, "fp64": np.float64}


class StrictBuilder(InterpreterBuilder):
    def __init__(self, spans):
        super().__init__()
        self.options = dataclasses.replace(self.options, sanitize_overflow=False)
        self.starts, self.ends = np.array(spans, dtype=np.uint64).T

    def check(self, pointers, mask):
        touched = pointers.data[mask.data]
        if touched.size and not ((self.starts <= touched.min()) & (touched.max() < self.ends)).any():
            raise IndexError("a kernel reached outside its tensors")

    def create_masked_load(self, pointers, mask, other, *hints):
        self.check(pointers, mask)
        kind = pointers.get_element_ty()
        storage = np.dtype(interpreter._get_np_dtype(kind))
        junk = np.full(pointers.data.shape, -1, f"i{storage.itemsize}").view(storage)
        return super().create_masked_load(pointers, mask, TensorHandle(junk, kind), *hints)

    def create_masked_store(self, pointers, value, mask, *hints):
        self.check(pointers, mask)
        return super().create_masked_store(pointers, value, mask, *hints)

    def create_fma(self, x, y, z):
        """The interpreter's own rounds the product."""
        return TensorHandle(
            (x.data.astype(np.float64) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar
        )

    def binary_op(self, lhs, rhs, op):
        """Its comparisons keep their operands' type, which spoils them once they are broadcast."""
        result = super().binary_op(lhs, rhs, op)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    def cast_impl(self, source, target):
        """It truncates to bfloat16, and loses subnormals on the way back."""
        if target.scalar == tl.bfloat16:
            return TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
        if source.dtype.scalar == tl.bfloat16:
            source = TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        return super().cast_impl(source, target)


def _argument(value, kind):
    """Typed as the signature says. The interpreter would go by the value."""
    dtype = tl.str_to_ty(kind, None)
    return tl.tensor(TensorHandle(np.array([value], NUMBERS.get(kind, np.uint64)), dtype), dtype)


def _span(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


@cache
def _defined(code):
    """The interpreter takes over the modules that a kernel can see, and `tl.sum` uses `tl.core`."""
    function = define(code)
    function.__globals__["core"] = tl.core
    return function


class InterpretedLaunch(CudaLaunch):
    limits = LIMITS
    variants: ClassVar[list] = []
    """Those that have run."""

    def __init__(self, *call):
        super().__init__(*call, self.limits)

    def _allocator(self, shape, strides, dtype):
        allocate = partial(torch.empty_strided, shape, strides, dtype=getattr(torch, dtype))
        return lambda: allocate().fill_(torch.nan if "float" in dtype else 1)

    def _load(self, code, aligned, grid):
        function, kinds = _defined(code), [kind for _, kind in code.pointers + code.numbers]
        run = interpreter.GridExecutor(function, list(inspect.signature(function).parameters), (grid,))
        return lambda stream, *values: run(*(_argument(*pair) for pair in zip(values, kinds, strict=True)))

    def _stream(self):
        return 0

    def _run(self, tensors):
        builder = StrictBuilder([_span(tensor) for tensor in tensors])
        with ExitStack() as patches, np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "All-NaN")
            semantic = interpreter.TritonSemantic(builder)
            for name, value in (("interpreter_builder", builder), ("interpreter_semantic", semantic)):
                patches.enter_context(mock.patch.object(interpreter, name, value, create=True))
            # TRITON_INTERPRET would do this, but only if it is set before Triton is imported.
            for name in ("sum", "cumsum", "max", "zeros"):
                patches.enter_context(mock.patch.object(tl, name, getattr(tl, name).fn))
            self.variants.extend(call.stage.variant for call in self._calls)
            return super()._run(tensors)


def interpret(limits, check, *args):
    """Run a check in a process that is given over to this, since fusion remembers its launches.

    It returns the kinds of kernel that ran.
    """
    torch.set_num_threads(1)
    backends.BACKENDS["cpu"] = lambda device: InterpretedLaunch
    InterpretedLaunch.limits, InterpretedLaunch.variants = limits, []
    check(*args)
    return {kind for variant in InterpretedLaunch.variants for kind in _kinds(variant)}


def _kinds(variant):
    passes, shared = variant.schedule.passes, any(node.op == "partial" for node in variant.schedule.roots)
    yield "shared" if shared else "looped" if variant.tiling.looped else "resident" if passes else "pointwise"
    if variant.serial is not None:
        yield "serial"
