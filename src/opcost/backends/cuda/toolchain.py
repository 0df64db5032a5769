"""Compile a source with Triton, and load it on a device.

Kernels are compiled from an explicit signature, not through `triton.jit`'s call, which would round
float arguments to float32 and compile again for integers that are 1 or a multiple of 16.
"""

from __future__ import annotations

import hashlib
import linecache
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompilationError, CompiledKernel

from opcost.backends.cuda.source import NAME, TritonSource
from opcost.backends.cuda.tiling import WARP
from opcost.backends.fallback import LoadError
from opcost.compiler.locks import fork_safe_lock
from opcost.errors import raises_internal_errors

OPTIONS = {
    # Compensated steps, and a backward that recomputes its forward, rely on each rounding.
    "enable_fp_fusion": False,
    "enable_reflect_ftz": False,
}
_compiling = fork_safe_lock()


def define(source: TritonSource) -> Callable[..., None]:
    """Return the source as a Python function. Triton reads its text back through `linecache`."""
    filename = f"<opcost kernel {hashlib.sha256(source.text.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source.text), None, source.text.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(source.text, filename, "exec"), namespace)
    function: Callable[..., None] = namespace[NAME]
    return function


def build(source: TritonSource, aligned: Sequence[bool], capability: int) -> CompiledKernel:
    """Compile a kernel, which needs no GPU. `aligned` marks the pointers that are multiples of 16 bytes."""
    hints = {(position,): [["tt.divisibility", 16]] for position, flag in enumerate(aligned) if flag}
    program = ASTSource(triton.jit(define(source)), dict(source.pointers + source.numbers), attrs=hints)
    options = OPTIONS | {"num_warps": source.warps}
    return triton.compile(program, target=GPUTarget("cuda", capability, WARP), options=options)


@cache
def _built_for(source: TritonSource, aligned: tuple[bool, ...], device: torch.device) -> CompiledKernel:
    """Compile once for each device, since a kernel belongs to the device on which it is first loaded."""
    major, minor = torch.cuda.get_device_capability(device)
    return build(source, aligned, 10 * major + minor)


def load(
    source: TritonSource, aligned: tuple[bool, ...], grid: int, device: torch.device
) -> Callable[..., None]:
    """Load a kernel, and return `launch(stream, *arguments)`. The device must be current for a launch.

    Raises `LoadError` if Triton can't compile or load the kernel.
    """
    try:
        with _compiling, torch.cuda.device(device):
            kernel = _built_for(source, aligned, device)
            launch_with_hooks = kernel[grid, 1, 1]
    except Exception as error:
        if isinstance(error, CompilationError) and raises_internal_errors():  # The source is at fault.
            raise
        raise LoadError(f"Triton can't build for this GPU ({type(error).__name__}: {error})") from error
    run, function, metadata = kernel.run, kernel.function, kernel.packed_metadata
    runtime = triton.knobs.runtime

    def launch(stream: int, *arguments: float) -> None:
        # Triton's own wrapper builds a record for a profiler's hooks, even when their chains are empty.
        enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook
        if getattr(enter, "calls", enter) or getattr(leave, "calls", leave):
            launch_with_hooks(*arguments, stream=stream)
        else:
            run(grid, 1, 1, stream, function, metadata, None, None, None, *arguments)

    return launch
