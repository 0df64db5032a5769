"""Find opcost's public names, for the API reference and for the listing of the released interface.

A name is public if a public module has it in `__all__`, or if it is a member of a public class or of a result
type. A result type, such as a report's row, can't be imported, but users read its members.
"""

import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from functools import cache, cached_property
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

MODULES = (
    "opcost",
    "opcost.functional",
    "opcost.nn",
    "opcost.compat",
    "opcost.compat.thop",
    "opcost.compat.fvcore",
    "opcost.compat.fvcore.jit_handles",
    "opcost.compat.deepspeed",
)

RESULT_TYPES = {
    "Row": "opcost.Report.forward",
    "Entry": "opcost.Report.entries",
    "ModuleInfo": "opcost.Report.modules",
    "Setup": "opcost.Report.setup",
    "MemoryUse": "opcost.Report.memory",
    "MemorySample": "opcost.Report.memory_samples",
    "LiveTensor": "opcost.Report.largest_tensors",
    "KVCache": "opcost.Report.cache",
    "CacheLayers": "KVCache.layers",
    "LeastWork": "opcost.Report.least_work",
    "Finding": "opcost.Report.findings",
    "Remedy": "opcost.Report.remedies",
    "TimedCall": "opcost.Report.timeline",
    "Measurement": "opcost.Report.measurement",
    "Ceilings": "Measurement.ceilings",
    "MemoryLevel": "Ceilings.levels",
    "Estimate": "opcost.Report.on",
    "Collective": "opcost.Report.collectives",
    "Traffic": "opcost.Report.by_collective",
    "Rank": "opcost.Report.ranks",
    "Swaps": "opcost.Report.accelerated",
    "Quantization": "opcost.Acceleration.quantization",
    "WiderLayer": "Quantization.wider",
    "Swap": "opcost.Acceleration.swaps",
    "Left": "opcost.Acceleration.left",
    "Comparison": "opcost.table",
    "Fused": "opcost.fuse",
}
"""The manual's name for each result type, and a public name that gives one. The class is found from that
name's annotation, so the class itself may be moved or renamed."""

INTERNAL = (
    r"Comparison\.(?!(save|records|reports|failures)$).*",
    r"KVCache\.longest_within",
    r"Traffic\.total",
    r"opcost\.nn\.\w+\.(?!forward$|beta$).*",
)
"""Members that have no leading underscore only because opcost's other modules use them."""

PROTOCOL_METHODS = {
    "__call__",
    "__enter__",
    "__exit__",
    "__getitem__",
    "__iter__",
    "__len__",
    "__add__",
    "__mul__",
}


class PublicName(NamedTuple):
    name: str
    kind: str
    """One of "module", "class", "result", "function", "method" and "attribute"."""
    value: Any
    doc: str
    annotation: str = ""
    """The type of an attribute, or of what a function returns, as the source spells it."""
    module: str = ""
    """The module whose source holds that annotation."""


def public_names() -> dict[str, PublicName]:
    """Return every public name, in the order of the API reference."""
    found: dict[str, PublicName] = {}
    for module in map(import_module, MODULES):
        found[module.__name__] = PublicName(module.__name__, "module", module, inspect.getdoc(module))
        found |= {item.name: item for item in _module_members(module)}
    for name, source in RESULT_TYPES.items():
        if source in found:
            cls = _annotated_class(found[source])
            found[name] = PublicName(name, "result", cls, _own_doc(cls))
            found |= {item.name: item for item in _class_members(name, cls)}
    return found


def is_ours(value: Any) -> bool:
    return (getattr(value, "__module__", None) or "").partition(".")[0] == "opcost"


def parameters_of(item: PublicName) -> list[inspect.Parameter] | None:
    """Return the parameters that a user passes, or None if opcost doesn't define the call."""
    function = item.value.__init__ if item.kind == "class" else item.value
    # Only `accelerate` makes an Acceleration.
    if item.kind not in ("class", "function", "method") or item.name == "opcost.Acceleration":
        return None
    if not is_ours(function):
        return None
    parameters = inspect.signature(function).parameters.values()
    return [parameter for parameter in parameters if parameter.name != "self"]


def spelled(parameters: list[inspect.Parameter]) -> list[str]:
    """Spell parameters as a `def` would, with `/` and `*` but no annotations: `["x", "*", "dim=0"]`."""
    words = []
    for before, parameter in zip([None, *parameters], [*parameters, None], strict=True):
        kinds = [getattr(p, "kind", None) for p in (before, parameter)]
        if kinds[0] == inspect.Parameter.POSITIONAL_ONLY != kinds[1]:
            words.append("/")
        if kinds[1] == inspect.Parameter.KEYWORD_ONLY and kinds[0] not in (
            kinds[1],
            parameter.VAR_POSITIONAL,
        ):
            words.append("*")
        if parameter is not None:
            word = str(parameter.replace(annotation=parameter.empty))
            words.append(re.sub(r"<function (\S+) at \w+>", r"\1", word))
    return words


def _module_members(module: ModuleType) -> Iterator[PublicName]:
    names = getattr(module, "__all__", None) or [
        name
        for name, value in vars(module).items()
        if name[0] != "_" and inspect.isfunction(value) and value.__module__ == module.__name__
    ]
    for short in sorted(names, key=lambda name: (name[0].isupper(), name[0] == "_", name)):
        name, value = f"{module.__name__}.{short}", getattr(module, short)
        if inspect.isclass(value):
            yield PublicName(name, "class", value, _own_doc(value))
            yield from _class_members(name, value)
        elif callable(value):
            yield _function(name, "function", value)
        elif not inspect.ismodule(value):
            yield PublicName(name, "attribute", None, "")
        elif name not in MODULES:
            raise LookupError(f"{name} is a public module: add it to MODULES in {__file__}")


def _class_members(prefix: str, cls: type) -> Iterator[PublicName]:
    members: dict[str, PublicName] = {}
    for base in filter(is_ours, reversed(cls.__mro__)):
        described = _described_attributes(base)
        for short, annotation, own_doc in _declared_attributes(base):
            doc = own_doc or described.get(short, "")
            members[short] = PublicName(
                f"{prefix}.{short}", "attribute", None, doc, annotation, base.__module__
            )
        for short, value in vars(base).items():
            if isinstance(value, property | cached_property):
                getter = value.fget if isinstance(value, property) else value.func
                members[short] = _function(f"{prefix}.{short}", "attribute", getter)
            elif isinstance(value, staticmethod | classmethod) or inspect.isfunction(value):
                members[short] = _function(f"{prefix}.{short}", "method", getattr(base, short))
    for short, member in members.items():
        is_internal = any(re.fullmatch(pattern, member.name) for pattern in INTERNAL)
        if (short[0] != "_" or short in PROTOCOL_METHODS) and not is_internal:
            yield member


def section_entries(body: str) -> Iterator[tuple[str, str]]:
    """Yield the name and the text of each entry in the body of a docstring's section, such as `Args:`."""
    for entry in re.split(r"\n(?=\S)", textwrap.dedent(body)):
        name, _, text = entry.partition(": ")
        yield name, text


def _described_attributes(cls: type) -> dict[str, str]:
    """Return what a class's docstring says of each attribute, under `Attributes:` or `Args:`."""
    bodies = re.findall(r"^(?:Args|Attributes):\n((?: .*\n?)+)", _own_doc(cls), re.MULTILINE)
    entries = (entry for body in bodies for entry in section_entries(body))
    return {name: text for names, text in entries for name in names.split(", ")}


def _function(name: str, kind: str, function: Any) -> PublicName:
    returns = getattr(function, "__annotations__", {}).get("return", "")
    annotation = returns if isinstance(returns, str) else inspect.formatannotation(returns)
    return PublicName(name, kind, function, _own_doc(function), annotation, function.__module__)


def _own_doc(value: Any) -> str:
    """Return the docstring that the source gives: not a base class's, nor one that `dataclass` made up."""
    doc = inspect.cleandoc(value.__doc__ or "")
    return "" if inspect.isclass(value) and doc.startswith(f"{value.__name__}(") else doc


@cache
def _source(module: str) -> tuple[ast.Module, list[str]]:
    text = inspect.getsource(sys.modules[module])
    return ast.parse(text), text.splitlines()


def _declared_attributes(cls: type) -> Iterator[tuple[str, str, str]]:
    """Yield the name, annotation and description of each field, and of each attribute that `__init__` sets.

    The description is the string under the declaration, or else the comment beside it.
    """
    tree, lines = _source(cls.__module__)
    body = next(n for n in tree.body if isinstance(n, ast.ClassDef) and n.name == cls.__name__).body
    constructor = next((n.body for n in body if getattr(n, "name", "") == "__init__"), [])
    for statements, pattern in ((body, r"^(\w+)$"), (constructor, r"\bself\.(\w+)")):
        for node, following in zip(statements, [*statements[1:], None], strict=False):
            if not isinstance(node, ast.Assign | ast.AnnAssign):
                continue
            text = getattr(following, "value", None) if isinstance(following, ast.Expr) else None
            comments = re.findall(
                r"  # (?!type:|noqa)(.*)", "\n".join(lines[node.lineno - 1 : node.end_lineno])
            )
            doc = inspect.cleandoc(text.value) if isinstance(text, ast.Constant) else " ".join(comments)
            is_annotated = isinstance(node, ast.AnnAssign)
            for name in re.findall(pattern, ast.unparse(node.target if is_annotated else node.targets[0])):
                yield name, ast.unparse(node.annotation) if is_annotated else "", doc


def _annotated_class(item: PublicName) -> type:
    """Return the opcost class that an annotation mentions, even one imported only for type checking."""
    imported_from = {
        alias.name: node.module
        for node in ast.walk(_source(item.module)[0])
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }
    for word in re.findall(r"\w+", item.annotation):
        value = getattr(import_module(imported_from.get(word, item.module)), word, None)
        if inspect.isclass(value) and is_ours(value):
            return value
    raise LookupError(f"the annotation of {item.name} names no class of opcost's")
