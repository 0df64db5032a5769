"""Reports as plain rows, with the same keys in each and one type for each key, as data frames want them."""

from __future__ import annotations

from typing import Any

from opcost.errors import ReportError
from opcost.reports.report import PHASES, ReportData, Row

Record = dict[str, Any]

_TIMES = ("seconds", "spread_seconds", "floor_seconds", "lost_seconds")
_INT64 = 2**63


def of_report(report: ReportData, by: str) -> list[Record]:
    """Return a record for each module or each operator."""
    records: list[Record] = []
    if by == "module":
        for name, row in report.by_module().items():
            module = {"name": name, "type": report.modules[name].type, "params": row.params}
            records.append(module | _figures(row, report))
    elif by == "op":
        for name, row in report.by_op().items():
            records.append({"name": name} | _figures(row, report))
    else:
        raise ReportError(f"records are by 'module' or by 'op', not {by!r}")
    return uniform(records)


def _figures(row: Row, report: ReportData) -> Record:
    figures = {name: getattr(row, name) for name in ("calls", "macs", "unmasked_macs", "flops", "bytes")}
    figures |= {f"{phase}_flops": getattr(row, phase).flops for phase in PHASES}
    if report.measurement:
        figures |= {name: getattr(row, name) or 0.0 for name in _TIMES}
        figures["bound"] = row.bound or ""
    return figures


def uniform(records: list[Record]) -> list[Record]:
    """Turn a column's integers into floats if it also has floats, or one that int64 can't hold."""
    if not records:
        return []
    for key in records[0]:
        values = [record[key] for record in records]
        if any(type(value) is float or (type(value) is int and abs(value) >= _INT64) for value in values):
            for record in records:
                if type(record[key]) is int:
                    record[key] = float(record[key])
    return records
