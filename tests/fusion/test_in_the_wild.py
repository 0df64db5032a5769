import inspect

import pytest
import torch

import opcost
from tests.functional.contract import randn
from tests.fusion.helpers import assert_fuses
from tests.fusion.in_the_wild import FUNCTIONS

OPERANDS = {"x": randn(4, 8, 6, 16), "w": randn(16, seed=1), "c": randn(8, seed=2), "a": randn(1, seed=3)}


def operands_of(function):
    return tuple(OPERANDS[name] for name in inspect.signature(function).parameters)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(name):
    assert_fuses(FUNCTIONS[name], *operands_of(FUNCTIONS[name]))


@pytest.mark.parametrize("name", ["llama_rms_norm", "gemma_rms_norm", "layer_norm_2d", "biased_geglu"])
def test_in_bfloat16(name):
    assert_fuses(FUNCTIONS[name], *operands_of(FUNCTIONS[name]), dtype=torch.bfloat16)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_in_other_dtypes(name, dtype):
    assert_fuses(FUNCTIONS[name], *operands_of(FUNCTIONS[name]), dtype=dtype)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_is_one_kernel_that_counts_as_the_unfused_code(name):
    function = FUNCTIONS[name]
    operands = tuple(t.to("meta") for t in operands_of(function))
    fused, plain = (opcost.count(f, operands, strict=True) for f in (opcost.fuse(function), function))
    assert fused.by_op()["opcost.fused"].calls == 1
    assert fused.flops == plain.flops
    assert fused.using({"exp": 17, "rsqrt": 5}).flops == plain.using({"exp": 17, "rsqrt": 5}).flops
