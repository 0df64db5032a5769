"""The `torch.compile` back end against eager torch, on small models."""

import copy
from functools import partial

import torch

from tests.capture.helpers import Compiled, assert_close, gradients
from tools.gpu import zoo

MODES = ("inference", "frozen", "training", "training under autocast")


def _outcome(function, model, x, mode):
    trains = mode.startswith("training")
    torch.manual_seed(1)
    with torch.set_grad_enabled(trains), torch.autocast(x.device.type, torch.bfloat16, "autocast" in mode):
        y = function(x)
    return [y, *model.buffers()], gradients(y.cpu(), model.parameters())


def compiled_model(name, mode, device):
    """Kernels run, and outputs, buffers and gradients are eager's, at two batch sizes."""
    plain, x = zoo.build(name, device, tiny=True)
    model = copy.deepcopy(plain.train(mode.startswith("training")))
    compiled, tolerance = (
        Compiled(model, freeze=mode == "frozen", dynamic=True),
        1e-1 if "autocast" in mode else 1e-3,
    )
    # TF32 would round away a small difference in a convolution's input, or blow it up.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for batch in (torch.cat([x] * 3), torch.cat([x] * 5)):
            found, expected = _outcome(compiled, model, batch, mode), _outcome(plain, plain, batch, mode)
            assert_close(found[0], expected[0], tolerance)
            assert_close(found[1], expected[1], tolerance, one_scale=True)
    assert compiled.regions, f"no kernel ran: {compiled.left or [graph.reason for graph in compiled.graphs]}"
    return {"graphs": len(compiled.graphs), "regions": len(compiled.regions), "left": compiled.left}


def checks(device, rehearsal):
    pairs = [
        (name, mode) for name in zoo.MODELS for mode in MODES if name != "resnet" or "training" not in mode
    ]
    if rehearsal:
        pairs = [("transformer", "frozen"), ("convnet", "training under autocast"), ("llama", "training")]
    return {f"{name}, {mode}": partial(compiled_model, name, mode, device) for name, mode in pairs}
