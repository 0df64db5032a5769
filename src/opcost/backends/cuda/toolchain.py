"""Compile a source with Triton, and load it on a device.

Kernels are compiled from an explicit signature, not through `triton.jit`'s call, which would round
float arguments to float32 and compile again for integers that are 1 or a multiple of 16.
"""

from __future__ import annotations

import hashlib
import linecache
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from opcost.backends.cuda.source import NAME, Source
from opcost.backends.cuda.tiling import WARP

OPTIONS = {
    # Compensated steps, and a backward that recomputes its forward, rely on each rounding.
    "enable_fp_fusion": False,
    "enable_reflect_ftz": False,
}
_compiling = threading.Lock()


def define(source: Source) -> Callable[..., None]:
    """The source as a Python function. Triton reads its text back through `linecache`."""
    filename = f"<opcost kernel {hashlib.sha256(source.text.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source.text), None, source.text.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(source.text, filename, "exec"), namespace)
    function: Callable[..., None] = namespace[NAME]
    return function


def build(source: Source, aligned: Sequence[bool], capability: int) -> Any:
    """It needs no GPU. `aligned` marks the pointers that are multiples of 16 bytes."""
    hints = {(position,): [["tt.divisibility", 16]] for position, flag in enumerate(aligned) if flag}
    program = ASTSource(triton.jit(define(source)), dict(source.pointers + source.numbers), attrs=hints)
    options = OPTIONS | {"num_warps": source.warps}
    return triton.compile(program, target=GPUTarget("cuda", capability, WARP), options=options)


@cache
def _built_for(source: Source, aligned: tuple[bool, ...], device: torch.device) -> Any:
    """One for each device, since a kernel belongs to the device on which it is first loaded."""
    major, minor = torch.cuda.get_device_capability(device)
    return build(source, aligned, 10 * major + minor)


def load(source: Source, aligned: tuple[bool, ...], grid: int, device: torch.device) -> Callable[..., None]:
    """A function that launches the kernel on the current stream, while the device is current."""
    with _compiling, torch.cuda.device(device):
        launch: Callable[..., None] = _built_for(source, aligned, device)[grid, 1, 1]
    return launch
