"""Write the tables and the chart of docs/benchmarks.md from benchmarks/results/kernels.csv."""

import itertools
import re
from pathlib import Path
from statistics import geometric_mean, median, quantiles

from kernel_speed import NAMES, SHAPES, load
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
PEERS = {
    "eager": "Eager",
    "compile": "`torch.compile`",
    "onnxruntime": "ONNX Runtime",
    "huge_pages": "Huge pages",
}
MODES = {"forward": "forward", "backward": "with backward"}
ROWS = load()


def ratio(row, peer):
    """Return the speedup over a peer: its time divided by opcost's."""
    return float(row[f"{peer}_us"]) / float(row["opcost_us"])


def fastest(row):
    return min((peer for peer in PEERS if row[f"{peer}_us"]), key=lambda peer: ratio(row, peer))


def short(value):
    return f"{value:.0f}" if value >= 9.95 else f"{value:.1f}" if value >= 2 else f"{value:.2f}"


def table(head, rows):
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def comparison(heading, groups):
    """Return a table with a line for each group of cases: mean speedups, losses and the worst case."""
    lines = []
    for label, rows in groups.items():
        ratios = [[ratio(row, peer) for row in rows if row[f"{peer}_us"]] for peer in PEERS]
        means = [short(geometric_mean(found)) if found else "" for found in ratios]
        best = [ratio(row, fastest(row)) for row in rows]
        losses = f"{sum(value < 1 for value in best)} of {len(best)}"
        lines.append([label, *means, short(geometric_mean(best)), losses, short(min(best))])
    return table([heading, *PEERS.values(), "Fastest peer", "Losses", "Worst case"], lines)


def shapes():
    groups = {shape: [row for row in ROWS.values() if row["shape"] == shape] for shape in SHAPES}
    return comparison("Shape", groups | {"All four": list(ROWS.values())})


def modes():
    large = [row for row in ROWS.values() if row["shape"] in SHAPES[1:]]
    groups = {
        f"{dtype}, {MODES[mode]}": [row for row in large if (row["dtype"], row["mode"]) == (dtype, mode)]
        for mode, dtype in itertools.product(MODES, ("float32", "bfloat16"))
    }
    return comparison("Without 1x768", groups | {"All": large})


def kernels():
    peers = ["eager", "compile", "onnxruntime"]
    lines = []
    for name in NAMES:
        row = ROWS[name, "512x3072", "float32", "1", "forward"]
        lines.append([f"`{name}`", *(short(ratio(row, peer)) if row[f"{peer}_us"] else "" for peer in peers)])
    return table(["Kernel", *(PEERS[peer] for peer in peers)], lines)


def spread():
    spreads = [float(row[key]) for row in ROWS.values() for key in row if key.endswith("spread") and row[key]]
    return (
        f"The median spread is {median(spreads):.0%} of the time, "
        f"and the spread is over {quantiles(spreads, n=10)[-1]:.0%} in a tenth of the timings."
    )


def floors():
    def times(row):
        return f"{float(row['opcost_us']):,.0f} us", f"{1 / ratio(row, 'floor'):.1f}"

    lines = [
        [
            f"`{name}`",
            *(text for shape in SHAPES[1:] for text in times(ROWS[name, shape, "float32", "1", "forward"])),
        ]
        for name in NAMES
    ]
    return table(["Kernel", *(title for shape in SHAPES[1:] for title in (shape, "Over copy time"))], lines)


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
    for part in (shapes, modes, kernels, spread, floors):
        mark = f"<!-- {part.__name__} -->"
        text = re.sub(f"{mark}.*{mark}", f"{mark}\n\n{part()}\n\n{mark}", text, flags=re.DOTALL)
    page.write_text(text)
    chart()


if __name__ == "__main__":
    main()
