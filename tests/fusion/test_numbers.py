"""Numbers that a program can test are eager's: 16-bit roundings, integers, exact points and signed zeros."""

import math

import mpmath
import pytest
import torch
from torch.nn import functional as F

import opcost
from opcost import functional
from tests.functional.contract import randn
from tests.versions import needs_torch

HALVES = [torch.float16, torch.bfloat16]


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="opcost")


@pytest.fixture(params=[opcost.fuse, compiled], ids=["fuse", "compile"])
def front_end(request):
    return request.param


def assert_identical(found, expected):
    """Assert equal values, with NaN in the same places and the same sign on each zero."""
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    for ours, eagers in zip(*(x if isinstance(x, tuple) else [x] for x in (found, expected)), strict=True):
        assert torch.equal(ours.signbit()[eagers == 0], eagers.signbit()[eagers == 0])


def test_a_float16_overflow_is_seen(front_end):
    def function(a, b):
        h = a + b
        return torch.nan_to_num(h), torch.where(torch.isinf(h).any(), a, h), a * b / b

    a = torch.full((40,), 4e4, dtype=torch.float16)
    found = front_end(function)(a, a.clone())
    assert_identical(found, function(a, a))
    assert [t[0].item() for t in found] == [65504, 4e4, math.inf]


@pytest.mark.parametrize("dtype", HALVES)
def test_a_filled_value_equals_itself(front_end, dtype):
    def function(x, mask):
        filled = (
            x.masked_fill(mask, -1e4),
            torch.where(mask, 0.1, x),
            x.clamp(min=0.3),
            F.pad(x, (1, 1), value=0.7),
        )
        return tuple(t != value for t, value in zip(filled, (-1e4, 0.1, 0.3, 0.7), strict=True))

    x, mask = randn(40).to(dtype), randn(40, seed=1) > 0
    found = front_end(function)(x, mask)
    assert_identical(found, function(x, mask))
    assert torch.equal(found[0], ~mask)


def test_a_kahan_sum(front_end):
    def steps(total, lost, term):
        for _ in range(5):
            corrected = term - lost
            larger = total + corrected
            total, lost = larger, (larger - total) - corrected
        return total, lost

    state = expected = torch.ones(4, dtype=torch.bfloat16), torch.zeros(4, dtype=torch.bfloat16)
    fast, term = front_end(steps), torch.full((4,), 1e-3, dtype=torch.bfloat16)
    for _ in range(200):
        state, expected = fast(*state, term), steps(*expected, term)
    assert_identical(state, expected)
    assert state[0].tolist() == [2] * 4


@needs_torch("2.14", "an older softshrink rounds its threshold to 16 bits")
@pytest.mark.parametrize("dtype", HALVES)
def test_16_bit_operands_are_converted_as_eager_converts_them(dtype):
    def function(x, y, number, whole):
        with_numbers = x + 0.1, 0.3 - x, x * 0.1, x / 0.3, 0.7 / x, x % 0.3, x // 0.3, x.add(y, alpha=0.1)
        with_tensors = x + number, x * number, number * x, x * whole, x.div(y, rounding_mode="trunc")
        options = F.leaky_relu(x, 0.1), F.softshrink(x, 0.3), x.lerp(y, 0.3), x.addcmul(x, y, value=0.1)
        patterns = x * x.sigmoid(), x - x.mean(), F.glu(torch.stack([x, y], -1)).squeeze(-1)
        return tuple(t - x for t in (*with_numbers, *with_tensors, *options, *patterns))

    operands = randn(64).to(dtype), randn(64, seed=1).to(dtype), torch.tensor(0.1), torch.arange(4000, 4064)
    assert_identical(opcost.fuse(function)(*operands), function(*operands))


@pytest.mark.parametrize("dtype", HALVES)
def test_a_product_is_rounded_before_its_epilogue(dtype):
    def function(x, weight, bias):
        y = F.linear(x, weight, bias)
        return y.isinf(), y - 4096

    x, weight = (
        torch.tensor([[4096.0, 1], [16, 0]], dtype=dtype),
        torch.tensor([[1.0, 1], [4096, 0]], dtype=dtype),
    )
    operands = x, weight, torch.ones(2, dtype=dtype) / 2
    assert_identical(compiled(function)(*operands), function(*operands))


@pytest.mark.parametrize("dtype", HALVES)
def test_the_library_rounds_only_its_results(dtype):
    x, y = (randn(8, 64, seed=seed).mul(3).to(dtype) for seed in range(2))
    labels = torch.arange(8)

    def results(x, y):
        gated = functional.swiglu(x, y), functional.geglu(x, y), functional.swish(x, y)
        rotated = functional.rotary_embedding(x, *y.chunk(2, 1))
        losses = functional.cross_entropy(x, labels, y[0].abs(), reduction="none", label_smoothing=0.1)
        return (
            *gated,
            rotated,
            losses,
            *functional.add_layer_norm(x, y, (64,)),
            *functional.add_rms_norm(x, y, (64,), eps=1e-5),
        )

    for found, true in zip(results(x, y), results(x.double(), y.double()), strict=True):
        assert found.dtype == dtype
        torch.testing.assert_close(found.double(), true, rtol=torch.finfo(dtype).eps * 0.501, atol=4e-6)


def test_the_index_of_a_very_long_row_needs_no_table_of_positions():
    x, fused = randn(2**11).repeat(2**12).view(2**12, -1), opcost.fuse(lambda x: (x * 2).argmax())
    assert fused(x) == x.argmax()
    assert "plain torch: argmax" in fused.explain(x)


def test_a_statistic_is_rounded_before_a_cast_or_a_step(front_end):
    def function(x):
        total = x.sum(-1)
        return total.double(), (total / 49 * 49).long(), total // 0.3, x.prod(-1).long(), x.prod(-1) - 1

    x = torch.tensor([[1.0, 1, 1], [2, 3, 4], [0.1, 0.1, 0], [1, 0, 0]])
    x[2, 2] = 2.0**-40
    assert_identical(front_end(function)(x), function(x))


LARGE = torch.tensor(
    [1_700_000_000_000_000_001, 1_700_000_000_000_000_011, 2**53 + 1, -(2**63), 2**63 - 1, -7]
)
INTEGER_WORK = {
    "difference": lambda t: (t - t[:1], (t - t[:1]).float() * 2),
    "comparisons": lambda t: (t == t.flip(0) + 1, t < t.roll(-1), t > 2**53, t >= 5, t == 2**53),
    "sums": lambda t: (t.sum(), t.cumsum(0), t.argmax(), t.argmin(), (t > 0).sum() * 2**61 + 1),
    "casts": lambda t: (t.int(), t.to(torch.uint8), t.double(), t.bool(), t.double().div(4).long() + 1),
    "choices": lambda t: (t.clone(), torch.where(t > 0, t, 3), t.clamp(min=0), torch.full_like(t, 2**60 + 1)),
    "division": lambda t: (t // 1000, t % 1000, t.double().div(4).long() % 1_000_000_007),
    "narrow": lambda t: (t.int().long() * t.int().long() + 1, (t.int().long() * 5).int(), t.int().sum()),
    "zeros": lambda t: (1 / (-(t > 0).long()).float(), 1 / (t.double() * 1e-20).long().float()),
}


@pytest.mark.parametrize("name", INTEGER_WORK)
def test_integers_are_exact(front_end, name):
    assert_identical(front_end(INTEGER_WORK[name])(LARGE), INTEGER_WORK[name](LARGE))


def test_int32_arithmetic_overflows_as_in_eager_code_or_is_refused():
    x = torch.tensor([2**31 - 1, 46341], dtype=torch.int32)
    assert_identical(compiled(lambda x: (x * x + 1).float())(x), (x * x + 1).float())
    with pytest.raises(opcost.FuseError, match="int32"):
        opcost.fuse(lambda x: x * x)(x)


def test_a_small_integer_that_is_overwritten_is_no_longer_small():
    def function(x, large):
        index = x.argmax(1)
        index[1:] = large
        return index + 1

    operands = randn(3, 4), LARGE[:2]
    assert_identical(compiled(function)(*operands), function(*operands))


def test_integers_that_are_known_to_be_small_stay_in_the_kernel():
    def function(x, labels):
        best = x.argmax(1)
        return best == labels, torch.where(labels > 3, best * 2, (x > 0).sum(1)), labels * x.sum(1)

    operands = randn(3, 7), torch.tensor([2, 2**62 + 1, 5])
    torch.testing.assert_close(opcost.fuse(function)(*operands), function(*operands))
    assert "plain torch" not in opcost.fuse(function).explain(*operands)


@pytest.mark.parametrize(("dtype", "twos", "tens"), [(torch.float32, 126, 10), (torch.float64, 1022, 22)])
def test_logarithms_and_powers_are_exact_at_powers(dtype, twos, tens):
    def function(two_to_the_n, n, ten_to_the_k, k):
        return two_to_the_n.log2(), n.exp2(), ten_to_the_k.log10(), 10**k

    n, k = range(-twos - 20, twos + 2), range(tens + 1)
    columns = [2.0**i for i in n], n, [float(10**i) for i in k], k
    two_to_the_n, n, ten_to_the_k, k = (torch.tensor(column, dtype=dtype) for column in columns)
    found = opcost.fuse(function)(two_to_the_n, n, ten_to_the_k, k)
    assert_identical(found, (n, two_to_the_n, k, ten_to_the_k))


@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, 24), (torch.float64, 53)])
def test_whole_powers_and_products_are_exact(dtype, bits):
    pairs = [(a, b) for a in range(-200, 200) for b in range(1, 34) if abs(a**b) < 2**bits]
    x, y = torch.tensor(pairs, dtype=dtype).T
    factors = torch.where(torch.arange(33) < y[:, None], x[:, None], 1)
    expected = torch.tensor([a**b for a, b in pairs], dtype=dtype)
    assert_identical(
        opcost.fuse(lambda x, y, rows: (x**y, rows.prod(1)))(x, y, factors), (expected, expected)
    )


def test_float64_logarithms_and_powers_are_nearly_rounded_correctly():
    x, y = (randn(300, dtype=torch.float64) * 3).exp(), randn(300, dtype=torch.float64, seed=1) * 9
    with mpmath.workdps(40):
        points = zip(map(mpmath.mpf, x.tolist()), y.tolist(), strict=True)
        true = [[float(mpmath.log(a, 2)), float(mpmath.log10(a)), float(a**b)] for a, b in points]
    found = torch.stack(opcost.fuse(lambda x, y: (x.log2(), x.log10(), x**y))(x, y), 1)
    true = torch.tensor(true, dtype=torch.float64)
    torch.testing.assert_close(found, true, rtol=2.3e-16, atol=0)
    assert (found != true).double().mean() < 0.01


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_statistics_of_whole_numbers_are_exact(dtype):
    def function(x):
        return x.mean(1), x.var(1) - 7, x.norm(1, 1), x[:, 0] * 0.1 - 0.1 * x[:, 0]

    x = torch.tensor([[-3.0, 1, 2], [1, 2, 6], [2.0**20, -(2.0**20), 3]], dtype=dtype)
    mean, spread, norm, difference = opcost.fuse(function)(x)
    assert (mean.tolist(), spread[:2].tolist(), norm[:2].tolist()) == ([0, 3, 1], [0, 0], [6, 9])
    assert not difference.any()


def test_signed_zeros_and_non_finite_values_survive_simplification(front_end):
    def function(x):
        zeros, ones = torch.zeros_like(x), torch.ones_like(x)
        identities = x + zeros, zeros + x, x - zeros, x - -zeros, zeros - x, x * zeros, x * ones, x - x, x / x
        kinks = x.relu(), F.relu6(x), x.clamp(0, 1), x.clamp(max=0), torch.stack([x, ones], 1).prod(1)
        return tuple(1 / t for t in (*identities, *kinks))

    x = torch.tensor([0.0, -0.0, 1, -1, math.inf, -math.inf, math.nan, 2] * 8)
    assert_identical(front_end(function)(x), function(x))


def test_periodic_functions_of_huge_float64_values(front_end):
    def function(x):
        y = x * 2
        return y.sin() * 2, y.cos(), y.tan(), y % 3e-7, y.fmod(0.1), y // 0.3

    x = torch.tensor([5e38, -1e300, math.pi / 2, 1e-200, 0.45], dtype=torch.float64)
    assert_identical(front_end(function)(x), function(x))
