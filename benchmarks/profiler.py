"""How quick and how trustworthy a profile is. Run it on an idle machine.

python benchmarks/profiler.py                                   # start-up and ceilings
python benchmarks/profiler.py hf:openai-community/gpt2 --backward  # one model
"""

import argparse
import statistics
import subprocess
import sys
import time

import torch

from opcost.cli.job import Job
from opcost.profiling.ceilings import measure_ceilings


def seconds_of(work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def command_seconds(*arguments: str) -> float:
    command = [sys.executable, "-m", "opcost", *arguments]
    return seconds_of(lambda: subprocess.run(command, capture_output=True, check=True))


def start_up() -> None:
    print(f"opcost --help  {statistics.median(command_seconds('--help') for _ in range(9)):.2f} s")
    print(f"opcost demo    {command_seconds('demo'):.1f} s")
    for dtype in (torch.float32, torch.bfloat16):
        seconds = seconds_of(lambda dtype=dtype: measure_ceilings(torch.device("cpu"), dtype, again=True))
        print(f"ceilings       {seconds:.1f} s in {dtype}")


def one_model(job: Job) -> None:
    report = job.profile()
    floored = [entry for entry in report.entries if entry.floor_seconds]
    under = sum(entry.seconds < entry.floor_seconds for entry in floored)
    print(
        f"{job.model}: unobserved {1000 * report.seconds:.0f} ms, "
        f"operators' sum {report.operator_seconds / report.seconds:.1%} of it, "
        f"{under} of {len(floored)} rows under their floor"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?")
    parser.add_argument("--batch", type=int)
    parser.add_argument("--backward", action="store_true")
    options = parser.parse_args()
    if options.model:
        one_model(Job(options.model, batch=options.batch, backward=options.backward))
    else:
        start_up()
