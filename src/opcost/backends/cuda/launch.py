"""Run a program on CUDA tensors.

A call allocates and launches, and does nothing else: numbers travel as kernel arguments, and
scratch memory comes from torch's allocator. So nothing waits for the device, and a CUDA graph can
capture it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch

from opcost.backends.cuda.plan import Call, Plan, Problem
from opcost.backends.cuda.source import Source, source
from opcost.backends.cuda.tiling import Limits
from opcost.compiler.program import Program
from opcost.errors import OpcostError

LIMITS = Limits()
LISTED_CAPABILITY = 90


class CudaLaunch:
    def __init__(
        self,
        program: Program,
        sizes: Sequence[int],
        numbers: Sequence[float],
        strides: Sequence[Sequence[int]],
        device: torch.device,
        limits: Limits = LIMITS,
    ) -> None:
        plan = Plan(Problem(program, sizes, numbers, strides), limits)
        self._device = device
        self._outputs = [self._allocator(s.shape(sizes), s.strides(sizes), s.dtype) for s in program.outputs]
        self._scratch = [self._allocator((length,), (1,), dtype) for length, dtype in plan.scratch]
        self._kernels = [_Kernel(call, self._load) for call in plan.calls]

    def __call__(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor] | None = None
    ) -> Sequence[torch.Tensor]:
        if outputs is None:
            outputs = [allocate() for allocate in self._outputs]
        self._run([*inputs, *outputs, *[allocate() for allocate in self._scratch]])
        return outputs

    def _allocator(
        self, shape: Sequence[int], strides: Sequence[int], dtype: str
    ) -> Callable[[], torch.Tensor]:
        return partial(torch.empty_strided, shape, strides, dtype=getattr(torch, dtype), device=self._device)

    def _load(self, code: Source, aligned: tuple[bool, ...], grid: int) -> Callable[..., None]:
        from opcost.backends.cuda.toolchain import load

        return load(code, aligned, grid, self._device)

    def _run(self, tensors: Sequence[torch.Tensor]) -> None:
        addresses = [tensor.data_ptr() for tensor in tensors]
        with torch.cuda.device(self._device.index):
            for kernel in self._kernels:
                kernel(addresses)


class _Kernel:
    """Tensors of one layout may start anywhere, so their alignment is looked at on every call."""

    def __init__(
        self, call: Call, load: Callable[[Source, tuple[bool, ...], int], Callable[..., None]]
    ) -> None:
        self._source, self._call, self._load = source(call.stage.variant), call, load
        self._numbers = [call.arguments[name] for name, _ in self._source.numbers]
        self._loaded: dict[tuple[bool, ...], Callable[..., None]] = {}

    def __call__(self, addresses: Sequence[int]) -> None:
        pointers = [addresses[place] for place in self._call.tensors]
        aligned = tuple([not pointer % 16 for pointer in pointers])
        if aligned not in self._loaded:
            self._loaded[aligned] = self._load(self._source, aligned, self._call.stage.grid)
        self._loaded[aligned](*pointers, *self._numbers)


def listing(
    program: Program,
    sizes: Sequence[int],
    numbers: Sequence[float],
    strides: Sequence[Sequence[int]],
    ptx: bool,
) -> str:
    """The Triton source or the PTX of each kernel that a call launches. Neither needs a GPU."""
    calls = Plan(Problem(program, sizes, numbers, strides), LIMITS).calls
    return "\n\n".join(map(_ptx if ptx else _triton, calls))


def _triton(call: Call) -> str:
    code = source(call.stage.variant)
    tensors = ", ".join(f"{name}: {kind}" for name, kind in code.pointers)
    numbers = ", ".join(f"{name} = {call.arguments[name]}" for name, _ in code.numbers)
    return (
        f"# grid: {call.stage.grid}, warps: {code.warps}\n# {tensors}\n# {numbers}\n@triton.jit\n{code.text}"
    )


def _ptx(call: Call) -> str:
    try:
        from opcost.backends.cuda.toolchain import build
    except ImportError as error:
        raise OpcostError(f"PTX comes from Triton, which can't be imported ({error})") from error
    code = source(call.stage.variant)
    text: str = build(code, [True] * len(code.pointers), LISTED_CAPABILITY).asm["ptx"]
    # What follows the kernel, and its `.loc` lines, are for debuggers.
    lines = text.partition("\t.file")[0].splitlines()
    return "\n".join(line for line in lines if not line.lstrip().startswith((".loc\t", "$L__tmp")))
