"""Code generators. Each one loads when a tensor on its device first needs it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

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


def backend_for(device: torch.device) -> Prepare | None:
    if device.type == "cpu":
        from opcost.backends.cpu.launch import CpuLaunch

        return CpuLaunch
    return None
