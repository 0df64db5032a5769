"""How quick and how trustworthy a profile is. Run it on an idle machine.

python -m benchmarks.profiler                                   # start-up, ceilings and every model
python -m benchmarks.profiler "timm:convnext_tiny --batch 4"    # the given models alone
"""

import argparse
import io
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import torch

import opcost
from opcost.cli import main
from opcost.profiling.ceilings import measure_ceilings

# Each takes over 100 ms on two cores. The hf: ones download a config file.
MODELS = (
    "hf:openai-community/gpt2 --seq 128",
    "hf:openai-community/gpt2 --seq 128 --backward",
    "hf:openai-community/gpt2 --seq 128 --decode 8",
    "hf:google-t5/t5-small --seq 256",
    "hf:openai/whisper-tiny",
    "hf:google/vit-base-patch16-224",
    "torchvision:efficientnet_b0 --batch 8",
    "torchvision:resnet18 --batch 4 --backward",
    "timm:convnext_tiny --batch 2",
)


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
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        seconds = seconds_of(lambda dtype=dtype: measure_ceilings(torch.device("cpu"), dtype, again=True))
        print(f"ceilings       {seconds:.1f} s in {dtype}")


def one_model(model: str, saved: Path) -> None:
    with redirect_stdout(io.StringIO()):
        command = ["profile", *shlex.split(model), "--json", str(saved), "--debug"]
        plain = seconds_of(lambda: main([*command, "--no-remedies"]))
        whole = seconds_of(lambda: main(command))
    report = opcost.load(saved)
    floored = [entry for entry in report.entries if entry.floor_seconds]
    under = sum(entry.seconds < entry.floor_seconds for entry in floored)
    print(
        f"| `{model}` | {1000 * report.seconds:.0f} ms | {report.operator_seconds / report.seconds:.0%} "
        f"| {under} of {len(floored)} | {plain:.0f} s | {whole:.0f} s |",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", help="A model with its options, as `opcost profile` takes them.")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="Keep the reports here.")
    options = parser.parse_args()
    if not options.models:
        start_up()
    print(
        "| Model | Unobserved | Operators' sum | Rows under their floor | The profile took | With remedies |"
    )
    print("|:--|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        for index, model in enumerate(options.models or MODELS):
            one_model(model, (options.keep or Path(scratch)) / f"{index}.json")
