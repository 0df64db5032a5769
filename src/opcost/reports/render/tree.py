"""The tree of modules, with repeated blocks folded into one node."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby, islice

from opcost.reports.report import ModuleInfo, ReportData, Row, lineage

OWN_WORK = "(own operators)"
MOST_LEVELS = 100  # Deeper modules are shown as part of their ancestor at this level.


@dataclass(frozen=True)
class ModuleNode:
    """One module, or several alike. The row is their sum, so children add up to their parent."""

    name: str  # Within its parent, such as "mlp" or "0-11".
    type: str
    repeats: int  # How many siblings are folded here.
    row: Row
    children: tuple[ModuleNode, ...] = ()
    module: ModuleInfo | None = None  # The first of those folded here.

    @property
    def label(self) -> str:
        """The node's name, type and repeats, such as "0-11 Block x12"."""
        repeats = f"x{self.repeats}" if self.repeats > 1 else ""
        return " ".join(filter(None, (self.name, self.type, repeats)))


def module_depth(name: str) -> int:
    """Return how many levels below the model a module's name lies."""
    return name.count(".") + 1 if name else 0


def module_tree(report: ReportData) -> ModuleNode:
    """The model's node. Modules with no parameters and no work are left out."""
    rows = report.by_module()
    if "" not in rows:
        return ModuleNode("", "model", 1, Row(report.entries, report.convention, 1, report.params))
    children: dict[str, list[str]] = defaultdict(list)
    levels = {"": 0}
    for name in sorted(filter(None, rows), key=lambda name: name.count(".")):  # Siblings keep their order.
        parent = next(above for above in islice(lineage(name), 1, None) if above in rows)
        levels[name] = levels[parent] + 1
        row = rows[name]
        if levels[name] <= MOST_LEVELS and (row.params or row.flops or row.bytes):
            children[parent].append(name)

    @cache
    def shape(name: str) -> Hashable:
        row = rows[name]
        inside = tuple((child.removeprefix(name), shape(child)) for child in children[name])
        # A shifted window or a gradient's sum adds a little to some blocks of a stack, and not to the MACs.
        work = row.macs or (row.forward.flops, row.forward.bytes)
        return (report.modules[name].type, work, row.params, inside)

    def build(label: str, repeats: int, members: list[str]) -> ModuleNode:
        first = members[0]
        entries = tuple(entry for name in members for entry in rows[name].entries)
        calls = sum(rows[name].calls for name in members)
        row = Row(entries, report.convention, calls, rows[first].params * len(members))
        nodes = []
        for _, run in groupby(children[first], key=lambda child: (re.sub(r"\d+", "0", child), shape(child))):
            tails = [child.removeprefix(first) for child in run]
            alike = [member + tail for member in members for tail in tails]
            nodes.append(build(_span([tail.lstrip(".") for tail in tails]), len(tails), alike))
        inner = {child for member in members for child in children[member]}
        own = replace(
            row,
            entries=tuple(entry for entry in entries if inner.isdisjoint(lineage(entry.module))),
            params=row.params - sum(node.row.params for node in nodes),
        )
        if nodes and (own.flops or own.bytes or own.params):
            nodes.append(ModuleNode(OWN_WORK, "", 1, own))
        module = report.modules[first]
        return ModuleNode(label, module.type, repeats, row, tuple(nodes), module)

    return build("", 1, [""])


def _span(names: list[str]) -> str:
    """Name a run of siblings: ["layer0", ..., "layer11"] as "layer0-11"."""
    return names[0] if len(names) == 1 else f"{names[0]}-{re.sub(r'^[^0-9]*', '', names[-1])}"
