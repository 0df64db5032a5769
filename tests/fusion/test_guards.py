"""A function that depends only on its arguments isn't run again, and nobody can tell."""

import math
import sys

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import opcost
from tests.functional.contract import randn

X, W = randn(6, 40), randn(40, seed=1)
SCALE = 2.0
CALLS = 0


def norm(x, weight, eps=1e-5):
    var, mean = torch.var_mean(x, dim=-1, keepdim=True)
    return (x - mean) * torch.rsqrt(var + eps) * weight * SCALE


def python_calls(function, *args):
    events = []
    sys.setprofile(lambda frame, event, _: events.append(frame.f_code) if event == "call" else None)
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return events


def test_a_warm_call_makes_few_python_calls():
    fused = opcost.fuse(norm)
    fused(X, W)
    calls = python_calls(fused, X, W)
    assert norm.__code__ not in calls and len(calls) <= 12


def test_every_change_is_seen(monkeypatch):
    fused = opcost.fuse(norm)

    def check(*args, **kwargs):
        for _ in range(2):
            assert_close(fused(*args, **kwargs), norm(*args, **kwargs))

    check(X, W), check(X, W, 0.5), check(X, W, eps=0.25), check(X, weight=W), check(X, 3.0)
    check(X, W, W.abs()), check(X, X), check(X.double(), W), check(X.T.contiguous().T, W), check(X, W)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    check(X, W)
    monkeypatch.setattr(norm, "__defaults__", (2.0,))
    check(X, W)
    leaf = W.clone().requires_grad_()
    assert_close(*(torch.autograd.grad(f(X, leaf).sum(), leaf) for f in (fused, norm)))
    with torch.no_grad():
        assert not fused(X, leaf).requires_grad


def counting(x):
    global CALLS
    CALLS += 1
    return x * 2


def drawing(x):
    return x * torch.rand(()).item()


@pytest.mark.parametrize("function", [counting, drawing, lambda x: x * len(sys.argv)])
def test_a_function_that_reaches_further_runs_each_time(function):
    fused = opcost.fuse(function)
    fused(X), fused(X)
    assert function.__code__ in python_calls(fused, X)


class Norm(torch.nn.Module):
    def __init__(self, eps=1e-5):
        super().__init__()
        self.weight, self.eps, self.mean = torch.nn.Parameter(torch.randn(40)), eps, 0.0

    def plain(self, x):
        return (x - self.mean) * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) * self.weight

    def branching(self, x):
        return x * self.weight if self.weight[0] > 0 else x + self.weight

    def delegating(self, x):
        return self.plain(x)

    forward, fused_branching, fused_delegating = map(opcost.fuse, (plain, branching, delegating))


def test_a_method_sees_each_modules_own_members():
    first, second = Norm(), Norm(0.5)

    def check(module):
        for _ in range(2):
            assert_close(module(X), module.plain(X))

    check(first)
    assert Norm.plain.__code__ not in python_calls(first, X)
    check(second), check(first)
    for name, value in [("mean", 2.0), ("weight", torch.nn.Parameter(W)), ("eps", W.abs()), ("eps", 0.1)]:
        setattr(first, name, value)
        check(first)
    torch.nn.utils.parametrize.register_parametrization(first, "weight", torch.nn.Tanh())
    check(first)


@torch.no_grad()
def test_a_method_that_branches_on_a_member_or_calls_another_runs_each_time():
    module = Norm()
    for sign in (1, 1, -1):
        module.weight.fill_(sign)
        assert_close(module.fused_branching(X), module.branching(X))
    module.fused_delegating(X), module.fused_delegating(X)
    assert Norm.plain.__code__ in python_calls(module.fused_delegating, X)


def test_a_closure_and_plain_arithmetic_are_guarded_too():
    eps = 1e-5

    def scaled(x):
        return x / (x.norm(dim=-1, keepdim=True) + eps) * math.sqrt(float(x.shape[-1]))

    fused = opcost.fuse(scaled)
    for eps in (1e-5, 0.5, W.abs(), 2.0):
        assert_close([fused(X), fused(X)], [scaled(X)] * 2)
        assert (scaled.__code__ in python_calls(fused, X)) == isinstance(eps, torch.Tensor)


def test_a_closure_that_is_written_to_runs_each_time():
    calls = 0

    @opcost.fuse
    def function(x):
        nonlocal calls
        calls = 1
        return x * 2

    for _ in range(3):
        calls = 0
        function(X)
        assert calls == 1


@torch.no_grad()
def test_a_number_taken_from_a_member_is_taken_each_time():
    class Scale(torch.nn.Module):
        @opcost.fuse
        def forward(self, x):
            return x * self.scale * float(self.scale)

    module = Scale()
    module.scale = torch.nn.Parameter(torch.ones(()))
    for scale in (2.0, 2.0, 3.0):
        module.scale.fill_(scale)
        assert_close(module(X), X * scale**2)


def momentum_step(weight, gradient, velocity):
    velocity.mul_(0.9).add_(gradient)
    weight.sub_(velocity / velocity.abs().mean())


def test_several_kernels_and_work_in_place_are_repeated_without_python():
    fused, ours, theirs = opcost.fuse(momentum_step), *([X.clone(), X.cos(), X.sin()] for _ in range(2))
    assert fused(*ours) is None
    assert momentum_step.__code__ not in python_calls(fused, *ours)
    fused(ours[0], ours[2][:], ours[2])  # two arguments that share memory
    momentum_step(*theirs), momentum_step(*theirs), momentum_step(theirs[0], theirs[2][:], theirs[2])
    assert_close(ours, theirs)


class Decaying(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(40))

    def returning(self, x):
        return x * self.scale, self.scale * 2

    def halving(self, x):
        return (x * 1).mul_(self.scale.mul_(0.5))

    def averaging(self, x):
        torch.mul(self.scale, 0.5, out=self.scale)
        return torch.mul(x, self.scale)

    def clipping(self, x):
        return F.hardtanh(x * F.hardtanh(self.scale, -0.5, 0.5, True))

    def augmenting(self, x):
        scale = self.scale
        scale *= 0.5
        return x * scale


@pytest.mark.parametrize("method", ["returning", "halving", "averaging", "clipping", "augmenting"])
def test_work_on_a_member_alone_is_done_each_time(method):
    method = getattr(Decaying, method)
    fused, ours, theirs = opcost.fuse(method), Decaying(), Decaying()
    for _ in range(3):
        assert_close(fused(ours, X), method(theirs, X))
        ours.scale += 1
        theirs.scale += 1


def test_calls_that_take_turns_are_all_repeated_without_python():
    fused = opcost.fuse(norm)
    calls = [(X, W), (X, W, 0.5), (X.double(), W), (X[:2], W), (X, 3.0, W.abs())]
    for args in calls:
        fused(*args)
    for args in calls:
        assert norm.__code__ not in python_calls(fused, *args)
        assert_close(fused(*args), norm(*args))


def test_members_that_are_used_in_another_order_than_they_are_read():
    class Affine(torch.nn.Module):
        def plain(self, x):
            bias, weight = self.bias, self.weight
            return x * weight + bias

    fused, module = opcost.fuse(Affine.plain), Affine()
    for seed in range(3):
        module.weight, module.bias = randn(40, seed=seed), randn(40, seed=seed + 5)
        assert_close(fused(module, X), module.plain(X))
    assert Affine.plain.__code__ not in python_calls(fused, module, X)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "method",
    [
        lambda self, x: x * self.scale if self.scale else x + self.scale,
        lambda self, x: x * self.scale * max(self.scale, 0.5),
        lambda self, x: x * self.scale * int(self.scale),
        lambda self, x: x * self.scale * math.exp(self.scale),
        lambda self, x: x * self.scale * (self.scale in (0.0, 1.0)),
        lambda self, x: x * self.count * len(range(self.count)),
    ],
)
def test_python_that_reads_a_members_value_sees_each_new_value(method, mode):
    fused, module = opcost.fuse(method), torch.nn.Module()
    module.scale, module.count = torch.zeros(()), torch.tensor(0)
    for value in (2, 2, 0, 3, 1):
        module.scale.fill_(value), module.count.fill_(value + 1)
        with mode():
            assert_close(fused(module, X), method(module, X))


def test_a_parametrization_that_is_added_later_runs_once_for_each_call():
    runs = []

    class Noting(torch.nn.Module):
        def forward(self, weight):
            runs.append(weight)
            return weight * 2

    module = Norm()
    module.other = torch.nn.Parameter(torch.ones(1))
    torch.nn.utils.parametrize.register_parametrization(module, "other", torch.nn.Tanh())
    module(X), module(X)
    torch.nn.utils.parametrize.register_parametrization(module, "weight", Noting())
    runs.clear()
    found = [module(X), module(X)]
    assert len(runs) == 2
    assert_close(found, [module.plain(X)] * 2)
