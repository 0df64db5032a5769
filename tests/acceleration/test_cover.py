"""The calls that one example covers. Each is held against a plain copy, and a miss raises."""

import copy
import logging
from collections import defaultdict
from functools import partial

import pytest
import torch
from torch import nn

import opcost
from tests.acceleration.helpers import Lambda, accelerated, assert_close, between, mlp
from tests.versions import needs_torch

pytestmark = pytest.mark.variants
SIZES = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
TOKENS = {"bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def prompts(batch, length, is_padded=False):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, 0] = not is_padded
    return {"input_ids": torch.randint(1, 64, (batch, length)), "attention_mask": mask}


def assert_same_tokens(model, plain, inputs, **options):
    outputs = []
    for side in (model, plain):
        torch.manual_seed(1)
        outputs.append(side.generate(**inputs, max_new_tokens=4, **options))
    assert torch.equal(*outputs)


@pytest.mark.parametrize("example", [(1, 1), (5, 7)])
def test_any_batch_and_length(example):
    model = nn.Sequential(nn.Embedding(64, 16), nn.Linear(16, 16), nn.LayerNorm(16)).eval()
    result, plain = accelerated(model, torch.randint(64, example), on_miss="raise")
    for mode in (torch.no_grad, torch.inference_mode):
        for shape in [(1, 1), (1, 9), (33, 1), (2, 2), (4, 12)]:
            with mode():
                ids = torch.randint(64, shape)
                assert_close(model(ids), plain(ids))
    assert result.hits == 10


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, first, second):
        x, mask = (first, second) if first.size(-1) == 16 else (second, first)
        heads = self.linear(x).unflatten(-1, (2, 8)).transpose(1, 2)
        return nn.functional.scaled_dot_product_attention(heads, heads, heads, mask).tanh()


ARGUMENTS = {
    "square mask": lambda x: (x, torch.randn(x.size(1), x.size(1))),
    "mask for each row": lambda x: (x, torch.randn(len(x), 1, x.size(1), x.size(1))),
    "mask first": lambda x: (torch.randn(x.size(1), x.size(1)), x),
    "number first": lambda x: (torch.randn(1, 1), x),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_square_masks_and_a_batch_that_is_not_first(name):
    model = Masked().eval()
    result, plain = accelerated(model, ARGUMENTS[name](torch.randn(4, 6, 16)), on_miss="raise")
    for sizes in [(1, 1), (1, 9), (3, 1), (2, 5)]:
        arguments = ARGUMENTS[name](torch.randn(*sizes, 16))
        assert_close(model(*arguments), plain(*arguments))
    assert result.hits == 4


def test_code_that_treats_one_as_special():
    model = between(Lambda(lambda self, x: (x * 2 if len(x) == 1 else x.tanh()).squeeze()))
    result, plain = accelerated(model, torch.randn(8, 16), on_miss="raise")
    for batch in (1, 2):
        assert_close(model(x := torch.randn(batch, 16)), plain(x))
    assert result.hits == 2


def test_a_variant_that_the_model_refuses_leaves_no_trace():
    model = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.BatchNorm1d(16))
    result, plain = accelerated(model, torch.randn(8, 16))
    assert_close(model.state_dict(), plain.state_dict())
    assert result.swaps and result.explain().count("Graph ") == 1
    with pytest.raises(ValueError, match="more than 1 value"):
        model(torch.randn(1, 16))


@pytest.mark.filterwarnings("ignore:.*quantized tensor creation")
def test_an_input_that_torch_can_neither_trace_nor_cut_is_left_in_silence(monkeypatch):
    records, handler = [], logging.Handler(logging.WARNING)
    handler.emit = records.append
    monkeypatch.setattr(logging.getLogger("torch._dynamo"), "handlers", [handler])
    model = Lambda(lambda self, pair: self.layer(pair[0]) + pair[1].dequantize(), layer=mlp()[0])
    x, zeros = torch.randn(4, 16), torch.zeros(4, dtype=torch.long)
    pair = x, torch.quantize_per_channel(x, torch.ones(4), zeros, 0, torch.qint8)
    result, plain = accelerated(model, (pair,))
    assert result.swaps and not records
    assert_close(model(pair), plain(pair))


@pytest.mark.parametrize("view", [lambda d: d[:4], lambda d: d[2:6], lambda d: d[3][None], lambda d: d[::2]])
def test_views_and_fresh_tensors(view):
    model, data = mlp()
    result, plain = accelerated(model, view(data), on_miss="raise")
    for x in (view(data), torch.randn(4, 16), torch.randn(1, 16), data[1:], data[5:6], data[0][None]):
        assert_close(model(x), plain(x))
    assert result.hits == 6


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_smaller_and_larger_images(memory_format):
    layers = nn.Conv2d(3, 8, 3, 2, 1), nn.Hardswish(), nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 4, 1)
    model = nn.Sequential(*layers).eval()

    def images(batch, size):
        return torch.randn(batch, 3, size, size + 2).contiguous(memory_format=memory_format)

    result, plain = accelerated(model, images(1, 128), on_miss="raise")
    for x in (images(1, 8), images(1, 150), images(2, 8), images(17, 12)):
        out, expected = model(x), plain(x)
        assert_close(out, expected)
        assert out.stride() == expected.stride()
    assert result.hits == 4


@pytest.mark.parametrize("example", [(4, 6), (5, 5)])
def test_an_encoder_with_and_without_padding(example):
    transformers = pytest.importorskip("transformers")
    model = transformers.BertModel(transformers.BertConfig(**SIZES, num_attention_heads=2)).eval()
    result, plain = accelerated(model, prompts(*example), on_miss="raise")
    for inputs in (prompts(1, 9), prompts(1, 1), prompts(3, 1), prompts(33, 5, True), prompts(1, 4, True)):
        assert_close(model(**inputs).last_hidden_state, plain(**inputs).last_hidden_state)
    assert result.hits == 5


def test_one_prompt_covers_a_chat_service():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(**SIZES, **TOKENS, num_attention_heads=4, num_key_value_heads=2)
    model = transformers.LlamaForCausalLM(config).eval()
    plain = copy.deepcopy(model)
    opcost.accelerate(model.generate, prompts(1, 5), {"max_new_tokens": 2}, on_miss="raise")
    assert_same_tokens(model, plain, prompts(3, 7, is_padded=True))
    assert_same_tokens(model, plain, prompts(2, 4))
    assert_same_tokens(model, plain, prompts(1, 9), do_sample=True, num_return_sequences=2)
    assert_same_tokens(model, plain, prompts(1, 3), num_beams=3)
    inputs, reply, turns = prompts(1, 6), prompts(1, 3)["input_ids"], []
    for side in (model, plain):
        first = side.generate(**inputs, max_new_tokens=3, return_dict_in_generate=True)
        tokens = torch.cat([first.sequences, reply], dim=1)
        turns.append(side.generate(tokens, past_key_values=first.past_key_values, max_new_tokens=3))
    assert torch.equal(*turns)


class Part:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Layered(nn.Module):
    def forward(self, cache):
        return [(layer.keys.tanh() + 1).sum(2) * layer.values.size(2) for layer in cache.layers]


@pytest.mark.parametrize(("windows", "hits"), [((None, None), 1), ((None, 4), 2)])
def test_layers_of_a_cache_that_come_to_differ(windows, hits):
    def cache(*lengths):
        tensors = [torch.randn(2, 2, 3, length, 8).unbind() for length in lengths]
        pairs = zip(tensors, windows, strict=True)
        return Part(layers=[Part(keys=k.clone(), values=v.clone(), sliding_window=w) for (k, v), w in pairs])

    model = Layered().eval()
    result, plain = accelerated(model, (cache(4, 4),))
    for later in (cache(6, 6), cache(7, 4)):
        assert_close(model(later), plain(later))
    assert result.hits == hits


def test_beams_cover_greedy_decoding():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, **TOKENS, decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(config).eval()
    plain = copy.deepcopy(model)
    opcost.accelerate(model.generate, prompts(1, 5), {"max_new_tokens": 3, "num_beams": 2}, on_miss="raise")
    assert_same_tokens(model, plain, prompts(1, 7))
    assert_same_tokens(model, plain, prompts(3, 4, is_padded=True), do_sample=True)
    assert_same_tokens(model, plain, prompts(2, 6), num_beams=3)


def test_a_predictor_that_builds_its_model_on_the_first_call():
    class Predictor:
        def __init__(self):
            self.source, self.model = mlp()[0], None

        def predict(self, x):
            self.model = self.model or copy.deepcopy(self.source)
            return self.model(x)

    predictor, x = Predictor(), torch.randn(8, 16)
    result = opcost.accelerate(predictor.predict, x, on_miss="raise")
    assert_close(predictor.predict(x[:1]), predictor.source(x[:1]))
    assert result.hits == 1


class Head(nn.Module):
    """Keeps a grid for the shape of its last input, as a detector keeps its anchors."""

    def __init__(self):
        super().__init__()
        self.conv, self.step, self.shape, self.grid = nn.Conv2d(3, 4, 1), torch.tensor([8.0]), None, None

    def forward(self, x):
        y = self.conv(x)
        return y.flatten(2) * self.grid_for(y)

    def grid_for(self, y):
        if self.shape != y.shape:
            self.grid, self.shape = y.new_full((y.shape[2] * y.shape[3],), self.step[0]).cumsum(0), y.shape
        return self.grid


@needs_torch("2.14", "an older Dynamo has more guards on a kept shape")
@pytest.mark.parametrize("has_run", [False, True])
def test_a_module_that_keeps_something_for_the_last_size(has_run):
    model, x = Head().eval(), torch.randn(1, 3, 4, 6)
    if has_run:
        model(x)
    result, plain = accelerated(model, x, on_miss="raise")
    for shape in [(1, 4, 6), (1, 4, 6), (1, 6, 5), (3, 2, 2), (3, 2, 2), (2, 7, 3), (1, 4, 6), (1, 8, 8)]:
        assert_close(model(x := torch.randn(shape[0], 3, *shape[1:])), plain(x))
    assert result.hits == 8 and result.explain().count("Graph ") == (4 if has_run else 6)


def append_to(store, module, args, output):
    store["outputs"].append(output)


class Collector:
    def __init__(self):
        self.outputs = []

    def __call__(self, module, args, output):
        self.outputs.append(output)


@pytest.mark.parametrize("kind", ["closure", "object", "partial"])
def test_a_hook_that_collects_outputs(machine, kind):
    model, x = mlp()
    plain, collector = copy.deepcopy(model), Collector()
    outputs = collector.outputs
    hooks = {
        "closure": lambda module, args, output: outputs.append(output),
        "object": collector,
        "partial": partial(append_to, defaultdict(list, outputs=outputs)),
    }
    model[2].register_forward_hook(hooks[kind])
    result = opcost.accelerate(model, x, on_miss="raise")
    for calls in ([x], [x[:3], x[:1], x]):
        outputs.clear()
        for given in calls:
            out, regions = machine.run(model, given)
            assert regions >= 5
            assert_close(out, plain(given))
        assert_close(outputs, [plain[:3](given) for given in calls])
    assert result.hits == 4
