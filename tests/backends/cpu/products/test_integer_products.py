"""Products in 8 and 4 bits, against sums that are taken in int64."""

import dataclasses
import math
from functools import cache

import pytest
import torch
import torch.nn.functional as F

from opcost.backends.cpu import target
from opcost.backends.cpu.products import (
    BoundEpilogue,
    ConvolutionShape,
    StridedOperand,
    WeightGroup,
    integer_convolution_job,
    matmul_job,
    pack_integer_filter,
    pack_matmul_weight,
)
from opcost.backends.cpu.products import machine as machines
from opcost.backends.cpu.products.integer_dots import dot_product
from opcost.backends.cpu.products.integer_weights import round_groups
from tests.backends.cpu.products.harness import FORMULAS, Bound, Draw, epilogue, matrix, run

PLAIN = epilogue(FORMULAS["plain"], [], torch.float32)
INF = math.inf


@cache
def _machine(name):
    return dataclasses.replace(machines.current(), target=target.named(name))


@pytest.fixture(params=["host", "avx512", "avx2"], autouse=True)
def instructions(request, monkeypatch):
    """Use each of the dot products that this CPU can run."""
    if request.param != "host":
        if not target.host().has({"avx512": "avx512bw"}.get(request.param, request.param)):
            pytest.skip(f"this CPU lacks {request.param}")
        chosen = _machine(request.param)
        monkeypatch.setattr(machines, "current", lambda: chosen)
    if dot_product(machines.current(), 8) is None:
        pytest.skip("this CPU has no 8-bit dot product")


def groups_of(x):
    return F.pad(x.float(), (0, -x.size(-1) % 32)).unflatten(-1, (-1, 32))


def reference(a, weight, bits):
    """Round the activations (..., k), sum each group in int64, and add the scaled sums in float64."""
    groups = groups_of(a)
    largest = groups.abs().amax(-1, keepdim=True)
    if dot_product(machines.current(), bits).narrow_pairs:
        largest = largest.maximum(groups.unflatten(-1, (-1, 2)).sum(-1).abs().amax(-1, keepdim=True))
    rows = (groups * (torch.tensor(127.0) / largest)).round().nan_to_num(0).long()
    columns, scales = round_groups(groups_of(weight.T), bits)
    sums = torch.einsum("...gt,ngt->...gn", rows, columns.long())
    return (sums.double() * scales[..., 0].T.double() * largest.double() / 127).sum(-2)


def product(a, weight, bits):
    dtype, out = f"int{bits} groups", torch.empty(1, len(a), weight.size(1))
    operand = StridedOperand(dtype, (0, 0, 0))
    group = WeightGroup(weight.size(1), [operand], True, BoundEpilogue(PLAIN, (), [out.stride()]))
    job = matmul_job(1, *a.shape, matrix(a[None]), [group])
    run(Draw(0), job, [a, pack_matmul_weight(weight, dtype), out], [out])
    return out[0]


def assert_matches(ours, exact):
    """Only the float32 additions of the groups' sums may round."""
    bound = 2e-6 * exact.abs().amax(-1, keepdim=True)
    assert ((ours.double() - exact).abs() <= bound).all()


@pytest.mark.parametrize("seed", range(10))
def test_random_products_with_epilogues(seed):
    draw, bits = Draw(seed), (8, 4)[seed % 2]
    batch, m = draw.choice((1, 1, 3)), draw.choice((1, 2, 4, 5, 7, 16, 23, 131, 300))
    k, dtype = draw.choice((1, 17, 32, 64, 101, 300, 777)), f"int{bits} groups"
    a = draw.tensor((batch, m, k), draw.dtype(), (0, 1, 2))
    groups, operands, checks = [], [a], []
    for _ in range(draw.choice((1, 1, 3))):
        n, formula = draw.choice((1, 16, 41, 64, 150, 555)), draw.choice(list(FORMULAS.values()))
        weights = [draw.tensor((k, n), draw.dtype(), None, k**-0.5) for _ in range(formula.accumulators)]
        bound = Bound(draw, formula, (batch, m, n), 2, (0, 1, 2))
        groups.append(WeightGroup(n, [StridedOperand(dtype, (0, 0, 0))] * len(weights), True, bound.tail))
        operands += [draw.moved(pack_matmul_weight(weight, dtype)) for weight in weights] + bound.tensors
        checks.append((bound, weights))
    outputs = [output for bound, _ in checks for output in bound.outputs]
    run(draw, matmul_job(batch, m, k, matrix(a), groups), operands, outputs)
    for bound, weights in checks:
        inputs = [x if x.dtype == torch.bool else x.double() for x in bound.inputs]
        expected = bound.formula.eager(*(reference(a, weight, bits) for weight in weights), *inputs)
        for ours, exact in zip(bound.outputs, expected, strict=True):
            rtol = max(torch.finfo(ours.dtype).eps, 1e-5)
            torch.testing.assert_close(ours.double(), exact, rtol=rtol, atol=1e-5)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("signs", [(1, 1), (1, -1), (-1, 1), (-1, -1)])
def test_the_largest_sums_neither_saturate_nor_overflow(bits, signs):
    """Every integer is at its limit, in a sum that is too long for 32 bits."""
    k = 2**18
    a, weight = torch.full((2, k), 127.0 * signs[0]), torch.full((k, 3), 1.0 * signs[1])
    a[1, 1::2] *= -1
    weight[1::2, 2] *= -1
    weight[::32, 1] *= -8 / 7  # In 4 bits, this column's other weights are at the upper limit.
    torch.testing.assert_close(
        product(a, weight, bits).double(), reference(a, weight, bits), rtol=2e-4, atol=0
    )
    assert_matches(product(a[:, :64], weight[:64], bits), reference(a[:, :64], weight[:64], bits))


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("size", [1e-15, 1.0, 1e15])
def test_the_error_is_that_of_rounding_at_any_size(bits, size):
    """Normal values reach 2.4 deviations in a group, and pairs 3.1. A step d errs by d / sqrt(12)."""
    reach = 3.1 if dot_product(machines.current(), bits).narrow_pairs else 2.4
    bound = 1.1 * math.hypot(reach / 127, 2.4 / 2 ** (bits - 1)) / math.sqrt(12)
    torch.manual_seed(0)
    a, weight = torch.randn(20, 512) * size, torch.randn(512, 100) * size
    exact = a.double() @ weight.double()
    assert (product(a, weight, bits) - exact).norm() < bound * exact.norm()


@pytest.mark.parametrize("bits", [8, 4])
def test_an_outlier_costs_only_its_own_group_precision(bits):
    torch.manual_seed(0)
    a, weight = torch.randn(7, 256), torch.randn(256, 40)
    weight[:32], weight[100, 5] = 0, 1e4
    plain = product(a, weight, bits)
    a[:, 3] = 1e30
    assert torch.equal(product(a, weight, bits), plain)
    assert_matches(plain, reference(a, weight, bits))


@pytest.mark.parametrize("bits", [8, 4])
def test_zeros_and_tiny_values_give_zeros(bits):
    a, weight = torch.randn(4, 96), torch.randn(96, 8)
    a[0], a[1], weight[:, 0], weight[:, 1] = 0, 1e-42, 0, 1e-42
    out = product(a, weight, bits)
    assert not out[:2].any() and not out[:, :2].any()
    assert_matches(out[2:], reference(a[2:], weight, bits))


@pytest.mark.parametrize("bits", [8, 4])
def test_infinities_and_nan_reach_the_results_that_they_do_in_torch(bits):
    torch.manual_seed(0)
    a, weight = torch.randn(5, 70), torch.randn(70, 9).sign()
    a[0, 3], a[1, 69], a[2, 40] = INF, -INF, math.nan
    a[3, 0], a[3, 50] = INF, INF
    out = product(a, weight, bits)
    torch.testing.assert_close(out[:4], (a @ weight)[:4], equal_nan=True)
    assert_matches(out[4:], reference(a[4:], weight, bits))


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("value", [INF, -INF, math.nan])
def test_a_weight_that_is_not_finite_makes_only_its_own_column_nan(bits, value):
    a, weight = torch.randn(3, 64), torch.randn(64, 5)
    weight[40, 0] = value
    out = product(a, weight, bits)
    assert out[:, 0].isnan().all()
    assert_matches(out[:, 1:], reference(a, weight[:, 1:], bits))


@pytest.mark.parametrize("bits", [8, 4])
def test_a_row_has_the_same_bits_in_any_batch(bits):
    torch.manual_seed(0)
    a, weight = torch.randn(300, 1000) * torch.rand(300, 1) * 100, torch.randn(1000, 130)
    whole = product(a, weight, bits)
    for rows in (slice(7, 8), slice(3, 6), slice(20, 37)):
        assert torch.equal(product(a[rows], weight, bits), whole[rows])


@pytest.mark.parametrize("seed", range(6))
def test_random_convolutions(seed):
    draw, bits = Draw(seed), (8, 4)[seed % 2]
    channels, columns, kernel = (
        draw.choice((32, 40, 300)),
        draw.choice((32, 70)),
        draw.choice(((1, 1), (3, 2))),
    )
    stride, padding, dilation = (
        tuple(draw.choice(values) for _ in "hw") for values in ((1, 2), (0, 1, 2), (1, 2))
    )
    x = draw.tensor((2, channels, 7, 9), draw.dtype(), (0, 2, 3, 1))
    weight, dtype = draw.tensor((columns, channels, *kernel), scale=0.1), f"int{bits} groups"
    shape = ConvolutionShape(2, channels, columns, 1, (7, 9), kernel, stride, padding, dilation)
    out = draw.empty((2, columns, *shape.out_size), torch.float32, (0, 2, 3, 1))
    job = integer_convolution_job(shape, matrix(x), dtype, BoundEpilogue(PLAIN, (), [out.stride()]))
    run(draw, job, [x, draw.moved(pack_integer_filter(weight, dtype)), out], [out])
    windows = F.unfold(x.float(), kernel, dilation, padding, stride).unflatten(1, (channels, -1))
    taps = zip(windows.unbind(2), weight.flatten(2).unbind(2), strict=True)
    assert_matches(out.flatten(2).mT, sum(reference(pixels.mT, tap.T, bits) for pixels, tap in taps))
