"""The special functions that users' fused code gets, against float64 and mpmath."""

import math

import mpmath
import pytest
import torch

import opcost
from tests.functional.contract import randn, sample_inputs
from tools.accuracy import ulp

FUNCTIONS = ["exp", "expm1", "log", "log1p", "tanh", "erf", "sqrt"]
EDGES = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    1e-45,
    1e-310,
    88.7,
    88.73,
    -103.9,
    709.7,
    -745.0,
    math.inf,
    -math.inf,
    math.nan,
]


def assert_within_ulps(found, true, ulps):
    """Where the true value is out of range or NaN, so is ours. Zeros have the right sign."""
    rounded, finite = true.to(found.dtype), true.to(found.dtype).isfinite()
    torch.testing.assert_close(found[~finite], rounded[~finite], equal_nan=True)
    assert ((found.double() - true).abs() / ulp(true, found.dtype))[finite].max() <= ulps
    assert torch.equal(found.signbit()[finite], rounded.signbit()[finite])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_float32(name):
    x, function = torch.cat([sample_inputs(torch.float32, 30_000), torch.tensor(EDGES)]), getattr(torch, name)
    assert_within_ulps(opcost.fuse(lambda x: function(x))(x), function(x.double()), 2)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_float64(name):
    x = torch.cat([randn(50, dtype=torch.float64) * scale for scale in (1e-200, 1e-9, 0.3, 3, 200)])
    x = x.abs() if name in ("log", "log1p", "sqrt") else x
    with mpmath.workdps(40):
        true = torch.tensor(
            [float(getattr(mpmath, name)(point)) for point in x.tolist()], dtype=torch.float64
        )
    edges, function = torch.tensor(EDGES, dtype=torch.float64), getattr(torch, name)
    found = opcost.fuse(lambda x: function(x))(torch.cat([x, edges]))
    assert_within_ulps(found, torch.cat([true, function(edges)]), 2)


def test_powers():
    edges = torch.tensor([*EDGES, 2, -2, 3, -3, 0.5, -0.5])
    x, y = torch.cat([edges, randn(90) * 5])[:, None], torch.cat([edges, randn(90, seed=1) * 9])
    assert_within_ulps(opcost.fuse(lambda x, y: x**y)(x, y), x.double() ** y.double(), 1)
