"""Code generators. Each one loads when a tensor on its device first needs it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from opcost.backends.fallback import LoadError, warn_once
from opcost.compiler.program import Program


class Launch(Protocol):
    """A program, compiled and planned for one set of sizes, strides and numbers."""

    def __call__(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor] | None = None
    ) -> Sequence[torch.Tensor]:
        """Run the program. Outputs that are given must be laid out as the program's slots say."""


Prepare = Callable[
    [Program, Sequence[int], Sequence[float], Sequence[Sequence[int]], torch.device], Launch | None
]
"""Makes a launch from a program, its axes' sizes, its numbers, its inputs' strides and their device.

It returns None if the program's code can't be loaded.
"""
_CPU = torch.device("cpu")


def _prepare_on_cpu(*arguments: Any) -> Launch | None:
    from opcost.backends.cpu.launch import CpuLaunch

    try:
        return CpuLaunch(*arguments)
    except LoadError as error:
        warn_once(_CPU, error)
        return None


def _for_cpu(device: torch.device) -> Prepare | None:
    from opcost.backends.cpu.support import obstacle

    if reason := obstacle():
        warn_once(device, reason)
    return None if reason else _prepare_on_cpu


def _for_cuda(device: torch.device) -> Prepare | None:
    from opcost.backends.cuda.launch import CudaLaunch
    from opcost.backends.cuda.support import obstacle

    if reason := obstacle(device):
        warn_once(device, reason)
    return None if reason else CudaLaunch


BACKENDS: dict[str, Callable[[torch.device], Prepare | None]] = {"cpu": _for_cpu, "cuda": _for_cuda}
"""For each type of device, the function that finds its back end."""


def backend_for(device: torch.device) -> Prepare | None:
    """A device's back end, or None if it has none that works. Callers then give torch's result."""
    find = BACKENDS.get(device.type)
    return find(device) if find else None
