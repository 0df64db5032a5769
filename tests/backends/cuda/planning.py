"""The launches that a call would make on a GPU, found on tensors that hold no data."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opcost.backends.cuda.launch import LIMITS
from opcost.backends.cuda.plan import CudaPlan, Problem
from opcost.compiler.program import parse


class Kernels(TorchDispatchMode):
    """Notes the arguments of each `opcost::fused`."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.opcost.fused.default:
            self.seen.append(args)
        return op(*args, **kwargs or {})


def without_data(case, shape, dtype=torch.float32, device="meta"):
    shapes = {"full": shape, "width": shape[-1:], "channels": shape[1:2]}
    return [torch.empty(shapes[kind], dtype=dtype, device=device) for kind in case.operands]


def plans(function, operands, backward=False):
    """The forward kernel's, and then the backward kernel's."""
    found = all_plans(function, operands, backward)
    assert len(found) == 1 + backward
    return found


def all_plans(function, operands, backward):
    with Kernels() as kernels:
        results = function(*(x.requires_grad_(backward) for x in operands))
        if backward:
            results = results if isinstance(results, tuple) else (results,)
            torch.autograd.grad(results, operands, [torch.empty_like(y) for y in results])
    return [
        CudaPlan(Problem(parse(program), sizes, numbers, [x.stride() for x in inputs]), LIMITS)
        for inputs, sizes, numbers, program, _ in kernels.seen
    ]
