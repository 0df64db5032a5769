"""This module defines the key by which CPU kernels are generated and cached."""

from __future__ import annotations

from dataclasses import dataclass

from opcost.backends.cpu.memory import Access
from opcost.compiler.schedule import Schedule


@dataclass(frozen=True)
class CpuVariant:
    """A variant is a schedule and the few facts about a call's layout on which generated code depends.

    Calls with equal variants share one compiled kernel. Everything else reaches the kernel in its table.
    """

    schedule: Schedule
    accesses: tuple[Access, ...]
    """`accesses` says how each operand's address moves from one vector lane to the next."""
    tiled: bool
    """`tiled` is true if the lanes run across rows (tiles.py), and false if along one (rows.py)."""
    folded: bool
    """`folded` says whether several neighbouring lanes of a tile belong to one row."""
    outer: bool
    """`outer` says whether the kernel walks outer loops: reduced loops other than that of the lanes."""
    prefetched: tuple[int, ...]
    """`prefetched` lists the contiguous operands that span the whole iteration space.

    Only these are worth prefetching or, if they are outputs, writing with non-temporal stores.
    """
    float32_totals: tuple[int, ...]
    """`float32_totals` lists the totals whose partial sums are float32, and not float64."""
    segmented: tuple[int, ...] = ()
    """`segmented` lists the position operands at whose pieces' ends an elementwise kernel cuts its lanes.

    Within a segment, such an operand's mask is the same in every lane, so its access is "broadcast".
    """

    def dtype(self, index: int) -> str:
        """Return the dtype that the operand with this index has in memory."""
        return "float32" if index in self.float32_totals else self.schedule.operands[index].dtype
