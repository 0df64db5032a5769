"""Adding up the reports of a process group's ranks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

import torch.distributed as dist

from opcost.errors import CountError
from opcost.reports.interface import Report
from opcost.reports.ranks import Collective, Rank
from opcost.reports.report import Entry
from opcost.torch_private.dispatch import unobserved

_Item = TypeVar("_Item", Entry, Collective)


def gather(report: Report, group: dist.ProcessGroup | None = None) -> Report:
    """Add up the reports of all ranks. Every rank of ``group`` has to call this, and each gets the total.

    Args:
        report: This rank's report.
        group: The process group, or None for the default one. With no process group, there is one rank.

    Returns:
        A report whose counts and traffic are sums, with each rank's share in ``ranks``. Its memory is that of
            the rank with the highest peak, and its convention is the first rank's. A profile's times are left
            out.

    Raises:
        CountError: This rank isn't in ``group``, the group is fake, or a rank passed something other than a
            report of its own.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return _checked(_share(report, 0))
    if dist.get_rank(group) < 0:
        raise CountError(f"rank {dist.get_rank()} is not in the group that it was asked to gather over")
    if "fake" in dist.get_backend(group):
        raise CountError(
            "a fake process group has no other ranks to gather from; read this rank's own report"
        )
    with unobserved():
        return _checked(_reduce(_share(report, dist.get_rank()), group))


def _share(report: Report, rank: int) -> Report | str:
    """Return a report as a total over one rank, or else an error message.

    The message is sent on in place of the report, so that no rank is left waiting.
    """
    if not isinstance(report, Report):
        return f"rank {rank} gave gather a {type(report).__name__}; pass a report, such as counter.report"
    if report.ranks:
        return f"rank {rank} gave gather a report that is already a total over ranks"
    return replace(
        report,
        entries=tuple(Entry(e.phase, e.module, e.op, e.calls, e.cost) for e in report.entries),
        measurement=None,
        ranks=(Rank(rank, report.cost, report.sent_bytes, report.peak_bytes),),
    )


def _checked(total: Report | str) -> Report:
    if isinstance(total, str):
        raise CountError(total)
    return total


def _reduce(total: Report | str, group: dist.ProcessGroup | None) -> Report | str:
    """Sum the reports up a binary tree, and broadcast the total.

    With an all-gather, each of 1,024 ranks would read a gigabyte of reports.
    """
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    box: list[Any] = [None]
    for level in range((ranks - 1).bit_length()):
        distance = 1 << level
        if rank & distance:
            dist.send_object_list([total], group=group, group_dst=rank - distance)
            break
        if rank + distance < ranks:
            dist.recv_object_list(box, group=group, group_src=rank + distance)
            if not isinstance(total, str):
                total = box[0] if isinstance(box[0], str) else _add(total, box[0])
    box = [total]
    dist.broadcast_object_list(box, group=group, group_src=0)
    result: Report | str = box[0]
    return result


def _add(first: Report, second: Report) -> Report:
    """Add two totals over ranks. Counts are summed, and memory is that of the higher peak."""
    modules = dict(first.modules)  # The stages of a pipeline hold different ones.
    for name, theirs in second.modules.items():
        ours = modules.get(name, replace(theirs, calls=0))
        larger = max(ours, theirs, key=lambda module: module.params)
        modules[name] = replace(larger, calls=ours.calls + theirs.calls)
    fullest = max(first, second, key=lambda report: report.peak_bytes or 0)
    return replace(
        first,
        entries=_merged((*first.entries, *second.entries), ("op",), ("cost",)),
        collectives=_merged(
            (*first.collectives, *second.collectives), ("kind", "group_size"), ("bytes", "sent_bytes")
        ),
        modules=modules,
        uncounted=dict(Counter(first.uncounted) + Counter(second.uncounted)),
        peak_bytes=_most(first.peak_bytes, second.peak_bytes),
        memory_samples=fullest.memory_samples,
        largest_tensors=fullest.largest_tensors,
        cache=fullest.cache,
        saved_bytes=_most(first.saved_bytes, second.saved_bytes),
        ranks=first.ranks + second.ranks,
    )


def _merged(items: Iterable[_Item], keys: tuple[str, ...], amounts: tuple[str, ...]) -> tuple[_Item, ...]:
    """Merge the items that share a phase, module and ``keys``, summing their calls and ``amounts``."""
    merged: dict[tuple[Any, ...], _Item] = {}
    for item in items:
        key = tuple(getattr(item, name) for name in ("phase", "module", *keys))
        if (old := merged.get(key)) is not None:
            sums = {name: getattr(old, name) + getattr(item, name) for name in ("calls", *amounts)}
            item = replace(item, **sums)
        merged[key] = item
    return tuple(merged.values())


def _most(*sizes: int | None) -> int | None:
    return max((size for size in sizes if size is not None), default=None)
