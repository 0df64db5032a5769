"""The kernels among torch's streams, graphs and devices, and the three verbs on a small model."""

from functools import partial

import torch
from torch import nn

import opcost
from opcost.benchmark.cases import CASES, users_norm
from opcost.benchmark.timing import time_in_turns, timed
from opcost.torch_private.cuda_timing import stall_stream
from tools.gpu import zoo
from tools.gpu.kernels import assert_near, with_gradients
from tools.gpu.workers import Skipped


class NormPass:
    """A forward and a backward pass of several launches, on tensors that stay in place."""

    def __init__(self, device):
        self.operands = CASES["layer_norm"].make((300, 768), torch.float32, torch.device(device))
        self.incoming = [torch.randn_like(self.operands[0])]
        self()

    def __call__(self, function=CASES["layer_norm"].ours):
        return with_gradients(function, self.operands, self.incoming)

    def verify(self, results):
        for found, true in zip(results, self(CASES["layer_norm"].torchs), strict=True):
            assert found.device == true.device
            assert_near(found, true, torch.float32)


def current_stream(device):
    """On any other stream, the kernels would start before their input is written."""
    step, stream = NormPass(device), torch.cuda.Stream(device)
    with torch.cuda.device(device), torch.cuda.stream(stream):
        for _ in range(2):  # the first round fills this stream's pool of memory, which may wait
            torch.cuda.synchronize()
            stall_stream(10**8)
            step.operands[0].normal_()
            results = step()
        torch.cuda.synchronize()
    step.verify(results)


def no_waiting(device):
    step, busy = NormPass(device), torch.cuda.Event()
    with torch.cuda.device(device):
        step()
        stall_stream(2 * 10**9)
        busy.record()
        results = step()
        assert not busy.query(), "the call returned only after the work before it"
    step.verify(results)


def cuda_graph(device):
    step, graph = NormPass(device), torch.cuda.CUDAGraph()
    with torch.cuda.device(device):
        with torch.cuda.graph(graph):
            results = step()
        step.operands[0].normal_()
        graph.replay()
    step.verify(results)


def another_device(device):
    others = [index for index in range(torch.cuda.device_count()) if index != torch.cuda.current_device()]
    if not others:
        raise Skipped("there is one GPU")
    step = NormPass(f"cuda:{others[0]}")
    step.verify(step())


class _Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width))

    def forward(self, x):
        return users_norm(x, self.weight)


def profile_and_accelerate(rows, width, device):
    model = nn.Sequential(nn.Linear(width, width), _Norm(width), nn.GELU()).to(device)
    x = torch.randn(rows, width, device=device)
    report = opcost.profile(model, x)
    assert report.macs == rows * width * width
    assert report.seconds > 0
    with torch.no_grad():
        before = model(x)
        swaps = opcost.accelerate(model, x).swaps
        assert_near(model(x), before, torch.float32)
    assert swaps or device == "cpu", "a norm of four operators wasn't swapped"
    return {"seconds": report.seconds, "swaps": len(swaps)}


def launch_time(device):
    """The host's time for a call on a tensor so small that the device keeps up."""
    x = torch.randn(8, 64, device=device)
    calls = {"opcost": partial(opcost.functional.silu, x), "eager": partial(nn.functional.silu, x)}
    timings = time_in_turns({name: timed(call, device) for name, call in calls.items()})
    return {f"{name} microseconds": timing.median * 1e6 for name, timing in timings.items()}


def meter(name, device):
    """In float32, where convolutions and products have peaks of their own, utilisation is between 0 and 1."""
    model, x = zoo.build(name, device, tiny=device == "cpu")
    step, metered = zoo.training_step(model, torch.optim.SGD(model.parameters(), 1e-4)), opcost.Meter(model)
    for _ in range(6):
        with metered.step(x):
            step(x)
    metrics = metered.metrics()
    assert device == "cpu" or 0.02 < metrics["mfu"] <= 1, f"MFU is {metrics['mfu']:.3g}"
    return metrics


def checks(device, rehearsal):
    functions = () if rehearsal else (current_stream, no_waiting, cuda_graph, another_device)
    found = {check.__name__: partial(check, device) for check in functions}
    found["launch_time"] = partial(launch_time, device)
    found |= {f"meter, {name}": partial(meter, name, device) for name in zoo.BUILT_IN}
    shape = (8, 32) if rehearsal else (32768, 1024)
    return found | {"profile_and_accelerate": partial(profile_and_accelerate, *shape, device)}
