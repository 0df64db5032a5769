"""Parameter counts, fvcore's two Markdown tables, and its printed model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from textwrap import indent

from torch import nn

from opcost.compat.fvcore.analysis import ActivationCountAnalysis, FlopCountAnalysis
from opcost.reports.report import lineage

# A row's text by column. A parameter's row has only the first column, and an uncalled module's has blanks.
_Cells = dict[int, str]


def parameter_count(model: nn.Module) -> defaultdict[str, int]:
    """Return the number of elements in each parameter and each module of ``model``, by name.

    A module's count includes its children's, and "" names the whole model.
    """
    sizes: defaultdict[str, int] = defaultdict(int)
    for name, parameter in model.named_parameters():
        for holder in reversed(list(lineage(name))):
            sizes[holder] += parameter.numel()
    return sizes


def parameter_count_table(model: nn.Module, max_depth: int = 3) -> str:
    """Format `parameter_count` as a Markdown table, with each parameter's shape.

    Args:
        model: The module whose parameters to list.
        max_depth: The deepest level of names to show.

    Returns:
        The table as text.
    """
    sizes, shapes = parameter_count(model), _shapes(model)
    rows = [["model", _rounded(sizes.pop("", 0), 1, largest="G")]]
    for name, size in sizes.items():
        if (depth := name.count(".") + 1) <= max_depth:
            figure = shapes.get(name) or _rounded(size, 1, largest="G")
            rows.append([" " * depth + name, " " * depth + figure])
    return _markdown(["name", "#elements or shape"], rows)


def flop_count_table(
    flops: FlopCountAnalysis,
    max_depth: int = 3,
    activations: ActivationCountAnalysis | None = None,
    show_param_shapes: bool = True,
) -> str:
    """Format each module's parameters and MACs as a Markdown table.

    Args:
        flops: The analysis to show.
        max_depth: The deepest level of modules to show.
        activations: An `ActivationCountAnalysis` to show in another column.
        show_param_shapes: Whether each parameter gets a row with its shape.

    Returns:
        The table as text.
    """
    analyses = [flops] if activations is None else [flops, activations]
    columns = [parameter_count(flops._model), *(analysis.by_module() for analysis in analyses)]
    blanks = [set(), *(analysis.uncalled_modules() for analysis in analyses)]
    shapes = _shapes(flops._model)
    names = dict.fromkeys(name for column in columns for name in column)
    shown = {holder for name in names if any(c.get(name) for c in columns) for holder in lineage(name)} | {""}
    cells: dict[str, _Cells] = {}
    for name in names:
        if name in shapes and show_param_shapes and name in shown:
            cells[name] = {0: shapes[name]}
        elif name in shown and name not in shapes:
            cells[name] = {
                index: "" if name in blanks[index] else _rounded(column[name], 3)
                for index, column in enumerate(columns)
                if name in column
            }
    parameters = "#parameters or shape" if show_param_shapes else "#parameters"
    headings = ["module", parameters, "#flops", "#activations"]
    rows = [
        [" " * depth + name, *(" " * depth + row[i] if i in row else "" for i in range(len(columns)))]
        for depth, name, row in _tree(cells, max_depth)
    ]
    return _markdown(headings[: len(columns) + 1], rows)


def flop_count_str(flops: FlopCountAnalysis, activations: ActivationCountAnalysis | None = None) -> str:
    """Format a model as ``print`` shows it, adding each module's parameters and MACs.

    Args:
        flops: The analysis to show.
        activations: An `ActivationCountAnalysis` to show too.

    Returns:
        The model as text.
    """
    analyses = {"#flops": flops} if activations is None else {"#flops": flops, "#acts": activations}
    uncalled = {label: analysis.uncalled_modules() for label, analysis in analyses.items()}
    columns = {"#params": parameter_count(flops._model)} | {
        label: analysis.by_module() for label, analysis in analyses.items()
    }
    any_uncalled = set().union(*uncalled.values())
    always = any_uncalled or {""}
    known = {name for name, _ in flops._model.named_modules()}

    def figures(name: str) -> list[str]:
        if name not in known or not (name in always or any(c.get(name) for c in columns.values())):
            return []
        cells = (
            f"{label}: {'N/A' if name in uncalled.get(label, ()) else _rounded(column.get(name, 0), 2)}"
            for label, column in columns.items()
        )
        return [", ".join(cells)]

    def show(module: nn.Module, name: str) -> str:
        own = [*module.extra_repr().splitlines(), *figures(name)]
        children = [
            f"({key}): {show(child, f'{name}.{key}'.lstrip('.'))}"
            for key, child in module._modules.items()
            if child is not None
        ]
        body = "\n".join([*own, *children])
        inside = f"\n{indent(body, '  ')}\n" if children or len(own) > 1 else body
        return f"{module._get_name()}({inside})"

    legend = "N/A marks a module that wasn't called. Work done through its other methods is in its parent.\n"
    text = show(flops._model, "")
    return legend + text if any_uncalled else text


def _tree(cells: Mapping[str, _Cells], max_depth: int) -> Iterator[tuple[int, str, _Cells]]:
    """Yield each row's depth, name and cells. An only child with its parent's figures replaces the parent."""
    children = defaultdict(list)
    for name in filter(None, cells):
        children[name.rpartition(".")[0]].append(name)
    pending, root = [(0, "")], ""
    while pending:
        depth, name = pending.pop()
        row = cells[name]
        while len(children[name]) == 1 and _agree(row, child := cells[children[name][0]]):
            name, row = children[name][0], {index: row[index] or child[index] for index in row}
        yield depth, name.removeprefix(f"{root}.") or "model", row
        if depth == 0:
            root = name
        if depth < max_depth:
            pending += [(depth + 1, child_name) for child_name in reversed(children[name])]


def _agree(first: _Cells, second: _Cells) -> bool:
    """Return whether two rows have the same columns and the same figures, ignoring blanks."""
    return first.keys() == second.keys() and all(len({first[i], second[i]} - {""}) < 2 for i in first)


def _shapes(model: nn.Module) -> dict[str, str]:
    return {name: str(tuple(parameter.shape)) for name, parameter in model.named_parameters()}


def _rounded(number: float, decimals: int, largest: str = "P") -> str:
    """Format a number as fvcore does, using each prefix from a tenth of its size: 128 is "0.128K"."""
    for power in range("KMGTP".index(largest) + 1, 0, -1):
        if number > 1000**power / 10:
            digits = f"{number / 1000**power:.{decimals}f}"
            return (digits.rstrip("0").rstrip(".") if decimals > 1 else digits) + "KMGTP"[power - 1]
    return str(number)


def _markdown(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(len(heading) + 2, *(len(row[i]) for row in rows)) for i, heading in enumerate(headings)]

    def line(cells: Iterable[str]) -> str:
        return "| " + " | ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True)) + " |"

    rule = "|" + "|".join(":".ljust(width + 2, "-") for width in widths) + "|"
    return "\n".join([line(headings), rule, *map(line, rows)])
