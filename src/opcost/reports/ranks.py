"""What a report holds about distributed work: its collectives, and each rank's share of a total."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from opcost.costs import Cost

Phase = Literal["forward", "backward", "recompute", "optimizer"]


@dataclass(frozen=True)
class Collective:
    """Calls of one kind of collective, made in one phase by one module over groups of one size.

    For a tensor of S bytes over n ranks, an all-reduce sends 2 S (n - 1) / n, and an all-gather or a
    reduce-scatter half of that. An all-to-all sends all but its own part. A broadcast or a reduce sends S,
    except on the last rank of the chain. A gather sends each piece to the root, and a scatter sends them from
    it. A reduction also counts (n - 1) / n additions for each element.

    A collective in a module's output hook belongs to that module's caller. DDP's all-reduce belongs to the
    module whose gradient fills the bucket. torch's symmetric-memory operators are uncounted, and the
    communication library's buffers aren't in the report's memory.

    The kinds are "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce", "gather",
    "scatter", "send", "recv", "send_recv" (a batch of both) and "barrier".
    """

    phase: Phase  # "forward", "backward", "recompute" or "optimizer".
    module: str  # The module that makes the calls, as in named_modules().
    kind: str  # Such as "all_reduce".
    group_size: int  # The number of ranks that take part.
    calls: int  # How many calls the record adds up.
    bytes: int  # Of the whole tensor: an all-gather's result, a reduce-scatter's input.
    sent_bytes: int  # What leaves this rank, if the ranks form a ring.


@dataclass(frozen=True)
class Traffic:
    """The totals of some collectives."""

    calls: int  # How many calls there were.
    bytes: int  # The sizes of the whole tensors, added up.
    sent_bytes: int  # What leaves this rank, if the ranks form a ring.

    @staticmethod
    def total(collectives: Iterable[Collective]) -> Traffic:
        group = list(collectives)
        return Traffic(
            sum(c.calls for c in group), sum(c.bytes for c in group), sum(c.sent_bytes for c in group)
        )


@dataclass(frozen=True)
class Rank:
    """One rank's share of a gathered report."""

    rank: int  # Its number in the process group.
    cost: Cost  # Its raw counts, over all phases.
    sent_bytes: int = 0  # What it sends to other ranks.
    peak_bytes: int | None = None  # The most tensor memory that it holds at once.
