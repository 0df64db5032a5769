"""Matrix products that need a gradient."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from opcost.graph import trained_products
from tests.capture.helpers import Compiled, assert_close, assert_same_strides, gradients


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(trained_products, "LEAST_MULTIPLICATIONS", 0)
    monkeypatch.setattr(trained_products, "LEAST_SIDES", (0, 0))


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def by_columns(rows, columns):
    return torch.randn(columns, rows).T.requires_grad_()


CASES = {
    "linear": (F.linear, lambda: (leaf(3, 11, 37), leaf(70, 37), leaf(70))),
    "weight by columns": (F.linear, lambda: (leaf(33, 37), by_columns(70, 37))),
    "both by columns": (torch.mm, lambda: (by_columns(33, 37), by_columns(37, 70))),
    "whole bias": (torch.addmm, lambda: (leaf(33, 70), leaf(33, 37), leaf(37, 70))),
    "bias for each row": (torch.addmm, lambda: (leaf(33, 1), leaf(33, 37), leaf(37, 70))),
    "only a bias": (torch.addmm, lambda: (leaf(), torch.randn(33, 37), torch.randn(37, 70))),
    "frozen weight": (F.linear, lambda: (leaf(33, 37), torch.randn(70, 37))),
    "one tensor twice": (lambda x: x @ x.T, lambda: (leaf(33, 37),)),
    "batches": (lambda a, b: torch.bmm(a, b.mT), lambda: (leaf(3, 20, 17), leaf(3, 40, 17))),
    "batches with a bias": (torch.baddbmm, lambda: (leaf(20, 1), leaf(3, 20, 17), leaf(3, 17, 40))),
    "shared batch": (lambda a, b: a.bmm(b.expand(3, -1, -1)), lambda: (leaf(3, 20, 17), leaf(17, 40))),
    "slices": (lambda a, b: a[::2, 1:] @ b[1:, ::3], lambda: (leaf(33, 37), leaf(37, 70))),
    "tied": (lambda i, w: F.linear(F.embedding(i, w), w), lambda: (torch.randint(70, (33,)), leaf(70, 37))),
}


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("name", CASES)
def test_values_strides_and_two_derivatives_are_eagers(name):
    function, make = CASES[name]
    compiled, args, outcomes = Compiled(function), make(), []
    leaves = [x for x in args if x.requires_grad]
    for side in (compiled, function):
        first = gradients(result := side(*args), leaves)
        recorded = torch.autograd.grad(side(*args).sin().sum(), leaves, create_graph=True)
        summed = torch.autograd.grad(side(*args).sum(), leaves)
        outcomes.append(((result, first), summed, gradients(recorded, leaves)))
    assert any(region.startswith("product") for region in compiled.regions)
    assert_close(*outcomes)
    assert_same_strides(outcomes[0][0], outcomes[1][0])


def test_only_large_products_are_taken():
    for rows, regions in ((512, ["product addmm"]), (32, [])):
        compiled, args = Compiled(F.linear), (leaf(rows, 256), leaf(256, 256), leaf(256))
        exact = gradients(F.linear(*(x.double() for x in args)).float(), args)
        assert_close(gradients(compiled(*args), args), exact, tolerance=2e-6)
        assert compiled.regions == regions


@pytest.mark.usefixtures("any_size")
class TestAutograd:
    def test_saves_what_eager_saves(self):
        x, weight = leaf(20, 30), torch.randn(40, 30)
        result = Compiled(F.linear)(x, weight)
        x.detach().zero_()  # Only the weight is saved.
        assert_close(torch.autograd.grad(result.sum(), x, retain_graph=True), weight.sum(0).expand(20, 30))
        weight.zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()

    def test_computes_only_the_gradients_asked_for(self):
        x, weight = leaf(20, 30), leaf(40, 30)
        loss = Compiled(F.linear)(x, weight).sum()
        with FlopCounterMode(display=False) as counter:
            torch.autograd.grad(loss, x)
        assert counter.get_total_flops() == 2 * 20 * 30 * 40

    def test_a_hook_on_the_transposed_weight_runs(self):
        def function(x, weight):
            return x @ (view := weight.t()), view

        x, seen = leaf(20, 30), []
        result, view = Compiled(function)(x, leaf(40, 30))
        view.register_hook(seen.append)
        result.sum().backward()
        assert_close(seen, x.sum(0)[:, None].expand(30, 40))

    def test_takes_batched_and_sparse_gradients(self):
        args, incoming, outcomes = (leaf(20, 30), leaf(40, 30)), torch.randn(3, 20, 40), []
        for side in (Compiled(F.linear), F.linear):
            batched = torch.autograd.grad(side(*args), args, incoming, is_grads_batched=True)
            rows = torch.gather(side(*args), 0, torch.tensor([[3, 1]]), sparse_grad=True)
            outcomes.append((batched, gradients(rows, args)))
        assert_close(*outcomes)

    def test_in_a_checkpoint_with_changing_sizes(self):
        def function(x, weight):
            return checkpoint(lambda x: F.linear(F.linear(x, weight).tanh(), weight), x, use_reentrant=False)

        compiled, weight = Compiled(function, dynamic=True), leaf(30, 30)
        for rows in (20, 7, 1, 0):
            args = leaf(rows, 30), weight
            assert_close(*(gradients(side(*args), args) for side in (compiled, function)))

    def test_with_frozen_weights(self):
        model, x = torch.nn.Linear(30, 40).requires_grad_(False), leaf(20, 30)
        compiled = Compiled(model, freeze=True)
        assert_close(*(gradients(side(x), [x]) for side in (compiled, model)))
        assert compiled.regions == ["product addmm"]

    def test_a_replaced_weight_raises_in_backward(self):
        x, weight = leaf(20, 30), leaf(30, 40)
        result = Compiled(torch.mm)(x, weight)
        weight.data = torch.randn(30, 5)
        with pytest.raises(RuntimeError):
            result.sum().backward()
