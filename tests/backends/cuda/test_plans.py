"""How calls are divided into launches."""

import pytest
import torch

from opcost.backends.cuda import primitives
from opcost.backends.cuda.launch import LIMITS
from opcost.backends.cuda.source import source
from opcost.benchmark.cases import CASES
from opcost.compiler.graph import PRIMITIVES
from opcost.compiler.program import COMPUTE_DTYPES
from tests.backends.cuda.planning import plans, without_data


def planned(name, shape, backward=False):
    return plans(CASES[name].ours, without_data(CASES[name], shape), backward)


def test_every_primitive_and_dtype_is_there():
    assert set(primitives.TABLE) == set(PRIMITIVES)
    assert set(primitives.STORAGE) == set(COMPUTE_DTYPES)


@pytest.mark.parametrize(
    ("name", "shape", "launches"),
    [
        ("gelu", (16384, 4096), [1, 1]),
        ("softmax", (1024, 50257), [1, 1]),
        ("layer_norm", (16384, 4096), [1, 2]),
        ("users_norm", (87381, 768), [1, 2]),
        ("var_mean_all", (16384, 4096), [3, 1]),
    ],
)
def test_launches_forward_and_backward(name, shape, launches):
    assert [len(plan.calls) for plan in planned(name, shape, backward=True)] == launches


@pytest.mark.parametrize("name", ["gelu", "softmax", "layer_norm", "swish"])
def test_a_new_batch_size_finds_its_kernels_compiled(name):
    kernels = {
        tuple(source(plan.calls[0].stage.variant) for plan in planned(name, (batch, 768), backward=True))
        for batch in (2, 7, 512, 100_003)
    }
    assert len(kernels) == 1


@pytest.mark.parametrize("name", ["var_mean_first", "softmax_first", "layer_norm", "swish"])
def test_scratch_is_small_beside_the_tensor(name):
    for plan in planned(name, (16384, 4096), backward=True):
        scratch = sum(length * getattr(torch, dtype).itemsize for length, dtype in plan.scratch)
        assert scratch <= 16384 * 4096 * 4 / 16


@pytest.mark.parametrize("shape", [(2**35, 2), (2, 2**35), (2**18, 2**18), (2**31 + 1, 3, 5)], ids=str)
@pytest.mark.parametrize("name", ["swish", "layer_norm", "softmax_first", "var_mean_all"])
def test_launches_stay_inside_the_hardware_limits(name, shape):
    for plan in planned(name, shape, backward=True):
        for call in plan.calls:
            assert 0 < call.stage.grid < 2**31
            assert call.stage.variant.tiling.threads <= LIMITS.threads <= 1024
            for argument, kind in source(call.stage.variant).numbers:
                value = call.arguments[argument]
                assert type(value) is (float if kind == "fp64" else int)
                assert kind != "i32" or value < 2**31
