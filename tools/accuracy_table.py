"""Write the table of docs/accuracy.md from the sweep's record.

python -m tools.accuracy_table
"""

import json
import re
from pathlib import Path

from tools.accuracy import ACTIVATIONS
from tools.sweep_accuracy import RECORD

PAGE = Path(__file__).parents[1] / "docs" / "accuracy.md"
MARK = "<!-- worst errors -->"


def table():
    """Return the Markdown table of each activation's worst errors, ours beside torch's."""
    record = json.loads(RECORD.read_text())
    lines = ["| Activation | dtype | Value, ULP | torch's | Gradient, relative | torch's |", "|---" * 6 + "|"]
    for dtype in ("float32", "bfloat16", "float16"):
        for name in ACTIVATIONS:
            worst = [
                record[name][dtype][side][part] for part in ("value", "slope") for side in ("ours", "torchs")
            ]
            cells = [f"{error:.3g} at {x:.9g}" if error else "0" for error, x in worst]
            lines.append(f"| {name} | {dtype} | {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(
        re.sub(f"{MARK}.*{MARK}", f"{MARK}\n\n{table()}\n\n{MARK}", PAGE.read_text(), flags=re.DOTALL)
    )
