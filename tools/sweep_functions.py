"""Try the special functions that work in float64 on every float32 input, against torch's float64.

    python -m tools.sweep_functions [NAME ...] [--stride N]

The sweep prints each function's worst error, and fails if that is over the bound or a special value is wrong.
"""

import argparse
import sys

import torch

import opcost
from tools.accuracy import SPECIAL, SPECIAL_ULPS, ulp
from tools.sweep_accuracy import batches


@opcost.fuse
def errors(found, true, spacing):
    """Return each error in ULP. A value that equals the rounded truth has none, even if it is infinite."""
    same = (found == true.float()) | (found.isnan() & true.isnan())
    return torch.where(same, 0, ((found - true).abs() / spacing).nan_to_num(nan=torch.inf, posinf=torch.inf))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=list(SPECIAL), metavar="NAME")
    parser.add_argument("--stride", type=int, default=1, help="try only every Nth float32")
    options, passed = parser.parse_args(), True
    for name in options.names:
        ours, worst = opcost.fuse(getattr(torch, name)), (0.0, 0.0)
        for x in batches(torch.float32, options.stride):
            true = SPECIAL[name](x.double())
            error, at = errors(ours(x), true, ulp(true, torch.float32)).max(0)
            worst = max(worst, (error.item(), x[at].item()))
        print(f"{name:6} {worst[0]:.3g} ULP at {worst[1]:.9g}", flush=True)
        passed &= worst[0] <= SPECIAL_ULPS
    sys.exit(0 if passed else "an error is beyond the bound")


if __name__ == "__main__":
    main()
