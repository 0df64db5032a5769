"""The counter against operators and models that others wrote."""

import json
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torchvision
import transformers
from torch._subclasses import FakeTensorMode

import opcost
from opcost.counting.pricing import Pricer
from opcost.torch_private.dispatch import all_operator_names, overloads_of, schema_of
from tests.counting import transformer_models
from tests.counting.helpers import count, meta
from tests.counting.transformer_models import BATCH, TOKENS
from tests.versions import needs_transformers_5

sweep = pytest.mark.sweep
VISION_MODELS = torchvision.models.list_models(torchvision.models)
VISION_SAMPLE = ["convnext_tiny", "mobilenet_v3_small", "shufflenet_v2_x0_5", "squeezenet1_1", "swin_v2_t"]


def test_every_core_aten_operator_has_a_rule():
    ops = [op for name in all_operator_names() if name.startswith("aten.") for op in overloads_of(name)]
    core = [op for op in ops if torch.Tag.core in op.tags]
    assert len(core) > 150
    assert [op for op in core if Pricer().rule_for(op) is None and not schema_of(op).is_composite] == []


def test_every_foreach_operator_has_a_rule():
    names = [name for name in all_operator_names() if name.startswith("aten._foreach_")]
    assert len(names) > 80
    assert [name for name in names if Pricer().rule_for(overloads_of(name)[0]) is None] == []


@pytest.mark.parametrize(
    "options",
    [
        "--every 8 --samples 2",
        pytest.param("", marks=sweep),
        pytest.param("--dtype complex64 --samples 3", marks=sweep),
    ],
)
def test_torchs_operator_database(options):
    command = [sys.executable, "-m", "tests.counting.op_db_sweep", *options.split()]
    output = subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, check=True).stdout
    summary = json.loads(output)
    assert summary["failed"] == {}
    assert summary["entries"] > 80
    assert summary["uncounted"] == {}


def vision_model(name):
    options = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    # RegNet works out its widths with tensors.
    with nullcontext() if name.startswith("regnet") else torch.device("meta"):
        return torchvision.models.get_model(name, **options).to("meta").eval()


@pytest.mark.parametrize(
    ("name", "macs"),
    [("resnet50", 4_089_184_256), ("efficientnet_b0", 385_814_752), ("vit_b_16", 17_563_828_224)],
)
def test_known_vision_figures(name, macs):
    model = vision_model(name)
    assert count(model, meta(1, 3, 224, 224)).macs == macs
    for tensor in model.to_empty(device="cpu").state_dict().values():
        tensor.zero_()
    with torch.inference_mode():
        assert count(model, torch.zeros(1, 3, 224, 224)).macs == macs


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in VISION_SAMPLE else sweep) for n in VISION_MODELS]
)
def test_torchvision_models_match_their_published_figures(name):
    weights = next(iter(torchvision.models.get_model_weights(name)))
    side = 224 if name == "vit_h_14" else weights.transforms().crop_size[0]
    model = vision_model(name)
    report = count(model, meta(1, 3, side, side))
    assert report.params == sum(parameter.numel() for parameter in model.parameters())
    if name != "vit_h_14":  # Its figure is for another image size.
        assert report.macs / 1e9 == pytest.approx(weights.meta["_ops"], abs=0.0011)
    step = count(model.train(), meta(2, 3, side, side), backward=True)
    # A layer costs its forward MACs once, not twice, if its input needs no gradient: the stem, and in Swin V2
    # the first layer on each table of relative positions.
    stem, *products = (entry for entry in step.entries if entry.phase == "forward" and entry.cost.macs)
    once = [stem, *(entry for entry in products if entry.module.endswith("cpb_mlp.0"))]
    assert step.backward.macs == 2 * step.forward.macs - sum(entry.cost.macs for entry in once)


def test_gpt2():
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).eval()
    report = count(model, meta(1, 128, dtype=torch.int64))
    assert (report.macs, report.params) == (16_114_089_984, 124_439_808)


@needs_transformers_5("in 4, models read values, or branch on a tensor's being fake")
@pytest.mark.parametrize("name", transformer_models.BUILDERS)
def test_transformers_models_count_alike_on_cpu_meta_and_fake_tensors(name):
    with FakeTensorMode():
        fake = transformer_models.build(name)
    builds = transformer_models.build(name), transformer_models.build(name, "meta"), fake
    real, *others = (opcost.count(*build, backward=True, strict=True) for build in builds)
    # T5's causal mask is a tensor, which can be read only where it has values.
    expected = replace(real.cost, masked_macs=0) if name == "t5" else real.cost
    for report in others:
        assert (report.cost, report.peak_bytes, report.saved_bytes) == (
            expected,
            real.peak_bytes,
            real.saved_bytes,
        )


@needs_transformers_5("in 4, rotary positions take a product too")
@pytest.mark.parametrize(("name", "experts_used"), [("llama", 1), ("mixtral", 2)])
def test_decoders_match_the_closed_formula(name, experts_used):
    report = opcost.count(*transformer_models.build(name, "meta"), backward=True)
    router = 32 * 4 * (name == "mixtral")
    layer = 32 * (32 + 16 + 16 + 32) + 2 * TOKENS * 32 + router + experts_used * 3 * 32 * 64
    assert report.forward.macs == BATCH * TOKENS * (2 * layer + 32 * 96)
    assert report.backward.macs == 2 * report.forward.macs


@pytest.mark.parametrize(("device", "padded"), [("cpu", False), ("cpu", True), ("meta", False)])
def test_a_decoders_causal_figure(device, padded):
    model, inputs = transformer_models.build("llama", device)
    if padded:
        inputs["attention_mask"] = (torch.arange(TOKENS) >= torch.tensor([[0], [3]])).long()
    report = opcost.count(model, inputs)
    visible = sum(n * (n + 1) // 2 for n in (TOKENS, TOKENS - 3 * padded))
    assert report.macs - report.causal_macs == 2 * (BATCH * TOKENS**2 - visible) * 2 * 32
