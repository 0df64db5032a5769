import pytest

from tests.functional.contract import CHECKS


@pytest.mark.parametrize("name", CHECKS)
def test_contract(name):
    CHECKS[name]("cpu")
