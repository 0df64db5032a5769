"""Offsets past 2^31 elements."""

import pytest
import torch
from torch.nn import functional as F

from opcost import functional as ours
from tests.functional.contract import randn


def test_rows_that_lie_far_apart():
    # Only the pages that are written take up memory.
    x = torch.empty_strided((3, 64), (2**30 + 64, 1), dtype=torch.bfloat16).copy_(randn(3, 64))
    for call in (lambda f, x: f.silu(x), lambda f, x: f.layer_norm(x, (64,)), lambda f, x: f.softmax(x, 0)):
        torch.testing.assert_close(call(ours, x), call(F, x.double()).bfloat16())


@pytest.mark.sweep
def test_the_last_row_of_more_than_2_to_the_31_elements():
    x = torch.empty(2**21 + 1, 1024, dtype=torch.bfloat16)
    x[-1] = randn(1024)
    for call in (lambda f, x: f.silu(x), lambda f, x: f.layer_norm(x, (1024,))):
        torch.testing.assert_close(call(ours, x)[-1], call(F, x[-1].double()).bfloat16())
