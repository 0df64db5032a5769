"""Python that Dynamo would trace into something else runs between graphs, and gives eager's results."""

import random
from enum import Enum
from functools import lru_cache
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import opcost


class Followed(nn.Module):
    """A layer that is worth a graph, and then a function of its result and of the input."""

    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), function

    def forward(self, x):
        return self.function(self.layer(x) * 2, x)


def accelerated(function, x):
    model = Followed(function)
    assert opcost.accelerate(model, x).swaps
    return model, lambda x: function(model.layer(x) * 2, x)


OWN = random.Random()


def shuffled(y, x):
    random.shuffle(order := [0, 1, 2, 3])
    return y[order]


DRAWS = [shuffled, lambda y, x: y[random.sample(range(4), 2)], lambda y, x: y * OWN.randint(1, 1000)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("draw", DRAWS)
@torch.no_grad()
def test_pythons_random_numbers_are_drawn_on_each_call(draw):
    found = []
    for function in accelerated(draw, x := torch.randn(4, 4)):
        random.seed(1), OWN.seed(1)
        found.append([function(x) for _ in range(6)])
    assert_close(*found)


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_what_an_lru_cache_holds_may_change():
    settings = lru_cache(lambda: SimpleNamespace(scale=2))
    table = lru_cache(lambda size: torch.ones(size))
    model, eager = accelerated(lambda y, x: y * settings().scale + table(4), x := torch.randn(4, 4))
    settings().scale = 3
    table(4).zero_()
    assert_close(model(x), eager(x))


def factor_or_zeros(y, x):
    try:
        return torch.linalg.cholesky(x) + y
    except RuntimeError:
        return y


def rows_or_all(y, x):
    try:
        return y[x[0].long() * 3]
    except:  # noqa: E722
        return y


@pytest.mark.parametrize("function", [factor_or_zeros, rows_or_all])
@torch.no_grad()
def test_code_catches_an_operators_error(function):
    model, eager = accelerated(function, torch.eye(4))
    assert_close(model(x := torch.eye(4) * -2), eager(x))


@torch.no_grad()
def test_an_assertion_about_values_raises_its_own_error():
    namespace = {}
    exec(
        "def check(y, x):\n assert (x < 10).all(), 'too large'\n return y", namespace
    )  # pytest rewrites ours.
    model, _ = accelerated(namespace["check"], torch.eye(4))
    with pytest.raises(AssertionError, match="too large"):
        model(torch.eye(4) * 20)


def note_start(state, y, x):
    state["done"] = True
    return y[x[0].long()]


def note_end(state, y, x):
    print("This ends a graph.")
    try:
        return y[x[0].long()]
    finally:
        state["done"] = True


@pytest.mark.parametrize("function", [note_start, note_end])
@torch.no_grad()
def test_an_operators_error_leaves_the_effects_that_eager_code_has(function):
    state = {"done": False}
    model, _ = accelerated(lambda y, x: function(state, y, x), torch.eye(4))
    state["done"] = False
    with pytest.raises(IndexError):
        model(torch.eye(4) * 20)
    assert state["done"]


@torch.no_grad()
def test_effects_before_a_graph_are_not_repeated_after_its_error(capsys):
    model, _ = accelerated(lambda y, x: print("before") or y[x[0].long()] + 1, torch.eye(4))
    capsys.readouterr()
    with pytest.raises(IndexError):
        model(torch.eye(4) * 20)
    assert capsys.readouterr().out == "before\n"


@pytest.mark.parametrize("holder", [float, lambda zero: (zero, 1)])
@torch.no_grad()
def test_the_sign_of_a_zero_may_change(holder):
    settings = SimpleNamespace(zero=holder(0.0))
    model, eager = accelerated(
        lambda y, x: 1 / (x * torch.tensor(settings.zero).prod()), x := torch.ones(4, 4)
    )
    settings.zero = holder(-0.0)
    assert_close(model(x), eager(x))


SETTINGS = {"factor": 2}


class Factor(Enum):
    TWO = 2
    THREE = 3

    @classmethod
    def _missing_(cls, value):
        return cls(SETTINGS["factor"])


class Choosy(type):
    def __instancecheck__(cls, value):
        return SETTINGS["factor"] == 2


class Chosen(metaclass=Choosy):
    pass


@pytest.mark.parametrize(
    "function",
    [
        lambda y, x: y * Factor("usual").value,
        lambda y, x: y * (2 if isinstance(SETTINGS, (int, Chosen)) else 3),
        lambda y, x: nn.functional.softsign(y),
    ],
)
@torch.no_grad()
def test_code_that_dynamo_runs_without_tracing_it_sees_a_change(function, monkeypatch):
    monkeypatch.setattr(nn.functional, "softsign", lambda x: x * SETTINGS["factor"])
    torch._dynamo.trace_rules.clear_lru_cache()  # As if the function was replaced before torch's first trace.
    try:
        model, eager = accelerated(function, x := torch.ones(4, 4))
        monkeypatch.setitem(SETTINGS, "factor", 3)
        assert_close(model(x), eager(x))
    finally:
        monkeypatch.undo()
        torch._dynamo.trace_rules.clear_lru_cache()
