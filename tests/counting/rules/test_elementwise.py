import math
import operator
import random

import pytest
import torch
import torch.nn.functional as F

from opcost.compiler.work import executed
from opcost.costs import SPECIAL_FUNCTIONS, Cost
from tests.counting.helpers import count, leaf

R = torch.randn
BINARY = [torch.mul, torch.Tensor.mul, operator.mul, torch.add, operator.add, operator.sub, operator.truediv]


@pytest.mark.parametrize("op", BINARY)
@pytest.mark.parametrize(
    ("a", "b", "flops"),
    [
        ((2, 3, 4), (4,), 24),
        ((8,), (2, 8), 16),
        ((3, 4), (4,), 12),
        ((4, 1, 7), (1, 5, 7), 140),
        ((2, 3, 4), (), 24),
    ],
)
def test_broadcasts_count_over_the_result(op, a, b, flops):
    for shapes in ((a, b), (b, a)):
        report = count(op, *map(R, shapes))
        assert (report.flops, report.macs) == (flops, 0)
        assert report.bytes == 4 * (math.prod(a) + math.prod(b) + flops)


@pytest.mark.parametrize(
    "function",
    [lambda x: x * 2, lambda x: 2 * x, lambda x: torch.mul(2, x), lambda x: x.mul(2.5), lambda x: 1 - x],
)
def test_python_scalars(function):
    report = count(function, R(2, 3, 4))
    assert (report.flops, report.bytes) == (24, 192)


def test_random_broadcasts_match_the_real_result():
    rng = random.Random(0)
    for _ in range(60):
        full = [rng.randint(0, 4) for _ in range(rng.randint(0, 4))]
        a, b = (R([n if rng.random() < 0.6 else 1 for n in full[rng.randint(0, len(full)) :]]) for _ in "ab")
        op = rng.choice([*BINARY, torch.maximum, operator.lt])
        assert count(op, a, b).flops == op(a, b).numel()


@pytest.mark.parametrize(
    ("function", "ops", "special"),
    [
        (torch.sigmoid, 2, {"exp": 1}),
        (F.silu, 3, {"exp": 1}),
        (F.gelu, 4, {"erf": 1}),
        (F.softplus, 0, {"exp": 1, "log1p": 1}),
        (F.logsigmoid, 0, {"exp": 1, "log1p": 1}),
        (F.mish, 1, {"exp": 1, "log1p": 1, "tanh": 1}),
        (F.relu, 1, {}),
        (F.relu6, 2, {}),
        (F.hardswish, 5, {}),
        (F.elu, 2, {"expm1": 1}),
        (torch.tanh, 0, {"tanh": 1}),
        (torch.neg, 0, {}),
        (torch.abs, 0, {}),
        (torch.square, 1, {}),
        (lambda x: x**3, 2, {}),
        (lambda x: x**0.5, 0, {"sqrt": 1}),
        (lambda x: x**1.7, 0, {"pow": 1}),
        (lambda x: x.clamp(min=0), 1, {}),
        (lambda x: x.clamp(0, 1), 2, {}),
        (lambda x: x.add(x, alpha=2), 2, {}),
        (lambda x: x.addcmul(x, x, value=2), 3, {}),
        (lambda x: torch.where(x > 0, x, 0), 1, {}),
        (lambda x: F.dropout(x, 0.5), 2, {"random": 1}),
        (lambda x: torch.native_dropout(x, 0.5, True), 2, {"random": 1}),
        (lambda x: F.dropout(x, 0.5, training=False), 0, {}),
        (lambda x: x.half().t().contiguous()[2:], 0, {}),
    ],
)
def test_textbook_formulas(function, ops, special):
    cost = count(function, R(10, 10)).cost
    assert Cost(ops=cost.ops, special=cost.special) == Cost(ops=ops, special=special) * 100
    assert set(special) <= set(SPECIAL_FUNCTIONS)


@pytest.mark.parametrize(
    ("fused", "written_out"),
    [
        (torch.sigmoid, lambda x: torch.reciprocal(1 + torch.exp(-x))),
        (F.silu, lambda x: x * torch.sigmoid(x)),
        (F.gelu, lambda x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))),
        (
            lambda x: F.gelu(x, approximate="tanh"),
            lambda x: 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * x**3))),
        ),
        (F.hardsigmoid, lambda x: (x + 3).clamp(0, 6) / 6),
        (lambda x: F.glu(x), lambda x: x[:, :4] * torch.sigmoid(x[:, 4:])),
        (lambda x: x.softmax(-1), lambda x: (e := (x - x.amax(-1, True)).exp()) / e.sum(-1, True)),
        (lambda x: x.log_softmax(0), lambda x: (d := x - x.amax(0)) - d.exp().sum(0).log()),
        (lambda x: x.logsumexp(0), lambda x: (m := x.amax(0)) + (x - m).exp().sum(0).log()),
        (lambda x: x.var(1), lambda x: (x - x.mean(1, True)).square().mean(1)),
        (lambda x: x.norm(dim=1), lambda x: x.square().sum(1).sqrt()),
        (lambda x: F.mse_loss(x, x), lambda x: (x - x).square().mean()),
        (
            lambda x: F.layer_norm(x, [8], x[0], x[1]),
            lambda x: (d := x - x.mean(1, True)) * (d.square().mean(1, True) + 1e-5).rsqrt() * x[0] + x[1],
        ),
        (lambda x: F.group_norm(x, 1, x[0], x[1]), lambda x: F.layer_norm(x, [8], x[0], x[1])),
        (
            lambda x: F.batch_norm(x, x[0], x[1], x[2], x[3]),
            lambda x: (x - x[0]) * (x[1] + 1e-5).rsqrt() * x[2] + x[3],
        ),
    ],
)
def test_a_fused_operator_costs_what_its_formula_does(fused, written_out):
    x = R(5, 8)
    ours, theirs = count(fused, x).cost, count(written_out, x).cost
    assert (ours.ops, ours.special) == (theirs.ops, theirs.special)


@pytest.mark.parametrize(
    ("function", "gradient"),
    [
        (torch.sigmoid, lambda g, y: g * y * (1 - y)),
        (torch.tanh, lambda g, y: g * (1 - y * y)),
        (F.silu, lambda g, x: g * (s := x.sigmoid()) * (1 + x * (1 - s))),
        (F.gelu, lambda g, x: g * (0.5 * (1 + (0.7 * x).erf()) + x * (0.4 * (-0.5 * (x * x)).exp()))),
        (lambda x: x.softmax(1), lambda g, y: y * (g - (g * y).sum(1, True))),
        (lambda x: x.log_softmax(1), lambda g, y: g - y.exp() * g.sum(1, True)),
        (
            lambda x: F.layer_norm(x, [8]),
            lambda g, x: 2 * (g - g.mean(1, True) - (y := (x - 1) * 2) * (g * y).mean(1, True)),
        ),
    ],
)
def test_a_gradient_costs_what_its_formula_does(function, gradient):
    assert (
        count(function, leaf(5, 8), backward=True).backward.flops == count(gradient, R(5, 8), R(5, 8)).flops
    )


@pytest.mark.parametrize(
    ("function", "standard", "weighted"), [(torch.sigmoid, 300, 1900), (F.silu, 400, 2000)]
)
def test_conventions(function, standard, weighted):
    report = count(function, R(100))
    assert (report.flops, report.using({"exp": 17}).flops, report.using("matmul").flops) == (
        standard,
        weighted,
        0,
    )
    assert count(function, R(100), convention={"exp": 17}).flops == weighted
    assert report.using("executed").flops == standard + 100 * (executed("exp") - 1)


@pytest.mark.parametrize(
    ("function", "flops", "elements_moved"),
    [
        (lambda a, b: a.mul_(b), 6, 18),
        (lambda a, b: torch.mul(a, b, out=torch.empty(6)), 6, 18),
        (lambda a, b: torch.mul(a, a, out=b), 6, 12),
        (lambda a, b: torch._foreach_mul([a, b], 2.0), 12, 24),
        (lambda a, b: torch._foreach_add_([a], [b], alpha=3), 12, 18),
        (lambda a, b: torch._foreach_sigmoid_([a, b]), 36, 24),
        (lambda a, b: torch._foreach_addcmul_([a], [b], [b], 0.5), 18, 18),
        (lambda a, b: torch._foreach_pow([a, b], [2, 3]), 18, 24),
        (lambda a, b: torch._foreach_norm([a, b]), 24, 14),
    ],
)
def test_in_place_out_and_foreach_forms(function, flops, elements_moved):
    report = count(function, R(6), R(6))
    assert (report.flops, report.bytes) == (flops, 4 * elements_moved)
