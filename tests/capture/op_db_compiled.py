"""Put torch's operator database through the back end: each sample must give eager's results and gradients.

The results must also have eager's strides, and share memory as eager's do.

    python -m tests.capture.op_db_compiled [--every N] [--first I] [--samples N] [--dtype NAME] [NAME ...]

The script prints, as JSON, how many entries ran, how many of them had a region, and which failed.
"""

import argparse
import json
import logging
import warnings
from itertools import islice

import torch
from torch.testing._internal.common_methods_invocations import op_db

from tests.capture.helpers import Compiled, assert_close, gradients, tensors_of

# These operators' results are whatever the memory held.
SKIPPED = ("empty", "new_empty", "resize_", "resize_as_", "as_strided.partial_views")
if torch.__version__ < "2.13":
    SKIPPED += ("fft.",)  # Their fake kernels give other strides than the real ones.


def outcome(function, sample):
    torch.manual_seed(0)
    results = function(sample.input, *sample.args, **sample.kwargs)
    operands = tensors_of([sample.input, sample.args, sample.kwargs])
    strided = [t for t in (*operands, *tensors_of(results)) if t.layout is torch.strided and t.numel()]
    memory = [t.untyped_storage().data_ptr() for t in strided]
    strides = [step for t in strided for size, step in zip(t.shape, t.stride(), strict=True) if size > 1]
    return results, gradients(results, operands), torch.tensor([*map(memory.index, memory), *strides])


def reordered(tensor):
    """Return a tensor's values with the second dimension fastest in memory, or for a matrix the first."""
    if not isinstance(tensor, torch.Tensor) or tensor.layout is not torch.strided or tensor.dim() < 2:
        return tensor
    moved = min(1, tensor.dim() - 2)
    return tensor.movedim(moved, -1).contiguous().movedim(-1, moved)


def check(entry, sample, dynamic):
    """Compare a sample with eager. Return whether it had a region, or None if torch itself fails on it."""

    def call(*args, **kwargs):
        return entry.op(*args, **kwargs)

    try:
        expected = outcome(call, sample)
    except Exception:
        return None
    try:
        assert_close(outcome(compiled := Compiled(call, dynamic=dynamic), sample), expected, one_scale=True)
    except Exception:
        torch.compiler.reset()
        try:
            assert_close(
                outcome(torch.compile(call, backend="eager", dynamic=dynamic), sample),
                expected,
                one_scale=True,
            )
        except Exception:
            return None
        raise
    return bool(compiled.regions)


def main(options):
    dtype, ran, lowered, failed = getattr(torch, options.dtype), set(), set(), {}
    for entry in op_db[options.first :: options.every]:
        if dtype not in entry.supported_dtypes("cpu") or entry.full_name.startswith(SKIPPED):
            continue
        if options.names and not entry.full_name.startswith(tuple(options.names)):
            continue
        trains = entry.supports_autograd and dtype.is_floating_point
        trains = trains and dtype in entry.supported_backward_dtypes("cpu")
        for turn in range(options.samples):
            torch.manual_seed(0)
            samples = list(
                islice(entry.sample_inputs("cpu", dtype, requires_grad=trains and turn % 2 == 1), 60)
            )
            if not samples:
                break
            sample = samples[len(samples) * (2 * turn + 1) // (2 * options.samples)]
            if turn % 3 == 2:
                sample = max(samples, key=lambda s: sum(n > 1 for n in getattr(s.input, "shape", ())))
                sample.input = reordered(sample.input)
            try:
                if (had_region := check(entry, sample, dynamic=turn % 3 == 0)) is not None:
                    ran.add(entry.full_name)
                    lowered |= {entry.full_name} if had_region else set()
            except Exception as error:
                failed.setdefault(entry.full_name, f"turn {turn}: {error!r}"[:300] + sample.summary()[:300])
    print(json.dumps({"ran": len(ran), "lowered": len(lowered), "failed": failed}, indent=1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*")
    for flag, default in (("every", 1), ("first", 0), ("samples", 3), ("dtype", "float32")):
        parser.add_argument(f"--{flag}", type=type(default), default=default)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    main(parser.parse_args())
