"""Kernels that read at other positions than their own, or take running sums."""

import math

import pytest
import torch
from torch.nn import functional as F

import opcost
from opcost.backends import reference
from opcost.compiler.program import parse
from tests.backends.cuda.planning import Kernels
from tests.functional.contract import randn
from tests.fusion import index_maps
from tests.fusion.helpers import assert_fuses
from tests.fusion.index_maps import EACH, INDEX


@pytest.mark.parametrize("seed", range(70))
def test_a_random_use(seed):
    index_maps.check(seed)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(70, 1000))
def test_many_more_random_uses(seed):
    index_maps.check(seed)


@pytest.mark.parametrize("name", EACH)
def test_it_shares_a_kernel_with_other_work(name):
    text = opcost.fuse(EACH[name]).explain(randn(4, 5))
    assert text.count("out0:") == 1 and "plain torch" not in text


@pytest.mark.parametrize("name", EACH)
def test_second_derivatives_and_vmap(name):
    fused, x = opcost.fuse(EACH[name]), randn(3, 4, 5, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(fused, x[0].clone().requires_grad_(), fast_mode=True)
    found, expected = (
        torch.vmap(torch.func.grad_and_value(lambda x, side=side: side(x).square().sum()))(x)
        for side in (fused, EACH[name])
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("name", EACH)
def test_the_compile_back_end_at_other_sizes(name):
    torch.compiler.reset()
    function = EACH[name]
    compiled = torch.compile(lambda x: function(x) + 1, backend="opcost", dynamic=True)
    for width in (5, 6, 41):
        x = randn(4, width)
        torch.testing.assert_close(compiled(x), function(x) + 1)


@pytest.mark.parametrize("name", EACH)
def test_it_counts_as_the_unfused_code(name):
    x = randn(4, 5)
    fused, plain = (opcost.count(side, x) for side in (opcost.fuse(EACH[name]), EACH[name]))
    check = 2 * INDEX.numel() if name == "gather" else 0  # two comparisons for each index
    assert plain.flops <= fused.flops <= plain.flops + 2 * check and not fused.uncounted


@pytest.mark.parametrize("name", EACH)
def test_the_reference_back_end_agrees_with_the_kernels(name):
    x = randn(4, 9).requires_grad_()
    with Kernels() as kernels:
        torch.autograd.grad(opcost.fuse(EACH[name])(x), x, torch.ones_like(EACH[name](x.detach())))
    assert len(kernels.seen) >= 2
    with torch.no_grad():
        for inputs, sizes, numbers, program, source_ops in kernels.seen:
            expected = torch.ops.opcost.fused(inputs, sizes, numbers, program, source_ops)
            torch.testing.assert_close(reference.run(parse(program), sizes, numbers, inputs), expected)


def test_a_batch_of_indices_into_one_tensor():
    x, indices = randn(4, 5), torch.stack([INDEX, 4 - INDEX])
    fused = opcost.fuse(lambda x, index: x.gather(1, index) * 2)
    found = torch.vmap(fused, (None, 0))(x, indices)
    assert torch.equal(found, torch.stack([x.gather(1, index) * 2 for index in indices]))


@pytest.mark.parametrize("index", [-1, 5, 2**40, -(2**63)])
def test_a_gather_out_of_range_raises(index):
    with pytest.raises(RuntimeError, match="out of bounds"):
        opcost.fuse(lambda x, index: x.gather(1, index) * 2)(randn(1, 5), torch.tensor([[0, index]]))


def test_a_join_keeps_every_bit():
    a, b = torch.tensor([-0.0, math.inf, math.nan]), torch.tensor([0.0, -0.0, -math.inf, 1e-45])
    found = opcost.fuse(lambda a, b: torch.cat([a, b]))(a, b)
    assert torch.equal(found.view(torch.int32), torch.cat([a, b]).view(torch.int32))
    flags = opcost.fuse(lambda a, b: ~F.pad(torch.cat([a, b]), (1, 0), value=True))(a > 0, b > 0)
    assert flags.tolist() == [False, True, False, True, True, True, True, False]


def test_large_integers_are_moved_exactly():
    x = torch.tensor([2**62 + 1, 3, -(2**60) - 1])
    for function in (lambda x: x.roll(1), lambda x: x.flip(0), lambda x: torch.cat([x, x[:1]])):
        assert torch.equal(opcost.fuse(function)(x), function(x))


def test_a_tensor_is_rolled_over_itself():
    def function(x):
        x += x.roll(3, 1)

    ours, theirs = randn(4, 100), randn(4, 100)
    opcost.fuse(function)(ours), function(theirs)
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize(("shape", "dim"), [((600_000,), 0), ((300_000, 2), 0), ((3, 2000), 0)])
def test_long_running_sums_are_rounded_once(shape, dim):
    x = (randn(*shape) + 1).requires_grad_()
    sums = opcost.fuse(lambda x: x.cumsum(dim))(x)
    torch.testing.assert_close(sums, x.double().cumsum(dim).float(), rtol=1.2e-7, atol=1e-12)
    counts = torch.arange(shape[dim], 0, -1.0).view(-1, *[1] * (len(shape) - 1))
    assert torch.equal(torch.autograd.grad(sums.sum(), x)[0], counts.expand(shape))


def test_positions_from_a_mask():
    mask = randn(3, 50) > 0
    assert torch.equal(opcost.fuse(lambda mask: mask.cumsum(-1) - 1)(mask), mask.cumsum(-1) - 1)


def rotate_half(x):
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


@pytest.mark.parametrize(
    "rotate",
    [
        rotate_half,
        lambda x: torch.cat((-x[..., 8:], x[..., :8]), -1),
        lambda x: torch.cat((x[..., :8].exp(), x[..., 8:] * x[..., :8]), -1),
        lambda x: torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2),
    ],
)
def test_halves_of_a_tensor_that_is_read_whole_are_no_further_inputs(rotate):
    def function(projected, cos, sin):
        x = projected.view(2, 5, 3, 16).transpose(1, 2)
        return x * cos + rotate(x) * sin

    operands = randn(2, 5, 48), randn(5, 16, seed=1), randn(5, 16, seed=2)
    assert_fuses(function, *operands)
    with Kernels() as kernels:
        opcost.fuse(function)(*operands)
    [(inputs, *_)] = kernels.seen
    assert sum(x.dim() > 2 for x in inputs) == 1


def test_a_slice_that_is_no_half():
    assert_fuses(lambda x: x + torch.cat((x[:, 1:5], x[:, 3:7]), -1), randn(3, 8))
    assert_fuses(lambda x: x + torch.cat((x[:, 1::2], x[:, ::2]), -1), randn(3, 8))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (F.pad(a, (1, 0)) + F.pad(b, (0, 1))) * 2,
        lambda a, b: F.pad(a, (1, 0)) + F.pad(b, (0, 1)),
        lambda a, b: torch.cat([a, b[:, :1]], 1) * 2 + torch.cat([b[:, :1], b], 1) * 2,
        lambda a, b: F.pad((a + b).relu(), (0, 1)),
        lambda a, b: F.pad(a * 3 + b * 3, (0, 1)),
    ],
)
def test_gradients_share_no_memory(function):
    fused, incoming = opcost.fuse(function), randn(1, 4)
    a, b = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
    once = torch.autograd.grad(function(a[None], b[None]), (a, b), incoming)
    for _ in range(3):
        fused(a[None], b[None]).backward(incoming)
    torch.testing.assert_close([a.grad, b.grad, incoming], [3 * once[0], 3 * once[1], randn(1, 4)])


@pytest.mark.parametrize(
    "move",
    [
        lambda state, x: torch.cat([state[:, :1], x[:, :-1]], 1),
        lambda state, x: state.roll(1, 1),
        lambda state, x: state.flip(1),
        lambda state, x: F.pad(state, (1, -1)),
    ],
)
def test_a_moved_state_may_be_overwritten_before_backward(move):
    def function(state, x, weight):
        return torch.tanh(move(state, x) * weight)

    gradients = []
    for side in (opcost.fuse(function), function):
        state, weight = randn(4, 5), randn(5, seed=1).requires_grad_()
        y = side(state, randn(4, 5, seed=2), weight)
        state.zero_()
        gradients.append(torch.autograd.grad(y.sum(), weight))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("sizes", [(0, 0, 0, 0), (-1, 2, 1, 0), (2, -2, -1, 3), (5, 5, 0, 1)])
def test_circular_padding_of_any_layout(sizes):
    x = randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert_fuses(lambda x: F.pad(x, sizes, "circular") * 2, x)


def test_arguments_that_torch_refuses_or_that_a_float_would_round():
    with pytest.raises(RuntimeError, match="overflow"):
        opcost.fuse(lambda x: F.pad(x, (1, 0), value=1e5) * 2)(randn(3).half())
    assert_fuses(lambda x: x.roll(2**60 + 1, -1) * 2, randn(3, 7))
    torch.compiler.reset()
    cropping = torch.compile(lambda x: F.pad(x, (-7, 3)) * 2, backend="opcost", dynamic=True)
    torch.testing.assert_close(cropping(x := randn(3, 9)), F.pad(x, (-7, 3)) * 2)
    with pytest.raises(RuntimeError):
        cropping(randn(3, 5))
