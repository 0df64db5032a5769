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
