"""Run a program on CUDA tensors.

A call allocates and launches, and does nothing else: numbers travel as kernel arguments, and
scratch memory comes from torch's allocator. So nothing waits for the device, and a CUDA graph can
capture it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from opcost.backends import reference
from opcost.backends.cuda.plan import CudaPlan, Problem, StageCall
from opcost.backends.cuda.source import TritonSource, source
from opcost.backends.cuda.tiling import Limits
from opcost.backends.fallback import LoadError, warn_once
from opcost.backends.storages import extents_of, hold
from opcost.compiler.program import Program
from opcost.errors import OpcostError
from opcost.torch_private import cuda_launch

LIMITS = Limits()
LISTED_CAPABILITY = 90
_VECTOR_BYTES = 16


class _LoadedKernel(NamedTuple):
    launch: Callable[..., None]
    tensors: tuple[int, ...]
    """The places of the kernel's tensors among the inputs, the outputs and the scratch buffers."""
    numbers: list[float]


class CudaLaunch:
    """A program's kernels for one set of sizes, strides and numbers."""

    def __init__(
        self,
        program: Program,
        sizes: Sequence[int],
        numbers: Sequence[float],
        strides: Sequence[Sequence[int]],
        device: torch.device,
        limits: Limits = LIMITS,
    ) -> None:
        plan = CudaPlan(Problem(program, sizes, numbers, strides), limits)
        self._device = device
        self._index = -1 if device.index is None else device.index
        self._outputs = [self._allocator(s.shape(sizes), s.strides(sizes), s.dtype) for s in program.outputs]
        self._scratch = [self._allocator((length,), (1,), dtype) for length, dtype in plan.scratch]
        self._calls = plan.calls
        self._extents = extents_of(program, sizes, numbers, strides)
        self._reference = partial(reference.run, program, sizes, numbers)
        self._kernels: dict[tuple[bool, ...], list[_LoadedKernel] | None] = {}
        """The kernels, or None if one can't be loaded, by which tensors are aligned. () stands for all."""

    def __call__(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor] | None = None
    ) -> Sequence[torch.Tensor]:
        previous = cuda_launch.set_device(self._index)
        try:
            if outputs is None:
                outputs = [allocate() for allocate in self._outputs]
            tensors = [*inputs, *outputs]
            for allocate in self._scratch:
                tensors.append(allocate())
            if not self._run(tensors):
                with torch.no_grad():
                    for output, result in zip(outputs, self._reference(inputs), strict=True):
                        output.copy_(result)
            return outputs
        finally:
            if previous != self._index:
                cuda_launch.restore_device(previous)

    def _allocator(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str
    ) -> Callable[[], torch.Tensor]:
        return partial(cuda_launch.empty_cuda, shape, strides, getattr(torch, dtype))

    def _load(self, code: TritonSource, aligned: tuple[bool, ...], grid: int) -> Callable[..., None]:
        from opcost.backends.cuda.toolchain import load

        return load(code, aligned, grid, self._device)

    def _stream(self) -> int:
        return cuda_launch.current_stream(self._index)

    def _run(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Launch every kernel, or launch none and return False if one can't be loaded."""
        # Once the kernels are in the stream, its later work can't reuse their memory too soon.
        held: list[torch.UntypedStorage] = []
        addresses = [hold(tensor, size, held) for tensor, size in zip(tensors, self._extents, strict=False)]
        addresses += map(torch.Tensor.data_ptr, tensors[len(addresses) :])
        # Tensors of one layout may start anywhere, so their alignment is checked on every call.
        all_aligned = math.gcd(_VECTOR_BYTES, *addresses) == _VECTOR_BYTES
        key = () if all_aligned else tuple([not address % _VECTOR_BYTES for address in addresses])
        if key not in self._kernels:
            self._kernels[key] = self._load_all(key or (True,) * len(addresses))
        if (kernels := self._kernels[key]) is None:
            return False
        stream = self._stream()
        for launch, places, numbers in kernels:
            launch(stream, *map(addresses.__getitem__, places), *numbers)
        return True

    def _load_all(self, aligned: tuple[bool, ...]) -> list[_LoadedKernel] | None:
        """Compile and load every kernel for tensors of this alignment. If one fails, warn and return None."""
        kernels = []
        for call in self._calls:
            code = source(call.stage.variant)
            try:
                launch = self._load(code, tuple(aligned[place] for place in call.tensors), call.stage.grid)
            except LoadError as error:
                warn_once(self._device, error)
                return None
            numbers = [call.arguments[name] for name, _ in code.numbers]
            kernels.append(_LoadedKernel(launch, call.tensors, numbers))
        return kernels


def listing(
    program: Program,
    sizes: Sequence[int],
    numbers: Sequence[float],
    strides: Sequence[Sequence[int]],
    ptx: bool,
) -> str:
    """Return the Triton source or the PTX of each kernel that a call launches. Neither needs a GPU."""
    calls = CudaPlan(Problem(program, sizes, numbers, strides), LIMITS).calls
    return "\n\n".join(map(_ptx if ptx else _triton, calls))


def _triton(call: StageCall) -> str:
    code = source(call.stage.variant)
    tensors = ", ".join(f"{name}: {kind}" for name, kind in code.pointers)
    numbers = ", ".join(f"{name} = {call.arguments[name]}" for name, _ in code.numbers)
    return (
        f"# grid: {call.stage.grid}, warps: {code.warps}\n# {tensors}\n# {numbers}\n@triton.jit\n{code.text}"
    )


def _ptx(call: StageCall) -> str:
    try:
        from opcost.backends.cuda.toolchain import build
    except ImportError as error:
        raise OpcostError(f"PTX comes from Triton, which can't be imported ({error})") from error
    code = source(call.stage.variant)
    text: str = build(code, [True] * len(code.pointers), LISTED_CAPABILITY).asm["ptx"]
    # What follows the kernel, and its `.loc` lines, are for debuggers.
    lines = text.partition("\t.file")[0].splitlines()
    return "\n".join(line for line in lines if not line.lstrip().startswith((".loc\t", "$L__tmp")))
