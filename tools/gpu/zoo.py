"""The whole models that the checks run, with random weights. Two need a library that may be missing."""

from importlib import import_module

import torch
from torch import nn
from torch.nn import functional as F

from opcost.loaders.demo import TinyTransformer
from tools.gpu.workers import Skipped


def _library(name):
    try:
        return import_module(name)
    except (ImportError, RuntimeError) as error:  # torchvision raises the latter beside another torch.
        raise Skipped(f"{name} can't be imported: {error}") from None


def transformer(tiny):
    model = TinyTransformer(layers=1) if tiny else TinyTransformer(8192, 768, 12, 4)
    return model, torch.randint(96, (2, 8) if tiny else (32, 512))


class _ConvBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        self.gate = nn.Conv2d(width, width, 1)

    def forward(self, x):
        y = F.silu(self.norm(self.conv(x)))
        return x + y * self.gate(y.mean((2, 3), keepdim=True)).sigmoid()


def convnet(tiny):
    width, depth = (8, 1) if tiny else (128, 4)
    model = nn.Sequential(nn.Conv2d(3, width, 4, 4), *(_ConvBlock(width) for _ in range(depth)))
    return model, torch.randn((2, 3, 16, 16) if tiny else (64, 3, 224, 224))


class _Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens, use_cache=False).logits


def llama(tiny):
    transformers = _library("transformers")
    width, layers = (32, 1) if tiny else (1024, 4)
    config = transformers.LlamaConfig(
        vocab_size=4 * width,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=4,
    )
    return _Logits(transformers.LlamaForCausalLM(config)), torch.randint(96, (2, 8) if tiny else (16, 1024))


def resnet(tiny):
    return _library("torchvision.models").resnet18(), torch.randn(
        (2, 3, 64, 64) if tiny else (128, 3, 224, 224)
    )


BUILT_IN = ("transformer", "convnet")
MODELS = {make.__name__: make for make in (transformer, convnet, llama, resnet)}


def build(name, device, tiny, dtype=torch.float32):
    """A model and its input, the same each time."""
    torch.manual_seed(0)
    model, x = MODELS[name](tiny)
    return model.to(device, dtype), x.to(device, dtype if x.is_floating_point() else None)


def training_step(model, optimizer):
    """A function from an input to the loss, which trains the model."""

    def step(x):
        optimizer.zero_grad()
        loss = model(x).float().square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step
