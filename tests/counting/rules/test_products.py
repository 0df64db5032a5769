import itertools
import random
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.counting.helpers import count, leaf, meta

R = torch.randn
aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore:The PyTorch API of nested")


def test_linear():
    report = count(nn.Linear(4, 8), R(1, 5, 4))
    assert (report.macs, report.flops, report.params) == (160, 360, 40)
    assert report.bytes == 4 * (20 + 32 + 8 + 40)


@pytest.mark.parametrize(
    ("function", "shapes", "macs"),
    [
        (torch.dot, [(5,), (5,)], 5),
        (torch.matmul, [(3, 5), (5,)], 15),
        (torch.matmul, [(5,), (5, 3)], 15),
        (torch.matmul, [(2, 1, 3, 5), (7, 5, 4)], 2 * 7 * 3 * 5 * 4),
        (torch.addmv, [(3,), (3, 5), (5,)], 15),
        (torch.Tensor.addmm_, [(3, 4), (3, 5), (5, 4)], 60),
        (torch.Tensor.baddbmm_, [(2, 3, 4), (2, 3, 5), (2, 5, 4)], 120),
        (torch.addbmm, [(3, 4), (2, 3, 5), (2, 5, 4)], 120),
        (lambda a, b, c: torch.mm(a, b, out=c), [(3, 5), (5, 4), (3, 4)], 60),
        (lambda a, b: torch.einsum("bik,bjk->bij", a, b), [(2, 3, 5), (2, 4, 5)], 120),
        (lambda a, b: torch.tensordot(a, b, 2), [(3, 4, 5), (4, 5, 6)], 360),
        (F.bilinear, [(7, 3), (7, 4), (5, 3, 4)], 7 * 5 * (3 * 4 + 4)),
        (torch.cdist, [(3, 5), (4, 5)], 60),
        (torch.cdist, [(30, 5), (40, 5)], 6000),  # From 26 rows, torch uses a matrix product.
        (torch.mm, [(0, 5), (5, 4)], 0),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_dense_products(function, shapes, macs, device):
    assert count(function, *(R(shape, device=device) for shape in shapes)).macs == macs


@pytest.mark.parametrize(
    ("function", "shapes", "macs"),
    [
        (torch.dot, [(5,), (5,)], 5),
        (torch.vdot, [(5,), (5,)], 5),
        (torch.matmul, [(3, 5), (5,)], 15),
        (torch.matmul, [(2, 3, 5), (5,)], 30),
        (lambda a, b: torch.addmv(b[:3], a, b, beta=2, alpha=3), [(3, 5), (5,)], 15),
        (lambda a, b: torch.tensordot(a, b, 2), [(3, 5), (3, 5)], 15),
        (torch.linalg.vecdot, [(3, 5), (2, 1, 5)], 30),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_each_gradient_of_a_vector_product_costs_the_product(function, shapes, macs, device):
    for needs in [(True, False), (False, True), (True, True)]:
        a, b = (R(s, device=device, requires_grad=need) for s, need in zip(shapes, needs, strict=True))
        report = count(function, a, b, backward=True)
        assert (report.forward.macs, report.backward.macs) == (macs, sum(needs) * macs)


def test_a_sparse_operands_gradient_counts_its_stored_values():
    report = count(torch.sparse.mm, torch.eye(8).to_sparse().requires_grad_(), leaf(8, 4), backward=True)
    assert (report.forward.macs, report.backward.macs) == (32, 64)


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this torch lacks it")
def test_a_chunked_linear_loss_costs_what_its_parts_do():
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=2)
    inputs = leaf(6, 4), leaf(5, 4), torch.arange(6) % 5
    chunked = partial(F.linear_cross_entropy, options=options)
    assert count(chunked, *inputs, backward=True).macs == 3 * 120
    frozen = [tensor.detach() for tensor in inputs]
    assert count(chunked, *frozen).flops == count(F.linear_cross_entropy, *frozen).flops


def test_a_complex_mac_is_four():
    z = R(4, 4, dtype=torch.complex64)
    assert count(torch.mm, z, z).macs == 256


@pytest.mark.parametrize("sparse", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_a_sparse_operand_counts_its_stored_values(sparse):
    eye = sparse(torch.eye(8))
    assert count(torch.matmul, eye, R(8, 4)).macs == 32
    assert count(torch.sparse.mm, eye, R(8, 4)).macs == 32
    assert count(torch.matmul, R(3, 8), eye).macs == 24
    assert count(torch.mv, eye, R(8)).macs == 8


def test_two_sparse_operands_count_the_pairs_that_meet():
    a, b = (R(6, 6) > 0.5).float(), (R(6, 6) > 0.5).float()
    meetings = sum(a[i, k] * b[k, j] for i, j, k in itertools.product(range(6), repeat=3))
    assert count(torch.sparse.mm, a.to_sparse(), b.to_sparse()).macs == meetings


def test_integer_and_scaled_products():
    a, b = torch.ones(32, 16, dtype=torch.int8), torch.ones(16, 8, dtype=torch.int8)
    assert count(torch._int_mm, a, b).macs == 4096
    assert count(torch._weight_int8pack_mm, R(32, 16), b.t().contiguous(), R(8)).macs == 4096
    fp8 = meta(32, 16, dtype=torch.float8_e4m3fn)
    assert count(torch._scaled_mm, fp8, fp8.t(), meta(), meta()).macs == 32 * 16 * 32


@pytest.mark.parametrize(
    ("a", "b", "macs"),
    [
        ((16, 8), (2, 8, 4), 512),
        ((2, 4, 8), (8, 16), 512),
        ((4, 16), (16, 8), 512),
        ((2, 4, 8), (2, 8, 4), 256),
    ],
)
def test_grouped_products_count_each_row_once_on_cpu_and_meta(a, b, macs):
    offsets = [] if len(a) == len(b) == 3 else [torch.tensor([4, 16], dtype=torch.int32)]
    inputs = [R(a), R(b), *offsets]
    real, shadow = (count(torch._grouped_mm, *(t.to(device) for t in inputs)) for device in ("cpu", "meta"))
    assert real.macs == macs
    assert real.cost == shadow.cost


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors_count_what_they_hold(layout):
    x = torch.nested.nested_tensor([R(2, 4), R(5, 4)], layout=layout)
    assert count(nn.Linear(4, 8), x).macs == 7 * 32


def random_convolution(rng):
    dims, groups = rng.randint(1, 3), rng.randint(1, 3)
    kernel, stride, dilation = ([rng.randint(1, top) for _ in range(dims)] for top in (3, 2, 2))
    transposed = rng.random() < 0.5
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{dims}d")
    channels = groups * rng.randint(1, 2), groups * rng.randint(1, 2)
    layer = kind(*channels, kernel, stride, rng.randint(0, 1), dilation=dilation, groups=groups, bias=False)
    return layer, (rng.randint(1, 2), channels[0], *(rng.randint(5, 6) for _ in range(dims)))


def test_convolutions_match_a_sum_of_ones():
    """With all values 1, the outputs add up to the number of products, once padding is made of ones too."""
    rng = random.Random(0)
    for _ in range(40):
        layer, shape = random_convolution(rng)
        report = count(layer, leaf(shape), backward=True)
        ones = torch.ones(shape) if layer.transposed else F.pad(torch.ones(shape), layer.padding * 2, value=1)
        layer.padding = (0,) * len(layer.padding)
        nn.init.ones_(layer.weight)
        products = int(layer(ones).sum())
        assert (report.forward.macs, report.backward.macs) == (products, 2 * products)


@pytest.mark.parametrize(
    ("layer", "x", "backward", "macs"),
    [
        (nn.ConvTranspose2d(2, 3, 2, stride=2), R(1, 2, 4, 4), False, 384),
        (nn.Conv2d(8, 8, 3, groups=8), leaf(1, 8, 6, 6), True, 3456),
        (nn.Conv2d(8, 8, 3, groups=8), R(1, 8, 6, 6), True, 2304),
        (nn.Conv2d(2, 3, 3, padding="same"), R(2, 4, 4), False, 3 * 16 * 18),
        (nn.Conv1d(2, 3, 3, dtype=torch.complex64), R(1, 2, 6, dtype=torch.complex64), False, 4 * 72),
        (nn.Conv1d(2, 3, 3, dtype=torch.complex64), R(1, 2, 6, dtype=torch.complex64), True, 8 * 72),
        (lambda x: torch.conv_tbc(x, R(3, 2, 5), R(5)), R(6, 1, 2), False, 4 * 5 * 6),
    ],
)
def test_convolutions(layer, x, backward, macs):
    assert count(layer, x, backward=backward).macs == macs


@pytest.mark.skipif(torch.backends.quantized.engine == "none", reason="this build has no quantised engine")
@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda q: q.Linear(4, 8), (3, 4)),
        (lambda q: q.Conv2d(2, 4, 3, groups=2), (1, 2, 5, 5)),
        (lambda q: q.Conv1d(2, 4, 3), (1, 2, 5)),
        (lambda q: q.ConvTranspose2d(2, 4, 3), (1, 2, 5, 5)),
        (lambda q: getattr(q, "dynamic", q).Linear(4, 8), [3, 4]),
        (lambda q: getattr(q, "dynamic", q).LSTM(4, 8, 2, bidirectional=True), [3, 2, 4]),
        (lambda q: getattr(q, "dynamic", q).GRU(4, 8), [3, 2, 4]),
        (lambda q: getattr(q, "dynamic", q).LSTMCell(4, 8), [2, 4]),
    ],
)
def test_quantised_layers_have_the_macs_of_float_ones(build, shape):
    """Dynamic layers, whose shapes are lists here, take floats."""
    x = R(shape)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        packed = x if isinstance(shape, list) else torch.quantize_per_tensor(x, 0.1, 0, torch.quint8)
        assert count(build(torch.ao.nn.quantized), packed).macs == count(build(nn), x).macs > 0


@pytest.mark.parametrize(
    ("function", "shape", "flops"),
    [
        (lambda x: torch.fft.fft(x.cfloat()), (3, 16), 3 * 5 * 16 * 4),
        (torch.fft.rfft, (3, 16), 3 * 5 * 8 * 4),
        (torch.fft.rfft2, (8, 8), 5 * 32 * 6),
        (lambda a: torch.linalg.cholesky(a * 0 + torch.eye(6)), (2, 6, 6), 2 * (72 + 72)),
        (torch.linalg.inv, (6, 6), 2 * 216),
        (torch.linalg.lu_factor, (6, 6), 144),
        (lambda a: torch.linalg.solve(a, a[:, :2]), (6, 6), 144 + 2 * 2 * 36),
        (lambda a: torch.linalg.solve_triangular(a, a[:, :2], upper=True), (6, 6), 2 * 36),
        (lambda a: torch.linalg.qr(a, "r"), (9, 3), 2 * 81 - 18),
        (torch.linalg.svdvals, (9, 3), 4 * 81 - 36),
        (torch.linalg.eigh, (6, 6), 9 * 216),
    ],
)
def test_transforms_and_factorisations(function, shape, flops):
    report = count(function, R(shape))
    assert (report.flops, report.macs) == (flops, 0)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build has no oneDNN")
def test_convolution_kernels_called_directly():
    x, weight, ones = R(1, 2, 5, 5), R(4, 2, 3, 3), [1, 1]
    fused = count(
        torch.ops.mkldnn._convolution_pointwise, x, weight, None, [0, 0], ones, ones, 1, "relu", [], ""
    )
    assert (fused.macs, fused.flops) == (648, 2 * 648 + 36)
    needs = [True, True, False]
    assert (
        count(aten._slow_conv2d_backward, R(1, 4, 3, 3), x, weight, [3, 3], ones, [0, 0], needs).macs == 1296
    )


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_full_contraction_has_macs_whatever_its_strides(device):
    a, b = leaf(4, 5, device=device), leaf(5, 4, device=device)
    report = count(lambda a, b: torch.tensordot(a, b, ([0, 1], [1, 0])), a, b, backward=True)
    assert (report.forward.macs, report.backward.macs) == (20, 40)


@pytest.mark.parametrize("points", [3, 30])
@pytest.mark.parametrize("needs", [(True, False), (False, True), (True, True)])
def test_distances_count_only_the_gradients_needed(points, needs):
    a, b = (torch.randn(points, 4, requires_grad=need) for need in needs)
    assert count(torch.cdist, a, b, backward=True).backward.macs == sum(needs) * points**2 * 4


@pytest.mark.parametrize(
    ("function", "dtype", "macs"),
    [(torch.conv1d, torch.complex64, 4 * 4 * 6), (torch.cdist, torch.float32, 2 * 4 * 3)],
)
def test_recomputation_that_stops_inside_a_fused_operator(function, dtype, macs):
    def checkpointed(a, b):
        return checkpoint(function, a, b, use_reentrant=False).abs()

    report = count(checkpointed, leaf(2, 2, 3, dtype=dtype), leaf(2, 2, 3, dtype=dtype), backward=True)
    assert (report.forward.macs, report.recompute.macs, report.backward.macs) == (macs, macs, 2 * macs)
