"""A trace reuses the fake result of a repeated call, and the graph is the same for it."""

import pytest
import torch
from torch._dynamo.variables import builder

from tests.acceleration.helpers import Lambda, accelerated, assert_close


def test_repeated_layers_are_worked_out_once(monkeypatch):
    targets, compute = [], builder.get_fake_value

    def counted(node, *args, **options):
        targets.append(node.target)
        return compute(node, *args, **options)

    monkeypatch.setattr(builder, "get_fake_value", counted)
    result, _ = accelerated(Lambda(lambda self, x: x.tanh().tanh().tanh().tanh()), torch.randn(8, 16))
    assert result.swaps and targets.count("tanh") == 1


@torch.no_grad()
def test_like_parameters_keep_their_own_values_and_flags():
    def scaled(self, x):
        self.second.add_(1)
        flags = sum(
            p.requires_grad + 2 * isinstance(p, torch.nn.Parameter) for p in (self.first, self.second)
        )
        return (x * self.first + self.second).tanh() * flags + (self.first is self.second)

    first, second = (torch.nn.Parameter(torch.randn(16), requires_grad) for requires_grad in (True, False))
    result, plain = accelerated(model := Lambda(scaled, first=first, second=second), torch.randn(8, 16))
    assert_close(model(x := torch.randn(4, 16)), plain(x))
    assert result.hits == 1 and torch.equal(model.second, plain.second)


def reshaped_in_place(self, x):
    first = x.sin()
    first.unsqueeze_(0)
    second, third = x.sin(), x.sin()
    second.unsqueeze_(0)
    return first.dim() * second.dim() * third.dim() * x.sin().exp()


def compared(self, x):
    first, second = x.sin(), x.sin()
    return first.exp() * (
        1 + (first is second) + 2 * (first.contiguous() is first) + 4 * (second.contiguous() is second)
    )


def under_autocast(self, x):
    first = x @ x.T
    with torch.autocast("cpu"):
        second = x @ x.T
    return (first * first.element_size() + second.element_size()).tanh()


def of_other_numbers(self, x):
    whole = x.long()
    return x.tanh() + sum((whole * number).is_floating_point() for number in (1, 1.0, True))


def dense_only_in_the_example(self, x):
    columns = [torch.cumprod(part.cos()[:, :16], 1) + part.cos()[:, :16].exp() for part in (x, x + 1)]
    return columns[0] * columns[1]


def asking_about_memory(self, x):
    views = [x.sin()[1:] for _ in range(2)]
    return views[0].exp() * (1 + (views[1]._base is None))


def written_through_a_view(self, x):
    first, second = x.sin(), x.sin()
    first[1:].add_(1)
    second[1:].mul_(first[:-1])
    return first * second


@pytest.mark.parametrize(
    "function",
    [
        reshaped_in_place,
        compared,
        under_autocast,
        of_other_numbers,
        dense_only_in_the_example,
        asking_about_memory,
        written_through_a_view,
    ],
)
@torch.no_grad()
def test_calls_that_look_alike(function):
    model = Lambda(function).eval()
    result, plain = accelerated(model, torch.randn(8, 16))
    assert function is reshaped_in_place or result.swaps
    for x in (torch.randn(8, 16), torch.randn(5, 24)):
        assert_close(model(x), plain(x))
