"""Random programs give eager's values, gradients, effects, strides, aliasing and errors."""

import pytest

from tests.random_programs import check

# For each front end: the programs in one test, and the tests in `make test` and in `make sweep`.
BATCHES = {"fuse": (20, 4, 300), "compile": (10, 4, 350), "accelerate": (10, 1, 50)}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("front_end", "batch"),
    [
        pytest.param(front_end, batch, marks=() if batch < quick else pytest.mark.sweep)
        for front_end, (_, quick, total) in BATCHES.items()
        for batch in range(total)
    ],
)
def test_random_programs(front_end, batch):
    size = BATCHES[front_end][0]
    outcomes = [check(seed, front_end) for seed in range(batch * size, (batch + 1) * size)]
    assert outcomes.count("agrees") >= size * (1 / 4 if front_end == "accelerate" else 3 / 4), outcomes


@pytest.mark.parametrize(("front_end", "seed"), [("compile", 52711), ("compile", 52713), ("fuse", 53028)])
def test_programs_with_a_batch_of_one_in_another_order_or_a_gradient_of_nan(front_end, seed):
    assert check(seed, front_end) == "agrees"
