"""This script uses each feature that runs generated code, in a process that can't load any.

The argument is a key of `BREAKS`. The script prints the warnings that it gets.
"""

import copy
import os
import sys
import warnings

import torch
from torch import nn
from torch.nn import functional as F


def no_llvmlite():
    sys.modules["llvmlite"] = None


def no_executable_memory():
    import llvmlite.binding as llvm

    def refuse():
        raise OSError(13, "cannot allocate executable memory")

    llvm.check_jit_execution = refuse


def _with_a_missing_function(functions):
    """Make the generated functions of these names call one that no process has."""
    from llvmlite import ir

    from opcost.backends.cpu import target

    object_code = target.object_code

    def with_call(module, machine):
        for name in functions & module.globals.keys():
            builder = ir.IRBuilder()
            builder.position_at_start(module.get_global(name).blocks[0])
            builder.call(ir.Function(module, ir.FunctionType(ir.VoidType(), []), "not_in_any_library"), [])
        return object_code(module, machine)

    os.environ["OPCOST_CACHE"], target.object_code = "off", with_call


BREAKS = {
    "llvmlite can't be imported": no_llvmlite,
    "executable memory": no_executable_memory,
    "needs not_in_any_library": lambda: _with_a_missing_function({"run"}),
    "not_in_any_library, which": lambda: _with_a_missing_function({"kernel", "routine"}),
}


class Counting(nn.Sequential):
    def forward(self, x):
        self.calls.add_(1)
        return super().forward(x)


def use_everything():
    """Check that the kernels, `fuse`, `torch.compile` and `accelerate` all give torch's results."""
    import opcost

    close, x = torch.testing.assert_close, torch.randn(2, 4, 8, 8, requires_grad=True)
    gradient = torch.randn_like(x)

    def scaled(x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)

    for ours, torchs in (
        (opcost.functional.gelu, F.gelu),
        (opcost.nn.LayerNorm(8), nn.LayerNorm(8)),
        (opcost.fuse(scaled), scaled),
    ):
        close(ours(x), torchs(x))
        close(*(torch.autograd.grad(function(x), x, gradient) for function in (ours, torchs)))
        close(ours(x.detach()), torchs(x.detach()))
    close(opcost.functional.silu(x[0, 0, 0, 0]), F.silu(x[0, 0, 0, 0]))
    close(opcost.functional.silu(x.detach().clone(), inplace=True), F.silu(x.detach()))

    plain = Counting(nn.Conv2d(4, 4, 3), nn.GELU(), nn.Linear(6, 8), nn.LayerNorm(8)).eval()
    plain.register_buffer("calls", torch.zeros(()))
    with torch.no_grad():
        for freeze in (False, True):
            model = copy.deepcopy(plain)
            before = int(model.calls)
            close(torch.compile(model, backend="opcost", options={"freeze": freeze})(x), plain(x))
            result = opcost.accelerate(model, x.detach(), freeze=freeze)
            assert not result.swaps and result.left
            close(model(x), plain(x))
            assert model.calls == before + 2


if __name__ == "__main__":
    BREAKS[sys.argv[1]]()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        use_everything()
    print(*(warning.message for warning in caught if warning.category is RuntimeWarning), sep="\n")
