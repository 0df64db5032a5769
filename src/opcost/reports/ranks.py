"""What a report holds about distributed work: its collectives, and each rank's share of a total."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from opcost.costs import Cost

Phase = Literal["forward", "backward", "recompute", "optimizer"]


@dataclass(frozen=True)
class Collective:
    """Calls of one kind of collective, made in one phase by one module over groups of one size."""

    phase: Phase
    module: str
    kind: str  # Such as "all_reduce".
    group_size: int
    calls: int
    bytes: int  # Of the whole tensor: an all-gather's result, a reduce-scatter's input.
    sent_bytes: int  # What leaves this rank, if the ranks form a ring.


@dataclass(frozen=True)
class Traffic:
    """The totals of some collectives."""

    calls: int
    bytes: int
    sent_bytes: int

    @staticmethod
    def total(collectives: Iterable[Collective]) -> Traffic:
        group = list(collectives)
        return Traffic(
            sum(c.calls for c in group), sum(c.bytes for c in group), sum(c.sent_bytes for c in group)
        )


@dataclass(frozen=True)
class Rank:
    """One rank's share of a gathered report."""

    rank: int
    cost: Cost
    sent_bytes: int = 0
    peak_bytes: int | None = None
