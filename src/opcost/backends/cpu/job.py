"""A job is the list of kernel calls that do one operation, as a record that native code can run.

A kernel is `void kernel(begin, end, context)`, and runs a range of blocks, the units of work that threads
share out. The context holds the address of the kernel's table of sizes and strides, and those of its tensors.
Every table starts with the words of `Head`.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from opcost.backends.cpu.integers import IntLike
from opcost.compiler.layout import ceil_div

LINE = 64  # A cache line has this many bytes.
MOST_SCRATCH_BYTES = 2**24  # A scratch buffer that would grow with the input is kept to about this size.

CONTEXT_TABLE, CONTEXT_STAGE, CONTEXT_WORKSPACE, CONTEXT_FAULT, CONTEXT_RETRY, CONTEXT_TENSORS = range(6)
"""These index a context's words. Each thread has a context of its own.

The workspace is that thread's memory for the call, and starts on a cache line. A kernel stores 1 at
`CONTEXT_RETRY` to have the next call, which `is_retry`, compute its result again.
"""


class Fault(IntEnum):
    """A kernel stores a fault at `CONTEXT_FAULT` to end the job and raise an error."""

    INDEX_OUT_OF_RANGE = 1


class Head(NamedTuple):
    """These words start every table. The kernel runs over all blocks once for each stage."""

    kernel: IntLike
    first_stage: IntLike
    last_stage: IntLike
    blocks: IntLike
    grain: IntLike
    """The grain is the smallest number of blocks that is worth a thread."""
    workspace: IntLike
    """The size in bytes of the workspace that each thread needs."""


class JobHead(NamedTuple):
    """These words start a job's record. Each but the first is the largest that any of its calls has."""

    calls: IntLike
    most_tensors: IntLike
    grains: IntLike
    """The number of threads that a call is worth."""
    workspace: IntLike


class CallHead(NamedTuple):
    """These words start a call in a job's record. A `Place` follows for each tensor."""

    table: IntLike
    tensors: IntLike
    is_retry: IntLike
    repeats: IntLike


class Place(NamedTuple):
    """Where one of a call's tensors lies. Offsets are in bytes."""

    tensor: IntLike
    """The position among the job's operands followed by its scratch buffers."""
    offset: IntLike = 0
    step: IntLike = 0
    """What each repeat of the call adds to the offset."""


class KernelCall(NamedTuple):
    """A kernel call pairs a table, which holds the kernel's address, with the tensors to run it on."""

    table: array[int]
    places: Sequence[Place]
    is_retry: bool = False
    """`is_retry` says that the call runs only if the one before it asks for that."""
    repeats: int = 1


class Job:
    """A job packs kernel calls into a record of 64-bit words, which lies at `address`.

    The record is a `JobHead`, and then a `CallHead` and the tensors of each call.

    The scratch buffers lie in one more operand, of `scratch_bytes` bytes, which starts on a cache line.
    """

    __slots__ = ("_record", "address", "calls", "operands", "scratch_bytes", "scratch_offsets")

    def __init__(self, calls: Sequence[KernelCall], operands: int, scratch: Sequence[int] = ()) -> None:
        """Build the record. `scratch` gives the size in bytes of each buffer, which starts uninitialised."""
        self.calls, self.operands, self.scratch_bytes = calls, operands, 0
        self.scratch_offsets = []
        for size in scratch:
            self.scratch_offsets.append(self.scratch_bytes)
            self.scratch_bytes += whole_lines(size)
        starts = [0] * operands + self.scratch_offsets
        record: list[int] = []
        most_tensors = grains = workspace = 0
        for table, places, is_retry, repeats in calls:
            _, _, _, blocks, grain, size = table[: len(Head._fields)]
            most_tensors = max(most_tensors, len(places))
            grains, workspace = max(grains, ceil_div(blocks, grain)), max(workspace, size)
            record += table.buffer_info()[0], len(places), is_retry, repeats
            for tensor, offset, step in places:
                record += min(tensor, operands), starts[tensor] + offset, step
        record[:0] = JobHead(len(calls), most_tensors, grains, workspace)
        self._record = array("q", record)
        self.address = self._record.buffer_info()[0]


def whole_lines(size: int) -> int:
    """Round a size in bytes up to whole cache lines."""
    return (size + LINE - 1) & -LINE
