"""Code that can't be fused raises an error that names the operation and the user's line."""

import re

import pytest
import torch
from torch.nn import functional as F

import opcost
from tests.functional.contract import randn

X = randn(4, 4)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, g):
        return -g


REFUSED = [
    (lambda x: x @ x, "matmul.*matrix product"),
    (lambda x: F.linear(x, X), "`linear`.*matrix product"),
    (lambda x: x if x.sum() > 0 else -x, "`__bool__`.*torch.where"),
    (lambda x: x / x.max().item(), "`item`.*value"),
    (lambda x: x * float(x.sum()), "`__float__`.*value"),
    (lambda x: x * x.tolist()[0][0], "`tolist`"),
    (lambda x: torch.add(x, 1, out=x), "`add`.*in place"),
    (lambda x: (x + 1).t_(), "`t_`.*in place"),
    (lambda x: torch._foreach_add([x, x], 1), "`_foreach_add`.*outside"),
    (lambda x: x.sort()[0], r"`sort`.*outside.*\(4, 4\)"),
    (lambda x: x[x > 0], "`__getitem__`.*value"),
    (lambda x: x[torch.tensor([1, 0])], "`__getitem__`"),
    (lambda x: torch.bernoulli(x.sigmoid()), "`bernoulli`.*random"),
    (lambda x: F.gumbel_softmax(x), "`gumbel_softmax`.*random"),
    (lambda x: x * 1j, "`__mul__`.*complex"),
    (lambda x: x * x.requires_grad, "`requires_grad`"),
]


@pytest.mark.parametrize(("function", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_the_error_names_the_operation_and_the_line(function, message):
    x, fused = X.clone(), opcost.fuse(function)
    for _ in range(2):
        with pytest.raises(opcost.FuseError, match=message) as caught:
            fused(x)
        assert f"{__file__}, line {function.__code__.co_firstlineno}\n    (lambda x:" in str(caught.value)
    assert torch.equal(x, X)


def test_every_obstacle_is_listed_at_once():
    def function(x):
        y = (x @ x).lgamma()
        z = torch.poisson(y.exp())
        return z if z.sum() > 0 else y

    with pytest.raises(opcost.FuseError, match=r"^4 operations can't be fused") as caught:
        opcost.fuse(function)(X)
    assert re.findall(r"can't fuse `(\w+)`", str(caught.value)) == ["matmul", "lgamma", "poisson", "__bool__"]
    assert "aten." not in str(caught.value) and "on (4, 4) and (4, 4)" in str(caught.value)


def test_a_function_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr("opcost.fusion.tracer.MAX_CALLS", 600)

    def chain(x, steps):
        for _ in range(steps):
            x = x + 1
        return x

    torch.testing.assert_close(opcost.fuse(chain)(X, 590), X + 590, rtol=0, atol=1e-3)
    with pytest.raises(opcost.FuseError, match="more than 600 operations"):
        opcost.fuse(chain)(X, 10**9)


def test_a_custom_backward_is_never_dropped():
    fused = opcost.fuse(lambda x: Reversed.apply(x * 2))
    with pytest.raises(opcost.FuseError, match=r"autograd.Function"):
        fused(X.clone().requires_grad_())


@pytest.mark.parametrize("forward", [lambda x: x, lambda x: x.view_as(x), lambda x: x.clone()])
def test_nor_is_that_of_a_function_that_computes_nothing(forward):
    methods = {
        "forward": staticmethod(lambda ctx, x: forward(x)),
        "backward": staticmethod(lambda ctx, g: -g),
    }
    flipped = type("Flipped", (torch.autograd.Function,), methods)
    with pytest.raises(opcost.FuseError, match=r"autograd.Function"):
        opcost.fuse(lambda x: flipped.apply(x * 2) + 1)(X.clone().requires_grad_())


def test_torchs_own_errors_quote_the_callers_shapes():
    with pytest.raises(RuntimeError, match=r"\(768\) must match the size of tensor b \(100\)"):
        opcost.fuse(lambda x, w: x * w)(torch.ones(2, 768), torch.ones(100))
    with pytest.raises(IndexError, match="Dimension out of range"):
        opcost.fuse(lambda x: x.sum(2))(X)
    with pytest.raises(TypeError, match="takes a function"):
        opcost.fuse(X)


def test_a_tensor_that_is_changed_after_it_was_read():
    step = torch.ones(4)

    @opcost.fuse
    def function(x):
        y = x * step
        step.add_(1)
        return y

    with pytest.raises(opcost.FuseError, match=r"(?s)in place.*y = x \* step"):
        function(X)


@pytest.mark.parametrize("through", ["data", "numpy"])
def test_an_argument_that_is_changed_with_no_operator_on_a_later_call(through):
    argument, calls = X.clone(), []
    array = argument.numpy()

    @opcost.fuse
    def function(x):
        y = x * 2
        calls.append(len(calls))
        if len(calls) == 3 and through == "numpy":
            array[0] += 1
        elif len(calls) == 3:
            argument.data = X + 1
        return y

    torch.testing.assert_close([function(argument), function(argument)], [X * 2] * 2)
    with pytest.raises(opcost.FuseError, match="goes on to change"):
        function(argument)


def test_a_kept_tensor_never_passes_for_that_of_a_later_call():
    kept = []

    @opcost.fuse
    def minus_the_first_mean(x):
        kept.append(x.mean())
        return x - kept[0]

    for x in (X, X + 1):
        torch.testing.assert_close(minus_the_first_mean(x), x - X.mean())
    with pytest.raises(RuntimeError, match="size"):
        minus = opcost.fuse(lambda x: x - (kept.insert(0, x * 2) or x[:2, :3]))
        minus(X)
    torch.testing.assert_close(minus_the_first_mean(X), -X)
    with pytest.raises(opcost.FuseError):  # After a write, the work can't be done again for its values.
        opcost.fuse(lambda x: kept.insert(0, x.mul_(2) + 1) or x.sort())(X.clone())
    for use in (minus_the_first_mean, lambda x: x + kept[0]):
        with pytest.raises(opcost.FuseError, match="has failed"):
            use(X)
