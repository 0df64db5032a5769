"""State that lives outside a module's own attributes, and interrupts."""

import contextlib
import copy
import faulthandler
import functools
import signal
import sys
import weakref

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrize, prune

import opcost
from opcost.runtime.call import Call
from opcost.runtime.snapshot import Snapshot
from tests.counting import transformer_models
from tests.counting.helpers import count
from tests.counting.test_snapshot import Restless, state_of

R = torch.randn


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("bits", [4, 8])
def test_a_bitsandbytes_layer_that_has_not_run(bits):
    bnb = pytest.importorskip("bitsandbytes")

    def build():
        torch.manual_seed(0)
        eight = bnb.nn.Linear8bitLt(64, 32, has_fp16_weights=False)
        return (eight if bits == 8 else bnb.nn.Linear4bit(64, 32)).to("cpu").eval()

    layer, twin, x = build(), build(), R(3, 64)
    opcost.count(layer, x)
    assert torch.equal(layer(x), twin(x))


def test_attributes_and_hooks_on_tensors():
    class Tagging(nn.Linear):
        def forward(self, x):
            self.weight.register_hook(lambda grad: grad * 0)
            self.weight.uses += 1
            x.seen = True
            return super().forward(x)

    model, x = Tagging(2, 2), torch.ones(1, 2)
    model.weight.uses = 0
    count(model, x)
    assert (model.weight.uses, vars(x)) == (0, {})
    model.weight.sum().backward()
    assert model.weight.grad.all()


class Stepping(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps, self.sizes = 0, [0]
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        self.steps += 1
        self.sizes.append(x.size(0))
        self.total = self.total + x
        return self.total


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["itself", "from a file", "by its method"])
def test_a_scripted_module(how, tmp_path):
    model = torch.jit.script(nn.Sequential(Stepping()))
    if how == "from a file":
        model.save(tmp_path / "model.pt")
        model = torch.jit.load(tmp_path / "model.pt")
    opcost.count(model.forward if how == "by its method" else model, torch.ones(2))
    (child,) = model.children()
    assert (child.steps, child.sizes, child.total.tolist()) == (0, [0], [0, 0])


@pytest.mark.parametrize("already_cached", [False, True])
def test_training_goes_on_inside_a_parametrization_cache(already_cached):
    model, x = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), R(3, 4)
    twin = copy.deepcopy(model)
    twin(x).square().sum().backward()
    with parametrize.cached():
        if already_cached:
            model(x)
        count(model, x, backward=True)
        model(x).square().sum().backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])


TRAINING = {}


def update():
    TRAINING["optimizer"].step()
    [schedule.step() for schedule in TRAINING["schedules"]]


def test_an_optimizer_and_a_scheduler_behind_helpers(monkeypatch):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    monkeypatch.setitem(TRAINING, "optimizer", optimizer)
    monkeypatch.setitem(TRAINING, "schedules", [schedule])

    @torch.enable_grad()
    def step(x):
        model(x).sum().backward()
        update()

    assert count(step, R(3, 4)).optimizer.flops
    assert (optimizer.param_groups[0]["lr"], schedule.last_epoch, len(optimizer.state)) == (1e-3, 0, 0)


def test_caches_in_a_closure_are_put_back_and_a_log_is_not():
    model, inputs = transformer_models.build("llama")
    past, by_length, total, log = transformers.DynamicCache(), {1: R(1)}, torch.zeros(()), []

    def decode():
        nonlocal total
        total = total + 1
        by_length[2] = R(2)
        log.append("ran")
        return model(**inputs, past_key_values=past)

    count(lambda: decode())
    assert (past.get_seq_length(), list(by_length), total.item(), log) == (0, [1], 0, ["ran"])


def test_a_numpy_array_is_put_back():
    class Tallying(nn.Module):
        def forward(self, x):
            self.tally += 1
            return x

    model = Tallying()
    model.tally = np.zeros(2)
    count(model, R(2))
    assert not model.tally.any()


@pytest.mark.parametrize("make", [iter, lambda items: (item for item in items), torch.utils.data.DataLoader])
def test_an_iterator_that_moved_on_is_named(make):
    batches = iter(make([R(2), R(2)]))
    with pytest.warns(UserWarning, match="can't put back: the iterator 'batches'"):
        opcost.count(lambda: next(batches) + 1)


def test_one_failure_does_not_stop_the_restore():
    class Stubborn(list):
        def clear(self):
            raise PermissionError("append only")

    model, x = Restless(), R(3, 4)
    model.seen = Stubborn()
    state = torch.get_rng_state()
    with pytest.warns(UserWarning, match=r"a Stubborn \(PermissionError: append only"):
        count(model, x, False)
    assert model.calls == 0 and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("through_closure", [False, True])
def test_lazy_layers_with_backward_and_beside_a_pruned_one(through_closure):
    model = nn.Sequential(nn.LazyLinear(4), prune.l1_unstructured(nn.Linear(4, 2), "weight", 0.5))
    report = count((lambda x: model(x)) if through_closure else model, R(3, 16), backward=True)
    assert (report.forward.macs, report.params) == (3 * 16 * 4 + 3 * 4 * 2, 68 + 10)
    assert model(R(3, 5)).shape == (3, 2)


def surroundings():
    return (
        torch.is_grad_enabled(),
        torch._C._len_torch_dispatch_stack(),
        torch._C._len_torch_function_stack(),
        nn.modules.module._has_any_global_hook(),
        signal.getsignal(signal.SIGINT),
        sys.getprofile(),
        sys.getrecursionlimit(),
        sys.unraisablehook,
        torch._C._dispatch_get_registrations_for_dispatch_key("TESTING_ONLY_GenericMode"),
    )


@pytest.fixture
def ctrl_c():
    """A shell starts a job in the background with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_at_any_call_leaves_no_trace(ctrl_c):
    """The signal is raised from a trace function, at calls spread over the whole of a count."""
    model, x = Restless(), R(3, 4)

    def run(stop_at):
        calls = 0

        def trace(*_):
            nonlocal calls
            calls += 1
            if calls == stop_at:
                signal.raise_signal(signal.SIGINT)

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            opcost.count(model, (x, False), backward=True)
        finally:
            sys.settrace(previous)
        return calls

    run(0)
    total, before = run(0), (state_of(model, x), surroundings())
    for stop_at in range(1, total * 99 // 100, total // 60):
        with pytest.raises(KeyboardInterrupt):
            run(stop_at)
        assert (state_of(model, x), surroundings()) == before, stop_at


def test_ctrl_c_in_a_finaliser_is_not_swallowed(ctrl_c):
    reached = []

    def model(x):
        weakref.finalize(x + 1, signal.raise_signal, signal.SIGINT)
        reached.append(x.sin().cos())

    with pytest.raises(KeyboardInterrupt):
        opcost.count(model, R(2))
    assert not reached


def test_a_count_keeps_a_handler_that_was_set_outside_python(ctrl_c, tmp_path):
    with open(tmp_path / "stacks", "w") as file:
        faulthandler.register(signal.SIGINT, file)
        try:
            opcost.count(torch.sin, R(2))
            with contextlib.suppress(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
        finally:
            faulthandler.unregister(signal.SIGINT)
    assert "test_a_count_keeps_a_handler" in (tmp_path / "stacks").read_text()


def test_pythons_hooks_are_left_alone_while_no_signal_comes():
    def settings():
        return sys.getprofile(), sys.unraisablehook

    seen = []
    opcost.count(lambda: seen.append(settings()))
    assert seen == [settings()]


def test_no_kernel_stays_in_the_dispatcher():
    def with_kernels():
        keys = "TESTING_ONLY_GenericMode", "TESTING_ONLY_GenericWrapper"
        return [torch._C._dispatch_has_kernel_for_dispatch_key("aten::conv2d", key) for key in keys]

    model, x = nn.Conv2d(2, 2, 1, device="meta"), R(1, 2, 4, 4, device="meta")
    with torch.autocast("cpu", torch.bfloat16), opcost.Counter(model):
        assert model(x).dtype == torch.bfloat16
        opcost.count(model, x)
        assert with_kernels() == [True, True]  # The outer count still needs them.
    assert with_kernels() == [False, False]


def test_the_statistics_of_a_norm_with_out_arguments_are_put_back():
    mean, variance = nn.Parameter(torch.zeros(2), False), nn.Parameter(torch.ones(2), False)

    def normalise(x):
        outs = torch.empty(0), torch.empty(0), torch.empty(0)
        torch.native_batch_norm(x, None, None, mean, variance, True, 0.1, 1e-5, out=outs)

    opcost.count(normalise, R(3, 2))
    assert (mean.tolist(), variance.tolist()) == ([0, 0], [1, 1])


def test_ctrl_c_does_not_cut_a_restore_short(ctrl_c):
    class Impatient(list):
        def clear(self):
            signal.raise_signal(signal.SIGINT)
            super().clear()

    model, x = Restless(), R(3, 4)
    model.seen = Impatient()
    before, snapshot = state_of(model, x), Snapshot(Call.of(model, (x, False)))
    with pytest.raises(KeyboardInterrupt), snapshot.watching():
        model(x, False)
    assert state_of(model, x) == before


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("verb", ["count", "profile"])
def test_an_lbfgs_step_leaves_the_weights_and_their_versions(machine, verb):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)), R(8, 4)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

    def closure():
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        return loss

    before, pending = copy.deepcopy(model.state_dict()), model[2].weight.square().sum()
    with torch.enable_grad():
        (opcost.count if verb == "count" else machine.profile)(lambda: optimizer.step(closure))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state
    pending.backward()


def test_a_graph_of_the_callers_survives_writes_through_several_aliases():
    weight = nn.Parameter(R(4))
    pending = weight.square().sum()
    count(lambda: [weight.detach().mul_(2) for _ in range(3)])
    pending.backward()
    assert torch.equal(weight.grad, 2 * weight.detach())


@pytest.mark.filterwarnings("error")
def test_a_view_of_a_weight_that_has_changed_since_no_grad_made_it():
    model = nn.Linear(4, 4)
    with torch.no_grad():
        model.flat = model.weight.view(-1)
        model.weight.mul_(2)
        model.register_forward_hook(lambda module, args, out: out * module.flat.norm())
        assert opcost.count(model, R(3, 4)).macs == 48


@pytest.mark.parametrize("bind", [lambda f: f, functools.partial], ids=["function", "partial"])
def test_optimizers_that_step_in_gradient_hooks(bind):
    model = nn.Linear(4, 4)
    optimizers = {parameter: torch.optim.Adam([parameter]) for parameter in model.parameters()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(bind(lambda p: optimizers[p].step()))
    before = copy.deepcopy(model.state_dict())
    opcost.count(model, R(3, 4), backward=True)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not any(optimizer.state for optimizer in optimizers.values())
