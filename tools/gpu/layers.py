"""Fused layers against eager torch: the usual spellings, and indexed reads and scans at real sizes."""

from contextlib import nullcontext
from functools import partial

import torch
from torch.nn import functional as F

import opcost
from tests.backends.cuda.planning import Kernels
from tests.capture.helpers import assert_close, gradients, tensors_of
from tests.fusion.usual_spellings import LAYERS, SHAPES

LARGE_SHAPES = {
    "x": (16, 515, 1030),
    "img": (16, 64, 57, 59),
    "c": (64,),
    "logits": (515, 50257),
    "label": (515,),
}
LARGE = {
    "pad": (lambda x: F.pad(x, (3, 2, 1, -1)) * 2, ("x",)),
    "roll_and_flip": (lambda x: x.roll((5, -7), (1, 2)) + x.flip(1), ("x",)),
    "cat": (lambda x, y: torch.cat([x[..., :77].tanh(), -y], -1) * 2, ("x", "x")),
    "cumsum": (lambda x: (x * 2).cumsum(-1), ("x",)),
    "cumsum_across_rows": (lambda x: (x * 2).cumsum(1), ("x",)),
    "gather": (lambda x, y: x.log_softmax(-1).gather(1, y[:, None]), ("logits", "label")),
    "average_pool": (lambda x: F.avg_pool2d(x, 3, 2, 1).tanh(), ("img",)),
    "cross_entropy": (partial(F.cross_entropy, label_smoothing=0.1), ("logits", "label")),
    "batch_norm": (lambda x, w, b: F.silu(F.batch_norm(x, None, None, w, b, True)), ("img", "c", "c")),
}


def _argument(kind, shape, seed, device):
    """A kind in capitals is state, which needs no gradient."""
    x = torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu").to(device)
    if kind in ("label", "pixels"):
        return (x.abs() * 100).long() % 4
    return (x.sigmoid() if kind == "p" else x).requires_grad_(kind.islower())


def _outcome(function, kinds, shapes, device, context):
    """The results, the arguments afterwards, the gradients, and the next random number."""
    arguments = [_argument(kind, shapes[kind.lower()], seed, device) for seed, kind in enumerate(kinds)]
    torch.manual_seed(0)
    with context:
        results = tensors_of(function(*arguments))
    roots = [y.cpu() for y in results]  # The incoming gradients are drawn on the CPU.
    found = [torch.zeros(()) if g is None else g for g in gradients(roots, arguments)]
    return [*results, *arguments, *found, torch.rand((), device=device)]


def layer(is_large, name, shapes, device):
    """Kernels run, and give eager's results, effects and gradients on the first call and on a later one."""
    function, kinds = (LARGE if is_large else LAYERS)[name]
    outcome, context = partial(_outcome, kinds=kinds, shapes=shapes, device=device), nullcontext()
    try:
        expected = outcome(function, context=context)
    except RuntimeError:  # It makes tensors of its own, and names no device for them.
        expected = outcome(function, context=(context := torch.device(device)))
    fused = opcost.fuse(function)
    for _ in range(2):
        assert_close(outcome(fused, context=context), expected)
    with Kernels() as kernels:
        outcome(fused, context=context)
    assert kernels.seen, "torch's operators ran in place of a kernel"
    return {"kernels": len(kernels.seen)}


def checks(device, rehearsal):
    names, shapes = list(LAYERS), LARGE_SHAPES
    if rehearsal:
        names, shapes = (
            names[::20],
            {"x": (2, 9, 80), "img": (2, 4, 7, 9), "c": (4,), "logits": (5, 8), "label": (5,)},
        )
    found = {name: partial(layer, False, name, SHAPES, device) for name in names}
    return found | {f"large {name}": partial(layer, True, name, shapes, device) for name in LARGE}
