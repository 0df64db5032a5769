"""Other libraries' models, in miniature."""

import copy

import pytest
import torch

import opcost
from tests.acceleration.helpers import accelerated, assert_close, assert_same_output, gradients
from tests.capture.architectures import ARCHITECTURES


def kinds(result):
    return {kind for swap in result.swaps for kind in swap.kind.split(" + ")}


def language_model(name):
    transformers = pytest.importorskip("transformers")
    tokens = {"vocab_size": 64, "bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0}
    if name == "gpt2":
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, **tokens))
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **tokens))


@pytest.mark.parametrize(
    ("name", "expected"), [("gpt2", {"NewGELUActivation", "LayerNorm"}), ("llama", {"LlamaRMSNorm"})]
)
def test_a_language_model_generates_and_trains(machine, name, expected):
    model, ids = language_model(name).eval(), torch.randint(1, 64, (2, 8))
    plain = copy.deepcopy(model)
    result = opcost.accelerate(model.generate, ids[:, :5], {"max_new_tokens": 2})
    assert kinds(result) >= expected
    assert result.speedup and not result.misses
    tokens, kernels = machine.run(model.generate, ids, max_new_tokens=4, do_sample=False)
    assert kernels and torch.equal(tokens, plain.generate(ids, max_new_tokens=4, do_sample=False))
    assert not result.misses
    for side in (model, plain):
        torch.manual_seed(1)
        side.train()(ids, labels=ids).loss.backward()
    assert_close(*([parameter.grad for parameter in side.parameters()] for side in (model, plain)))


def test_an_encoder_that_generate_calls_by_itself(machine):
    model, inputs = ARCHITECTURES["t5"]()
    config, ids = model.config, inputs(2)["input_ids"]
    config.decoder_start_token_id = 0
    model = pytest.importorskip("transformers").T5ForConditionalGeneration(config).eval()
    expected = model.generate(ids, max_new_tokens=4)
    result = opcost.accelerate(model.generate, ids, {"max_new_tokens": 3})
    assert {swap.module.partition(".")[0] for swap in result.swaps} >= {"encoder", "decoder"}
    assert torch.equal(model.generate(ids, max_new_tokens=4), expected) and not result.misses


@torch.no_grad()
def test_a_cache_in_the_example_is_left_as_it_was():
    model, ids = language_model("gpt2").eval(), torch.randint(1, 64, (2, 8))
    cache = model(ids).past_key_values
    expected = model(ids, past_key_values=copy.deepcopy(cache)).logits
    assert opcost.accelerate(model, ids, {"past_key_values": cache}).swaps
    assert cache.get_seq_length() == 8
    assert_close(model(ids, past_key_values=cache).logits, expected)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_timms_layers(memory_format):
    layers = pytest.importorskip("timm.layers")
    convolutions = [torch.nn.Conv2d(8, 8, 1) for _ in range(3)]
    norms = (
        layers.LayerNorm2d(8),
        layers.BatchNormAct2d(8, act_layer=torch.nn.SiLU),
        layers.GroupNormAct(8, 2),
    )
    model = torch.nn.Sequential(*(m for pair in zip(convolutions, norms, strict=True) for m in pair)).eval()
    x = torch.randn(2, 8, 5, 5).contiguous(memory_format=memory_format)
    result, plain = accelerated(model, x)
    assert kinds(result) >= {"Conv2d", "LayerNorm2d", "BatchNormAct2d", "GroupNormAct"}
    assert_same_output(model, plain, x)
    assert_close(gradients(model.train(), x), gradients(plain.train(), x))


def test_an_efficientnet_block():
    efficientnet = pytest.importorskip("torchvision.models.efficientnet")
    model = efficientnet.MBConv(efficientnet.MBConvConfig(2, 3, 1, 8, 8, 1), 0.5, torch.nn.BatchNorm2d).eval()
    x = torch.randn(2, 8, 6, 6)
    result, plain = accelerated(model, x)
    expansion, depthwise = (swap.kind for swap in result.swaps[:2])
    assert expansion == "Conv2d + BatchNorm2d + SiLU" and depthwise == f"{expansion} + AdaptiveAvgPool2d"
    assert_same_output(model, plain, x)
    assert_close(gradients(model.train(), x), gradients(plain.train(), x))
