import pytest
import torch
from torch import nn
from torch.ao.quantization import quantize_dynamic

from tests.counting.helpers import count

R = torch.randn
ROWS = torch.tensor([1, 2])


@pytest.mark.parametrize(
    "lookup",
    [
        lambda x, rows: x[rows],
        lambda x, rows: x.index_select(0, rows),
        lambda x, rows: x.gather(0, rows[:, None].expand(2, 4)),
        lambda x, rows: nn.functional.embedding(rows, x),
    ],
)
def test_a_lookup_reads_its_indices_and_the_rows_that_they_name(lookup):
    assert count(lookup, R(100, 4), ROWS).bytes == 2 * 8 + 2 * 2 * 16


@pytest.mark.parametrize(("scatter", "passes"), [(torch.Tensor.scatter_, 2), (torch.Tensor.scatter_add_, 3)])
def test_a_scatter_reads_as_much_of_its_source_as_it_has_indices(scatter, passes):
    assert count(scatter, R(100), 0, ROWS, R(100)).bytes == 2 * 8 + passes * 2 * 4


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("function", "read", "written"),
    [
        (lambda x: x[1:] - x[:-1], 60, 50),
        (lambda x: x[:, 1:] - x[:, :-1], 60, 54),
        (lambda x: x - x[:, :1], 60, 60),
        (lambda x: x[0] * x[5], 20, 10),
        (lambda x: x[:, ::2] * x[:, 1::2], 60, 30),
    ],
)
def test_views_that_overlap_are_read_once(function, read, written, device):
    assert count(function, R(6, 10, device=device)).bytes == 4 * (read + written)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("dtype", "width"), [(torch.qint8, 1), (torch.float16, 2)])
@pytest.mark.parametrize("kind", [nn.Linear, nn.LSTM, nn.GRU, nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_packed_weights_are_read(kind, dtype, width):
    def traffic(inputs):
        model = quantize_dynamic(nn.Sequential(kind(inputs, 8)), {kind}, dtype)
        return count(model, R(1, 1, inputs) if kind in (nn.LSTM, nn.GRU) else R(1, inputs)).bytes

    rows = next(kind(1, 8).parameters()).size(0)
    assert traffic(5) - traffic(4) == rows * width + 4
