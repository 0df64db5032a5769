"""Collect the kernel calls and the scratch buffers that make one job."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

from opcost.backends.cpu.job import Job, KernelCall
from opcost.backends.cpu.products.machine import Machine
from opcost.backends.cpu.products.operands import HeightWidth, StridedOperand
from opcost.backends.cpu.products.repack import repack_table


class JobBuilder:
    """Collects a job's kernel calls and scratch buffers.

    A tensor is named by its index. The job's `operands` come first, and the scratch buffers follow.
    """

    def __init__(self, machine: Machine, operands: int) -> None:
        self.machine, self.operands = machine, operands
        self.calls: list[KernelCall] = []
        self.scratch: list[int] = []

    def call(self, table: Sequence[int], tensors: Sequence[int]) -> None:
        """Append a kernel call, given its table and the indices of its tensors."""
        self.calls.append(KernelCall(array("q", table), tensors))

    def reserve(self, size: int) -> int:
        """Add a scratch buffer of `size` bytes, and return its index."""
        self.scratch.append(size)
        return self.operands + len(self.scratch) - 1

    def repack(
        self, index: int, source: StridedOperand, sizes: Sequence[int], padding: HeightWidth = (0, 0)
    ) -> tuple[int, StridedOperand]:
        """Add a copy of a 4-D operand to contiguous float32 scratch, and return the copy's index and strides.

        `padding` adds zeros at both ends of the middle two dimensions.
        """
        images, channels = sizes[0], sizes[3]
        height, width = sizes[1] + 2 * padding[0], sizes[2] + 2 * padding[1]
        copy = self.reserve(4 * images * height * width * channels)
        self.call(repack_table(self.machine, source, sizes, padding), (index, copy))
        return copy, StridedOperand("float32", (height * width * channels, width * channels, channels, 1))

    def job(self) -> Job:
        return Job(self.calls, self.operands, self.scratch)
