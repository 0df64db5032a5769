"""These tests run kernels for other instruction sets where this CPU can, and read them where it can't."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from opcost import OpcostError
from opcost.backends.cpu import target
from opcost.functional.listing import kernel_code

ROOT = Path(__file__).parents[3]
GUARDS = "from tests.backends.cpu import guarded; guarded.main()"
CONTRACT = """
import re
from tests.functional.contract import CHECKS
for name, check in CHECKS.items():
    if re.search({pattern!r}, name):
        check("cpu")
"""
# These checks cover what differs between instruction sets:
# fused multiply-adds, 16-bit conversions, masks and widths.
SAMPLE = (
    r"float32|known_value|16_bits\[silu|float64\[gelu\]|large_mean\[(last|first)|gradient\[(layer|last)\]"
)


def run(code, name=""):
    """Run Python code in a new process that emits for the named instruction set, and expect success."""
    if name and not (
        target.host().x86 and (name == "x86-64" or target.host().has(name.replace("512", "512vl")))
    ):
        pytest.skip(f"this CPU can't run {name}")
    environment = os.environ | {"OPCOST_CPU": name}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(os.name != "posix", reason="needs mprotect")
@pytest.mark.parametrize("name", ["", "avx2", pytest.param("x86-64", marks=pytest.mark.sweep)])
def test_nothing_outside_a_tensor_is_touched(name):
    if name == "avx2" and target.host().lanes == 8:
        pytest.skip("the same code as this CPU's own")
    run(GUARDS, name)


def test_baseline_x86_64_keeps_the_contract():
    run(CONTRACT.format(pattern=SAMPLE), "x86-64")


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["x86-64", "avx2", "avx512"])
def test_each_instruction_set_keeps_all_of_the_contract(name):
    run(CONTRACT.format(pattern=""), name)


# The patterns match a full-width floating-point instruction, one on a single element, and a call.
PATTERNS = {
    "avx512": (
        r"v(fn?m\w+|mul|add|sub)p[sd]\s.*%zmm",
        r"v(fn?m\w+|mul|add|sub)s[sd]\s",
        r"\bcallq?\s+[a-z_]",
    ),
    "neon": (r"f(mla|mls|mul|add|sub)(\.\w+)?\s+v\d+", r"f(n?madd|n?msub|mul|add|sub)\s+[sd]\d+", r"\bbl\s"),
}


@pytest.mark.parametrize("kernel", ["gelu", "mish", "var_mean", "layer_norm", "softmax"])
@pytest.mark.parametrize("name", PATTERNS)
def test_the_code_is_vector_code(name, kernel):
    code = kernel_code(kernel, "asm", name)
    vector, scalar, calls = (len(re.findall(pattern, code)) for pattern in PATTERNS[name])
    assert vector >= 20
    assert calls == 0, "a function of the C library stands in"
    # A row's statistics are scalars. An activation has none.
    assert scalar <= (0 if kernel in ("gelu", "mish") else vector // 2)


def test_an_unknown_instruction_set_is_named():
    with pytest.raises(OpcostError, match="'sse9': choose from x86-64, avx2"):
        kernel_code("silu", "asm", "sse9")
