"""Code that can't be fused raises an error that names the operation and the user's line."""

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
    (lambda x: x.mul_(2), "`mul_`.*in place"),
    (lambda x: (x * 2).add_(1), "`add_`.*in place"),
    (lambda x: X.clone().add_(x), "`add_`.*in place"),
    (lambda x: F.relu(x, inplace=True), "`relu`.*in place"),
    (lambda x: torch.add(x, 1, out=x), "`add`.*in place"),
    (lambda x: x.__setitem__(0, 1.0), "`__setitem__`"),
    (lambda x: x.cumsum(0), "`cumsum`"),
    (lambda x: torch.cat([x, x]), "`cat`"),
    (lambda x: x[x > 0], "`__getitem__`"),
    (lambda x: x[torch.tensor([1, 0])], "`__getitem__`"),
    (lambda x: F.dropout(x, 0.5), "`dropout`.*random"),
    (lambda x: x + torch.randn_like(x), "`randn_like`.*random"),
    (lambda x: torch.div(x, 2, rounding_mode="floor"), "`div`.*rounds"),
    (lambda x: (x > 0).sum().div((x > 1).sum(), rounding_mode="trunc"), "`div`.*int64"),
    (lambda x: x.long(), "`long`.*integers"),
    (lambda x: x * 1j, "`__mul__`.*complex"),
    (lambda x: x.view(torch.int32), "`view`"),
    (lambda x: x.sum(0, keepdim=True) + x.mean(1, keepdim=True), "`mean`.*other dimensions than `sum`"),
    (lambda x: x - x.mean(1), "`__sub__`.*keepdim"),
    (lambda x: x + x.T, "`__add__`.*two different dimensions"),
    (lambda x: x.softmax(1)[:, :2], "`__getitem__`.*reduced"),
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


def test_a_kept_tensor_never_passes_for_that_of_a_later_call():
    kept = []

    @opcost.fuse
    def minus_the_first_mean(x):
        kept.append(x.mean())
        return x - kept[0]

    torch.testing.assert_close(minus_the_first_mean(X), X - X.mean())
    with pytest.raises(opcost.FuseError, match=r"(?s)kept.*return x - kept\[0\]"):
        minus_the_first_mean(X + 1)
    with pytest.raises(opcost.FuseError, match="kept"):
        kept[0] + 1


def test_tensors_inside_an_object_cant_be_returned():
    class Box:
        def __init__(self, value):
            self.value = value

    with pytest.raises(opcost.FuseError, match="Box"):
        opcost.fuse(lambda x: Box(x * 2))(X)
