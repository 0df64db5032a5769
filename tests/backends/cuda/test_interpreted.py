"""The CPU back end's checks, on the CUDA back end's kernels."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import pytest

from opcost.backends.cuda.launch import LIMITS
from opcost.backends.cuda.tiling import Limits
from tests.backends.cuda import checks
from tests.backends.cuda.interpreter import interpret
from tests.functional import calls, contract
from tests.fusion import index_maps, random_graphs
from tests.fusion.helpers import assert_fuses

CHECKS = contract.CHECKS | checks.CHECKS
# The interpreter's time goes by the tile, so that rows of 300,000 elements want larger ones.
WIDE = replace(LIMITS, tile=32768, busy=2**10)
# A GPU so small that tensors of a few hundred elements take every route.
TINY = Limits(run=4, tile=32, threads=2, busy=64, short_loop=2, span=3)


@pytest.fixture(scope="module")
def run():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda *job: pool.submit(interpret, *job).result()


def named(name):
    CHECKS[name]("cpu")


@pytest.mark.parametrize("name", CHECKS)
def test_contract(run, name):
    assert run(WIDE if "long" in name or "outlier" in name else LIMITS, named, name)


@pytest.mark.parametrize("seed", range(40))
def test_random_graph(run, seed):
    assert run(LIMITS if seed % 4 else TINY, random_graphs.check, seed, "cpu")


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(40, 1000))
def test_many_more_random_graphs(run, seed):
    assert run(LIMITS if seed % 2 else TINY, random_graphs.check, seed, "cpu")


@pytest.mark.parametrize(
    "seed", [*range(28), *(pytest.param(n, marks=pytest.mark.sweep) for n in range(28, 300))]
)
def test_index_maps_and_scans(run, seed):
    assert run(TINY if seed % 4 == 3 else LIMITS, index_maps.check, seed, "cpu")


def running_sums(shape, dim):
    assert_fuses(lambda x: x.exp().cumsum(dim), contract.randn(*shape))


@pytest.mark.parametrize(("shape", "dim"), [((3, 301), 1), ((301, 6), 0)])
def test_running_sums_carry_on_from_tile_to_tile(run, shape, dim):
    assert "looped" in run(TINY, running_sums, shape, dim)


def against_float64(name, shape):
    ours, torchs, operands = calls.call(name, shape=shape)
    wide = [x.detach().double().requires_grad_() for x in operands]
    expected = [part.float() for part in calls.with_gradients(torchs, wide)]
    calls.assert_close(list(calls.with_gradients(ours, operands)), expected)


@pytest.mark.parametrize(
    ("name", "shape", "kinds"),
    [
        ("layer_norm", (14, 24), {"resident", "serial"}),
        ("layer_norm", (3, 150), {"shared", "serial"}),
        ("softmax", (9, 136), {"looped"}),
        ("softmax_first", (70, 12), {"shared", "serial"}),
        ("var_mean_all", (9, 71), {"shared", "serial"}),
        ("group_norm", (2, 32, 5, 28), {"looped", "shared"}),
        ("swish", (45, 20), {"pointwise", "serial"}),
    ],
)
def test_each_route(run, name, shape, kinds):
    assert kinds <= run(TINY, against_float64, name, shape)
