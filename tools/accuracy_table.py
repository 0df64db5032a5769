"""Write the table of docs/contributing/accuracy.md from the sweep's record.

python -m tools.accuracy_table
"""

import json
import re
from pathlib import Path

from tools.accuracy import ACTIVATIONS
from tools.sweep_accuracy import RECORD

PAGE = Path(__file__).parents[1] / "docs" / "contributing" / "accuracy.md"
MARK = "<!-- worst errors -->"


def table():
    """Return the Markdown table of each activation's worst float32 errors, ours beside torch's."""
    record = json.loads(RECORD.read_text())
    lines = ["| Activation | Value, ULP | torch's | Gradient, relative | torch's |", "|---" * 5 + "|"]
    for name in ACTIVATIONS:
        errors = record[name]["float32"]
        worst = [errors[side][part] for part in ("value", "slope") for side in ("ours", "torchs")]
        cells = [f"{error:.3g} at {x:.9g}" if error else "0" for error, x in worst]
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(
        re.sub(f"{MARK}.*{MARK}", f"{MARK}\n\n{table()}\n\n{MARK}", PAGE.read_text(), flags=re.DOTALL)
    )
