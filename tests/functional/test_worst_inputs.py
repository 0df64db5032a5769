"""The inputs that the exhaustive sweep found hardest, and the page that quotes them."""

import json

import pytest
import torch

from tests.functional.contract import check_activation
from tools import accuracy, accuracy_table
from tools.sweep_accuracy import RECORD, sweep


@pytest.mark.parametrize("name", accuracy.ACTIVATIONS)
def test_the_worst_inputs_have_the_recorded_errors(name):
    """Other errors mean that an algorithm has changed: run the sweep again."""
    activation, record = accuracy.ACTIVATIONS[name], json.loads(RECORD.read_text())[name]["float32"]["ours"]
    x = torch.tensor([record["value"][1], record["slope"][1]])
    check_activation(activation, x, "cpu")
    value, slope = accuracy.errors(activation.ours, x, activation.reference(torch, x.double()))
    assert [value[0].item(), slope[1].item()] == pytest.approx(
        [record["value"][0], record["slope"][0]], rel=1e-4
    )


def test_the_sweep_finds_a_single_bad_input():
    bad = torch.tensor(-(2**31) + 700 * 65536 * 23, dtype=torch.int32).view(torch.float32).item()
    silu = accuracy.ACTIVATIONS["silu"]
    broken = accuracy.Activation(lambda x: silu.ours(x) * (1 + 1e-5 * (x == bad)), silu.ours, silu.reference)
    worst = sweep(broken, torch.float32, 700 * 23)
    assert worst["ours"]["value"][1] == bad
    assert worst["ours"]["value"][0] > 50 > 4 > worst["torchs"]["value"][0]


def test_the_manual_quotes_the_record():
    assert accuracy_table.table() in accuracy_table.PAGE.read_text()
