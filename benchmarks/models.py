"""The models of the whole-model benchmarks. Weights are random and seeded, so nothing is downloaded."""

from functools import partial

import torch
import torchvision
import transformers
from torch import nn
from transformers import BertModel, GPT2LMHeadModel, WhisperModel

from benchmarks.architectures import Detector, Tagger, UNet

MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}


class FirstResult(nn.Module):
    """A transformers model with tensors in and one tensor out, which every peer can take."""

    def __init__(self, model, *names, **options):
        super().__init__()
        self.model, self.names, self.options = model, names, options

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.options)[0]


def texts(batch, length):
    """Tokens and their mask. In a batch, the last text is shorter and padded."""
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[1:][-1:, 3 * length // 4 :] = 0
    return torch.randint(1000, (batch, length)), mask


def bert(batch, length, **sizes):
    model = BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False)
    return FirstResult(model, "input_ids", "attention_mask"), texts(batch, length)


def gpt2(batch=1):
    model = GPT2LMHeadModel(transformers.GPT2Config())
    return FirstResult(model, "input_ids", use_cache=False), texts(batch, 128)[:1]


def whisper_encoder():
    model = WhisperModel(transformers.WhisperConfig()).encoder
    return FirstResult(model, "input_features"), (torch.randn(1, 80, 3000),)


def vision(name, batch=1):
    return on_images(torchvision.models.get_model(name), batch)


def on_images(model, batch=1, side=224):
    x = torch.randn(batch, 3, side, side)
    for label, parameter in model.named_parameters():
        if "layer_scale" in label or label == "heads.head.weight":  # These start at or near zero.
            nn.init.normal_(parameter, std=0.1)
    # With the initial statistics, activations would fade into subnormal numbers, which are slow.
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    if norms:
        for norm in norms:
            norm.momentum = 1.0
        with torch.no_grad():
            model.train()(torch.cat([x[:1], torch.randn(1, 3, side, side)]))
        for norm in norms:
            norm.momentum = 0.1
    return model, (x,)


MODELS = {
    "MiniLM-L6 1x16": partial(bert, 1, 16, **MINILM),
    "MiniLM-L6 8x128": partial(bert, 8, 128, **MINILM),
    "BERT-base 1x128": partial(bert, 1, 128),
    "GPT-2 1x128": gpt2,
    "ResNet-50": partial(vision, "resnet50"),
    "EfficientNet-B0": partial(vision, "efficientnet_b0"),
    "ConvNeXt-T": partial(vision, "convnext_tiny"),
    "ViT-B/16": partial(vision, "vit_b_16"),
    "Whisper-tiny encoder": whisper_encoder,
    "MobileNetV3-L": partial(vision, "mobilenet_v3_large"),
    "RegNet-Y-400MF": partial(vision, "regnet_y_400mf"),
    "LSTM tagger 1x64": lambda: (Tagger(), texts(1, 64)[:1]),
    "U-Net 256x256": lambda: on_images(UNet(), side=256),
    "Detector 320x320": lambda: on_images(Detector(), side=320),
}


def build(name):
    """A model in eval mode, and its arguments."""
    torch.manual_seed(0)
    model, args = MODELS[name]()
    return model.eval(), args
