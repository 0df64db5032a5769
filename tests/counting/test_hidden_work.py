"""Work that no operator shows is listed, or priced by a rule."""

import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import register_flop_formula

import opcost
from tests.counting.helpers import count, leaf

R = torch.randn


def function(forward, backward=lambda ctx, grad: grad):
    return type("Custom", (Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)})


def into(out, x):
    np.exp(x.detach().numpy(), out=out.numpy())
    return out


def in_place(ctx, x):
    ctx.mark_dirty(x)
    x.detach().numpy()[:] *= 2
    return x


OPAQUE = {
    "numpy": lambda ctx, x: torch.from_numpy(np.exp(x.detach().numpy())),
    "python": lambda ctx, x: torch.tensor([2 * value for value in x.tolist()]).to(x.dtype),
    "empty": lambda ctx, x: into(torch.empty_like(x), x),
    "zeros": lambda ctx, x: into(torch.zeros_like(x), x),
    "among operators": lambda ctx, x: into(torch.empty_like(x), x * 2) + 1,
    "buffer": lambda ctx, x: torch.frombuffer(bytearray(16), dtype=torch.float32),
    "in place": in_place,
}
VISIBLE = {
    "operators": lambda ctx, x: x.exp() * torch.tensor(2.0),
    "identity": lambda ctx, x: x.view_as(x),
    "copy": lambda ctx, x: x.clone(),
    "out": lambda ctx, x: torch.exp(x, out=torch.empty_like(x)),
    "zeros": lambda ctx, x: torch.zeros_like(x),
    "in place": lambda ctx, x: ctx.mark_dirty(x) or x.mul_(2),
    "dropout": lambda ctx, x: torch.dropout(x, 0.5, True),
}


@pytest.mark.parametrize("name", OPAQUE)
def test_hidden_work_is_listed(name):
    apply = function(OPAQUE[name]).apply  # Saved before the count, as models do.
    with pytest.warns(UserWarning, match="Custom"):
        assert opcost.count(apply, R(4)).uncounted == {"prim.PythonOp.Custom": 1}
    with pytest.raises(opcost.OpcostError, match="Custom"):
        count(apply, R(4))


@pytest.mark.parametrize("name", VISIBLE)
def test_a_function_made_of_operators_counts_as_they_do(name):
    report = count(lambda x: function(VISIBLE[name]).apply(x + 1), leaf(4), backward=True)
    extra = {"operators": 8, "out": 4, "in place": 4, "dropout": 12}
    assert report.flops == 4 + extra.get(name, 0)


def test_a_hidden_backward_pass_has_its_own_name_and_rule():
    kind = function(lambda ctx, x: x * 2, OPAQUE["numpy"])
    with pytest.warns(UserWarning, match="CustomBackward"):
        opcost.count(kind.apply, leaf(4), backward=True)
    rules = {"prim.PythonOp.CustomBackward": lambda grad: opcost.Cost(ops=7 * grad.numel())}
    assert count(kind.apply, leaf(4), backward=True, rules=rules).backward.flops == 28


def test_a_rule_for_a_function_stands_for_all_of_it():
    kind = function(lambda ctx, x, times: into(torch.empty_like(x), x * times))
    opcost.rule(kind)(lambda x, times, *, out: opcost.Cost(macs=times * out.numel()))
    x = R(4)
    with opcost.Counter(strict=True) as outer:
        report = count(kind.apply, x, 3)
    assert (report.flops, report.bytes, outer.report.flops) == (24, 32, 24)
    assert "__getattribute__" not in vars(type(Function))


def test_a_rule_for_a_module_class():
    class Scaled(nn.Linear):
        def forward(self, x, *, times):
            return super().forward(x) * times

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Scaled(4, 2)

        def forward(self, x):
            return checkpoint(self.inner, x, times=5, use_reentrant=False)

    rules = {nn.Linear: lambda module, x, *, times, out: opcost.Cost(macs=times * module.in_features)}
    row = count(Model(), leaf(3, 4), backward=True, rules=rules).by_module()["inner"]
    assert (row.forward.flops, row.recompute.flops, row.forward.bytes) == (40, 40, 4 * (12 + 10 + 6))
    assert row.backward.macs == 2 * 24


def test_a_profile_says_what_it_cannot_time(machine):
    kind, x = function(OPAQUE["numpy"]), R(4)
    with pytest.warns(UserWarning, match="Custom"):
        assert machine.profile(kind.apply, x).uncounted == {"prim.PythonOp.Custom": 1}
    priced = machine.profile(kind.apply, x, rules={kind: lambda x: opcost.Cost(ops=1)})
    assert "rules for prim.PythonOp.Custom" in priced.setup.notes[0]


def test_a_triton_launch(monkeypatch):
    triton = pytest.importorskip("triton")  # Imported first, or later tests would get an interpreted library.
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setitem(globals(), "tl", triton.language)

    @triton.jit
    def double(x):
        tl.store(x + tl.arange(0, 4), 2 * tl.load(x + tl.arange(0, 4)))  # noqa: F821

    x = torch.ones(4)
    with pytest.warns(UserWarning, match="triton.double"), opcost.Counter() as counter:
        double[(1,)](x)
    assert (counter.report.uncounted, x.tolist()) == ({"triton.double": 1}, [2] * 4)
    rules = {double: lambda x: opcost.Cost(ops=x.numel())}
    assert count(lambda x: double[(1,)](x), x, rules=rules).flops == 4


def test_a_formula_registered_with_torch():
    @torch.library.custom_op("opcost_tests::with_formula", mutates_args=())
    def op(x: torch.Tensor, *, times: int) -> torch.Tensor:
        return x.clone()

    register_flop_formula(torch.ops.opcost_tests.with_formula)(
        lambda shape, times, out_shape: times * shape[0]
    )
    report = count(lambda x: op(x, times=3), R(7))
    assert (report.flops, report.macs, report.bytes) == (21, 10, 56)


def test_work_in_another_thread_gets_a_note():
    class Threaded(nn.Sequential):
        def forward(self, x):
            worker = threading.Thread(target=self[0], args=(x,))
            worker.start()
            worker.join()

    assert "another thread" in count(Threaded(nn.ReLU()), R(4)).setup.notes[0]
