"""One small call of each library function, beside torch's way of doing the same."""

import torch

from opcost import functional as ours
from opcost.benchmark import cases

CASES = cases.CASES | {
    "group_norm": cases.KernelPair(
        lambda x, w, b: ours.group_norm(x, 2, w, b),
        lambda x, w, b: torch.nn.functional.group_norm(x, 2, w, b),
        ("full", "channels", "channels"),
    )
}
SHAPE = (3, 4, 10)
NAMES = [name for name in CASES if name != "users_norm"]
FAMILIES = ["gelu", "swish", "var_mean", "layer_norm", "group_norm", "softmax", "add_rms_norm"]


def call(name, dtype=torch.float32, shape=SHAPE, grad=True):
    """Ours, torch's and their operands. Both give one tensor."""

    def joined(function):
        def run(*operands):
            result = function(*operands)
            return result[0] + 2 * result[1] if isinstance(result, tuple) else result

        return run

    case = CASES[name]
    operands = [x.requires_grad_(grad) for x in case.make(shape, dtype, torch.device("cpu"))]
    return joined(case.ours), joined(case.torchs), operands


def with_gradients(function, operands):
    y = function(*operands)
    g = torch.randn(y.shape, generator=torch.Generator().manual_seed(5)).to(y.dtype)
    return y, *torch.autograd.grad(y, operands, g)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=2e-5, atol=2e-5)
