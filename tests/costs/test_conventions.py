import subprocess
import sys

import pytest

from opcost import OpcostError
from opcost.compiler.work import executed
from opcost.costs import Convention, Cost

COST = Cost(macs=1000, ops=100, special={"exp": 10, "zeta": 1})


@pytest.mark.parametrize(
    ("choice", "flops"),
    [
        ("standard", 2111),
        ("matmul", 2000),
        ({"exp": 17}, 2271),
        ({"exp": 0, "macs": 1}, 1101),
        ({}, 2111),
        ("executed", 2101 + 10 * executed("exp")),  # There is no kernel for zeta, so it stays at 1.
    ],
)
def test_prices(choice, flops):
    assert Convention.of(choice).flops(COST) == flops


@pytest.mark.parametrize(
    ("choice", "words"),
    [
        ("fast", "'standard'"),
        (None, "unknown"),
        ({"expp": 3}, "did you mean 'exp'"),
        ({"exp": 1.5}, "integer"),
    ],
)
def test_a_bad_convention_says_what_is_wrong(choice, words):
    with pytest.raises(OpcostError, match=words):
        Convention.of(choice)


def test_a_custom_convention_prints_its_weights():
    assert str(Convention.of({"exp": 17})) == "custom (exp=17)"


def test_pricing_needs_no_torch():
    code = "import sys, opcost.costs as c; c.Convention.of('executed'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
