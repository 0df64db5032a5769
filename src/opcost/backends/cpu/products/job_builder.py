"""Collect the kernel calls and the scratch buffers that make one job."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

from opcost.backends.cpu.job import Job, KernelCall
from opcost.backends.cpu.products.machine import Machine
from opcost.backends.cpu.products.operands import HeightWidth, StridedOperand
from opcost.backends.cpu.products.repack import repack_table


class JobBuilder:
    """Collects the calls and the scratch blocks of a job."""

    def __init__(self, machine: Machine, operands: int) -> None:
        self.machine, self.operands = machine, operands
        self.calls: list[KernelCall] = []
        self.scratch: list[int] = []

    def call(self, table: Sequence[int], tensors: Sequence[int]) -> None:
        self.calls.append(KernelCall(array("q", table), tensors))

    def reserve(self, size: int) -> int:
        """The place of a new scratch block."""
        self.scratch.append(size)
        return self.operands + len(self.scratch) - 1

    def repack(
        self, index: int, source: StridedOperand, sizes: Sequence[int], padding: HeightWidth = (0, 0)
    ) -> tuple[int, StridedOperand]:
        """Copy four dimensions, with zeros around the middle two. Gives the copy's place and layout."""
        images, channels = sizes[0], sizes[3]
        height, width = sizes[1] + 2 * padding[0], sizes[2] + 2 * padding[1]
        copy = self.reserve(4 * images * height * width * channels)
        self.call(repack_table(self.machine, source, sizes, padding), (index, copy))
        return copy, StridedOperand("float32", (height * width * channels, width * channels, channels, 1))

    def job(self) -> Job:
        return Job(self.calls, self.operands, self.scratch)
