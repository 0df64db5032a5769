import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import thop
import torch
from torch import nn

import opcost
from opcost.compat.thop import clever_format, profile, profile_origin
from tests.compat.models import CONVOLUTIONAL_MACS, Function, convolutional, footprint, parameters_of


def per_output(module, inputs, output):
    module.total_ops += torch.Tensor([output.numel()])


@pytest.mark.parametrize("ours", [profile, profile_origin, clever_format])
def test_signatures_are_thops(ours):
    theirs = parameters_of(getattr(thop, ours.__name__))
    assert parameters_of(ours)[: len(theirs)] == theirs


THROUGH_ULTRALYTICS = """
import sys, torch, opcost.compat.thop
sys.modules["thop"] = opcost.compat.thop
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils.torch_utils import get_flops
model, macs = DetectionModel("yolov8n.yaml", verbose=False).eval(), []
gflops = get_flops(model, 64)
for conv in model.modules():
    if isinstance(conv, torch.nn.Conv2d):
        conv.register_forward_hook(lambda m, x, y: macs.append(y.numel() * m.weight[0].numel()))
model(torch.zeros(1, 3, 64, 64))
print([gflops, sum(macs)])
"""


@pytest.mark.skipif(not find_spec("ultralytics"), reason="needs ultralytics")
def test_ultralytics_gets_its_gflops(tmp_path):
    """In a process of its own, as importing ultralytics patches torch."""
    offline = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", THROUGH_ULTRALYTICS], env=os.environ | offline, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    gflops, macs = json.loads(done.stdout.splitlines()[-1])
    assert gflops == pytest.approx(2 * macs / 1e9)


def test_figures_and_types_are_thops_for_products():
    inputs = (torch.randn(1, 3, 8, 8),)
    ours = profile(convolutional(), inputs, ret_layer_info=True)
    assert ours == thop.profile(convolutional(), inputs, ret_layer_info=True)
    assert ours[0] == CONVOLUTIONAL_MACS
    assert [type(figure) for figure in profile(convolutional(), list(inputs))] == [float, float]


@pytest.mark.parametrize("kinds", [[nn.Sigmoid], [nn.Linear], [nn.Sequential], [Function, nn.Sigmoid]])
def test_custom_ops_count_as_in_thop_and_leave_nothing(kinds):
    inner = nn.Sequential(nn.Linear(8, 8), nn.Sigmoid())
    shared = nn.Sigmoid()
    model = nn.Sequential(nn.Linear(4, 8), shared, Function(lambda x: inner(x), inner=inner), shared)
    model[0].eval()
    before, arguments = footprint(model), ((torch.randn(3, 4),), dict.fromkeys(kinds, per_output))
    macs, params = profile(model, *arguments)
    assert footprint(model) == before
    assert (macs, params) == (thop.profile(model, *arguments)[0], 40 + 72)
    assert profile(model, *arguments)[0] == macs  # With the buffers that thop left behind.


def test_a_hook_replaces_the_count_of_the_model_itself():
    assert profile(nn.Linear(4, 8), (torch.randn(3, 4),), {nn.Linear: per_output}) == (24, 40)
    assert profile(nn.Linear(4, 8), (torch.randn(3, 4),), {nn.Linear: None}) == (0, 40)


def test_a_hooks_own_products_are_not_counted_and_it_may_assign():
    def hook(module, inputs, output):
        module.total_ops = (output @ output.T).numel()

    assert (
        profile(nn.Sequential(nn.Linear(4, 8), nn.Tanh()), (torch.randn(3, 4),), {nn.Tanh: hook})[0] == 96 + 9
    )


def test_a_shared_child_of_a_hooked_module_counts_when_others_call_it():
    linear = nn.Linear(4, 4)
    model = nn.Sequential(Function(lambda x: linear(x), linear=linear), linear)
    assert profile(model, (torch.randn(1, 4),), {Function: per_output})[0] == 4 + 16


@pytest.mark.parametrize("culprit", ["hook", "module"])
def test_an_error_leaves_nothing(culprit):
    def fail(*_):
        raise KeyError(culprit)

    model = nn.Sequential(nn.BatchNorm1d(4), Function(fail if culprit == "module" else torch.relu))
    before = footprint(model)
    with pytest.raises(KeyError, match=culprit):
        profile(model, (torch.randn(2, 4),), {Function: fail if culprit == "hook" else per_output})
    assert footprint(model) == before
    assert torch._C._len_torch_dispatch_stack() == 0


def test_where_the_figures_differ():
    """As docs/other-counters.md and the API reference describe them."""
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), torch.randn(1, 4, 8)
    macs, _, children = profile(layer, (x,), ret_layer_info=True)
    assert (macs, children["linear1"][0], children["self_attn"][0]) == (2304, 512, 1280)
    assert thop.profile(layer, (x,))[0] == 1024 + 2 * 4 * 32
    transposed, image = nn.ConvTranspose2d(2, 3, 2, stride=2), torch.randn(1, 2, 4, 4)
    assert (profile(transposed, (image,))[0], thop.profile(transposed, (image,))[0]) == (384, 1536)
    assert (profile(nn.BatchNorm2d(2), (image,))[0], thop.profile(nn.BatchNorm2d(2), (image,))[0]) == (0, 128)


@pytest.mark.parametrize("numbers", [0, 1000, 1001, [4.09e9], [1e6, 2.5e6, 3e15], (), 12.5])
def test_clever_format_is_thops(numbers):
    assert clever_format(numbers) == thop.clever_format(numbers)
    assert clever_format(numbers, "%.3f") == thop.clever_format(numbers, "%.3f")


def test_bad_arguments_are_named():
    with pytest.raises(opcost.OpcostError, match="Module, not function"):
        profile(per_output, (torch.ones(1),))
    with pytest.raises(opcost.OpcostError, match="custom_ops maps a module's class"):
        profile(nn.ReLU(), (torch.ones(1),), {nn.ReLU(): per_output})
