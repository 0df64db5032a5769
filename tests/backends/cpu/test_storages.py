"""A kernel holds the storages that it uses, and checks that they are large enough."""

import operator
import sys
import threading

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import opcost
from tests.capture.helpers import Compiled


class Scaled(nn.LayerNorm):
    @opcost.fuse
    def forward(self, x):
        return (x * self.weight + self.bias).tanh()


def compiled_mlp(freeze):
    model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))
    return model, Compiled(model, freeze=freeze)


MODELS = {
    "graph": lambda: compiled_mlp(freeze=False),
    "frozen": lambda: compiled_mlp(freeze=True),
    "fuse": lambda: [Scaled(256)] * 2,
    "library": lambda: [opcost.nn.LayerNorm(256)] * 2,
}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_another_thread_gives_the_weights_new_storages(name):
    (model, call), x, done = MODELS[name](), torch.randn(2048, 256), threading.Event()
    expected = call(x)

    def swap():
        while not done.wait(1e-4):
            for weight in model.parameters():
                weight.data = weight.data.clone()
                torch.full_like(weight, torch.nan)  # This takes the memory that was just freed.

    swapper = threading.Thread(target=swap)
    swapper.start()
    try:
        same = [torch.equal(call(x), expected) for _ in range(25)]
    finally:
        done.set()
        swapper.join()
    assert all(same)


@pytest.mark.parametrize("size", [0, 64, -4])
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_storage_that_was_shrunk_or_freed_raises(name, size):
    (model, call), x = MODELS[name](), torch.randn(4, 256)
    *_, weight = model.parameters()
    weight.data = torch.randn(300)[44:]
    expected, values, storage = call(x), weight.clone(), weight.untyped_storage()
    references = sys.getrefcount(storage)
    storage.resize_(size % 1200)
    with pytest.raises(RuntimeError, match="out of bounds for its storage"):
        call(x)
    storage.resize_(1200)
    weight.copy_(values)
    assert torch.equal(call(x), expected)
    assert sys.getrefcount(storage) == references


def test_a_target_that_is_written_in_place_is_checked_too():
    x, target = torch.randn(300), torch.empty(300)
    fill = opcost.fuse(lambda x, target: target.copy_(x.exp() + 1))
    fill(x, target)
    target.untyped_storage().resize_(64)
    with pytest.raises(RuntimeError, match="out of bounds for its storage"):
        fill(x, target)


@torch.no_grad()
def test_a_frozen_graph_follows_a_bias_to_new_memory_and_packs_nothing_again():
    (model, call), x = compiled_mlp(freeze=True), torch.randn(4, 256)
    call(x)
    packed, old = call.graphs[0].frozen.tensors(), StorageWeakRef(model[2].bias.untyped_storage())
    model[2].bias.data = torch.randn(256)
    model[0].bias = nn.Parameter(torch.randn(1024))
    torch.testing.assert_close(call(x), model(x))
    assert all(map(operator.is_, call.graphs[0].frozen.tensors(), packed)) and old.expired()
