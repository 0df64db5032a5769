"""The runner: native calls, the arena, and what a new size costs."""

import gc
import mmap
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import opcost
from opcost.backends.cpu import buffers, entry, target
from opcost.loaders.demo import TinyTransformer
from tests.capture.helpers import Compiled, assert_close

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def model():
    """A small transformer and its compiled form, which has run once. No arena is idle."""
    torch.manual_seed(0)
    model = TinyTransformer(layers=2).eval()
    compiled = Compiled(model, dynamic=True)
    compiled(tokens(2, 9))
    opcost.release_memory()
    return model, compiled


def tokens(batch, length):
    return torch.randint(96, (batch, length))


def test_a_whole_model_is_one_native_call(model):
    (_, compiled), calls, x = model, [], tokens(2, 9)
    sys.setprofile(lambda frame, event, function: calls.append(function) if event == "c_call" else None)
    try:
        compiled(x)
    finally:
        sys.setprofile(None)
    assert calls.count(entry.sequence_runner()) == 1 and entry.job_runner() not in calls
    assert len(compiled.regions) == 17 and not compiled.left


def test_a_new_length_compiles_nothing(model, monkeypatch):
    plain, compiled = model
    monkeypatch.setattr(target, "link", None)
    for batch, length in [(2, 2), (3, 7), (5, 64), (2, 257), (40, 33)]:
        assert_close(compiled(x := tokens(batch, length)), plain(x))
    assert len(compiled.graphs) == 1 and compiled.regions


def test_a_steady_call_has_no_page_faults(model):
    resource, (_, compiled), x = pytest.importorskip("resource"), model, tokens(64, 128)

    def faults(call):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        call()
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    with mmap.mmap(-1, 2**20) as fresh:
        assert faults(lambda: fresh.write(bytes(2**20))) > 0  # The system does count them.
    assert min(faults(lambda: compiled(x)) for _ in range(6)) == 0


def test_the_arena_holds_a_layers_tensors_and_is_given_back(model):
    _, compiled = model
    kept = compiled(x := tokens(64, 128))
    [arena] = buffers.IDLE_ARENAS
    assert arena.size < 10 * x.numel() * 64 * 4  # Each of the two layers makes 10 tensors of that size.
    expected = kept.clone()
    compiled(tokens(64, 128)), opcost.release_memory()
    assert not buffers.IDLE_ARENAS and torch.equal(kept, expected)


def test_an_arena_over_the_limit_is_not_kept(model, monkeypatch):
    monkeypatch.setenv("OPCOST_POOL_MB", "4")
    model[1](tokens(64, 128))
    assert not buffers.IDLE_ARENAS


def test_thousands_of_shapes_do_not_grow_memory():
    compiled = Compiled(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4)), dynamic=True)

    def held_after(lengths):
        for length in lengths:
            compiled(torch.ones(length, 4))
        buffers.IDLE_WORKSPACE[0] = b""  # This one block has the size that the largest call needed.
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    opcost.release_memory()
    compiled(torch.ones(5000, 4))
    tracemalloc.start()
    try:
        # A graph keeps up to 2,048 plans, and the table of those grows once more after 2,730 insertions.
        with_full_caches = held_after(range(2, 3000))
        assert held_after(range(3000, 5000)) - with_full_caches < 100_000
    finally:
        tracemalloc.stop()
    assert len(buffers.IDLE_ARENAS) == 1


def test_threads_share_no_scratch_memory(model):
    plain, compiled = model
    inputs = [tokens(2 + at % 3, 20 + at) for at in range(32)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(torch.no_grad()(compiled), inputs))
    assert_close(outputs, list(map(plain, inputs)))


def test_a_size_that_turns_out_to_be_zero():
    def function(x):
        return x[: x.shape[0] // 4].exp() + 1

    compiled = Compiled(function, dynamic=True)
    for rows in (16, 3, 5):
        assert_close(compiled(x := torch.randn(rows, 3)), function(x))
    assert compiled.regions
