import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import opcost
from tests.counting import transformer_models
from tests.counting.helpers import count, leaf
from tests.versions import needs_transformers_5

R = torch.randn


class Model(nn.Module):
    """Children by keyword, and a forward function that takes the model."""

    def __init__(self, forward, **children):
        super().__init__()
        self.function = forward
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        return self.function(self, x)


def macs_by_module(report, phase):
    return {name: getattr(row, phase).macs for name, row in report.by_module().items()}


def test_backward_counts_only_the_gradients_that_are_needed():
    assert count(nn.Linear(4, 8), R(3, 4), backward=True).backward.macs == 96
    assert count(nn.Linear(4, 8), leaf(3, 4), backward=True).backward.macs == 192
    assert count(nn.Linear(4, 8).requires_grad_(False), leaf(3, 4), backward=True).backward.macs == 96


def test_one_module_under_two_names():
    shared = nn.Linear(4, 4)
    report = count(nn.Sequential(shared, shared), R(1, 4))
    assert (report.macs, report.params) == (32, 20)
    assert {name: (row.macs, row.calls) for name, row in report.by_module().items()} == {
        "": (32, 1),
        "0": (32, 2),
    }


def test_backward_goes_to_the_right_call_of_a_module_that_runs_twice():
    model = Model(lambda m, x: m.a(m.b(m.a(x)) @ torch.ones(2, 4)), a=nn.Linear(4, 4), b=nn.Linear(4, 2))
    report = count(model, R(1, 4), backward=True)
    assert macs_by_module(report, "backward") == {"": 48 + 16 + 8, "a": 16 + 32, "b": 16}


def test_tied_weights_keep_their_own_work():
    model = Model(lambda m, x: m.b(m.a(x)[:1]), a=nn.Linear(4, 4, bias=False), b=nn.Linear(4, 4, bias=False))
    model.b.weight = model.a.weight
    report = count(model, R(3, 4), backward=True)
    assert macs_by_module(report, "backward") == {"": 80, "a": 48, "b": 32}
    assert [row.params for row in report.by_module().values()] == [16, 16, 0]


def test_in_place_views_custom_functions_and_side_outputs_stay_with_their_module():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x @ x

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            return grad @ x.T + x.T @ grad

    side = []
    model = Model(
        lambda m, x: m.c(m.b(m.a(x))),
        a=Model(lambda _, x: Square.apply(x)),
        b=Model(lambda _, x: side.append(x @ torch.ones(4, 1)) or x.clone()),
        c=Model(lambda _, x: (x[:2].addmm_(torch.ones(2, 3), leaf(3, 4)), x)[1]),
    )
    report = count(model, leaf(4, 4), backward=lambda out: out.sum() + side[0].sum())
    assert macs_by_module(report, "backward") == {"": 168, "a": 128, "b": 16, "c": 24}


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_kept_apart(reentrant):
    def inner(m, x):
        return m.b(m.a(x) @ torch.ones(8, 8)).tanh()

    block = Model(
        lambda m, x: checkpoint(inner, m, x, use_reentrant=reentrant), a=nn.Linear(4, 8), b=nn.Linear(8, 2)
    )
    report = count(nn.Sequential(nn.Linear(4, 4), block), R(1, 4), backward=True)
    assert macs_by_module(report, "forward") == {"": 128, "0": 16, "1": 112, "1.a": 32, "1.b": 16}
    assert macs_by_module(report, "recompute") == {"": 112, "0": 0, "1": 112, "1.a": 32, "1.b": 16}
    assert macs_by_module(report, "backward") == {"": 176, "0": 16, "1": 160, "1.a": 64, "1.b": 32}
    assert report.by_module()["1.b"].recompute.flops == 2 * 16 + 2  # The tanh is the block's own.
    assert report.by_module()["1.a"].calls == 1


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_checkpointed_attention(reentrant, dropout):
    def attend(q):
        return F.scaled_dot_product_attention(q, q, q, dropout_p=dropout).tanh()

    report = count(partial(checkpoint, attend, use_reentrant=reentrant), leaf(1, 2, 8, 4), backward=True)
    assert (report.forward.macs, report.recompute.macs, report.backward.macs) == (1024, 1024, 2048)


def test_what_a_selective_checkpoint_keeps_is_not_recomputed():
    def keep_products(context, op, *args, **kwargs):
        is_product = "mm" in str(op) or "attention" in str(op)
        return CheckpointPolicy.MUST_SAVE if is_product else CheckpointPolicy.PREFER_RECOMPUTE

    def block(q):
        return F.scaled_dot_product_attention(q, q, q @ torch.ones(4, 4)).tanh()

    contexts = partial(create_selective_checkpoint_contexts, keep_products)
    report = count(
        partial(checkpoint, block, use_reentrant=False, context_fn=contexts), leaf(1, 2, 8, 4), backward=True
    )
    assert (report.recompute.macs, report.recompute.flops) == (0, 64)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_a_transformer_changes_only_recomputation_and_memory(reentrant):
    model, inputs = transformer_models.build("llama")
    plain = opcost.count(model, inputs, backward=True)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    report = opcost.count(model, inputs, backward=True)
    for phase in ("forward", "backward"):
        assert macs_by_module(report, phase) == macs_by_module(plain, phase)
    attention = "model.layers.1.self_attn"
    assert report.by_module()[attention].recompute.macs == plain.by_module()[attention].forward.macs
    assert report.saved_bytes < plain.saved_bytes / 3


def test_a_second_derivative_is_backward_work():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh())
    with opcost.Counter(model) as counter:
        x = leaf(1, 4)
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
    assert (counter.report.forward.macs, counter.report.recompute.flops) == (16, 0)
    assert counter.report.by_module()["0"].backward.macs == counter.report.backward.macs == 16 + 32 + 32


@pytest.mark.parametrize("with_closure", [False, True])
def test_a_training_step(with_closure):
    model, x = nn.Linear(4, 8), R(3, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def compute_gradients():
        model(x).square().sum().backward()

    with opcost.Counter(model) as counter:
        optimizer.step(compute_gradients if with_closure else compute_gradients())
        x + x
    report = counter.report
    assert (report.forward.flops, report.backward.macs, report.optimizer.flops) == (
        216 + 24 + 23 + 12,
        96,
        80,
    )
    assert report.flops == report.forward.flops + report.backward.flops + report.optimizer.flops


@pytest.mark.parametrize(
    "name",
    ["t5", pytest.param("mixtral", marks=needs_transformers_5("in 4, rotary positions take a product too"))],
)
def test_children_never_add_up_to_more_than_their_parent(name):
    model, inputs = transformer_models.build(name, "meta")
    rows = opcost.count(model, inputs, backward=True).by_module()
    assert list(rows) == [name for name, _ in model.named_modules()]
    for parent, row in rows.items():
        children = [rows[name] for name in rows if name and name.rpartition(".")[0] == parent]
        for field in ("macs", "flops", "bytes", "params"):
            assert sum(getattr(child, field) for child in children) <= getattr(row, field)
        assert row.backward.macs == 2 * row.forward.macs


def test_an_error_that_the_model_catches_leaves_the_scope_right():
    def forward(m, x):
        with pytest.raises(RuntimeError):
            m.a(x)
        return x @ x

    assert macs_by_module(count(Model(forward, a=nn.Linear(3, 3)), R(2, 2)), "forward") == {"": 8, "a": 0}


def test_threads_sharing_a_model_do_not_disturb_each_other():
    turns = threading.Barrier(2, timeout=30)
    model = Model(lambda m, x: (turns.wait(), m.a(x), turns.wait())[1], a=nn.Linear(4, 4))
    found = {}

    def work(rows):
        with opcost.Counter(model) as counter:
            model(R(rows, 4)).sum().backward()
        found[rows] = macs_by_module(counter.report, "backward"), counter.report.by_module()["a"].calls

    threads = [threading.Thread(target=work, args=(rows,)) for rows in (1, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == {rows: ({"": 16 * rows, "a": 16 * rows}, 1) for rows in (1, 5)}


def test_an_operator_that_a_users_rule_prices_whole_is_recomputed_too():
    def block(x):
        return F.layer_norm(x, [4]).tanh()

    rules = {"layer_norm": lambda: opcost.Cost(ops=1000)}
    report = count(partial(checkpoint, block, use_reentrant=False), leaf(3, 4), backward=True, rules=rules)
    assert report.recompute.flops == report.forward.flops == 1012
