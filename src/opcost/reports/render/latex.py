"""A table in LaTeX, with booktabs' rules."""

from __future__ import annotations

import html
import re
from collections.abc import Sequence

from opcost.reports.render.grid import Table

# pdfLaTeX stops at a Greek letter in text, and names such as beta-VAE are written with one.
_GREEK_NAMES = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon "
    "phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
)
_GREEK = {html.unescape(f"&{name};"): name for name in _GREEK_NAMES.split()}
_ESCAPES = {
    **{letter: f"$\\{name}$" for letter, name in _GREEK.items()},
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # After a row's \\, these would be read as its options.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
}


def escape(text: str) -> str:
    """Text that LaTeX prints as it is."""
    escaped = "".join(_ESCAPES.get(character, character) for character in text)
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)  # Pairs of these would become dashes and quotes.


def _row(cells: Sequence[str]) -> str:
    return " & ".join(map(escape, cells)) + r" \\"


def to_latex(
    table: Table, caption: str, text_columns: int, notes: Sequence[str] = (), label: str = ""
) -> str:
    """A floating table. The first columns are text, and the rest figures. Notes are comments after it."""
    head = _row(table.header)
    rows = [_row(cells) for _, cells in table.rows]
    alignment = "l" * text_columns + "r" * (len(table.header) - text_columns)
    lines = [
        r"% Needs \usepackage{booktabs}.",
        r"\begin{table}",
        r"  \centering",
        rf"  \caption{{{escape(caption)}}}",
    ]
    if label:
        lines.append(rf"  \label{{{label}}}")
    lines += [
        rf"  \begin{{tabular}}{{{alignment}}}",
        *(f"    {line}" for line in (r"\toprule", head, r"\midrule", *rows, r"\bottomrule")),
        r"  \end{tabular}",
        r"\end{table}",
        *(f"% {line}" for note in notes for line in note.splitlines()),
    ]
    return "\n".join(lines) + "\n"
