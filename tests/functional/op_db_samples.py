"""Run the samples and error cases of torch's operator database through our functions.

    python -m tests.functional.op_db_samples [DTYPE ...]

It prints, as JSON, how many it ran and which failed. It needs a process of its own, as importing
the database freezes torch's backend flags.
"""

import json
import re
import sys
import warnings
from collections import Counter

import torch
from torch.testing._internal.common_methods_invocations import op_db

from opcost import functional

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def ours_for(entry):
    name = entry.name.removeprefix("nn.functional.")
    if name.endswith("softmax"):  # the database calls torch.softmax, whose third argument is the dtype
        return lambda x, dim, dtype=None: getattr(functional, name)(x, dim, dtype=dtype)
    return getattr(functional, name)


def outcome(function, sample, dtype=None):
    """The results, the gradients and the arguments afterwards, from a copy of the sample."""
    tensors = []

    def copied(value):
        if isinstance(value, torch.Tensor):
            kind = dtype if dtype and value.is_floating_point() else value.dtype
            tensors.append(value.detach().to(kind, copy=True).requires_grad_(value.requires_grad))
            return tensors[-1]
        return value

    args, kwargs = map(copied, (sample.input, *sample.args)), {k: copied(v) for k, v in sample.kwargs.items()}
    results = function(*args, **kwargs)
    results = list(results) if isinstance(results, tuple) else [results]
    if roots := [y for y in results if y.requires_grad]:
        incoming = [torch.arange(y.numel()).cos().bfloat16().view(y.shape).to(y.dtype) for y in roots]
        leaves = [t for t in tensors if t.requires_grad]
        results += torch.autograd.grad(roots, leaves, incoming, materialize_grads=True)
    return [t.detach() for t in (*results, *tensors)]


def check_sample(entry, ours, sample, dtype):
    found, eager = outcome(ours, sample), outcome(entry, sample)
    for part, torchs, true in zip(found, eager, outcome(entry, sample, torch.float64), strict=True):
        assert (part.shape, part.dtype) == (torchs.shape, torchs.dtype)
        tolerance = max(TOLERANCES.get(dtype, 1e-4), TOLERANCES.get(part.dtype, 0))
        scale = max([1, *true.to(torch.cdouble).abs().nan_to_num(0, 0, 0).flatten().tolist()])
        torch.testing.assert_close(
            part.to(true.dtype), true, rtol=tolerance, atol=tolerance * scale, equal_nan=True
        )


def check_error(ours, case):
    sample = case.sample_input
    try:
        ours(sample.input, *sample.args, **sample.kwargs)
    except case.error_type as error:
        assert re.search(case.error_regex, str(error)), error
    else:
        raise AssertionError(f"it didn't raise {case.error_regex}")


def main():
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    ran, failed = Counter(), []

    def attempt(entry, kind, sample, check, *args):
        ran[kind] += 1
        ran[entry.name.removeprefix("nn.functional.")] += 1
        try:
            check(*args)
        except Exception as error:
            failed.append(f"{entry.full_name} {sample.summary()}: {error!r}"[:700])

    for entry in op_db:
        if entry.name.removeprefix("nn.functional.") not in functional.__all__:
            continue
        ours = ours_for(entry)
        for dtype in {getattr(torch, name) for name in sys.argv[1:]} & entry.supported_dtypes("cpu"):
            for sample in entry.sample_inputs("cpu", dtype, requires_grad=dtype.is_floating_point):
                attempt(entry, "samples", sample, check_sample, entry, ours, sample, dtype)
        for case in entry.error_inputs("cpu") if entry.error_inputs_func else ():
            attempt(entry, "errors", case.sample_input, check_error, ours, case)
    print(json.dumps({"ran": ran, "failed": failed}, indent=1))


if __name__ == "__main__":
    main()
