"""What the benchmarks share: the command line, the saved results, and writing their tables in docs/speed.md.

A benchmark is a list of named cases, a function that measures one, and a function that makes tables.
"""

import argparse
import json
import os
import platform
import sys
import time
import traceback
from datetime import date
from importlib.metadata import version
from pathlib import Path

import torch

from opcost.hardware import device_name

PAGE = Path(__file__).parents[1] / "docs" / "speed.md"
RESULTS = Path(__file__).parent / "results"


def run(name, description, cases, measure, tables, *, peers=(), slow_cases=(), rounds=5):
    """Measure the cases that the command line chooses, and save and publish the results after each.

    `measure(case, rounds)` gives a case's figures as JSON data. `tables(results)` takes those by case, and
    gives Markdown tables. `peers` are the packages whose versions matter. A case that fails stops no other.
    """
    parser = argparse.ArgumentParser(f"python -m benchmarks.{name}", description=description)
    parser.add_argument("words", nargs="*", help="run only the cases whose names hold one of these")
    parser.add_argument("--all", action="store_true", help="add the slow cases, if there are any")
    parser.add_argument("--list", action="store_true", help="only print the cases' names")
    parser.add_argument("--rounds", type=int, default=rounds, help="the turns that each contender takes")
    options = parser.parse_args()
    offered = [*cases, *slow_cases] if options.all else cases
    words = [word.lower() for word in options.words or [""]]
    chosen = [case for case in offered if any(word in case.lower() for word in words)]
    if not chosen:
        parser.error("no case has such a name; see --list")
    if options.list:
        print(*chosen, sep="\n")
        return

    setting, failed = describe_setting(peers), []
    results = load(name, setting)
    for case in chosen:
        start = time.perf_counter()
        try:
            results[case] = measure(case, options.rounds)
        except Exception:
            traceback.print_exc()
            failed.append(case)
            continue
        print(f"{case} ({time.perf_counter() - start:.0f} s): {to_json(results[case])}", flush=True)
        results = {each: results[each] for each in (*cases, *slow_cases) if each in results}
        save(name, setting, results)
        publish(name, setting, tables(results))
    if failed:
        sys.exit(f"These cases failed: {', '.join(failed)}")


def describe_setting(peers):
    """Return the machine, the versions and the day of this run."""
    processor = f"{device_name(torch.device('cpu'))} ({torch.backends.cpu.get_cpu_capability()})"
    versions = ", ".join(f"{package} {version(package)}" for package in ("torch", *peers))
    return f"{os.cpu_count()} cores of {processor}, {platform.system()}, {versions}, {date.today()}"


def to_json(figures):
    """Return figures as one line of JSON, with four significant digits."""
    return json.dumps(json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.4g}")))


def load(name, setting):
    """Return the saved results if they are from this setting, so that a run can be finished in parts."""
    path = RESULTS / f"{name}.json"
    if not path.exists():
        return {}
    saved = json.loads(path.read_text())
    return saved["cases"] if saved["setting"] == setting else {}


def save(name, setting, results):
    lines = ",\n".join(f"{json.dumps(case)}: {to_json(figures)}" for case, figures in results.items())
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text(f'{{"setting": {json.dumps(setting)}, "cases": {{\n{lines}\n}}}}\n')


def publish(name, setting, tables):
    """Replace the text between a benchmark's two markers on the page."""
    marker = f"<!-- {name} -->"
    before, _, after = PAGE.read_text("utf-8").split(marker)
    parts = [marker, *tables, f"`python -m benchmarks.{name}` on {setting}.", marker]
    PAGE.write_text(before + "\n\n".join(parts) + after, "utf-8")


def table(header, rows):
    lines = [header, ["---"] + ["--:"] * (len(header) - 1), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def ratio(value):
    """Format a speedup. A loss is in bold."""
    text = f"{value:.2f}" if value < 10 else f"{value:.0f}"
    return f"**{text}**" if value < 1 else text


def milliseconds(seconds):
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds * 1e3:,.0f} ms"


def summarise(timings):
    """Return each named timing's median in seconds, and its spread as a share of that."""
    return {
        name: {"seconds": timing.median, "spread": timing.spread / timing.median}
        for name, timing in timings.items()
    }
