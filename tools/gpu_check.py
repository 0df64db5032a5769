"""Check the CUDA back end on a GPU, and time it. It needs only opcost's dependencies.

    python tools/gpu_check.py [SECTION ...] [--device cuda:1] [--output gpu_check.json]

It prints a table and writes every result as JSON. The exit status is 1 if a check failed or was
left unrun. A missed speed target is shown and doesn't change it.
"""

import argparse
import json
import os
import platform
import sys
import time
import types
from collections import Counter
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "src"))
for _name in ("tests", "tools"):  # an installed package of either name would hide our folder
    if _name not in sys.modules:
        sys.modules[_name] = types.ModuleType(_name)
        sys.modules[_name].__path__ = [str(ROOT / _name)]

import torch  # noqa: E402

from opcost.backends.cuda.support import obstacle  # noqa: E402
from tools.gpu import counts, kernels, runtime, speed  # noqa: E402
from tools.gpu.workers import Job, run_jobs  # noqa: E402

SECTIONS = {
    "huge": kernels.huge_jobs,
    "counts": counts.jobs,
    "library": kernels.library_jobs,
    "contract": kernels.contract_jobs,
    "runtime": runtime.jobs,
    "speed": speed.jobs,
}
"""Each maps a device, and whether this is a rehearsal, to its checks by name."""
TIMED = ("runtime", "speed")
STATUSES = ("passed", "failed", "skipped", "unrun")


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--output", type=Path, default=Path("gpu_check.json"))
    parser.add_argument("--seconds", type=float, default=450, help="stop after so long (default: 450)")
    parser.add_argument("--workers", type=int, default=min(8, os.cpu_count() or 1))
    parser.add_argument("--rehearse", action="store_true", help="try the script itself: tiny, on the CPU")
    options = parser.parse_args(arguments)
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)!r}: choose from {', '.join(SECTIONS)}")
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
    start, jobs = time.monotonic(), []
    for section in dict.fromkeys(options.sections or SECTIONS):
        checks = SECTIONS[section](options.device, options.rehearse)
        jobs += [Job(section, name, check) for name, check in checks.items()]
    timings = [job for job in jobs if job.section in TIMED]
    checks = [job for job in jobs if job.section not in TIMED]
    share = 0.55 if timings else 1
    results = run_jobs(checks, options.workers, start + share * options.seconds, options.device)
    results += run_jobs(timings, 1, start + options.seconds, options.device)
    seconds = round(time.monotonic() - start, 1)
    return {"format": 1, **environment(options.device), "seconds": seconds, "results": results}


def table(record):
    results = record["results"]
    lines = [
        ", ".join(f"{key}: {value}" for key, value in record.items() if key not in ("format", "results"))
    ]
    lines += ["", f"{'section':10}" + "".join(f"{status:>9}" for status in STATUSES)]
    for section in dict.fromkeys(result["section"] for result in results):
        tally = Counter(result["status"] for result in results if result["section"] == section)
        lines.append(f"{section:10}" + "".join(f"{tally[status]:9}" for status in STATUSES))
    if timings := [r for r in results if r["section"] == "speed" and r["status"] == "passed"]:
        lines += ["", *speed.table({r["name"]: r["found"] for r in timings})]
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
    options.output.write_text(json.dumps(record, indent=1), encoding="utf-8")
    print(f"\nWrote {options.output}")
    return int(any(result["status"] in ("failed", "unrun") for result in record["results"]))


if __name__ == "__main__":
    sys.exit(main())
