"""torch picks other operators for CUDA tensors. Fake ones show which, with no GPU."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import opcost
from opcost import backends
from opcost.backends import reference
from opcost.backends.cuda.launch import CudaLaunch
from opcost.benchmark.cases import CASES
from opcost.compiler.program import parse
from opcost.graph.kernel import Kernel
from tests.backends.cuda.planning import Kernels, without_data
from tests.functional.calls import assert_close

SHAPE = (2, 32, 5, 8)


@pytest.fixture(autouse=True)
def _a_usable_gpu(monkeypatch):
    monkeypatch.setitem(backends.BACKENDS, "cuda", lambda device: CudaLaunch)


def traced_for_cuda(function, make):
    """Its first result, and its kernel as a function of real tensors."""
    with FakeTensorMode():
        operands = make()
        with Kernels() as kernels:
            result = function(*operands)
    [(inputs, *description)] = kernels.seen
    order = [next(at for at, x in enumerate(operands) if x is tensor) for tensor in inputs]
    first = result[0] if isinstance(result, tuple) else result
    return first, lambda *real: torch.ops.opcost.fused([real[at] for at in order], *description)[0]


@pytest.mark.parametrize("name", CASES)
def test_the_library_gives_cuda_tensors_one_kernel(name):
    case = CASES[name]
    result, kernel = traced_for_cuda(case.ours, lambda: without_data(case, SHAPE, device="cuda"))
    operands = case.make(SHAPE, torch.float32, torch.device("cpu"))
    expected = case.torchs(*operands)
    assert result.device.type == "cuda"
    assert_close(kernel(*operands), expected[0] if isinstance(expected, tuple) else expected)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "layer_norm", "group_norm", "softplus"])
def test_cuda_autocast_widens_as_it_does_for_torch(name):
    case, before = CASES[name], torch.is_autocast_enabled("cuda")
    torch.set_autocast_enabled("cuda", True)
    try:
        result, _ = traced_for_cuda(case.ours, lambda: without_data(case, SHAPE, torch.float16, "cuda"))
    finally:
        torch.set_autocast_enabled("cuda", before)
    assert result.dtype == torch.float32


def test_a_cpu_number_goes_with_cuda_tensors():
    scaled = opcost.fuse(lambda scale, x: torch.sigmoid(x * scale.exp()))
    result, _ = traced_for_cuda(scaled, lambda: [torch.empty(()), torch.empty(3, 4, device="cuda")])
    assert (result.device.type, result.shape) == ("cuda", (3, 4))


def test_a_cpu_number_reaches_the_back_end_on_the_device(monkeypatch):
    """The meta device stands for any that isn't the CPU."""
    with Kernels() as kernels:
        opcost.fuse(lambda scale, x: x * scale.exp() + 11)(torch.tensor(0.5), torch.empty(3, device="meta"))
    [(inputs, sizes, numbers, text, source_ops)] = kernels.seen
    launched = []
    monkeypatch.setitem(backends.BACKENDS, "meta", lambda device: lambda *call: launched.extend)
    monkeypatch.setattr(reference, "run", None)
    Kernel(parse(text), sizes, numbers, source_ops).run(inputs)
    assert sorted((x.device.type, x.dim()) for x in launched) == [("meta", 0), ("meta", 1)]
