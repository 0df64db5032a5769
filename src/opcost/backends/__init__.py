"""Code generators. Each one loads when a tensor on its device first needs it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from opcost.compiler.program import Program


class Launch(Protocol):
    """A program, compiled and planned for one set of sizes, strides and numbers."""

    def __call__(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor] | None = None
    ) -> Sequence[torch.Tensor]:
        """Run it. Outputs that are given must be laid out as the program's slots say."""


Prepare = Callable[[Program, Sequence[int], Sequence[float], Sequence[Sequence[int]], torch.device], Launch]
"""From a program, its axes' sizes, its numbers, its inputs' strides and their device."""


def _on_cpu(*call: Any) -> Launch:
    """A CPU number beside CUDA tensors asks for a back end too, and shouldn't load LLVM for that."""
    from opcost.backends.cpu.launch import CpuLaunch

    return CpuLaunch(*call)


def _for_cuda(device: torch.device) -> Prepare | None:
    from opcost.backends.cuda.launch import CudaLaunch
    from opcost.backends.cuda.support import usable

    return CudaLaunch if usable(device) else None


BACKENDS: dict[str, Callable[[torch.device], Prepare | None]] = {"cpu": lambda _: _on_cpu, "cuda": _for_cuda}
"""By type of device."""


def backend_for(device: torch.device) -> Prepare | None:
    """Where there is none, callers give torch's result."""
    find = BACKENDS.get(device.type)
    return find(device) if find else None
