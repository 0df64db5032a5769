"""Write docs/api.md from the docstrings of the public names.

python -m tools.api_reference
"""

import inspect
import textwrap
from collections.abc import Iterator
from pathlib import Path

from tools.public_names import (
    MODULES,
    PROTOCOL_METHODS,
    PublicName,
    parameters_of,
    public_names,
    section_entries,
    spelled,
)

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
WIDTH = 110

INTRODUCTION = """\
# API reference

This page lists every public name. These names and their signatures keep working in later releases; anything
else in the package may change. For the `opcost` command, see [the command line](command-line.md).

`python -m tools.api_reference` writes this page from the docstrings, so edit those and not the page."""

RESULTS = """\
## Result types

opcost returns objects of these types. Their members are public, but the classes' own names aren't."""


def undocumented(names: dict[str, PublicName]) -> list[str]:
    """List the public names that have no docstring or, for a field, no comment."""
    return [name for name, item in names.items() if not item.doc and not _is_implied(item)]


def _is_implied(item: PublicName) -> bool:
    """Whether a name needs no words: a module's constant, or a method such as `__len__` or `forward`."""
    owner, _, short = item.name.rpartition(".")
    if item.kind == "attribute":
        return owner in MODULES
    return item.kind == "method" and short in {*PROTOCOL_METHODS, "forward"}


def render(names: dict[str, PublicName]) -> str:
    """Return the page as Markdown."""
    modules = [name for name, item in names.items() if item.kind == "module"]
    contents = [f"- [`{name}`](#{name.replace('.', '')})" for name in modules]
    blocks = [INTRODUCTION, "\n".join([*contents, "- [Result types](#result-types)"])]
    results = []
    for item in names.values():
        if item.kind == "module":
            blocks += [f"## `{item.name}`", *_paragraphs(item.doc)]
            if constants := [m.name for m in _members(item, names) if m.kind == "attribute"]:
                blocks.append(f"Constants: {', '.join(f'`{name}`' for name in constants)}.")
        elif item.kind in ("class", "function"):
            blocks += _section(item, names)
        elif item.kind == "result":
            results += _section(item, names)
    return "\n\n".join([*blocks, RESULTS, *results]) + "\n"


def _members(owner: PublicName, names: dict[str, PublicName]) -> list[PublicName]:
    return [item for name, item in names.items() if name.rpartition(".")[0] == owner.name]


def _section(item: PublicName, names: dict[str, PublicName]) -> Iterator[str]:
    yield f"### `{item.name}`"
    yield from _signature(item)
    yield from _paragraphs(item.doc)
    if item.kind == "class" and parameters_of(item) is not None and "__init__" in vars(item.value):
        doc = item.value.__init__.__doc__ or ""
        yield from _paragraphs("" if doc.startswith("Initialize self") else inspect.cleandoc(doc))
    members = _members(item, names)
    yield from _attribute_table(members)
    for method in members:
        if method.kind == "method" and method.doc:
            yield f"#### `{'.'.join(method.name.split('.')[-2:])}`"
            yield from _signature(method)
            yield from _paragraphs(method.doc)


def _signature(item: PublicName) -> Iterator[str]:
    if (parameters := parameters_of(item)) is None:
        return
    name, words = item.name.rpartition(".")[2], ", ".join(spelled(parameters)).replace("'", '"')
    indent = " " * (len(name) + 1)
    yield f"```text\n{textwrap.fill(f'{name}({words})', WIDTH, subsequent_indent=indent)}\n```"


def _attribute_table(members: list[PublicName]) -> Iterator[str]:
    rows = [
        (
            f"`{item.name.rpartition('.')[2]}`",
            f"`{item.annotation}`" if item.annotation else "",
            _inline(item.doc.partition("\n\nRaises:")[0]),
        )
        for item in members
        if item.kind == "attribute"
    ]
    if rows:
        lines = ("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows)
        yield "\n".join(["| Attribute | Type | Meaning |", "|---|---|---|", *lines])


def _paragraphs(doc: str) -> Iterator[str]:
    """Turn a docstring into Markdown: `Args:` and its like become lists, and indented text becomes code."""
    for paragraph in filter(None, doc.split("\n\n")):
        title, _, body = paragraph.partition("\n")
        if title == "Attributes:":  # These are in the table of attributes.
            continue
        if title in ("Args:", "Raises:"):
            items = [_wrapped(f"- `{name}`: {text}", "  ") for name, text in section_entries(body)]
            yield "\n".join([f"**{title.replace('Args', 'Arguments')}**\n", *items])
        elif title.startswith("Returns:"):
            yield _wrapped(paragraph.replace("Returns:", "**Returns:**", 1))
        elif paragraph.startswith((" ", ">>>")):
            yield f"```text\n{textwrap.dedent(paragraph)}\n```"
        else:
            yield paragraph.replace("``", "`").removesuffix("::") + ":" * paragraph.endswith("::")


def _inline(text: str) -> str:
    return " ".join(text.replace("``", "`").split())


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(
        _inline(text), WIDTH, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False
    )


def main() -> None:
    names = public_names()
    PAGE.write_text(render(names), "utf-8")
    if missing := undocumented(names):
        raise SystemExit("\n".join(["These public names have no docstring:", *missing]))


if __name__ == "__main__":
    main()
