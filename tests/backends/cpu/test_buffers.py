"""These tests cover the pool that reuses the buffers of large outputs."""

import weakref

import pytest
import torch

import opcost
from opcost import functional as ours
from opcost.backends.cpu.buffers import POOL

MB = 2**20


@pytest.fixture
def x():
    opcost.release_memory()
    yield torch.linspace(-3, 3, MB)
    opcost.release_memory()


def held():
    return sum(buffer.size for buffer in POOL.buffers)


def output_is_kept(x):
    """Return whether an output's storage stays alive, in the pool, after the tensor is gone."""
    return weakref.ref(ours.silu(x).untyped_storage())() is not None


def test_an_output_moves_into_the_buffer_of_one_that_is_gone(x):
    first = weakref.ref(ours.silu(x).untyped_storage())
    reused = ours.tanh(x).untyped_storage() is first()
    assert reused
    assert output_is_kept(x)
    assert held() == 4 * MB


def from_storage(storage):
    return torch.empty(0).set_(storage)


def saved_by_autograd(y):
    weight = torch.ones_like(y, requires_grad=True)
    return weight, (weight * y).sum()


# Each entry has a way to keep an output's memory, and the way to read it again.
HOLDERS = {
    "tensor": (lambda y: y, lambda y: y),
    "view": (lambda y: y.view(4, -1), torch.flatten),
    "detached": (torch.detach, lambda y: y),
    "storage": (lambda y: y.untyped_storage(), from_storage),
    "numpy": (lambda y: y.numpy(), torch.from_numpy),
    "dlpack": (torch.to_dlpack, torch.from_dlpack),
    "autograd": (saved_by_autograd, lambda pair: torch.autograd.grad(pair[1], pair[0])[0]),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_memory_in_use_is_never_given_out_again(name, x):
    hold, read = HOLDERS[name]
    expected = ours.silu(x).clone()
    kept = hold(ours.silu(x))
    for _ in range(3):
        ours.tanh(x)
    assert torch.equal(read(kept), expected)


@pytest.mark.parametrize(
    "change", [torch.Tensor.share_memory_, lambda y: y.untyped_storage().resize_(0), torch.Tensor.numpy]
)
def test_a_buffer_that_its_user_changed_is_left_alone(change, x):
    change(ours.silu(x))
    y = ours.silu(x)
    assert not y.is_shared()
    torch.testing.assert_close(y.resize_(2 * MB)[:MB], torch.nn.functional.silu(x))


def test_reuse_in_and_out_of_inference_mode(x):
    with torch.inference_mode():
        assert ours.silu(x).is_inference()
    [buffer] = POOL.buffers
    y = ours.silu(x)
    assert y.data_ptr() == buffer.address
    assert not y.is_inference()


def test_what_is_held_is_bounded_and_can_be_released(x, monkeypatch):
    monkeypatch.setenv("OPCOST_POOL_MB", "10")
    storages = [weakref.ref(ours.silu(x[start:]).untyped_storage()) for start in range(6)]
    assert [storage() is not None for storage in storages] == [False] * 4 + [True] * 2
    opcost.release_memory()
    assert [storage() is None for storage in storages] == [True] * 6


def test_the_pool_can_be_turned_off(x, monkeypatch):
    monkeypatch.setenv("OPCOST_POOL_MB", "0")
    assert not output_is_kept(x)
    monkeypatch.setenv("OPCOST_POOL_MB", "1GB")
    with pytest.raises(opcost.OpcostError, match="OPCOST_POOL_MB is '1GB'"):
        ours.silu(x)


def test_a_counter_sees_outputs_die(x):
    with opcost.Counter() as counter:
        assert not output_is_kept(x)
    assert counter.report.flops == 4 * MB
    assert output_is_kept(x)
