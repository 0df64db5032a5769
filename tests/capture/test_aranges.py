"""An `arange` that is shared between calls is one that nothing can reach, change or free."""

import pytest
import torch

from opcost.graph import runtime_helpers
from tests.capture.helpers import Compiled


@pytest.mark.parametrize(
    "use",
    [
        lambda positions, x: positions,
        lambda positions, x: positions.expand(2, -1),
        lambda positions, x: positions.unsafe_split(2)[0],
        lambda positions, x: positions.add_(1) * x,
        lambda positions, x: positions.to(torch.int64) + x,
    ],
)
def test_a_change_to_a_result_does_not_reach_the_next_call(use):
    def function(x):
        return use(torch.arange(len(x)), x)

    compiled, x = Compiled(function, dynamic=True), torch.randn(7)
    for _ in range(2):
        result = compiled(x)
        torch.testing.assert_close(result, function(x))
        result.untyped_storage().fill_(1)


def test_a_cuda_graph_gets_an_arange_of_its_own(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(runtime_helpers, "_arange", lambda length, dtype, device: torch.arange(length))
    first, second = (runtime_helpers.cached_arange(5, torch.int64, torch.device("cuda")) for _ in range(2))
    assert first is not second and first.tolist() == second.tolist() == [0, 1, 2, 3, 4]
