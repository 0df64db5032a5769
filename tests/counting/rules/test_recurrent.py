import itertools

import pytest
import torch
from torch import nn

import opcost
from opcost.counting.pricing import price
from tests.counting.helpers import call_of, count, meta

R = torch.randn
aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore:TF32")

LAYERS = [
    lambda: nn.LSTM(4, 8),
    lambda: nn.LSTM(4, 8, 2, bias=False, bidirectional=True),
    lambda: nn.LSTM(4, 8, 2, proj_size=3),
    lambda: nn.GRU(4, 8, 2, bidirectional=True),
    lambda: nn.RNN(4, 8, nonlinearity="relu"),
]


def weights_in(layer):
    return sum(weight.numel() for weight in layer.parameters() if weight.dim() == 2)


def test_lstm():
    assert count(nn.LSTM(4, 8), R(3, 1, 4)).macs == 1152


@pytest.mark.parametrize("build", LAYERS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_each_weight_is_used_once_for_each_token(build, mode):
    layer = build()
    packed = nn.utils.rnn.pack_sequence([R(5, 4), R(2, 4)])
    with mode():
        assert count(layer, R(3, 2, 4)).macs == 6 * weights_in(layer)
        assert opcost.count(layer, packed, strict=True).macs == 7 * weights_in(layer)
    assert count(layer.to("meta"), meta(3, 2, 4)).macs == 6 * weights_in(layer)


@pytest.mark.parametrize("needs", list(itertools.product([False, True], repeat=4))[1:])
def test_the_fused_lstm_costs_what_the_unfused_one_does(needs):
    to_input, to_state, to_cell, to_weights = needs
    layer = nn.LSTM(4, 8, 2, bidirectional=True).requires_grad_(to_weights)
    inputs = (
        R(3, 2, 4, requires_grad=to_input),
        tuple(R(4, 2, 8, requires_grad=n) for n in (to_state, to_cell)),
    )
    fused = count(layer, *inputs, backward=True)
    with torch.backends.mkldnn.flags(enabled=False):
        unfused = count(layer, *inputs, backward=True)
    assert (fused.forward.flops, fused.backward.macs) == (unfused.forward.flops, unfused.backward.macs)


@pytest.mark.parametrize(("build", "mode"), list(zip(LAYERS, [2, 2, 2, 3, 0], strict=True)))
def test_cudnn_costs_what_the_unfused_layer_does(build, mode):
    layer, x = build(), R(3, 2, 4)
    with torch.backends.mkldnn.flags(enabled=False):
        unfused = count(layer, x, backward=True)
    named = {
        "input": x,
        "weight": list(layer.parameters()),
        "weight_stride0": len(layer.all_weights[0]),
        "hx": meta(len(layer.all_weights), 2, 8),
        "mode": mode,
        "bidirectional": layer.bidirectional,
        "output_mask": [False, False, False, True],
    }
    forward = price(*call_of(aten._cudnn_rnn.default, **named)[:3], (x,))
    assert (forward.macs, forward.ops) == (unfused.forward.macs, unfused.forward.cost.ops)
    assert price(*call_of(aten._cudnn_rnn_backward.default, **named)).macs == unfused.backward.macs
