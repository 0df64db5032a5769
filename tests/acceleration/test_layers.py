"""A loop's later layers are replayed from its first ones, and get the nodes and guards of a full trace."""

import copy
import functools
import logging
import re

import pytest
import torch
import transformers
from torch import nn
from torch._dynamo.guards import CheckFunctionManager
from torch.fx.node import map_arg

import opcost
from opcost.torch_private.dynamo_graphs import example_of, module_of
from opcost.torch_private.dynamo_layers import loops
from opcost.torch_private.dynamo_saved_guards import options_of
from tests.acceleration.helpers import assert_close
from tests.versions import needs_torch, needs_transformers_5

pytestmark = needs_torch("2.14", "layers are replayed through its version of Dynamo")
DEPTH, ODD = 8, 6
REPLAYED = DEPTH - 4  # The first layer takes the model's own input, and the next three are traced too.
TABLE = {}
SIZES = torch.Size | torch.SymInt | torch.SymBool | torch.SymFloat | int


def layout(value):
    if isinstance(value, torch.Tensor):
        return str((value.dtype, value.shape, value.stride(), value.storage_offset(), value.requires_grad))
    return list(map(layout, value)) if isinstance(value, tuple | list) else str(value)


def calls_in(graph):
    """Each call that gives no size. It names inputs by name, sizes by value and other calls by position."""
    names = {node: (node.target, layout(example_of(node))) for node in graph.find_nodes(op="placeholder")}
    names |= {node: str(example_of(node)) for node in graph.nodes if isinstance(example_of(node), SIZES)}
    calls = [node for node in graph.nodes if node not in names]
    names |= {node: number for number, node in enumerate(calls)}
    return [
        (
            node.target,
            str(map_arg((node.args, node.kwargs), names.get)),
            layout(example_of(node)),
            module_of(node),
        )
        for node in calls
    ]


def guards_of(output):
    """Each guard. Dynamo may leave out the one on a constant's type, as that on its value covers it."""
    guards = {(guard.name, guard.create_fn_name(), str(options_of(guard))) for guard in output.guards}
    covered = {(name, "TYPE_MATCH", "{}") for name, kind, _ in guards if kind == "CONSTANT_MATCH"}
    ordered = {(source.name, "order", "") for source in output.guard_on_key_order}
    return {(re.sub(r"(___|_c)\d+", "", name), *rest) for name, *rest in (guards - covered) | ordered}


@pytest.fixture
def replays(monkeypatch, caplog):
    """A function that accelerates a call, checks its traces against Dynamo's own, and counts the replays."""
    traces, build = [], CheckFunctionManager.__init__

    def noted(checks, code, output, *args, **options):
        traces.append((calls_in(output.graph), guards_of(output)))
        build(checks, code, output, *args, **options)

    def run(*example, graphs=1):
        found = []
        for can_replay in (False, True):
            traces.clear()
            monkeypatch.setattr(loops, "_CAN_REPLAY", can_replay)
            with caplog.at_level(logging.DEBUG, "opcost"):
                result = opcost.accelerate(*example)
            assert result.swaps, result
            if not can_replay:
                result.undo()
            found.append(list(traces))
        assert len(found[0]) == len(found[1]) == graphs
        for (calls, guards), (replayed_calls, replayed_guards) in zip(*found, strict=True):
            assert replayed_calls == calls
            assert replayed_guards == guards
        return caplog.text.count("replaying a layer")

    monkeypatch.setattr(CheckFunctionManager, "__init__", noted)
    monkeypatch.setenv("OPCOST_CACHE", "off")
    with torch.no_grad():
        yield run


class Slot:
    value = None


class Notes:
    """An argument with methods, as a key-value cache is."""

    def __init__(self, model):
        self.slots = [Slot() for _ in range(DEPTH)]
        self.model, self.count = model, 0

    def keep(self, x, index, options=None):
        self.slots[index].value = x
        return x + index

    def counted(self, x):
        self.count += 1
        return x

    def factor(self, index):
        return 2 if index == ODD else 1

    def narrowed(self, x, index):
        return x[:1] if index == ODD else x

    def checked(self, x, index):
        return x * {False: 1}[index == ODD]

    def marked(self, x, index, options):
        if index == ODD:
            options["odd"] = True
        return x

    def hold(self, value, index):
        self.slots[index].value = value

    def broadcast(self, x, index):
        if index == ODD:
            self.model.shared.scale = 2.0
        return x

    def loosened(self, x, index):
        if index == ODD:
            self.model.layers[index].norm.eps = 1.0
        return x

    def shifted(self, x, index):
        return x + self.model.layers[index].extra * len(self.model.layers[index].sizes)

    def listed(self, x, index):
        if index == ODD:
            TABLE["scale"] = 2.0
        return x

    def scaled(self, x, index):
        return x * (self.model.shared.scale if index == ODD else 2.0)


class Shared:
    scale = 1.0


class Layer(nn.Module):
    def __init__(self, index, function, shared):
        super().__init__()
        self.linear, self.norm = nn.Linear(16, 16), nn.LayerNorm(16)
        self.index, self.function, self.shared, self.scale = index, function, shared, 1.0
        self.extra, self.sizes = nn.Parameter(torch.randn(16)), [1] * (1 + (index == ODD))
        self.helper = Slot()
        if index != ODD:
            self.helper.mark = True

    def forward(self, x, notes, first=None):
        return self.function(self, self.norm(self.linear(x)), notes, first)


def each_layer(self, x, notes):
    for layer in self.layers:
        x = layer(x, notes)
    return x


class Stack(nn.Module):
    def __init__(self, function=lambda self, x, *_: x * self.scale, loop=each_layer):
        super().__init__()
        self.shared, self.loop = Shared(), loop
        self.shared.scale = 1.0
        self.layers = nn.ModuleList(Layer(index, function, self.shared) for index in range(DEPTH))
        self.shared.layers = list(self.layers)

    def forward(self, x):
        notes = Notes(self)
        x = self.loop(self, x, notes)
        if TABLE.pop("scale", None) or Shared.scale != 1:  # Each call starts alike.
            Shared.scale = 1.0
        return x, [slot.value for slot in notes.slots]


def set_for_a_while(self, x, notes, _):
    before, self.shared.scale = self.shared.scale, 3.0
    x = x * self.shared.scale
    self.shared.scale = before
    return x


ALIKE = {
    "plain": lambda self, x, *_: x * self.scale,
    "a method that takes the index": lambda self, x, notes, _: notes.keep(x, self.index, {"rows": len(x)}),
    "parts of a tensor": lambda self, x, *_: torch.cat(x.chunk(2, -1)[::-1], -1).view(x.shape[0], -1),
    "a write in place": lambda self, x, *_: x.mul_(2).relu_(),
    "a shared setting": lambda self, x, *_: x * self.shared.scale,
    "a setting that is put back": set_for_a_while,
}


@pytest.mark.parametrize("name", ALIKE)
def test_like_layers_are_replayed(name, replays):
    model = Stack(ALIKE[name]).eval()
    plain = copy.deepcopy(model)
    assert replays(model, torch.randn(4, 16)) == REPLAYED
    assert_close(model(x := torch.randn(5, 16)), plain(x))


def caught(self, x, notes, _):
    try:
        return notes.checked(x, self.index)
    except KeyError:
        return x * 2


def marked(self, x, notes, _):
    options = {}
    return notes.marked(x, self.index, options) * (1 + len(options))


def read_while_set(self, x, notes, _):
    before, self.shared.scale = self.shared.scale, 3.0
    x = notes.scaled(x, self.index)
    self.shared.scale = before
    return x


def kept_on_the_layer(self, x, *_):
    self.last = x
    return x


def summed_on_the_argument(self, x, notes, _):
    notes.count += 1
    return x * notes.count


def without_autocast(self, x, *_):
    with torch.autocast("cpu", enabled=False):
        return x * 2


def if_marked(self, x, *_):
    try:
        _ = self.helper.mark
    except AttributeError:
        return x * 2
    return x


UNLIKE = {
    "a branch on the index": lambda self, x, *_: x * 2 if self.index == ODD else x,
    "the index in a set": lambda self, x, *_: x * 2 if self.index in {ODD, 99} else x,
    "the index as a key": lambda self, x, *_: x * {ODD: 2}.get(self.index, 1),
    "the index in text": lambda self, x, *_: x * 2 if f"{self.index}" == "6" else x,
    "the index from the dict": lambda self, x, *_: x * 2 if vars(self)["index"] == ODD else x,
    "the index after a method": lambda self, x, notes, _: notes.keep(x, self.index) * (self.index // ODD + 1),
    "the index around a method": lambda self, x, notes, _: x * max(self.index, notes.factor(self.index) + 4),
    "a method's count": lambda self, x, notes, _: notes.counted(x) * (1 + notes.count // ODD),
    "a method's use of the layer's parts": lambda self, x, notes, _: (
        notes.shifted(x, self.index) * self.extra * len(self.sizes)
    ),
    "a count of the layer's own": summed_on_the_argument,
    "a write to the layer": kept_on_the_layer,
    "the layer by identity": lambda self, x, *_: x * 2 if self.shared.layers[ODD] is self else x,
    "the layer in a list": lambda self, x, *_: x * 2 if self in self.shared.layers[ODD:] else x,
    "the layer as a key": lambda self, x, *_: x * {self.shared.layers[ODD]: 2}.get(self, 1),
    "a switch of modes": without_autocast,
}
PARTLY_ALIKE = {
    "a method's number": lambda self, x, notes, _: x * notes.factor(self.index),
    "a method's shape": lambda self, x, notes, _: x * len(notes.narrowed(x, self.index)),
    "a method's error": caught,
    "a method's write to its argument": marked,
    "a method's write to an object": lambda self, x, notes, _: (
        notes.broadcast(x, self.index) * self.shared.scale
    ),
    "a method's write to a part": lambda self, x, notes, _: self.norm(notes.loosened(x, self.index)),
    "a method's write to a global": lambda self, x, notes, _: (
        notes.listed(x, self.index) * TABLE.get("scale", 1)
    ),
    "a method's read of a setting that is put back": read_while_set,
    "a missing setting": if_marked,
    "a weight by identity": lambda self, x, *_: (
        x * (1 + (self.norm.bias is self.shared.layers[ODD].norm.bias))
    ),
    "the third layer's weight": lambda self, x, *_: x + self.shared.layers[2].linear.bias,
    "the fourth layer's weight": lambda self, x, *_: x + self.shared.layers[3].linear.bias,
}


@pytest.mark.parametrize("name", [*UNLIKE, *PARTLY_ALIKE])
def test_a_layer_that_its_own_code_sets_apart(name, replays, monkeypatch):
    monkeypatch.setitem(globals(), "TABLE", {})
    count = replays(Stack((UNLIKE | PARTLY_ALIKE)[name]).eval(), torch.randn(4, 16))
    assert (count > 0) == (name in PARTLY_ALIKE)


def passing_on(self, x, notes):
    given = kept = {"scale": 1.0, "bias": x + 1}
    for layer in self.layers:
        x, given, bias = layer(x, notes, given)
    given["scale"], bias.scale = 2.0, 3.0
    return x * kept["scale"] * kept["bias"].scale * notes.slots[ODD].value["scale"]


def test_an_argument_that_is_kept_and_returned_stays_one_object(replays):
    def keep_and_return(self, x, notes, state):
        notes.hold(state, self.index)
        return x + state["bias"], state, state["bias"]

    model = Stack(keep_and_return, passing_on).eval()
    assert replays(lambda x: model(x)[0], torch.randn(4, 16)) == REPLAYED


def test_a_layer_that_is_called_again_does_not_confirm_its_own_trace(replays):
    def mostly_the_first(self, x, notes):
        for index in (0, 0, 0, 0, 0, 1):
            x = self.layers[index](x, notes)
        return x

    model = Stack(lambda self, x, *_: x + self.shared.layers[0].norm.bias, mostly_the_first).eval()
    assert replays(model, torch.randn(4, 16)) == 0


def test_a_layer_whose_own_weights_are_tied(replays):
    model = Stack(lambda self, x, *_: x * (1 + (self.norm.bias is self.linear.bias))).eval()
    model.layers[ODD].norm.bias = model.layers[ODD].linear.bias
    assert replays(model, torch.randn(4, 16)) == REPLAYED - 1


def with_a_change(change):
    def loop(self, x, notes):
        for index, layer in enumerate(self.layers):
            if index == ODD:
                change(self, layer, notes)
            x = layer(x, notes)
        return x

    return loop


def after_the_first(self, x, notes):
    first = None
    for layer in self.layers:
        x = layer(x, notes, x if first is None else first)
        first = x if first is None else first
    return x


def in_16_bits_at_last(self, x, notes):
    for index, layer in enumerate(self.layers):
        with torch.autocast("cpu", enabled=index >= ODD):
            x = layer(x, notes).float()
    return x


def reading_all(self, x, notes, first):
    x = x * self.scale * self.shared.scale * (notes.count + 1) * TABLE.get("scale", 1) * Shared.scale
    return x if first is None else x + first


LOOPS = {
    "the layer": with_a_change(lambda self, layer, notes: setattr(layer, "scale", 2.0)),
    "a part": with_a_change(lambda self, layer, notes: setattr(layer.norm, "eps", 1.0)),
    "a shared object": with_a_change(lambda self, layer, notes: setattr(self.shared, "scale", 2.0)),
    "an argument": with_a_change(lambda self, layer, notes: setattr(notes, "count", 1)),
    "a global": with_a_change(lambda *_: TABLE.update(scale=2.0)),
    "a class": with_a_change(lambda *_: setattr(Shared, "scale", 2.0)),
    "which arguments are the same": after_the_first,
    "autocast": in_16_bits_at_last,
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_that_changes_something_between_layers(name, replays, monkeypatch):
    monkeypatch.setitem(globals(), "TABLE", {})
    monkeypatch.setattr(Shared, "scale", 1.0)
    replays(Stack(reading_all, LOOPS[name]).eval(), torch.randn(4, 16))


def wider(layer):
    layer.linear = nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 16))


CHANGES = {
    "a setting": lambda layer: setattr(layer, "scale", 2.0),
    "a part's setting": lambda layer: setattr(layer.norm, "eps", 1.0),
    "a function": lambda layer: setattr(layer, "function", lambda self, x, *_: x * 2),
    "a part's class": wider,
    "a missing bias": lambda layer: setattr(layer.linear, "bias", None),
    "a weight's strides": lambda layer: setattr(layer.linear.weight, "data", torch.randn(16, 16).T),
    "tied weights": lambda layer: setattr(layer.norm, "bias", layer.linear.bias),
    "a hook": lambda layer: layer.norm.register_forward_hook(lambda module, args, y: y * 2),
    "a forward": lambda layer: setattr(layer.norm, "forward", torch.tanh),
}


@pytest.mark.parametrize("name", CHANGES)
def test_one_layer_that_differs(name, replays):
    CHANGES[name]((model := Stack().eval()).layers[ODD])
    assert replays(model, torch.randn(4, 16)) >= REPLAYED - 1


@pytest.mark.parametrize("name", CHANGES)
def test_a_replayed_layer_that_is_changed_later(name, replays):
    plain = copy.deepcopy(model := Stack().eval())
    assert replays(model, torch.randn(4, 16))
    for side in (model, plain):
        torch.manual_seed(0)
        CHANGES[name](side.layers[ODD])
    assert_close(model(x := torch.randn(4, 16)), plain(x))


def test_layers_of_two_kinds(replays):
    model = Stack().eval()
    for layer in model.layers[1::2]:
        layer.scale = 2.0
    assert replays(model, torch.randn(4, 16)) == REPLAYED - 2


SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 4}


def test_an_encoder(replays):
    model = transformers.BertModel(transformers.BertConfig(vocab_size=9, **SMALL)).eval()
    assert replays(model, torch.randint(9, (2, 5))) == 1


@needs_transformers_5("its cache has a layer for each of the model's from the start")
def test_a_decoder_with_a_cache(replays):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=9, **SMALL)).eval()
    generate = functools.partial(model.generate, min_new_tokens=3, max_new_tokens=3)
    assert replays(generate, torch.randint(9, (1, 5)), graphs=2) == 2
