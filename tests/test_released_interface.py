"""The names, signatures and flags of every released version are all still here."""

import enum
import inspect
import pkgutil
import re
from typing import Annotated

import pytest
import typer

from tools.public_names import spelled
from tools.released_interface import ROOT, breaks, command_records, current_listing, released_listing


def test_nothing_released_is_removed_or_changed_incompatibly():
    released = released_listing()
    samples = {"opcost.count", "Row.seconds", "$ opcost count --backward", "[scripts] opcost"}
    assert samples <= released.keys()
    assert breaks(released, current_listing()) == []


def test_the_entry_points_load():
    targets = re.findall(r'^opcost = "(\S+:\w+)"', (ROOT / "pyproject.toml").read_text("utf-8"), re.MULTILINE)
    assert [callable(pkgutil.resolve_name(target)) for target in targets] == [True, True]


def function_listing(function):
    parameters = list(inspect.signature(function).parameters.values())
    return {"f": {"kind": "function", "parameters": spelled(parameters)}}


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        (lambda a, b=1: 0, lambda a, b=1, c=2, *, d=3, **rest: 0, None),
        (lambda a, b: 0, lambda a, b=1: 0, None),
        (lambda a, /: 0, lambda renamed: 0, None),
        (lambda *, a=1, b=2: 0, lambda b=2, *, a=1: 0, None),
        (lambda *args: 0, lambda *renamed, a=1: 0, None),
        (lambda a, b=1: 0, lambda a: 0, "`b` is gone"),
        (lambda a, /: 0, lambda: 0, "`a` is gone"),
        (lambda a=1: 0, lambda renamed=1: 0, "`a` is gone"),
        (lambda a, b=1: 0, lambda a, c=2, b=1: 0, "`b` has lost its position"),
        (lambda a, b=1: 0, lambda a, *, b=1: 0, "`b` has lost its position"),
        (lambda a: 0, lambda a, /: 0, "`a` can no longer be given by name"),
        (lambda a=1: 0, lambda a=2: 0, "the default of `a` changed from 1 to 2"),
        (lambda a=1: 0, lambda a: 0, "the default of `a` changed from 1 to nothing"),
        (lambda a: 0, lambda a, *, b: 0, "`b` is new and required"),
        (lambda **kwargs: 0, lambda: 0, "it no longer takes **kwargs"),
        (lambda *args: 0, lambda a=1, *args: 0, "`a` takes an argument that went to *args"),
    ],
)
def test_only_incompatible_signatures_are_breaks(old, new, problem):
    assert breaks(function_listing(old), function_listing(new)) == ([f"f: {problem}"] if problem else [])


def command_listing(function):
    app = typer.Typer(add_completion=False)
    app.command()(function)
    return dict(command_records("run", typer.main.get_command(app)))


Two = enum.Enum("Two", {"op": "op", "module": "module"})
One = enum.Enum("One", {"op": "op"})


def released_command(model: str, by: Two | None = None, depth: int = 2, tag: list[str] | None = None): ...


def wider_command(
    model: list[str],
    by: str | None = None,
    depth: Annotated[int, typer.Option("--depth", "-d")] = 2,
    tag: list[str] | None = None,
    new: int = 0,
): ...


def narrower_command(
    model: str, output: str, by: One | None = None, depth: int = 3, tag: str | None = None
): ...


def test_only_incompatible_flags_are_breaks():
    released = command_listing(released_command)
    assert breaks(released, command_listing(wider_command)) == []
    assert "$ run -d: it is gone" in breaks(command_listing(wider_command), released)
    assert breaks(released, command_listing(narrower_command)) == [
        "$ run --by: it no longer takes module",
        "$ run --depth: its default changed from 2 to 3",
        "$ run --tag: it can no longer be repeated",
        "$ run <2>: it is new and required",
    ]


def test_a_lost_base_class_or_a_changed_kind_is_a_break():
    released = {"E": {"kind": "class", "bases": ["builtins.Exception"]}, "E.text": {"kind": "attribute"}}
    assert breaks(released, {"E": {"kind": "class"}, "E.text": {"kind": "method"}}) == [
        "E: it no longer inherits from builtins.Exception",
        "E.text: its kind changed from attribute to method",
    ]
