"""Check the CUDA back end on a GPU, and time it. It needs only opcost's dependencies.

    python tools/gpu_check.py [SECTION ...] [--device cuda:1] [--output gpu_check.json]

It prints a table, and writes each result to the JSON file as it arrives. The exit status is 1 if a check
failed or was left unrun. A slow kernel or model is shown and doesn't change it.
"""

import argparse
import json
import os
import platform
import sys
import time
import types
from collections import Counter
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "src"))
for _name in ("tests", "tools"):  # an installed package of either name would hide our folder
    if _name not in sys.modules:
        sys.modules[_name] = types.ModuleType(_name)
        sys.modules[_name].__path__ = [str(ROOT / _name)]

import torch  # noqa: E402

from opcost.backends.cuda.support import obstacle  # noqa: E402
from tools.gpu import bounds, compiled, counts, kernels, layers, memory, models, runtime, speed  # noqa: E402
from tools.gpu.workers import Check, run_checks, unrun  # noqa: E402


class Section(NamedTuple):
    checks: Callable
    """Maps a device, and whether this is a rehearsal, to the section's checks by name."""
    seconds: float
    """Its part of the default time limit."""
    is_timed: bool = False
    """Whether its checks need the device to themselves."""
    table: Callable | None = None
    """Makes lines of text from what the checks that passed have found."""


SECTIONS = {
    "huge": Section(kernels.huge_checks, 90),
    "counts": Section(counts.checks, 60),
    "library": Section(kernels.library_checks, 90),
    "contract": Section(kernels.contract_checks, 180),
    "layers": Section(layers.checks, 120),
    "compile": Section(compiled.checks, 120),
    "memory": Section(memory.checks, 60),
    "runtime": Section(runtime.checks, 120, is_timed=True),
    "bounds": Section(bounds.checks, 120, is_timed=True),
    "speed": Section(speed.checks, 240, is_timed=True, table=speed.table),
    "models": Section(models.checks, 540, is_timed=True, table=models.table),
}
STATUSES = ("passed", "failed", "skipped", "unrun")


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--output", type=Path, default=Path("gpu_check.json"))
    parser.add_argument(
        "--seconds", type=float, help="stop after so long (default: 1 to 9 minutes a section)"
    )
    parser.add_argument("--workers", type=int, default=min(8, os.cpu_count() or 1))
    parser.add_argument("--rehearse", action="store_true", help="try the script itself: tiny, on the CPU")
    options = parser.parse_args(arguments)
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)!r}: choose from {', '.join(SECTIONS)}")
    if options.seconds is not None and not options.seconds > 0:
        parser.error("--seconds must be above 0")
    if options.workers < 1:
        parser.error("--workers must be at least 1")
    if not options.output.parent.is_dir():
        parser.error(f"there is no folder {options.output.parent}")
    if options.rehearse:
        options.device = "cpu"
    elif not options.device.startswith("cuda") or not torch.cuda.is_available():
        parser.error(f"torch finds no GPU as {options.device!r} (--rehearse tries the script without one)")
    elif reason := obstacle(torch.device(options.device)):
        parser.error(f"opcost's kernels don't run on {options.device}: {reason}")
    return options


def environment(device):
    found = {
        "device": torch.cuda.get_device_name(device) if device != "cpu" else "a rehearsal on the CPU",
        "python": platform.python_version(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "triton": getattr(sys.modules.get("triton"), "__version__", None),
    }
    return found | {"llvmlite": next((d.version for d in metadata.distributions(name="llvmlite")), None)}


def run(options):
    """Checks share the GPU, since their time goes to compiling. Timings then have it to themselves."""
    start, names = time.monotonic(), list(dict.fromkeys(options.sections or SECTIONS))
    record = {"format": 1, **environment(options.device), "seconds": 0.0, "results": []}

    def save():
        record["seconds"] = round(time.monotonic() - start, 1)
        options.output.write_text(json.dumps(record, indent=1), encoding="utf-8")

    total, deadline, phases = sum(SECTIONS[name].seconds for name in names), start, []
    for is_timed in (False, True):
        chosen = {name: SECTIONS[name] for name in names if SECTIONS[name].is_timed == is_timed}
        checks = [
            Check(name, *check)
            for name, section in chosen.items()
            for check in section.checks(options.device, options.rehearse).items()
        ]
        deadline += sum(section.seconds for section in chosen.values()) * (options.seconds or total) / total
        phases.append((checks, unrun(checks), 1 if is_timed else options.workers, deadline))
        record["results"] += phases[-1][1]
    for phase in phases:
        run_checks(*phase, options.device, save)
    save()
    return record


def table(record):
    results = record["results"]
    lines = [
        ", ".join(f"{key}: {value}" for key, value in record.items() if key not in ("format", "results"))
    ]
    lines += ["", f"{'section':10}" + "".join(f"{status:>9}" for status in STATUSES)]
    for section in dict.fromkeys(result["section"] for result in results):
        tally = Counter(result["status"] for result in results if result["section"] == section)
        lines.append(f"{section:10}" + "".join(f"{tally[status]:9}" for status in STATUSES))
    for name, section in SECTIONS.items():
        rows = {r["name"]: r["found"] for r in results if r["section"] == name and r["status"] == "passed"}
        if rows and section.table:
            lines += ["", *section.table(rows)]
    for status in ("skipped", "failed"):
        chosen = [result for result in results if result["status"] == status]
        lines += [""] * bool(chosen)
        lines += [f"{status}: {r['section']} {r['name']}: {r['reason']}"[:160] for r in chosen[:12]]
        lines += [f"and {len(chosen) - 12} more"] * (len(chosen) > 12)
    return "\n".join(lines)


def main(arguments=None):
    options = parse(arguments)
    record = run(options)
    print(table(record), flush=True)
    print(f"\nWrote {options.output}")
    return int(any(result["status"] in ("failed", "unrun") for result in record["results"]))


if __name__ == "__main__":
    sys.exit(main())
