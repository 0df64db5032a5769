"""Write the tables and the chart of docs/benchmarks.md from benchmarks/results/kernels.csv."""

import itertools
import re
from pathlib import Path
from statistics import geometric_mean, median, quantiles

from kernel_speed import NAMES, SHAPES, load
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
PEERS = {"eager": "e", "compile": "c", "onnxruntime": "o", "huge_pages": "h"}
MODES = {"forward": "forward", "backward": "with backward"}
ROWS = load()


def ratio(row, peer):
    return float(row[f"{peer}_us"]) / float(row["opcost_us"])


def fastest(row):
    return min((peer for peer in PEERS if row[f"{peer}_us"]), key=lambda peer: ratio(row, peer))


def short(value):
    return f"{value:.0f}" if value >= 9.95 else f"{value:.1f}" if value >= 2 else f"{value:.2f}"


def table(head, rows):
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def cell(row):
    peer = fastest(row)
    text = short(ratio(row, "eager"))
    if peer != "eager":
        text += f" / {short(ratio(row, peer))}{PEERS[peer]}"
    return f"**{text}**" if ratio(row, peer) < 1 else text


def everything():
    columns = list(itertools.product("12", SHAPES))
    return table(
        ["Kernel", "dtype", "Mode", *(f"{shape}, {threads}T" for threads, shape in columns)],
        [
            [name, dtype, MODES[mode], *(cell(ROWS[name, shape, dtype, n, mode]) for n, shape in columns)]
            for mode, dtype, name in itertools.product(MODES, ("float32", "bfloat16"), NAMES)
        ],
    )


def summary():
    lines = []
    large = [row for row in ROWS.values() if row["shape"] in SHAPES[1:]]
    groups = {
        f"{dtype}, {MODES[mode]}": [row for row in large if (row["dtype"], row["mode"]) == (dtype, mode)]
        for mode, dtype in itertools.product(MODES, ("float32", "bfloat16"))
    }
    for label, rows in (groups | {"All": large}).items():
        means = [
            short(geometric_mean(found))
            if (found := [ratio(r, peer) for r in rows if r[f"{peer}_us"]])
            else ""
            for peer in PEERS
        ]
        best = [ratio(row, fastest(row)) for row in rows]
        losses = f"{sum(value < 1 for value in best)} of {len(best)}"
        lines.append([label, *means, short(geometric_mean(best)), losses, short(min(best))])
    peers = ["Eager", "`torch.compile`", "ONNX Runtime", "Huge pages", "Fastest peer"]
    spreads = [float(row[key]) for row in ROWS.values() for key in row if key.endswith("spread") and row[key]]
    return (
        table(["128x768 and up", *peers, "Cells lost", "Worst cell"], lines)
        + f"\n\nThe spread of a timing is {median(spreads):.0%} in the median, "
        + f"and over {quantiles(spreads, n=10)[-1]:.0%} in a tenth of them."
    )


def floors():
    def times(row):
        return f"{float(row['opcost_us']):,.0f} us, {1 / ratio(row, 'floor'):.1f}"

    return table(
        ["Kernel", *SHAPES[1:]],
        [
            [name, *(times(ROWS[name, shape, "float32", "1", "forward"]) for shape in SHAPES[1:])]
            for name in NAMES
        ],
    )


def chart():
    figure = Figure(figsize=(10, 5), layout="constrained")
    labels = {"eager": "eager torch", "compile": "torch.compile", "onnxruntime": "ONNX Runtime"}
    panels = figure.subplots(1, len(SHAPES) - 1, sharex=True, sharey=True)
    for axes, shape in zip(panels, SHAPES[1:], strict=True):
        rows = [ROWS[name, shape, "float32", "1", "forward"] for name in NAMES]
        for (peer, label), marker in zip(labels.items(), "os^", strict=True):
            points = [(ratio(row, peer), at) for at, row in enumerate(rows) if row[f"{peer}_us"]]
            axes.plot(*zip(*points, strict=True), marker, label=label, alpha=0.85)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xscale="log", title=shape)
        axes.set_xticks([1, 2, 5, 10, 20, 50], ["1", "2", "5", "10", "20", "50"])
        axes.grid(alpha=0.25)
    panels[0].set_yticks(range(len(NAMES)), NAMES)
    panels[0].invert_yaxis()
    figure.supxlabel(
        "opcost's speed as a multiple of each peer's (float32, forward, one thread)", size="medium"
    )
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(DOCS / "benchmarks.png", dpi=90)


def main():
    page = DOCS / "benchmarks.md"
    text = page.read_text()
    for part in (summary, floors, everything):
        mark = f"<!-- {part.__name__} -->"
        text = re.sub(f"{mark}.*{mark}", f"{mark}\n\n{part()}\n\n{mark}", text, flags=re.DOTALL)
    page.write_text(text)
    chart()


if __name__ == "__main__":
    main()
