"""Whatever is done to a model after its swaps, it gives what a plain one gives."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import opcost
from opcost.fusion import tracing
from tests.acceleration.helpers import (
    Lambda,
    Norm,
    accelerated,
    assert_close,
    assert_same_output,
    between,
    convnet,
    mlp,
)


def norms(model):
    return [m for m in model.modules() if isinstance(m, Norm | nn.LayerNorm | nn.BatchNorm2d)]


def each_norm(change):
    return lambda model, x: [change(norm) for norm in norms(model)] and x


def set_data(norm):
    norm.weight.data = norm.weight.data * 3


def new_tensors(model, x):
    model.load_state_dict({name: 2 * value for name, value in model.state_dict().items()}, assign=True)
    return x


CHANGES = {
    "batch": lambda model, x: torch.cat([x, 2 * x, -x]),
    "empty batch": lambda model, x: x[:0],
    "strides": lambda model, x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "float64": lambda model, x: model.double() and x.double(),
    "bfloat16": lambda model, x: model.bfloat16() and x.bfloat16(),
    "train": lambda model, x: model.train() and x,
    "eps": each_norm(lambda norm: setattr(norm, "eps", 0.5)),
    "weight in place": each_norm(lambda norm: norm.weight.data.mul_(3)),
    "weight's data": each_norm(set_data),
    "new weight": each_norm(lambda norm: setattr(norm, "weight", nn.Parameter(norm.weight * 3))),
    "new state": new_tensors,
    "pruned": each_norm(lambda norm: prune.l1_unstructured(norm, "weight", 0.5)),
    "parametrized": each_norm(lambda norm: parametrize.register_parametrization(norm, "weight", nn.Tanh())),
    "child replaced": lambda model, x: model.__setitem__(1, nn.Tanh()) or x,
    "child inserted": lambda model, x: model.insert(2, nn.Tanh()) and x,
    "child removed": lambda model, x: model.__delitem__(1) or x,
    "forward replaced": lambda model, x: setattr(model[1], "forward", torch.tanh) or x,
}


@pytest.mark.parametrize("make", [mlp, convnet])
@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_is_followed(make, change):
    model, x = make()
    result, plain = accelerated(model, x)
    assert result.swaps
    assert_same_output(model, plain, x)
    CHANGES[change](model, x)
    assert_same_output(model, plain, CHANGES[change](plain, x))
    assert_close(model.state_dict(), plain.state_dict())


@torch.no_grad()
def test_the_kernel_still_acts_with_a_new_shape_or_eps(machine):
    model, x = mlp()
    opcost.accelerate(model, x)
    model[1].eps = model[5].eps = 0.5
    assert machine.run(model, torch.randn(3, 5, 16))[1] == 3


@torch.no_grad()
def test_another_device_and_back(machine):
    model, x = convnet()
    _, plain = accelerated(model, x)
    assert model.to("meta")(x.to("meta")).shape == (2, 4, 6, 6)
    model.load_state_dict(plain.state_dict(), assign=True)
    assert_same_output(model, plain, x)
    assert machine.run(model, x)[1] == 1


@pytest.mark.parametrize("make", [mlp, convnet])
@pytest.mark.parametrize("from_the_start", [False, True])
def test_autocast(make, from_the_start):
    model, x = make()
    with torch.autocast("cpu", enabled=from_the_start):
        result, plain = accelerated(model, x)
    assert result.swaps
    for enabled in (True, False):
        with torch.autocast("cpu", enabled=enabled):
            assert_same_output(model, plain, x)


def test_an_activations_options():
    model, x = between(nn.LeakyReLU(0.1)), torch.randn(8, 16)
    _, plain = accelerated(model, x)
    assert_same_output(model, plain, x)
    model[1].negative_slope = plain[1].negative_slope = 0.9
    assert_same_output(model, plain, x)


def test_a_setting_that_lives_outside_the_module(machine):
    settings = {"scale": 2.0, "function": torch.tanh}
    model, x = Lambda(lambda self, x: settings["function"](x * settings["scale"])), torch.randn(8, 16)
    opcost.accelerate(model, x)
    for change, kernels in [({}, 1), ({"scale": 3.0}, 1), ({"function": torch.sigmoid}, 0)]:
        settings.update(change)
        out, ran = machine.run(model, x)
        assert_close(out, settings["function"](x * settings["scale"]))
        assert ran == kernels  # Other operators were never checked.


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize(("owner", "name"), [(nn.GELU, "forward"), (nn.functional, "gelu")])
def test_a_patch_of_torch_is_followed(monkeypatch, owner, name, before):
    model, x, scale, original = nn.GELU(), torch.randn(8, 16), [2.0], getattr(owner, name)

    def patch():
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: original(*args, **kwargs) * scale[0])

    for step in (patch, lambda: opcost.accelerate(model, x))[:: 1 if before else -1]:
        step()
        model(x)
    scale[0] = 3.0
    assert_close(model(x), 3 * x * torch.special.ndtr(x))


def test_bad_input_raises_torchs_own_error():
    model = nn.LayerNorm(16)
    opcost.accelerate(model, torch.randn(8, 16))
    with torch.no_grad(), pytest.raises(RuntimeError, match=r"normalized_shape=\[16\]"):
        model(torch.randn(8, 17))


@torch.no_grad()
def test_a_new_shape_is_recorded_once_for_all_like_layers(monkeypatch):
    model = nn.Sequential(*(between(Norm()) for _ in range(4)))
    opcost.accelerate(model, torch.randn(8, 16))
    recorded, grow = [], tracing.Tree.grow
    monkeypatch.setattr(tracing.Tree, "grow", lambda *args: recorded.append(1) or grow(*args))
    model[0](torch.randn(37, 16))
    first = len(recorded)
    model(torch.randn(37, 16))
    assert len(recorded) == first > 0
