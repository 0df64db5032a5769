"""Hits, the reasons for misses, and what `on_miss` does about them."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import opcost
from opcost.acceleration import graphs
from opcost.capture.linking import Link
from tests.acceleration.helpers import Lambda, accelerated, assert_close, between, mlp
from tests.capture.helpers import logged


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


class Tasks(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.scale = nn.Linear(16, 16), 2.0

    def forward(self, x, shift=None, **options):
        y = self.linear(x.float()).tanh() * self.scale * (len(options) + 1)
        return y if shift is None else y + shift


def test_a_reason_says_what_differed_and_what_to_do():
    model, x = Tasks().eval(), torch.randn(8, 16)
    result = opcost.accelerate(model, x, {"shift": None})
    assert (result.hits, result.misses) == (0, {})
    model(x, shift=None)

    def reason(*args, **kwargs):
        before = result.misses
        model(*args, **kwargs)
        [new] = result.misses.keys() - before.keys()
        assert "none of the call ran on graphs" in new and "`add`" in new
        return new.partition(";")[0]

    assert reason(x[:1], shift=None, task="query") == "a new keyword, `task`"
    assert reason(x) == "a missing keyword, `shift`"
    assert reason(x, shift=x) == "`shift` is a 2-d float32 tensor, not None"
    assert reason(x.double(), shift=None) == "`args[0]` is a 2-d float64 tensor, not a 2-d float32 tensor"
    assert reason(x[:1], shift=None).startswith("no graph takes this size of `args[0]` in dimension 0")
    assert reason(x[:0], shift=None) == "`args[0]` is an empty 2-d float32 tensor, not a 2-d float32 tensor"
    assert reason(torch.randn(16, 8).T, shift=None) == "`args[0]` has other strides than the example's"
    with model.linear.register_forward_hook(lambda *_: None):
        assert reason(x, shift=None) == "the hooks of `model.linear` have changed"
    model.scale = 3.0
    assert reason(x, shift=None).startswith("`model.scale` has changed")
    assert result.hits == 1


def test_a_reason_says_that_part_of_the_call_ran_on_graphs():
    model = Lambda(lambda self, x: x.sin() + 1 if x.tanh().sum() > 0 else x.cos() + 1)
    result = opcost.accelerate(model, torch.ones(8, 16))
    model(-torch.ones(8, 16))
    [reason] = result.misses
    assert "part of the call still ran on graphs" in reason and result.hits == 0
    result.on_miss = "capture"
    assert_close(model(-torch.ones(8, 16)), (-torch.ones(8, 16)).cos() + 1)
    assert result.hits == 1


def test_raise_is_only_for_the_callers_misses():
    model, x = mlp()
    result = opcost.accelerate(model, x, on_miss="raise")
    with pytest.raises(opcost.OpcostError, match="is a 3-d float32 tensor, not a 2-d"):
        model(x[None])
    opcost.count(model, x[None])
    assert result.add(x[None]).on_miss == "raise"
    model(x[None])
    result.on_miss = "warn"
    model(x[0])
    assert (result.hits, sum(result.misses.values())) == (1, 2)
    with pytest.raises(opcost.OpcostError, match="on_miss must be"):
        result.on_miss = "ignore"


def test_capture_learns_a_call_whose_effects_happen_once(machine):
    def count(self, x):
        self.total += 1
        self.calls += 1
        return x.tanh() * self.total

    model, x = between(Lambda(count, total=torch.zeros(()), calls=0)), torch.randn(8, 16)
    result, plain = accelerated(model, x, on_miss="capture")
    for given in (x[0], x, x[None], x[1], x):
        out, regions = machine.run(model, given)
        assert regions
        assert_close(out, plain(given))
    assert (model[1].total, model[1].calls, result.hits, result.misses) == (5, 5, 5, {})


def test_capture_rejects_a_wrong_graph(monkeypatch):
    model, x = mlp()
    result, plain = accelerated(model, x, on_miss="capture")
    link = Link.__init__

    def spoil(self, *args):
        link(self, *args)
        run = self.run
        self.run = lambda *inputs: [out + 1 for out in run(*inputs)]

    monkeypatch.setattr(Link, "__init__", spoil)
    for given in (x[0], x[0], x):
        assert_close(model(given), plain(given))
    [(reason, count)] = result.misses.items()
    assert "other results than torch" in reason and (count, result.hits) == (2, 1)


def test_capture_leaves_random_numbers_to_add():
    model, x = between(Lambda(lambda self, x: x + torch.rand_like(x))), torch.randn(8, 16)
    result, plain = accelerated(model, x, on_miss="capture")
    for is_added in (False, True):
        outputs = []
        for side in (model, plain):
            torch.manual_seed(1)
            outputs.append((side(x[0]), torch.rand(1)))
        assert_close(*outputs)
        assert result.hits == is_added and "can't be checked while serving" in next(iter(result.misses))
        result.add(x[0])


def test_captures_are_bounded_and_spoil_no_graph(monkeypatch):
    monkeypatch.setattr(graphs, "_MOST_CAPTURING_CALLS", 2)
    model, x = Tasks().eval(), torch.randn(8, 16)
    result, plain = accelerated(model, x, on_miss="capture")
    for model.scale in (3.0, 4.0, 5.0, 2.0, 3.0, 4.0):
        plain.scale = model.scale
        assert_close(model(x), plain(x))
    assert (result.hits, sum(result.misses.values())) == (5, 1)


def test_a_call_that_dynamo_gives_up_on_spoils_no_graph(machine):
    class Loop(nn.Module):
        def forward(self, x, breaks=False):
            for _ in range(2):
                x = x.tanh() + 1
                if breaks:
                    torch._dynamo.graph_break()
            return x

    model, x = Loop(), torch.randn(8, 16)
    opcost.accelerate(model, x, on_miss="capture")
    assert_close(model(x, breaks=True), Loop()(x, breaks=True))
    assert machine.run(model, x)[1]


def test_a_graph_that_ends_early_takes_no_call_from_a_whole_one(machine):
    def inner(self, x):
        if self.logs:
            torch._dynamo.graph_break()
        return x.tanh()

    model, x = between(Lambda(inner, logs=False)), torch.randn(8, 16)
    result, plain = accelerated(model, x, on_miss="capture")
    whole = machine.run(model, x)[1]
    model[1].logs = True
    assert_close(model(x), plain(x))
    model[1].logs = False
    assert (machine.run(model, x)[1], result.misses) == (whole, {})


def test_a_capture_disturbs_no_other_thread():
    model, x = mlp()
    result, plain = accelerated(model, x, on_miss="capture")
    expected, is_done, draws = plain(x), threading.Event(), []

    @torch.no_grad()
    def serve():
        while not is_done.wait(0.002):
            assert not torch.compiler.is_compiling()
            assert_close(model(x), expected)
            draws.append(torch.rand((), dtype=torch.float64).item())

    with ThreadPoolExecutor(4) as threads:
        serving = threads.submit(serve)
        try:
            outputs = list(threads.map(torch.no_grad()(model), [x[0]] * 3))
        finally:
            is_done.set()
        serving.result()
    assert_close(outputs, [expected[0]] * 3)
    assert len(set(draws)) == len(draws) > 0
    assert (result.hits, result.misses) == (len(draws) + 3, {})
    assert result.explain().count("Graph ") == 2


def test_capture_leaves_a_call_with_gradients():
    model, x = mlp()
    result = opcost.accelerate(model, x, on_miss="capture")
    with torch.enable_grad(), logged() as messages:
        assert model(x).requires_grad
    assert "torch.no_grad()" in messages[0] and result.hits == 0


def test_text_for_a_forward_that_takes_none():
    class Embedder(nn.Module):
        def forward(self, features):
            return features.get("ids")

        def encode(self, texts):
            return self({"ids": torch.tensor([len(text) for text in texts])})

    with pytest.raises(opcost.OpcostError, match=r"accelerate\(model.encode, texts\)"):
        opcost.accelerate(Embedder(), ["one", "two"])
