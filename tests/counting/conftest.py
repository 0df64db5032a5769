import pytest
import torch

from opcost.counting.registry import REGISTERED
from tests.profiling.conftest import machine as machine


@pytest.fixture(autouse=True)
def seeded_and_with_no_rule_left_over():
    torch.manual_seed(0)
    before = dict(REGISTERED)
    yield
    REGISTERED.clear()
    REGISTERED.update(before)
