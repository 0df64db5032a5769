"""The JSON format, which every later release has to read.

A file mirrors the dataclasses of a report, so their field names are part of the format. A new field needs a
default, and keeps the format's number; readers skip the keys that they don't know.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from opcost.errors import OpcostError, ReportError
from opcost.reports.report import ReportData

FORMAT = 1
_TOTALS = ("macs", "causal_macs", "flops", "bytes", "params")
_DERIVED = ("trainable_params", "active_params", "memory")  # Written for other tools, and not read back.
_hints = cache(get_type_hints)
_ReportT = TypeVar("_ReportT", bound=ReportData)


def to_json(report: ReportData) -> str:
    """The text of a saved report. ``totals`` is there for other tools, and as a check on the rest."""
    totals = {name: getattr(report, name) for name in _TOTALS}
    derived = {name: getattr(report, name) for name in _DERIVED}
    totals |= {name: _encode(value) for name, value in derived.items() if value is not None}
    body = _encode(report)
    # A list, as tools that sort a file's keys would lose the order of an object.
    modules = [{"name": name, **module} for name, module in body.pop("modules").items()]
    long = {"modules": modules, "entries": body.pop("entries")}
    long |= {key: body.pop(key) for key in ("memory_samples", "least_work", "timeline") if key in body}
    return json.dumps({"format": FORMAT, "totals": totals, **body, **long}, indent=1, allow_nan=False) + "\n"


def from_json(kind: type[_ReportT], data: bytes, name: str) -> _ReportT:
    """Read a saved report as an instance of ``kind``. ``name`` is for messages."""
    document = _parse(data, name)
    version = document.get("format") if isinstance(document, dict) else None
    if not isinstance(version, int | float) or not version >= 1:
        raise ReportError(f'{name} is not an opcost report (it has no "format" number); save one with --json')
    if version > FORMAT:
        raise ReportError(
            f"{name} has format {version}, and this opcost reads up to {FORMAT}; upgrade opcost"
        )
    try:
        for key in ("totals", "convention", "uncounted", "modules", "entries"):
            if key not in document:
                raise ReportError(f"{key} is missing")
        report: _ReportT = _decode({**document, "modules": _by_name(document["modules"])}, kind, "")
        _check(report, _decode(document["totals"], Mapping[str, Any], "totals"))
    except OpcostError as error:
        raise ReportError(f"{name} is damaged: {error}; save the report again") from error
    return report


def _parse(data: bytes, name: str) -> Any:
    """Parse a saved report's JSON, or raise `ReportError` with what is wrong with the file."""
    if not data.strip():
        raise ReportError(f"{name} is empty; save the report again")
    try:
        # This detects the encoding and a byte-order mark.
        return json.loads(data, object_pairs_hook=_unique_keys)
    except json.JSONDecodeError as error:
        if not error.doc.lstrip().startswith("{"):
            start = f"it starts with {error.doc.lstrip()[:12]!r}"
            raise ReportError(
                f"{name} is not JSON ({start}); only a report saved as .json loads again"
            ) from error
        problem = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
    except UnicodeDecodeError:
        problem = "it is not text in UTF-8 or UTF-16"
    except (ValueError, RecursionError) as error:
        problem = str(error)
    raise ReportError(f"{name} is damaged: {problem}; save the report again")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result and result[key] != value:
            raise ReportError(f"the key {key!r} has two values")
        result[key] = value
    return result


def _by_name(modules: Any) -> dict[str, Any]:
    listed = _decode(modules, tuple[Mapping[str, Any], ...], "modules")
    return {
        _decode(module.get("name"), str, f"modules[{index}].name"): module
        for index, module in enumerate(listed)
    }


def _check(report: ReportData, totals: Mapping[str, Any]) -> None:
    """Raise `ReportError` if a loaded report's figures contradict each other or its saved totals."""
    if not {"macs", "ops"} <= report.convention.weights.keys():
        raise ReportError("convention.weights lacks macs or ops")
    for name in _TOTALS:
        if totals.get(name) != getattr(report, name):
            raise ReportError(
                f"totals.{name} is {totals.get(name)!r}, but the rest adds up to {getattr(report, name)}"
            )
    if report.memory is not None and report.memory.total != report.peak_bytes:
        raise ReportError(
            f"peak_bytes is {report.peak_bytes}, but memory_samples reach {report.memory.total}"
        )
    if report.measurement:
        ceilings = report.measurement.ceilings
        rates = [ceilings.matrix_flops, *(level.bytes_per_second for level in ceilings.levels)]
        if not ceilings.levels or not all(rates):
            raise ReportError("measurement.ceilings lacks a rate")


def _encode(value: Any) -> Any:
    """Turn a dataclass into JSON values. A field that is None by default is left out when it is None."""
    if is_dataclass(value):
        members = ((field, getattr(value, field.name)) for field in fields(value))
        return {
            field.name: _encode(item)
            for field, item in members
            if item is not None or field.default is not None
        }
    if isinstance(value, Mapping):
        return {key: _encode(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_encode(item) for item in value]
    return value


def _decode(value: Any, kind: Any, where: str) -> Any:
    """Return ``value`` as the annotated type ``kind``. ``where`` is its place in the file."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return value
    if origin in (Union, UnionType):  # Always "X | None".
        return None if value is None else _decode(value, arguments[0], where)
    if origin is Literal:
        _expect(value in arguments, value, f"one of {', '.join(arguments)}", where)
    elif origin is tuple:
        _expect(isinstance(value, list), value, "a list", where)
        return tuple(_decode(item, arguments[0], f"{where}[{index}]") for index, item in enumerate(value))
    elif origin is Mapping:
        _expect(isinstance(value, dict), value, "an object", where)
        return {key: _decode(item, arguments[1], f"{where}[{key!r}]") for key, item in value.items()}
    elif is_dataclass(kind):
        return _decode_record(value, kind, where)
    elif kind in (str, bool):
        _expect(isinstance(value, kind), value, "text" if kind is str else "true or false", where)
    else:
        return _decode_number(value, kind, where)
    return value


def _decode_record(value: Any, kind: Any, where: str) -> Any:
    _expect(isinstance(value, dict), value, "an object", where)
    members = {}
    for field in fields(kind):
        place = f"{where}.{field.name}".lstrip(".")
        if field.name in value:
            members[field.name] = _decode(value[field.name], _hints(kind)[field.name], place)
        elif field.default is MISSING and field.default_factory is MISSING:
            raise ReportError(f"{place} is missing")
    return kind(**members)


def _decode_number(value: Any, kind: type[int | float], where: str) -> float:
    usable = type(value) in (int, float) and 0 <= value < 1e300  # NaN fails this too.
    expected = "a whole number" if kind is int else "a number"
    _expect(usable and kind(value) == value, value, f"{expected}, 0 or more", where)
    return kind(value)


def _expect(condition: bool, value: object, expected: str, where: str) -> None:
    if not condition:
        raise ReportError(f"{where} should be {expected}, not {json.dumps(value)[:40]}")
