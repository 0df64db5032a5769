import copy
import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import opcost
from tests.counting import transformer_models
from tests.counting.helpers import count, leaf

R = torch.randn


class Restless(nn.Module):
    """Changes everything that it can reach."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
        self.table = nn.Embedding(3, 4, max_norm=0.1)
        self.register_buffer("steps", torch.zeros(()))
        self.register_buffer("history", torch.zeros(1))
        self.generator = torch.Generator()
        self.calls, self.seen = 0, []

    def forward(self, x, fail):
        self.calls += 1
        self.seen.append(random.random() + np.random.rand())
        self.steps = self.steps + 1
        self.history.resize_(5).fill_(1)
        self.register_buffer("cache", torch.rand(2, generator=self.generator))
        self.layers[1].bias.data.add_(1)
        self.layers[1].weight.data = self.layers[1].weight.data * 2
        out = self.layers(x) + self.table(torch.tensor([0]))
        self.eval()
        if fail:
            raise KeyError("on purpose")
        return out


def state_of(model, x):
    tensors = [x, *model.state_dict().values(), torch.get_rng_state(), model.generator.get_state()]
    grads = [None if p.grad is None else (id(p.grad), p.grad.tolist()) for p in model.parameters()]
    modules = [
        (list(vars(m)), m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()
    ]
    others = model.calls, list(model.seen), random.getstate(), np.random.get_state()[1:3].__repr__()
    return list(model.state_dict()), [t.tolist() for t in tensors], grads, modules, others


@pytest.mark.parametrize("fail", [False, True])
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("through_closure", [False, True])
def test_a_count_leaves_no_trace(fail, backward, through_closure):
    model, x = Restless(), R(3, 4)
    model.layers[1].weight.grad = torch.ones(4, 4)
    before = state_of(model, x)
    with pytest.raises(KeyError, match="on purpose") if fail else nullcontext():
        count((lambda *args: model(*args)) if through_closure else model, x, fail, backward=backward)
    assert state_of(model, x) == before
    assert not nn.modules.module._has_any_global_hook()
    assert torch._C._len_torch_dispatch_stack() == 0


def test_three_counts_are_equal_whatever_gradients_are_there():
    model, x = Restless(), R(3, 4)
    first = count(model, x, False, backward=True)
    model.layers[1].weight.grad = torch.ones(4, 4)
    for _ in range(2):
        again = count(model, x, False, backward=True)
        assert (again.entries, again.peak_bytes) == (first.entries, first.peak_bytes)


def test_tensors_that_only_a_closure_knows():
    weight, total, norm = leaf(4, 4), torch.zeros(4), {"hidden": nn.BatchNorm1d(4)}

    def function(x):
        total.add_(1)
        return norm["hidden"](x @ weight)

    count(function, R(3, 4), backward=True)
    assert weight.grad is None and norm["hidden"].weight.grad is None
    assert not total.any() and not norm["hidden"].running_mean.any()


def test_a_whole_training_step_is_undone():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    before = copy.deepcopy(model.state_dict())

    def step(x):
        model(x).sum().backward()
        optimizer.step()

    assert count(step, R(3, 4)).optimizer.flops > 0
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.weight.grad is None and not optimizer.state


def test_a_graph_that_awaits_its_backward_pass_survives():
    source = leaf(3, 4)
    hidden, saved = source.exp(), R(3, 4)
    loss = (hidden * saved).sum()
    count(lambda a, b: nn.Linear(4, 4)(a.relu_() + b.add_(a)), hidden, saved, backward=True)
    assert source.grad is None and not saved.requires_grad
    loss.backward()
    torch.testing.assert_close(source.grad, hidden * saved)


@pytest.mark.parametrize("static", [False, True])
def test_a_key_value_cache_is_left_as_it_was(static):
    model, inputs = transformer_models.build("llama")
    cache = (
        transformers.StaticCache(model.config, max_cache_len=16) if static else transformers.DynamicCache()
    )
    with torch.no_grad():
        model(**inputs, past_key_values=cache)
    keys = cache.layers[0].keys.clone()
    step = {"input_ids": inputs["input_ids"][:, :1], "past_key_values": cache}
    assert opcost.count(model, step).macs == opcost.count(model, step).macs
    assert cache.get_seq_length() == transformer_models.TOKENS
    assert torch.equal(cache.layers[0].keys, keys) and not cache.layers[0].keys.requires_grad


def test_a_lazy_module_stays_lazy():
    model = nn.Sequential(nn.LazyLinear(8))
    report = count(model, R(3, 4))
    assert (report.macs, report.params) == (96, 40)
    assert model(R(3, 5)).shape == (3, 8)


def test_a_counter_only_observes():
    def train(context):
        torch.manual_seed(0)
        model = Restless()
        with context(model):
            model(R(3, 4), False).square().sum().backward()
        return model.state_dict(), [parameter.grad for parameter in model.parameters()]

    torch.testing.assert_close(train(opcost.Counter), train(nullcontext), rtol=0, atol=0)


def test_an_argument_with_slots_is_restored():
    class Cache:
        __slots__ = ("keys", "length")

    def extend(cache):
        cache.keys, cache.length = torch.cat([cache.keys.add_(1), cache.keys]), 4

    cache = Cache()
    keys = cache.keys = torch.zeros(2)
    opcost.count(extend, cache)
    assert cache.keys is keys
    assert not keys.any()
    assert not hasattr(cache, "length")


@pytest.mark.parametrize("kind", [random.Random, np.random.RandomState, np.random.default_rng])
def test_a_models_own_generator_is_restored(kind):
    class Noisy(nn.Module):
        def forward(self, x):
            return x * self.generator.random()

    model = Noisy()
    model.generator = kind(0)
    opcost.count(model, torch.ones(2))
    assert model.generator.random() == kind(0).random()


def test_counts_under_autocast_are_equal_and_leave_no_casts():
    model, x = nn.Linear(4, 4), torch.ones(2, 4)

    def casts(report):
        return report.by_op()["aten._to_copy"].calls

    with torch.autocast("cpu"):
        model(x)
        assert [casts(opcost.count(model, x)) for _ in range(2)] == [3, 3]
        with opcost.Counter() as counter:
            model(x)
    assert casts(counter.report) == 3
