"""Running totals of a count, whose size depends on the model and not on how long it runs."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from opcost.costs import Cost
from opcost.counting.rules.collectives import Transfer
from opcost.counting.rules.movement import NOTHING
from opcost.reports.ranks import Collective
from opcost.reports.report import Entry, Phase


@dataclass(slots=True)
class _RunningCost:
    """The mutable totals of one operator in one module and phase."""

    calls: int = 0
    macs: int = 0
    ops: int = 0
    bytes: int = 0
    masked_macs: int = 0
    special: dict[str, int] = field(default_factory=dict)
    dtypes: dict[str, int] = field(default_factory=dict)  # The MACs in each.


class Tally:
    """Costs summed by phase, module and operator.

    Sums are updated in place, as every operator adds to one.
    """

    def __init__(self) -> None:
        self._sums: dict[tuple[Phase, str, str], _RunningCost] = defaultdict(_RunningCost)
        self._traffic: dict[tuple[Phase, str, str, int], tuple[int, int, int]] = {}

    def add(self, phase: Phase, module: str, op: str, cost: Cost, dtype: str = "") -> None:
        """Add one call's cost. ``dtype`` is the one in which its MACs ran."""
        total = self._sums[phase, module, op]
        total.calls += 1
        if cost is NOTHING:
            return
        total.macs += cost.macs
        if cost.macs:
            total.dtypes[dtype] = total.dtypes.get(dtype, 0) + cost.macs
        total.ops += cost.ops
        total.bytes += cost.bytes or 0
        total.masked_macs += cost.masked_macs
        for name, calls in cost.special.items():
            total.special[name] = total.special.get(name, 0) + calls

    def add_transfer(self, phase: Phase, module: str, transfer: Transfer) -> None:
        """Add one collective's traffic."""
        key = phase, module, transfer.kind, transfer.group_size
        calls, whole, sent = self._traffic.get(key, (0, 0, 0))
        self._traffic[key] = calls + 1, whole + transfer.bytes, sent + transfer.sent_bytes

    def collectives(self) -> tuple[Collective, ...]:
        return tuple(Collective(*key, *totals) for key, totals in self._traffic.items())

    def entries(self, usual_dtype: str) -> tuple[Entry, ...]:
        """Return the totals as entries, which list MACs by dtype only if some aren't in ``usual_dtype``."""
        costs: dict[tuple[object, ...], Cost] = {}  # Identical layers share one Cost object.
        entries = []
        for key, total in self._sums.items():
            figures = total.macs, total.ops, total.bytes, total.masked_macs, *total.special.items()
            if figures not in costs:
                costs[figures] = Cost(total.macs, total.ops, total.special, total.bytes, total.masked_macs)
            dtypes = None
            if not total.dtypes.keys() <= {usual_dtype, ""}:
                dtypes = {dtype or usual_dtype: macs for dtype, macs in total.dtypes.items()}
            entries.append(Entry(*key, total.calls, costs[figures], macs_by_dtype=dtypes))
        return tuple(entries)
