"""Add today's public interface to tests/released_interface.json. Run this at each release.

    python -m tools.released_interface

The listing holds the public names with their parameters, the command's subcommands, options and arguments,
and the package's entry points and extras. tests/test_released_interface.py fails if anything in it is removed
or changed incompatibly. This tool refuses to record such a change.
"""

import json
import re
from collections.abc import Iterator
from enum import EnumMeta
from pathlib import Path
from typing import Any, get_args, get_type_hints

import typer.main

from opcost.cli.commands import app
from tools.public_names import PublicName, is_ours, parameters_of, public_names, spelled

ROOT = Path(__file__).parents[1]
LISTING = ROOT / "tests" / "released_interface.json"

Record = dict[str, Any]
Listing = dict[str, Record]


def current_listing(project: Path = ROOT / "pyproject.toml") -> Listing:
    """Describe the interface of the opcost that is imported."""
    names = public_names()
    listing = {name: _python_record(item, names) for name, item in names.items()}
    return listing | dict(command_records("opcost", typer.main.get_command(app))) | packaging_records(project)


def released_listing() -> Listing:
    return json.loads(LISTING.read_text("utf-8")) if LISTING.exists() else {}


def _python_record(item: PublicName, names: dict[str, PublicName]) -> Record:
    record: Record = {"kind": item.kind}
    if (parameters := parameters_of(item)) is not None:
        record["parameters"] = spelled(parameters)
    if item.kind in ("class", "result"):
        public = [other.value for other in names.values() if other.kind == "class"]
        bases = [base for base in item.value.__mro__[1:-1] if base in public or not is_ours(base)]
        bases = [base for base in bases if base.__name__[0] != "_" and base.__module__ != "typing"]
        if bases:
            record["bases"] = [f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in bases]
    return record


def command_records(name: str, command: Any) -> Iterator[tuple[str, Record]]:
    """Yield a record for a command, for each spelling of its options, and likewise for its subcommands."""
    yield f"$ {name}", {"kind": "command"}
    for spelling in command.context_settings.get("help_option_names", ()):
        yield f"$ {name} {spelling}", {"kind": "flag"}
    position = 0
    for parameter in command.params:
        is_argument = parameter.param_type_name == "argument"
        position += is_argument
        record = {
            "kind": "argument" if is_argument else "flag" if parameter.is_flag else "option",
            "required": parameter.required,
            "repeats": parameter.multiple or parameter.nargs == -1,
            "default": getattr(parameter.default, "value", parameter.default),
        }
        if choices := _choices(get_type_hints(command.callback)[parameter.name]):
            record["choices"] = choices
        record = {key: value for key, value in record.items() if value is not None and value is not False}
        for spelling in [f"<{position}>"] if is_argument else [*parameter.opts, *parameter.secondary_opts]:
            yield f"$ {name} {spelling}", record
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from command_records(f"{name} {word}", subcommand)


def _choices(annotation: Any) -> list[str]:
    if isinstance(annotation, EnumMeta):
        return [member.value for member in annotation]
    return [choice for part in get_args(annotation) for choice in _choices(part)]


def packaging_records(project: Path) -> Listing:
    """Read the entry points and extras from pyproject.toml, by pattern, as Python 3.10 has no TOML parser."""
    tables = r"^\[project\.(scripts|entry-points\.\w+|optional-dependencies)\]\n(.*?)(?=^\[|\Z)"
    return {
        f"[{table}] {key}": {"kind": "extra" if table == "optional-dependencies" else "entry point"}
        for table, body in re.findall(tables, project.read_text("utf-8"), re.MULTILINE | re.DOTALL)
        for key in re.findall(r"^([\w-]+) =", body, re.MULTILINE)
    }


def breaks(released: Listing, current: Listing) -> list[str]:
    """List the changes that could stop a program written for the released interface."""
    found = []
    for name, old in released.items():
        problems = _record_breaks(old, current[name]) if name in current else ["it is gone"]
        found += [f"{name}: {problem}" for problem in problems]
    for name, new in current.items():
        if new.get("required") and name not in released and name.rpartition(" ")[0] in released:
            found.append(f"{name}: it is new and required")
    return found


def _record_breaks(old: Record, new: Record) -> Iterator[str]:
    if old["kind"] != new["kind"]:
        yield f"its kind changed from {old['kind']} to {new['kind']}"
    if "parameters" in old:
        yield from _parameter_breaks(old["parameters"], new.get("parameters", []))
    for base in old.get("bases", ()):
        if base not in new.get("bases", ()):
            yield f"it no longer inherits from {base}"
    if "choices" in new and (refused := set(old.get("choices", ["other values"])) - set(new["choices"])):
        yield f"it no longer takes {', '.join(sorted(refused))}"
    if new.get("required") and not old.get("required"):
        yield "it is now required"
    if old.get("repeats") and not new.get("repeats"):
        yield "it can no longer be repeated"
    if old.get("default") != new.get("default") and not old.get("required"):
        yield f"its default changed from {old.get('default')} to {new.get('default')}"


def _parameter_breaks(old_words: list[str], new_words: list[str]) -> Iterator[str]:
    old, new = _Signature(old_words), _Signature(new_words)
    for stars in sorted(old.variadic - new.variadic):
        yield f"it no longer takes {'*args' if stars == '*' else '**kwargs'}"
    # A positional-only parameter may be renamed.
    successors = dict(zip(old.positional, new.positional, strict=False)) | {name: name for name in old.named}
    for name, default in old.defaults.items():
        successor = successors.get(name)
        if successor not in new.defaults:
            yield f"`{name}` is gone"
        elif name in old.named and name not in new.named:
            yield f"`{name}` can no longer be given by name"
        elif name in old.positional and successor not in new.positional[old.positional.index(name) :][:1]:
            yield f"`{name}` has lost its position"
        elif default and new.defaults[successor] != default:
            yield f"the default of `{name}` changed from {default} to {new.defaults[successor] or 'nothing'}"
    for name, default in new.defaults.items():
        if name in successors.values():
            continue
        if not default:
            yield f"`{name}` is new and required"
        elif "*" in old.variadic and name in new.positional:
            yield f"`{name}` takes an argument that went to *args"


class _Signature:
    """A listing's parameters, sorted by how they can be passed."""

    def __init__(self, words: list[str]) -> None:
        self.defaults: dict[str, str] = {}
        self.positional: list[str] = []
        self.named: set[str] = set()
        self.variadic: set[str] = set()
        keyword_only = False
        for word in words:
            name, _, default = word.partition("=")
            if word == "/":
                self.named.clear()
            elif word.startswith("*"):
                keyword_only = True
                self.variadic |= {"**"} if word.startswith("**") else {"*"} if word != "*" else set()
            else:
                self.defaults[name] = default
                self.named.add(name)
                self.positional += [] if keyword_only else [name]


def save(listing: Listing) -> None:
    lines = (f"{json.dumps(name)}: {json.dumps(listing[name])}" for name in sorted(listing))
    LISTING.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


def main() -> None:
    released, current = released_listing(), current_listing()
    if found := breaks(released, current):
        raise SystemExit("\n".join(["These changes break the released interface:", *found]))
    save(current)
    print(f"Added {len(current) - len(released)} names to {LISTING.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
