import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    """Give each test the same random inputs, whichever tests ran before it."""
    torch.manual_seed(0)


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield
