"""What a fused function stores, in objects, lists and tensors, is left as eager code leaves it."""

import operator
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import opcost
from opcost.fusion.tracer import Tracer

X = torch.arange(4.0)


def assert_as_eager(program):
    """Run a program that takes a decorator, with `fuse` and with none."""
    assert_close(program(opcost.fuse), program(lambda function: function))


def interrupt(x):
    raise KeyboardInterrupt


FAILURES = {
    "a wrong shape": lambda x: x + x[:3],
    "the function's own error": lambda x: {}["missing"],
    "Ctrl-C": interrupt,
    "a refusal on the way": lambda x: x.tolist(),
    "a refusal at the end": lambda x: x @ x,
}


@pytest.mark.parametrize("name", FAILURES)
def test_a_buffer_that_was_replaced_before_a_failure_has_its_values(name):
    def program(wrap):
        module = nn.Module()
        module.register_buffer("mean", torch.ones(4))

        def forward(x):
            module.mean = module.mean.lerp(x, 0.5)
            return FAILURES[name](x)

        with suppress(RuntimeError, KeyError, KeyboardInterrupt, opcost.FuseError):
            wrap(forward)(X)
        return module.state_dict()

    assert_as_eager(program)


def test_a_checkpoint_that_stops_early_leaves_the_stored_tensors_real():
    def program(wrap):
        stored, x = [], X.clone().requires_grad_()
        checkpoint(wrap(lambda x: stored.append(x.sin()) or x * x), x, use_reentrant=False).sum().backward()
        return stored, x.grad

    assert_as_eager(program)


@pytest.mark.parametrize("value", [lambda x: x, lambda x: x * 2])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_assignment_to_data_is_refused_and_leaves_the_weight(value, mode):
    weight = nn.Parameter(torch.ones(4))

    @opcost.fuse
    def update(x):
        weight.data = value(x)

    for _ in range(2):
        with pytest.raises(opcost.FuseError, match=r"use `\.data\.copy_`"), mode():
            update(X)
    assert weight.tolist() == [1] * 4


def test_a_gradient_that_is_assigned_can_be_used():
    def program(wrap):
        weight = nn.Parameter(torch.ones(4))
        wrap(lambda x: setattr(weight, "grad", x * 2))(X)
        weight.square().sum().backward()
        torch.optim.SGD([weight], lr=0.5).step()
        return weight, weight.grad.clone()

    assert_as_eager(program)


def test_a_stored_argument_is_fused_in_the_next_call(monkeypatch):
    monkeypatch.setattr(Tracer, "run_plainly", None)

    def program(wrap):
        previous = [torch.zeros(4)]

        @wrap
        def difference(x):
            result, previous[0] = x - previous[0], x
            return result

        return [difference(X * step) for step in range(3)], difference(previous[0])

    assert_as_eager(program)


def test_a_list_that_is_passed_twice_is_one_list():
    def program(wrap):
        items = [X]
        return wrap(lambda first, second: first.append(first[0] * 2) or second[-1] + 1)(items, items), items

    assert_as_eager(program)


def test_a_list_argument_that_changes_under_another_name_is_refused():
    items = [X]
    with pytest.raises(opcost.FuseError, match="under another name"):
        opcost.fuse(lambda given: items.append(X + 1) or given[-1] * 2)(items)


def test_fusing_works_after_a_count_under_autocast_on_meta():
    with torch.autocast("cpu"):
        opcost.count(nn.Linear(4, 4, device="meta"), X.to("meta"))

    def function(x):
        return nn.functional.layer_norm(x, (4,)).softmax(0).pow(2).sum() + torch.cat([x, x]).exp()

    assert_as_eager(lambda wrap: wrap(function)(X))


def test_a_list_argument_that_is_changed_and_read_under_another_name_is_refused():
    holder = SimpleNamespace(items=[X])
    with pytest.raises(opcost.FuseError, match="under another name"):
        opcost.fuse(lambda given: given.append(X + 1) or given[0] * len(holder.items))(holder.items)
    assert len(holder.items) == 1


def test_a_list_argument_that_is_stored_is_refused():
    stored = []
    with pytest.raises(opcost.FuseError, match="stores its list argument"):
        opcost.fuse(lambda given: stored.append(given) or given[0] * 2)([X])


def test_a_list_argument_that_is_returned_is_the_callers():
    def program(wrap):
        items = [X]
        returned, other = wrap(lambda given: (given.append(given[0] * 2) or given, given[0] + 1))(items)
        return returned is items, items, other

    assert_as_eager(program)


def is_the_global(x):
    return x is X


def same(first, second):
    return first is second


class Memo(nn.Module):
    last = None

    def has_seen(self, x):
        return x is self.last

    def forward(self, x):
        factor, self.last = 2 if self.has_seen(x) else 3, x
        return x * factor


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * (2 if x is X else 3),
        lambda x: x * (2 if X is not x else 3),
        lambda x: x * (2 if is_the_global(x) else 3),
        lambda x: x * (2 if same(x, X) else 3),
        lambda x, y=X: x * (2 if x is y else 3),
        lambda x: x * (2 if operator.is_(x, X) else 3),
        lambda x: x * (2 if x is (X if x.dim() else None) else 3),
        lambda x: x * (2 if id(x) == id(X) else 3),
        lambda x: x * (2 if any(x is known for known in [X]) else 3),
        lambda x: x * (2 if type(x) is torch.Tensor else 3),
    ],
)
def test_code_may_ask_which_object_an_argument_is(function):
    assert_as_eager(lambda wrap: [wrap(function)(x) for x in (X, X.clone())])


def test_a_method_may_ask_whether_it_has_seen_its_argument():
    def program(wrap):
        memo, forward = Memo(), wrap(Memo.forward)
        return [forward(memo, x) for x in (X, X, X + 1)]

    assert_as_eager(program)


def test_tests_of_identity_that_proxies_pass_leave_a_function_fused():
    def function(x, y, bias=None):
        same = x is y and bias is None and x.dtype is torch.float32 and x.dtype is y.dtype
        return x * y * (2 if same else 3)

    assert "plain" not in opcost.fuse(function).explain(X, X)
    assert_as_eager(lambda wrap: wrap(function)(X, X))
