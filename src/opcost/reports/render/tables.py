"""The tables of modules and operators as cells of text, which every readable output shares."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count

from opcost.errors import ReportError
from opcost.reports import units
from opcost.reports.render.grid import Table
from opcost.reports.render.summary import short_op
from opcost.reports.render.tree import ModuleNode, module_tree
from opcost.reports.report import ModuleInfo, ReportData, Row

_FEW_ROWS, _SCREEN_ROWS = 4, 32
_MOST_TENSORS = 5
_SMALL_SHARE = 0.005
_SORTED_COLUMNS = {"params": "Params", "macs": "MACs", "bytes": "Bytes", "calls": "Calls"}
SHAPES = ("Input", "Output")

SORT_KEYS: dict[str, Callable[[Row], float]] = {
    "flops": lambda row: row.flops,
    "macs": lambda row: row.macs,
    "bytes": lambda row: row.bytes,
    "params": lambda row: row.params,
    "calls": lambda row: row.calls,
    "time": lambda row: row.seconds or 0.0,
    "lost": lambda row: row.lost_seconds or 0.0,
}


@dataclass(frozen=True)
class TableOptions:
    """The options that steer a report's tables. None leaves the choice to the report's size and kind."""

    by: str | None = None  # "module" or "op".
    depth: int | None = None
    sort: str | None = None  # One of SORT_KEYS.


@dataclass(frozen=True)
class Column:
    """A figure of a row: its raw value, for sorting, and its text."""

    title: str
    value: Callable[[Row], float | str | None]
    text: Callable[[Row], str]


def columns(report: ReportData, *titles: str) -> list[Column]:
    """The columns of the given titles. A share is of the time in a profile, else of the FLOPs."""
    weight, whole = _weight(report)
    known = [
        Column("Calls", lambda row: row.calls, lambda row: f"{row.calls:,}"),
        Column("Params", lambda row: row.params, lambda row: units.parameters(row.params)),
        Column("MACs", lambda row: row.macs, lambda row: units.quantity(row.macs)),
        Column("FLOPs", lambda row: row.flops, lambda row: units.quantity(row.flops)),
        Column("Bytes", lambda row: row.bytes, lambda row: units.size(row.bytes)),
        Column("Share", weight, lambda row: units.percent(weight(row), whole)),
        Column("Time", lambda row: row.seconds, lambda row: units.duration(row.seconds)),
        Column("+-", lambda row: _per_second(row.spread_seconds, row), _spread),
        Column("Floor", lambda row: row.floor_seconds, lambda row: units.duration(row.floor_seconds)),
        Column("Lost", lambda row: row.lost_seconds, lambda row: units.duration(row.lost_seconds)),
        Column("Bound", lambda row: row.bound, lambda row: row.bound or ""),
        Column(
            "GFLOP/s",
            lambda row: _per_second(row.flops, row),
            lambda row: units.giga_rate(row.flops, row.seconds),
        ),
        Column(
            "GB/s",
            lambda row: _per_second(row.bytes, row),
            lambda row: units.giga_rate(row.bytes, row.seconds),
        ),
        Column("Ours", lambda row: row.speedup, lambda row: units.ratio(row.speedup)),
    ]
    by_title = {column.title: column for column in known}
    return [by_title[title] for title in titles]


OURS = "Ours: how many times faster opcost's kernel ran on the same shapes."


def tables(report: ReportData, view: TableOptions) -> list[Table]:
    """The tree of modules, the operators, or both."""
    if view.sort in ("time", "lost") and report.measurement is None:
        raise ReportError(f"a count has no times to sort by {view.sort}; sort by flops, or make a profile")
    makers = {"module": _modules, "op": _operators}
    return [make(report, view) for by, make in makers.items() if view.by in (None, by)]


def _modules(report: ReportData, view: TableOptions) -> Table:
    """Make the table of modules: the tree, opened to the chosen depth or as far as fits a screen."""
    root = module_tree(report)
    everything = list(_walk(root, view.sort))
    deepest = max(level for level, _ in everything)
    if view.depth is None:
        opened = _fill_screen(root, SORT_KEYS[view.sort] if view.sort else _weight(report)[0])
    else:
        opened = {id(node) for level, node in everything if level < view.depth}
    visible = list(_walk(root, view.sort, opened))
    titles = ("Params", "MACs", "FLOPs", "Bytes", "Share")
    if report.measurement:
        titles = (_SORTED_COLUMNS.get(view.sort or "", "FLOPs"), "Time", "Floor", "Lost", "Bound")
    shown = columns(report, *titles)
    shapes = SHAPES if has_shapes(report) and not report.measurement else ()
    rows = []
    for level, node in visible:
        cells = _cells(node.label, node.row, shown)
        if shapes:
            cells += shape_cells(node.module, most=1)
        rows.append((level, cells))
    hidden = len(everything) - len(rows)
    caption = f"{units.plural(hidden, 'deeper row')} left out; --depth {deepest} or by_module() shows all."
    return Table(("Module", *titles, *shapes), tuple(rows), caption if hidden else "", optional=len(shapes))


def has_shapes(report: ReportData) -> bool:
    return any(module.inputs or module.outputs for module in report.modules.values())


def shape_cells(module: ModuleInfo | None, most: int | None = None) -> tuple[str, ...]:
    """The first few shapes of a module's inputs, and of its outputs."""
    sides = (None, None) if module is None else (module.inputs, module.outputs)
    return tuple(units.printable(", ".join((shapes or ())[:most])) for shapes in sides)


def _fill_screen(root: ModuleNode, weight: Callable[[Row], float]) -> set[int]:
    """The identities of the nodes to open: the heaviest first, while the rows fit a screen."""
    opened, rows = {id(root)}, 1 + len(root.children)
    closed: list[tuple[float, int, ModuleNode]] = []
    arrivals = count()

    def offer(nodes: tuple[ModuleNode, ...]) -> None:
        for node in nodes:
            heapq.heappush(closed, (-weight(node.row), next(arrivals), node))

    offer(root.children)
    while closed:
        node = heapq.heappop(closed)[2]
        # A lone child says nothing new, so it opens only together with the next level that branches.
        path = [node]
        while len(path[-1].children) == 1:
            path += path[-1].children
        added = sum(len(step.children) for step in path)
        idle = weight(root.row) and not (weight(node.row) or node.row.bytes)
        if not idle and (rows + added <= _SCREEN_ROWS or rows <= _FEW_ROWS):
            opened.update(map(id, path))
            offer(path[-1].children)
            rows += added
    return opened


def _walk(
    node: ModuleNode, sort: str | None, opened: set[int] | None = None, level: int = 0
) -> Iterator[tuple[int, ModuleNode]]:
    yield level, node
    if opened is not None and id(node) not in opened:
        return
    children = list(node.children)
    if sort:
        children.sort(key=lambda child: -SORT_KEYS[sort](child.row))
    for child in children:
        yield from _walk(child, sort, opened, level + 1)


def _operators(report: ReportData, view: TableOptions) -> Table:
    """Make the table of operators, with the small ones folded into one row."""
    weight, whole = _weight(report)
    key = SORT_KEYS[view.sort] if view.sort else weight
    titles: tuple[str, ...] = ("Calls", "MACs", "FLOPs", "Bytes", "Share")
    if report.measurement:
        titles = ("Calls", "Time", "+-", "Floor", "Bound", "GFLOP/s", "GB/s", "Ours")
    shown = columns(report, *titles)

    def matters(row: Row) -> bool:
        if report.measurement:
            return weight(row) >= _SMALL_SHARE * whole or row.speedup is not None
        return row.flops > _SMALL_SHARE * whole or row.bytes > _SMALL_SHARE * report.bytes

    by_op = report.by_op()
    folds = view.by != "op" and sum(not matters(row) for row in by_op.values()) > 1
    rows, small = [], []
    for op, row in sorted(by_op.items(), key=lambda item: -key(item[1])):
        if not folds or matters(row):
            rows.append(_cells(short_op(op), row, shown))
        else:
            small.append(row)
    captions = [OURS] if any(entry.speedup for entry in report.entries) else []
    if small:
        entries = tuple(entry for row in small for entry in row.entries)
        rest = Row(entries, report.convention, sum(row.calls for row in small))
        rows.append(_cells(f"({len(small)} more)", rest, shown))
        captions.append("--by op or by_op() lists every operator.")
    return Table(("Operator", *titles), tuple((0, cells) for cells in rows), "\n".join(captions))


def _weight(report: ReportData) -> tuple[Callable[[Row], float], float]:
    """Return the figure that rows are ranked by, and its total: time in a profile, and otherwise FLOPs."""
    if report.measurement:
        return SORT_KEYS["time"], report.operator_seconds or 0.0
    return SORT_KEYS["flops"], report.flops


def _cells(name: str, row: Row, shown: list[Column]) -> tuple[str, ...]:
    return (units.printable(name), *(column.text(row) for column in shown))


def _per_second(amount: float | None, row: Row) -> float | None:
    return amount / row.seconds if amount is not None and row.seconds else None


def _spread(row: Row) -> str:
    share = _per_second(row.spread_seconds, row)
    return "" if share is None else f"{share:.0%}"


def largest_tensors(report: ReportData) -> Table | None:
    """Return the table of the largest tensors at the peak of memory, if the report has them."""
    if not report.largest_tensors:
        return None
    rows = []
    for tensor in report.largest_tensors[:_MOST_TENSORS]:
        name = " ".join(filter(None, (tensor.module or "(model)", short_op(tensor.op))))
        cells = name, tensor.kind, tensor.shape, tensor.dtype, units.size(tensor.bytes)
        rows.append((0, tuple(map(units.printable, cells))))
    return Table(("Largest tensors at the peak", "Kind", "Shape", "Dtype", "Size"), tuple(rows))
