"""Put every operator of torch's database through `fuse`: it must be refused, or give torch's result.

    python -m tests.fusion.op_db_fused DTYPE [NAME ...]

It prints, as JSON, how many operators were fused and which samples failed.
"""

import json
import sys
import warnings
from itertools import islice

import torch
from torch.testing._internal.common_methods_invocations import op_db

import opcost
from tests.functional.op_db_samples import check_sample, outcome

SAMPLES = 8
# Their results are random, uninitialised or sparse, or depend on the sample's memory.
SKIPPED = ("empty", "new_empty", "rand", "normal", "as_strided", "resize", "nn.functional.dropout", "sparse")
SKIPPED += ("tensor_split",)  # it reads its indices behind the dispatcher's back, and raises torch's error


def main():
    warnings.simplefilter("ignore")
    dtype, fused, failed = getattr(torch, sys.argv[1]), set(), {}
    for entry in op_db:
        if dtype not in entry.supported_dtypes("cpu") or entry.name.startswith(SKIPPED):
            continue
        if sys.argv[2:] and not entry.name.startswith(tuple(sys.argv[2:])):
            continue
        torch.manual_seed(0)
        grad = dtype.is_floating_point and entry.supports_autograd
        samples = list(islice(entry.sample_inputs("cpu", dtype, requires_grad=grad), 60))
        for sample in samples[:: max(1, len(samples) // SAMPLES)]:
            if not (isinstance(sample.input, torch.Tensor) and sample.input.numel()):
                continue
            try:
                outcome(entry, sample)
            except Exception:
                continue
            try:
                check_sample(entry, opcost.fuse(entry.op), sample, dtype)
                fused.add(entry.full_name)
            except opcost.FuseError:
                break
            except Exception as error:
                failed.setdefault(entry.full_name, f"{error!r}"[:300] + sample.summary())
    print(json.dumps({"fused": len(fused), "failed": failed}, indent=1))


if __name__ == "__main__":
    main()
