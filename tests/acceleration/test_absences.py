"""What a trace looked for and didn't find, or took for granted, and that is changed afterwards.

Each model clamps at a limit of 100, which no value of the example reaches. Its change makes that 50.
"""

import functools
import math
import sys
import types

import pytest
import torch

import opcost
from opcost.torch_private.dynamo_saved_frames import CAN_SAVE_FRAMES
from tests.acceleration.helpers import Lambda, accelerated, assert_close

SOURCE = """
import abc, argparse, builtins, collections, copy, dataclasses, enum, functools, typing, weakref
import torch
from torch import nn

class Plain:
    pass

class Slotted:
    __slots__ = ("cap",)

class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Identity()
        self.base.cap = 100.0

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self.base, name)

class Abstract(abc.ABC):
    pass

@typing.runtime_checkable
class Capped(typing.Protocol):
    cap: float

class Preset(enum.Enum):
    FAST = {{"cap": 100.0}}

class Level(enum.Enum):
    HIGH = 1
Level.HIGH.cap = 100.0

@dataclasses.dataclass
class Options:
    cap: float = 100.0

def caught(read):
    try:
        return read()
    except (KeyError, AttributeError):
        return 100.0

def undefined():
    try:
        return CAP
    except NameError:
        return 100.0

def found(read):
    try:
        read()
    except (AttributeError, NameError):
        return 50.0
    return 100.0

def make():
    return lambda cap=100.0, **_: cap

function, table, weak = make(), {{"other": 1}}, weakref.WeakKeyDictionary()
options, ceiling, spare = Options(), torch.tensor(100.0), 1
Plain.spare = 1
chain = collections.ChainMap(table, {{"cap": 100.0}})

class Model(nn.Linear):
    def __init__(self):
        super().__init__(16, 16)
        self.plain, self.slotted, self.wrapper, self.function = Plain(), Slotted(), Wrapper(), function
        self.layers, self.args, self.limit = nn.ModuleDict(), argparse.Namespace(other=1), 100.0
        self.register_buffer("ceiling", ceiling)
        self.options = options

    def forward(self, x):
        return super().forward(x).relu().clamp(max={limit}) * 2

def change(self):
    {change}
"""
CHANGES = {
    'caught(lambda: table["cap"])': "table['cap'] = 50.0",
    'chain["cap"]': "table['cap'] = 50.0",
    'caught(lambda: self.layers["last"].p * 100)': "self.layers['last'] = nn.Dropout(0.5)",
    "weak.get(self.plain, 100.0)": "weak[self.plain] = 50.0",
    "caught(lambda: self.cap)": "self.register_buffer('cap', torch.tensor(50.0))",
    "caught(lambda: self.plain.cap)": "self.plain.cap = 50.0",
    "caught(lambda: self.slotted.cap)": "self.slotted.cap = 50.0",
    "caught(lambda: Plain.cap)": "Plain.cap = 50.0",
    "self.wrapper.cap": "self.wrapper.cap = 50.0",
    "self.limit": "Model.limit = property(lambda self: 50.0)",
    "self.ceiling": "Model.ceiling = 50.0",
    'self.__dict__.get("cap", 100.0)': "self.cap = 50.0",
    '100.0 if "limit" in vars(self) else 50.0': "del self.limit",
    "function(**vars(self.args))": "self.args.cap = 50.0",
    'getattr(copy.copy(self.args), "cap", 100.0)': "self.args.cap = 50.0",
    'getattr(function, "cap", 100.0)': "function.cap = 50.0",
    "100.0 if self.function is function else 50.0": "self.function = make()",
    "50.0 if isinstance(self.plain, Abstract) else 100.0": "Abstract.register(Plain)",
    "50.0 if isinstance(self.plain, Capped) else 100.0": "self.plain.cap = 1",
    'Preset["FAST"].value["cap"]': "Preset.FAST.value['cap'] = 50.0",
    "Level(1).cap": "Level.HIGH.cap = 50.0",
    "Options().cap": "Options.__init__.__defaults__ = (50.0,)",
    "undefined()": "globals()['CAP'] = 50.0",
    "abs(100.0)": "globals()['abs'] = lambda _: 50.0",
    "found(lambda: self.limit)": "del self.limit",
    "found(lambda: self.args.other)": "del self.args.other",
    "found(lambda: Plain.spare)": "del Plain.spare",
    "found(lambda: spare)": "del globals()['spare']",
    "options.cap * 0 + self.options.cap": "self.options = Options(50.0)",
    "self.options.cap * 0 + options.cap": "globals()['options'] = Options(50.0)",
    "ceiling * 0 + self.ceiling": "self.ceiling = torch.tensor(50.0)",
    "self.ceiling * 0 + ceiling": "globals()['ceiling'] = torch.tensor(50.0)",
    "100.0 if self.options is options else 50.0": "self.options = Options()",
}
no_grad = torch.no_grad()


@pytest.fixture
def imported(monkeypatch):
    def load(limit):
        module = types.ModuleType("limited")
        monkeypatch.setitem(sys.modules, "limited", module)
        exec(SOURCE.format(limit=limit, change=CHANGES[limit]), vars(module))
        torch.compiler.reset()
        torch._dynamo.symbolic_convert._import_module.cache_clear()
        return module

    return load


def largest(model):
    return model(torch.randn(8, 16) * 1000).max()


@no_grad
@pytest.mark.parametrize("limit", CHANGES)
def test_a_change_in_this_process_or_before_a_restart(imported, tmp_path, monkeypatch, limit):
    monkeypatch.setenv("OPCOST_CACHE", str(tmp_path))
    for _ in range(1 + CAN_SAVE_FRAMES):  # The second time, the guards are built from the saved ones.
        model = (code := imported(limit)).Model()
        result = opcost.accelerate(model, torch.randn(8, 16))
        assert largest(model) == 200
        if torch.__version__ >= "2.14":  # An older Dynamo leaves a few of these to Python.
            assert result.swaps and not result.misses
        code.change(model)
        assert largest(model) == 100
    code = imported(limit)
    code.change(model := code.Model())
    opcost.accelerate(model, torch.randn(8, 16))
    assert largest(model) == 100


def with_an_optional_package(self, x):
    try:
        _ = torch.fx
    except AttributeError:
        return x
    return x.tanh()


@no_grad
@pytest.mark.skipif(not CAN_SAVE_FRAMES, reason="needs torch 2.14 to save graphs")
def test_a_package_that_has_imported_more_keeps_its_saved_graph(tmp_path, monkeypatch):
    monkeypatch.setenv("OPCOST_CACHE", str(tmp_path))
    assert opcost.accelerate(Lambda(with_an_optional_package), torch.randn(8, 16)).swaps
    monkeypatch.setattr(torch.fx, "imported_later", types.ModuleType("imported_later"), raising=False)
    assert opcost.accelerate(Lambda(with_an_optional_package), torch.randn(8, 16)).cached


def mean_by_error(self, x):
    try:
        mean = self.mean
    except AttributeError:
        mean = self.mean = x.mean(0)
    return (x - mean).tanh()


def mean_by_dict(self, x):
    if "mean" not in self.__dict__:
        self.mean = x.mean(0)
    return (x - self.mean).tanh()


def mean_by_none(self, x):
    if self.kept is None:
        self.kept = x.mean(0)
    return (x - self.kept).tanh()


def mean_by_key(self, x):
    try:
        mean = self.table["mean"]
    except KeyError:
        mean = self.table["mean"] = x.mean(0)
    return (x - mean).tanh()


def overwritten(self, x):
    self.last = x.tanh()
    return self.last + 1


@no_grad
@pytest.mark.variants
@pytest.mark.parametrize("function", [mean_by_error, mean_by_dict, mean_by_none, mean_by_key, overwritten])
def test_a_model_that_keeps_something_from_its_first_call(function):
    model = Lambda(function, kept=None, table={}).eval()
    _, plain = accelerated(model, torch.randn(8, 16), on_miss="raise")
    for rows in (8, 8, 1, 3):
        assert_close(model(x := torch.randn(rows, 16)), plain(x))


def all_masked(self, x):
    top = x.max().item()
    return torch.zeros_like(x) if top == -math.inf else (x - top).exp()


def reciprocal(self, x):
    top = x.max().item()
    try:
        scale = 1 / top
    except ZeroDivisionError:
        scale = 1.0
    return (x * scale).exp()


def excess(self, x):
    return (x * 2).tanh(), torch.tensor(max(x.max().item() - 0.5, 0))


@no_grad
@pytest.mark.parametrize(("function", "value"), [(all_masked, -math.inf), (reciprocal, 0.0), (excess, 0.0)])
def test_a_float_from_a_tensor_at_an_edge(function, value):
    result, plain = accelerated(model := Lambda(function), torch.rand(8, 16))
    assert result.swaps
    assert_close(model(x := torch.full((8, 16), value)), plain(x))


@no_grad
def test_a_cache_that_remembers_another_result(tmp_path, monkeypatch):
    def start(first):
        limits = [first]
        remembered = functools.lru_cache(lambda: limits[0])
        remembered()
        limits[0] = 100.0
        model = Lambda(lambda self, x: (x * 2).relu().clamp(max=remembered()))
        assert opcost.accelerate(model, torch.randn(8, 16)).swaps
        return largest(model)

    monkeypatch.setenv("OPCOST_CACHE", str(tmp_path))
    assert [start(100.0), start(50.0)] == [100, 50]


@no_grad
def test_a_method_that_was_added_to_tensors(monkeypatch):
    limits = [100.0]
    monkeypatch.setattr(torch.Tensor, "capped", lambda x: x.clamp(max=limits[0]), raising=False)
    model = Lambda(lambda self, x: (x * 2).relu().capped())
    assert opcost.accelerate(model, torch.randn(8, 16)).swaps
    limits[0] = 50.0
    assert largest(model) == 50


@no_grad
def test_a_process_group_that_is_made_later():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    model = Lambda(lambda self, x: (x * 2).clamp(max=50.0 if torch.distributed.is_initialized() else 100.0))
    result = opcost.accelerate(model, torch.randn(8, 16))
    assert largest(model) == 100 and result.hits == 1
    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        assert largest(model) == 50
    finally:
        torch.distributed.destroy_process_group()
