"""The guard on modules skips the dicts that haven't changed, and still sees every change."""

import copy
import gc
import weakref
from collections import OrderedDict

import pytest
import torch
from torch import nn

from tests.acceleration.helpers import accelerated, assert_same_output, causes


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)
        self.second.weight = self.first.weight
        self.repeats, self.shifts, self.scale = [None], OrderedDict(a=1.0, b=2.0), 1

    def forward(self, x):
        for _ in self.repeats:
            x = self.second(self.first(x).tanh())
        for shift in self.shifts.values():
            x = x.sin() + shift
        return x * (3 if hasattr(self, "scale") and type(self.scale) is int else 5)


def write_hook(model):
    model.first._forward_hooks[-1] = lambda module, args, output: -output


def replace_hooks(model):
    model.first._forward_pre_hooks = OrderedDict({-1: lambda module, args: -args[0]})


def replace_dict(model):
    model.first.__dict__ = {**vars(model.first), "forward": torch.cos}


def transpose_data(model):
    model.first.weight.data = model.first.weight.data.T


CHANGES = {
    "class": (lambda model: setattr(model.first, "__class__", Doubled), "`model.first` has changed"),
    "hook": (write_hook, "the hooks of `model.first` have changed"),
    "hooks": (replace_hooks, "the hooks of `model.first` have changed"),
    "dict": (replace_dict, "`model.first.forward` has changed"),
    "list": (lambda model: model.repeats.append(None), "the nearest graph needs `len(model.repeats) == 1`"),
    "order": (lambda model: model.shifts.move_to_end("a"), "model.shifts"),
    "item": (lambda model: model.shifts.update(b=3.0), "model.shifts"),
    "equal number": (lambda model: setattr(model, "scale", 1.0), "model.scale"),
    "deleted": (lambda model: delattr(model, "scale"), "model.scale"),
    "untied": (lambda model: setattr(model.second, "weight", nn.Parameter(torch.eye(16))), "weight"),
    "strides": (transpose_data, "`model.first.weight` has other strides than the example's"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_calls_that_passed(name):
    (change, words), model, x = CHANGES[name], Parts().eval(), torch.randn(8, 16)
    result, plain = accelerated(model, x)
    assert_same_output(model, plain, x)
    change(model), change(plain)
    assert_same_output(model, plain, x)
    [(cause, count)] = causes(result).items()
    assert (result.hits, count) == (2, 2) and words in cause


def test_a_copy_that_differs_and_a_change_that_is_taken_back():
    model, x = Parts().eval(), torch.randn(8, 16)
    result, plain = accelerated(model, x)
    twin, plain_twin = copy.deepcopy(model), copy.deepcopy(plain)
    for changed in (twin, plain_twin):
        write_hook(changed)
    for _ in range(2):
        assert_same_output(model, plain, x)
        assert_same_output(twin, plain_twin, x)
    twin.first._forward_hooks.clear()
    assert_same_output(twin, plain, x)
    assert (result.hits, sum(result.misses.values())) == (6, 4)


def test_the_guard_holds_no_part_of_a_model():
    model, x = Parts().eval(), torch.randn(8, 16)
    _, plain = accelerated(model, x)
    twin = copy.deepcopy(model)
    assert_same_output(twin, plain, x)
    references = [weakref.ref(part) for part in (twin, twin.first, twin.first.weight)]
    del twin
    gc.collect()
    assert not any(reference() is not None for reference in references)
