import re

import pytest
import torch

import opcost
from opcost.compiler.work import executed
from opcost.counting import explain
from opcost.counting.examples import written_examples
from opcost.counting.registry import BUILTIN


def flops_in(text):
    return {
        name: int(n.replace(",", "")) for name, n in re.findall(r"^  (\w+) +([\d,]+)  ", text, re.MULTILINE)
    }


def test_sigmoid():
    text = explain("sigmoid")
    assert "1 / (1 + exp(-x))" in text and "For one element" in text
    assert flops_in(text) == {"standard": 3, "matmul": 0, "executed": 2 + executed("exp")}


@pytest.mark.parametrize(
    ("typed", "name", "standard"),
    [
        ("swish", "aten.silu", 4),
        ("aten.addmm", "aten.addmm", 2 * 4 * 8 * 16 + 4 * 16),
        ("torch.ops.aten.add.Tensor", "aten.add", 1),
        ("nn.Conv2d", "aten.conv2d", 144 * (2 * 36 + 1)),
        ("F.softmax", "aten.softmax", 5 * 8 - 2),
        ("aten::native_layer_norm", "aten.native_layer_norm", 4 * (7 * 8 + 2)),
        ("torch.linalg.inv_ex", "aten.linalg_inv_ex", 2 * 4**3),
        ("tanh_backward", "aten.tanh_backward", 3),
        ("view", "aten.view", 0),
    ],
)
def test_names_as_people_type_them(typed, name, standard):
    text = explain(typed)
    assert text.startswith(f"{name}:")
    assert flops_in(text)["standard"] == standard
    assert max(map(len, text.splitlines())) <= 80


def test_every_written_example_runs():
    assert [name for name in written_examples() if len(flops_in(explain(name))) != 3] == []


@pytest.mark.sweep
@pytest.mark.parametrize("name", BUILTIN)
def test_every_rule_explains_itself(name):
    """A name such as opcost.convolution is read as the torch operator that our kernel replaces."""
    explained, _, text = explain(name).partition(":")
    assert explained == name or name in ("opcost.convolution", "opcost.attention")
    assert "".join(BUILTIN[explained].formula.split()) in "".join(text.split())


def test_an_unknown_name_gets_close_matches():
    with pytest.raises(opcost.OpcostError, match="did you mean sigmoid"):
        explain("sigmiod")


def test_an_operator_with_no_rule_then_with_the_users():
    assert "uncounted" in explain("_foobar")

    @opcost.rule(torch.ops.aten._foobar)
    def _(x):
        """Seven for each value"""
        return opcost.Cost(ops=7 * x.numel())

    assert "Seven for each value" in explain("_foobar")
