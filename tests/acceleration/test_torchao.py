"""Models that torchao has quantised run on our kernels, from their stored weights."""

import pytest
import torch
from torch import nn

import opcost

ao = pytest.importorskip("torchao.quantization")
if not hasattr(ao, "Int8Tensor"):
    pytest.skip("this torchao stores its weights in other classes", allow_module_level=True)

FOUR_BITS = {"weight_dtype": torch.int4}
CONFIGS = {
    "int8": lambda: ao.Int8WeightOnlyConfig(),
    "int8 groups": lambda: ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(16)),
    "int8 whole": lambda: ao.Int8WeightOnlyConfig(granularity=ao.PerTensor()),
    "dynamic int8": lambda: ao.Int8DynamicActivationInt8WeightConfig(),
    "int4": lambda: ao.IntxWeightOnlyConfig(granularity=ao.PerGroup(32), **FOUR_BITS),
    "int4 with zeros": lambda: ao.IntxWeightOnlyConfig(
        granularity=ao.PerGroup(8), mapping_type=ao.MappingType.ASYMMETRIC, **FOUR_BITS
    ),
    "dynamic int4": lambda: ao.Int8DynamicActivationIntxWeightConfig(
        weight_granularity=ao.PerGroup(32), **FOUR_BITS
    ),
}


def quantised(name, dtype=torch.float32):
    model = nn.Sequential(nn.Linear(96, 1120), nn.GELU(), nn.Linear(1120, 70, bias=False)).to(dtype).eval()
    ao.quantize_(model, CONFIGS[name]())
    return model


def distance(found, expected):
    return (found - expected).float().norm() / expected.float().norm()


@pytest.mark.parametrize(
    ("name", "dtype", "freeze"),
    [
        *((name, torch.float32, False) for name in CONFIGS),
        ("int4", torch.bfloat16, True),
        ("dynamic int8", torch.bfloat16, False),
    ],
)
@torch.no_grad()
def test_results_are_torchaos_and_no_weight_is_copied(name, dtype, freeze):
    model, inputs = quantised(name, dtype), [torch.randn(rows, 96, dtype=dtype) for rows in (20, 3, 150)]
    expected = [model(x) for x in inputs]
    result = opcost.accelerate(model, inputs[0], freeze=freeze)
    assert "Calls left to torch: 0" in result.explain() and result.frozen_bytes == 0
    # A dynamic scheme rounds activations, and the least difference tips a few of them by a whole step.
    bound = 0.02 if dtype == torch.bfloat16 else 1e-3 if "dynamic" in name else 2e-6
    assert all(distance(model(x), y) < bound for x, y in zip(inputs, expected, strict=True))
    assert result.hits == 3


@torch.no_grad()
def test_a_write_to_the_stored_weights_is_seen():
    model, x = quantised("int4"), torch.randn(4, 96)
    result = opcost.accelerate(model, x)
    before = model(x)
    model[2].weight.scale.mul_(2)
    assert torch.equal(model(x), 2 * before) and result.hits == 2


@torch.no_grad()
def test_an_option_that_we_dont_know_is_left_to_torchao():
    model, x = quantised("int8"), torch.randn(4, 96)
    model[0].weight.act_pre_scale = torch.rand(96)
    expected = model(x)
    opcost.accelerate(model, x)
    assert distance(model(x), expected) < 2e-6


@torch.no_grad()
def test_quantize_repacks_them():
    model, x = quantised("int4"), torch.randn(4, 96)
    expected = model(x)
    result = opcost.accelerate(model, x, quantize="int8")
    assert result.quantization.layers == 2 and distance(model(x), expected) < 0.02


@pytest.mark.parametrize(
    ("name", "options"), [("int4", {"quantize": "int8"}), ("int8 whole", {"freeze": True})]
)
@torch.no_grad()
def test_frozen_copies_follow_a_loaded_state(name, options):
    model, other, x = quantised(name), quantised(name), torch.randn(4, 96)
    other[2].weight.scale.mul_(2)
    result = opcost.accelerate(model, x, **options)
    model.load_state_dict(other.state_dict())
    assert distance(model(x), other(x)) < 0.02 and result.hits == 1
