import pytest

from tests.fusion.random_graphs import check


@pytest.mark.parametrize("seed", range(50))
def test_random_graph(seed):
    check(seed, "cpu")


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(50, 2000))
def test_many_more_random_graphs(seed):
    check(seed, "cpu")
