"""Several models, or one option at several values, as a table with a row for each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from opcost.cli.messages import complain
from opcost.cli.model_command import ModelCommand
from opcost.errors import OpcostError
from opcost.loaders.inputs import parse_image, parse_seconds, parse_size
from opcost.loaders.options import flag
from opcost.loaders.settings import UnknownSetting
from opcost.reports.comparison import Comparison
from opcost.reports.comparison.data import distinct
from opcost.reports.interface import Report

MOST_ROWS = 1_000
_ALIASES = {"resolution": "image", "batch_size": "batch", "seq_len": "seq"}
_WHOLE = ("seq", "batch", "decode", "lora", "fsdp", "tp", "ep", "weight_bits")
_NAMED = ("dtype", "autocast", "optimizer", "cache_dtype")  # `ModelCommand.check` reads these.
_SIZES: dict[str, Callable[[str], object]] = {"image": parse_image, "audio": parse_seconds}


def compare(
    commands: Sequence[ModelCommand],
    sweep: str | None,
    verb: Callable[[ModelCommand], Report],
    check: Callable[[Comparison], None],
    debug: bool,
) -> Comparison:
    """Run ``verb`` on each command at each value. A failure takes its own row and no other, unless debugging.

    ``check`` sees the table before any of its rows has a report.
    """
    key, values = parse_sweep(sweep) if sweep is not None else ("", [""])
    if len(commands) * len(values) > MOST_ROWS:
        raise OpcostError(
            f"the table would have {len(commands) * len(values):,} rows, and the limit is {MOST_ROWS:,}"
        )
    table, runs = _sweep_table(commands, key, values) if key else _model_table(commands)
    for command in runs:
        command.check()
    check(table)
    rows: dict[str, Report | str] = {}
    for name, command in zip(table.rows, runs, strict=True):
        try:
            rows[name] = verb(command)
        except Exception as error:
            # No other value can mend an unknown key.
            if debug or (len(commands) == 1 and isinstance(error, UnknownSetting)):
                raise
            rows[name] = complain(error)
    return replace(table, rows=rows)


def _model_table(commands: Sequence[ModelCommand]) -> tuple[Comparison, Sequence[ModelCommand]]:
    """Return a table with an empty row for each model, and the command of each row."""
    names = distinct(command.model for command in commands)
    return Comparison(dict.fromkeys(names, "")), commands


def _sweep_table(
    commands: Sequence[ModelCommand], key: str, values: list[str]
) -> tuple[Comparison, Sequence[ModelCommand]]:
    """Return a table with an empty row for each model at each value, and the command of each row."""
    runs, labels, places = [], [], []
    for command, value in product(commands, values):
        runs.append(_varied(command, key, value))
        labels.append(value if len(commands) == 1 else f"{command.model} {key}={value}")
        places.append((command.model, _place(key, value)))
    names = distinct(labels)
    table = Comparison(dict.fromkeys(names, ""), sweep=dict(zip(names, places, strict=True)), sweep_key=key)
    if len(commands) == 1:
        table = replace(table, heading=key, title=commands[0].model)
    return table, runs


def parse_sweep(text: str) -> tuple[str, list[str]]:
    """The key and values of ``seq=512,2048,8192``."""
    key, _, listed = (part.strip() for part in text.partition("="))
    values = listed.strip("[]()").replace(",", " ").split()
    if not key or not values:
        raise OpcostError(f"can't read --sweep {text!r}; write it like seq=512,2048,8192")
    return key.removeprefix("--"), values


def _varied(command: ModelCommand, key: str, value: str) -> ModelCommand:
    """The command with one option changed, or else one setting."""
    option = _option(key)
    if option not in (*_WHOLE, *_SIZES, *_NAMED):
        return replace(command, settings=[*(command.settings or ()), f"{key}={value}"])
    if getattr(command, option) is not None:
        raise OpcostError(f"--sweep {key} and {flag(option)} set the same thing; leave one out")
    if option in _SIZES:
        _SIZES[option](value)
    parsed: Any = parse_size(value, f"--sweep {key}") if option in _WHOLE else value
    return replace(command, **{option: parsed})


def _option(key: str) -> str:
    spelled = key.lower().replace("-", "_")
    return _ALIASES.get(spelled, spelled)


def _place(key: str, value: str) -> float | str:
    if _option(key) in _WHOLE:
        return parse_size(value, key)
    return int(value) if value.isdecimal() else value
