"""Weights that are quantised, packed, frozen or offloaded."""

import pytest
import torch
from torch import nn

import opcost
from tests.counting import transformer_models
from tests.counting.helpers import count

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
R = torch.randn


def quantised_llama(make):
    model, inputs = transformer_models.build("llama")
    plain = opcost.count(model.eval(), inputs)
    for parent in list(model.model.modules()):
        for name, child in list(parent.named_children()):
            if type(child) is nn.Linear:
                setattr(parent, name, make(child.in_features, child.out_features).to("cpu"))
    return model.eval(), inputs, plain


@pytest.mark.parametrize("bits", [4, 8, "8 with outliers"])
def test_a_bitsandbytes_llama(bits):
    bnb = pytest.importorskip("bitsandbytes")

    def make(inputs, outputs):
        if bits == 4:
            return bnb.nn.Linear4bit(inputs, outputs, False, compress_statistics=False)
        return bnb.nn.Linear8bitLt(
            inputs, outputs, False, has_fp16_weights=False, threshold=6.0 * (bits != 8)
        )

    model, inputs, plain = quantised_llama(make)
    values, rows = 2 * (3 * 32 * 32 + 3 * 32 * 64), 2 * (32 + 16 + 16 + 32 + 64 + 64 + 32)
    stored = values // 2 + 4 * values // 64 + 14 * 16 * 4 if bits == 4 else values + 4 * rows
    for _ in ("before its first run", "after it"):
        report = opcost.count(model, inputs, strict=True)
        assert (report.macs, report.params) == (plain.macs, plain.params)
        assert report.memory.weights == plain.memory.weights - 4 * values + stored
        model(**inputs)


@pytest.mark.parametrize("through_closure", [False, True])
def test_torchao(through_closure):
    ao = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(64, 32, bias=False))
    ao.quantize_(model, ao.Int8WeightOnlyConfig())
    report = count((lambda x: model(x)) if through_closure else model, R(3, 64))
    assert (report.macs, report.params) == (3 * 64 * 32, 64 * 32)
    assert 64 * 32 < report.memory.weights <= 64 * 32 + 32 * 8


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("layer", "weights", "biases"),
    [(nn.Linear(8, 4), 32, 4), (nn.LSTM(8, 4), 16 * 12, 32), (nn.GRUCell(8, 4), 12 * 12, 24)],
)
@pytest.mark.parametrize(("dtype", "width"), [(torch.qint8, 1), (torch.float16, 2)])
def test_torchs_dynamic_quantisation(layer, weights, biases, dtype, width):
    x = R(3, 1, 8) if isinstance(layer, nn.LSTM) else R(3, 8)
    report = count(torch.ao.quantization.quantize_dynamic(nn.Sequential(layer), dtype=dtype), x)
    assert (report.params, report.trainable_params) == (weights + biases, 0)
    assert report.memory.weights == width * weights + 4 * biases


def convolutions():
    return torch.jit.script(
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 4)).eval()
    )


def test_a_traced_model():
    x = R(2, 3)
    report = count(torch.jit.trace(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)).eval(), x), x)
    assert (report.macs, report.params, report.setup.notes) == (24, 16 + 8, ())


def test_a_frozen_model():
    model, x, params = torch.jit.freeze(convolutions()), R(1, 3, 4, 4), 8 * 28 + 4 * 33
    first, second = count(model, x), count(model, x)
    assert (first.params, first.memory.weights, first.macs) == (params, 4 * params, 32 * 27 + 128)
    assert first.entries == second.entries
    meter = opcost.Meter(model, peak_flops=1e12)
    with meter.step(x):
        model(x)
    assert meter.metrics()["model_flops"] == 2 * first.macs


@pytest.mark.skipif(
    not torch.backends.mkldnn.is_available(), reason="only oneDNN's nodes bypass the dispatcher"
)
@pytest.mark.parametrize("by_method", [False, True])
def test_convolutions_that_torchscript_runs_itself_are_listed(by_method):
    model = torch.jit.optimize_for_inference(convolutions())
    with pytest.warns(UserWarning, match="mkldnn_convolution") as caught:
        report = opcost.count(model.forward if by_method else model, R(1, 3, 4, 4))
    assert caught[-1].filename == __file__
    assert (report.uncounted, report.params) == ({"prim.mkldnn_convolution": 1}, 8 * 28 + 4 * 33)


def test_an_offloaded_model_is_counted_and_profiled(machine):
    offload = pytest.importorskip("accelerate").cpu_offload
    model, x = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4))), R(3, 8)
    expected = model(x)
    offload(model, torch.device("cpu"))
    with torch.no_grad():
        report = machine.profile(model, x)
    assert (report.macs, report.params) == (4 * 3 * 64, 4 * 72)
    assert report.memory.weights <= 4 * 4 * 72 and "offloaded" in report.setup.notes[0]
    assert model[0].weight.is_meta and torch.equal(model(x), expected)
