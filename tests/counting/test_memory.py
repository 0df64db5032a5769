import gc
import sys
import tracemalloc
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import opcost
from tests.counting import transformer_models
from tests.counting.helpers import count

pytestmark = pytest.mark.filterwarnings("error")
DEVICES = pytest.mark.parametrize("device", ["cpu", "meta"])


@DEVICES
@pytest.mark.parametrize(
    ("function", "tensors_at_once"),
    [
        (lambda x: x.t()[1:], 1),
        (lambda x: x.exp_().sin_(), 1),
        (lambda x: x.exp().sin().cos().tan(), 3),
        (lambda x: torch.cat([x + 1, x + 2]), 5),
    ],
)
def test_peak_memory(function, tensors_at_once, device):
    report = count(function, torch.ones(10, 10, device=device))
    assert (report.peak_bytes, report.saved_bytes) == (400 * tensors_at_once, 0)


@DEVICES
def test_memory_of_a_small_network(device):
    model = nn.Sequential(nn.Linear(10, 20, bias=False), nn.ReLU(), nn.Linear(20, 5, bias=False)).to(device)
    x = torch.ones(100, 10, device=device)
    report = count(model, x)
    assert report.saved_bytes == 4 * (1000 + 2000)  # The input, and ReLU's result, which two nodes share.
    assert report.peak_bytes == 4 * (300 + 1000 + 2 * 2000)
    assert count(model, x, backward=True).saved_bytes == report.saved_bytes
    with torch.no_grad():
        assert count(model, x).saved_bytes == 0


@DEVICES
def test_a_result_that_only_its_own_node_saves(device):
    class Model(nn.Module):
        def forward(self, x):
            return {"out": (-x.exp()).tanh()}

    model, x = Model(), torch.ones(100, device=device, requires_grad=True)
    with opcost.Counter(model) as counter:
        model(x)
    assert counter.report.saved_bytes == count(model, x).saved_bytes == 800


@DEVICES
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_saves_only_its_input(device, reentrant):
    block = nn.Sequential(nn.Linear(10, 50), nn.Tanh(), nn.Linear(50, 10)).to(device)
    x = torch.ones(100, 10, device=device, requires_grad=True)
    assert count(partial(checkpoint, block, use_reentrant=reentrant), x, backward=True).saved_bytes == 4000


@pytest.mark.parametrize("name", ["llama", "mamba"])
def test_saved_memory_is_what_autograds_hooks_see(name):
    model, inputs = transformer_models.build(name)
    inputs |= {"labels": inputs["input_ids"], "use_cache": False}
    weights = {t.untyped_storage().data_ptr() for t in [*model.parameters(), *model.buffers()]}
    saved = weakref.WeakSet()  # What a discarded branch of the graph saved doesn't count.

    def pack(tensor):
        saved.add(box := partial(tensor.detach().untyped_storage))
        return box

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda box: None):
        loss = model(**inputs).loss
    sizes = {box().data_ptr(): box().nbytes() for box in saved}
    del loss
    expected = sum(size for address, size in sizes.items() if address not in weights)
    # The hooks don't see the Python numbers that a product saves as tensors of 8 bytes.
    assert 0 <= opcost.count(model, inputs, backward=True).saved_bytes - expected <= 8 * 8


@pytest.mark.parametrize(("device", "steps"), [("cpu", 1000), ("meta", 300)])
def test_a_counter_left_on_does_not_grow(device, steps):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 1)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.ones(2, 4, device=device)).sum().backward()
            optimizer.step()
        gc.collect()
        sys._clear_type_cache()  # It holds up to 4,096 of the attribute names that torch's C++ makes.
        return tracemalloc.get_traced_memory()[0]

    with opcost.Counter(model) as counter:
        train(steps - 150)
        early = counter.report
        tracemalloc.start()
        try:
            before, after = train(50), train(100)
        finally:
            tracemalloc.stop()
    late = counter.report
    assert after - before < 28 * 100  # Less than one Python integer for each step.
    assert (late.peak_bytes, late.saved_bytes) == (early.peak_bytes, early.saved_bytes)
    assert late.by_module()["2"].backward.macs == steps * 16
