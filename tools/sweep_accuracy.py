"""Try each activation, ours and torch's, on every finite float32, bfloat16 and float16 input.

    python -m tools.sweep_accuracy [NAME ...] [--stride N]

The sweep prints the worst errors of the value and of the derivative ("slope") against float64. It fails if
ours are beyond their bounds, or give a number for a NaN. A full sweep takes a few minutes for each
activation, and records the errors in tools/worst_inputs.json, which the tests and the manual draw on.
"""

import argparse
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

import opcost
from tools import accuracy

RECORD = Path(__file__).with_name("worst_inputs.json")
BATCH = 2**16  # This many inputs are tried at a time, so that they stay in cache.

# exp and erfc are slow where they overflow or underflow. These bounds move no result by as much as 1e-100.
BOUNDED = SimpleNamespace(
    exp=lambda z: z.clamp(-500, 500).exp_(),
    erfc=lambda z: z.clamp(-22, 22).erfc_(),
    log1p=torch.log1p,
    tanh=torch.tanh,
)


def batches(dtype, stride):
    """Yield every bit pattern of a dtype in batches. For float32, only every `stride`-th is taken."""
    if dtype.itemsize == 2:
        yield torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
        return
    steps = torch.arange(BATCH, dtype=torch.int32) * stride
    for start in range(-(2**31), 2**31, BATCH * stride):
        yield (steps + start).view(dtype)


@opcost.fuse
def largest_errors(x, value, derivative, true_value, true_derivative, spacing):
    """Return a float32 batch's largest errors from one kernel, to skip the batches that set no record."""
    return (
        (accuracy.distance(value, true_value) / spacing).amax(),
        accuracy.derivative_error(x, derivative, true_derivative).amax(),
    )


def sweep(activation, dtype, stride):
    """Return, for ours and for torch's, the worst errors of value and derivative, each with its input."""
    worst = {side: {"value": (0.0, 0.0), "slope": (0.0, 0.0)} for side in ("ours", "torchs")}
    for x in batches(dtype, stride):
        if not (finite := x.isfinite()).all():
            if not all(
                result.isnan().all() for result in accuracy.value_and_slope(activation.ours, x[x.isnan()])
            ):
                sys.exit("a NaN gave a number")
            if not (x := x[finite]).numel():
                continue
        truth = activation.reference(BOUNDED, x.double())
        spacing = accuracy.ulp(truth[0], torch.float32)
        for side, record in worst.items():
            function = getattr(activation, side)
            if dtype == torch.float32:
                largest = largest_errors(x, *accuracy.value_and_slope(function, x), *truth, spacing)
                if all(peak <= error for peak, (error, _) in zip(largest, record.values(), strict=True)):
                    continue
            for part, error in zip(record, accuracy.errors(function, x, truth), strict=True):
                if error.max() > record[part][0]:
                    record[part] = (error.max().item(), x[error.argmax()].item())
    return worst


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=list(accuracy.ACTIVATIONS), metavar="NAME")
    parser.add_argument("--stride", type=int, default=1, help="try only every Nth float32")
    options = parser.parse_args()
    passed = True
    for name in options.names:
        activation, found = accuracy.ACTIVATIONS[name], {}
        for dtype in ("float32", "bfloat16", "float16"):
            worst = found[dtype] = sweep(activation, getattr(torch, dtype), options.stride)
            cells = [
                f"{part} {error:9.3g} at {x:<15.9g}"
                for side in worst.values()
                for part, (error, x) in side.items()
            ]
            print(f"{name:16}{dtype:9} ours:", *cells[:2], "torch's:", *cells[2:], flush=True)
            passed &= worst["ours"]["value"][0] <= activation.ulps
            passed &= worst["ours"]["slope"][0] <= accuracy.GRADIENT_BOUND
        if options.stride == 1:
            record = json.loads(RECORD.read_text()) if RECORD.exists() else {}
            lines = [
                f'  "{key}": {json.dumps(value)}' for key, value in sorted((record | {name: found}).items())
            ]
            RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    sys.exit(0 if passed else "an error is beyond the contract")


if __name__ == "__main__":
    main()
