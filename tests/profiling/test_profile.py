import copy
import itertools
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import opcost
from opcost.loaders.demo import Norm
from opcost.reports.ceilings import MemoryLevel

approx = pytest.approx


def test_times_floors_and_overhead(machine):
    class Slow(nn.Sequential):
        def forward(self, x):
            machine.now += 300e-6  # Python's own work.
            return super().forward(x)

    model, x = Slow(nn.Linear(128, 128, bias=False), nn.ReLU()), torch.randn(256, 128)
    report = machine.profile(model, x)
    assert (report.seconds, report.operator_seconds, report.overhead_seconds) == approx(
        (500e-6, 200e-6, 300e-6)
    )
    product, relu = report.by_module()["0"], report.by_module()["1"]
    assert (product.floor_seconds, product.bound) == (approx(2 * 256 * 128 * 128 / 100e9), "compute")
    assert (relu.floor_seconds, relu.bound) == (approx(2 * 4 * 256 * 128 / 20e9), "memory")
    assert relu.lost_seconds == approx(100e-6 - relu.floor_seconds)
    assert machine.measured_again == 0


def test_small_work_has_the_caches_floor_and_is_bound_by_overhead(machine):
    machine.seconds["aten.relu"] = 3e-6
    report = machine.profile(torch.relu, torch.randn(100))
    assert (report.floor_seconds, report.bound) == (approx(800 / 200e9), "overhead")
    assert "overhead of calling" in report.findings[0].advice and report.findings[0].speedup is None


def test_a_slow_kernel_with_a_low_floor_is_not_put_down_to_overhead(machine):
    report = machine.profile(torch.rand_like, torch.empty(4096))  # 100 us, or 50 trivial calls.
    assert report.bound == report.findings[0].bound == "memory"


@pytest.mark.parametrize(("layers", "rate"), [(1, 200e9), (9, 20e9)])
def test_weights_beyond_the_caches_come_from_memory(machine, layers, rate):
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(layers)))
    floor = machine.profile(model, torch.randn(1, 64)).by_module()["0"].floor_seconds
    assert floor == approx(4 * 64 * 64 / rate, rel=0.04)


def test_the_ceilings_are_measured_again_when_an_operator_beats_them(machine):
    machine.ceilings = replace(machine.ceilings, levels=(MemoryLevel("memory", None, 1e3),))
    machine.profile(torch.relu, torch.randn(100))
    assert machine.measured_again == 1


def test_the_spread_is_over_repeats_after_warming_up(machine):
    warm_up, timed = (
        [9.0] * 4,
        [time for time in (1.0, 2.0, 3.0, 4.0, 50.0) for _ in ("observed", "not")],
    )
    times = itertools.chain(warm_up, timed)
    machine.seconds["aten.cumsum"] = lambda *_: next(times)
    report = machine.profile(lambda x: x.cumsum(0), torch.ones(4), repeats=5, remedies=False)
    row = report.by_op()["aten.cumsum"]
    assert (row.seconds, row.spread_seconds) == (report.seconds, report.measurement.spread_seconds) == (3, 1)


def test_a_cost_that_falls_on_another_call_in_every_run_is_kept(machine):
    runs = itertools.count()

    def three_calls(x):
        unlucky = next(runs) // 2 % 3
        for index in range(3):
            machine.seconds["aten.cumsum"] = 4.0 if index == unlucky else 1.0
            x.cumsum(0)

    report = machine.profile(three_calls, torch.ones(4), repeats=6)
    assert report.operator_seconds == report.seconds == 6


@pytest.mark.parametrize(("seconds", "repeats"), [(1e-3, 25), (0.25, 11), (1, 5), (30, 3)])
def test_a_slower_model_gets_fewer_repeats(machine, seconds, repeats):
    machine.seconds["aten.cumsum"] = seconds
    assert machine.profile(lambda x: x.cumsum(0), torch.ones(4), repeats=None).measurement.repeats == repeats


@pytest.mark.parametrize(("seconds", "repeats"), [(1, 25), (4, 7)])
def test_noisy_runs_are_repeated_for_up_to_a_minute(machine, seconds, repeats):
    times = itertools.chain([1.0], itertools.cycle([0.7, 0.7, 1.1, 1.1, 1.5, 1.5]))
    machine.seconds["aten.cumsum"] = lambda *_: seconds * next(times)
    assert machine.profile(lambda x: x.cumsum(0), torch.ones(4), repeats=None).measurement.repeats == repeats


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_profile_has_the_counts_of_a_count(machine, mode):
    model, x = nn.Sequential(nn.Conv1d(2, 4, 3), nn.SiLU(), nn.Linear(6, 6), Norm(6)), torch.randn(3, 2, 8)
    with mode():
        counted, report = opcost.count(model, x), machine.profile(model, x)
    for name, row in counted.by_module().items():
        assert report.by_module()[name].cost == row.cost
    assert (report.params, report.peak_bytes) == (counted.params, counted.peak_bytes)
    rows = report.by_op()
    assert (rows["aten.silu"].seconds, rows["aten.var_mean"].seconds) == approx((100e-6, 2000e-6))
    assert (rows["aten.silu"].speedup, rows["aten.convolution"].speedup) == (approx(100 / 50), None)


def test_backward_is_timed_and_goes_to_its_module(machine):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    rows = machine.profile(model, torch.randn(3, 4), backward=True).by_module()
    assert (rows["0"].backward.seconds, rows["1"].backward.seconds) == approx((100e-6, 200e-6))


def test_observing_leaves_the_fast_path_on(ticking):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    with torch.no_grad():
        report = opcost.profile(layer, torch.randn(1, 4, 8), repeats=1)
    assert (list(report.by_op()), report.macs) == (["aten._transformer_encoder_layer_fwd"], 2304)


def test_attention_shows_as_it_really_ran(ticking):
    q = torch.randn(1, 2, 8, 4)
    report = opcost.profile(
        nn.functional.scaled_dot_product_attention, (q, q, q), {"dropout_p": 0.5}, repeats=1
    )
    assert report.by_op()["aten.bmm"].macs == report.macs == 1024


@pytest.mark.parametrize("fails_at", [None, 4, 5])
def test_it_leaves_no_trace_and_each_run_starts_alike(ticking, fails_at):
    seen = []

    class Messy(nn.Sequential):
        def forward(self, x, cache):
            seen.append((x.sum().item(), len(cache), torch.rand(1).item(), self[0].weight.grad))
            if len(seen) == fails_at:
                raise KeyError
            cache.append(x.mul_(2))
            return super().forward(x)

    model, x, cache = Messy(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.GELU()), torch.ones(3, 4), []
    model[0].bias.grad = torch.full((4,), 7.0)
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    if fails_at:
        with pytest.raises(KeyError):
            opcost.profile(model, (x, cache), backward=True)
    else:
        opcost.profile(model, (x, cache), backward=True, repeats=2)
    assert len(set(seen)) == 1 and len(seen) >= 4
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (x.sum(), cache, model[0].weight.grad, model[0].bias.grad.tolist()) == (12, [], None, [7] * 4)
    assert torch.equal(random, torch.get_rng_state())


def test_a_lazy_model_is_profiled_and_stays_lazy(machine):
    model, x = nn.Sequential(nn.ReLU(inplace=True), nn.LazyLinear(8)), -torch.ones(3, 4)
    random = torch.get_rng_state()
    assert machine.profile(model, x).macs == 3 * 4 * 8
    assert model[1].has_uninitialized_params() and x.sum() == -12
    assert torch.equal(random, torch.get_rng_state())


def test_control_flow_shows_the_branch_that_ran(ticking):
    def branching(x):
        return torch.cond(x.sum() > 0, lambda x: x @ x, lambda x: x.cos(), (x,))

    report = opcost.profile(branching, torch.ones(4, 4), repeats=1)
    assert (report.macs, report.uncounted) == (64, {})


def test_reentrant_checkpointing_runs_alike_each_time(ticking):
    layer, x = nn.Linear(4, 4), torch.ones(3, 4, requires_grad=True)
    report = opcost.profile(lambda x: checkpoint(layer, x, use_reentrant=True), x, backward=True, repeats=1)
    assert report.recompute.macs == 48 and not any("run to run" in note for note in report.setup.notes)
    assert all(entry.seconds == approx(1e-3 * entry.calls) for entry in report.entries)


def test_a_model_that_varies_or_is_compiled_gets_a_note(ticking):
    turns = itertools.count()
    varying = opcost.profile(lambda x: x.sin() if next(turns) < 3 else x.cos(), torch.ones(2), repeats=1)
    assert "from run to run" in varying.setup.notes[0]
    compiled = opcost.profile(torch.compile(nn.Linear(4, 4), backend="eager"), torch.ones(1, 4), repeats=1)
    assert compiled.macs == 16 and "timed uncompiled" in compiled.setup.notes[0]


def test_an_operator_with_no_rule_has_a_time_and_no_floor(machine):
    op = torch.library.custom_op(
        "profiletest::odd", lambda x: x + 1, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    with pytest.warns(UserWarning, match="profiletest.odd"):
        report = machine.profile(lambda x: op(x), torch.ones(2))
    assert (report.uncounted, report.findings, report.floor_seconds) == ({"profiletest.odd": 1}, [], None)
    assert report.operator_seconds == approx(100e-6)
    priced = machine.profile(
        lambda x: op(x), torch.ones(2), rules={op: lambda x, *, out: opcost.Cost(ops=10**6)}
    )
    assert priced.floor_seconds == approx(10**6 / 50e9)


@pytest.mark.parametrize(
    ("model", "args"),
    [
        (lambda: None, ()),
        (torch.var_mean, torch.ones(0, 5)),
        (torch.sigmoid, torch.tensor(1.0)),
        (torch.mm, (torch.eye(8).to_sparse(), torch.ones(8, 4))),
        (lambda z: (z @ z.conj()).tanh(), torch.ones(4, 4, dtype=torch.complex64)),
        (lambda i: i @ i + 1, torch.ones(4, 4, dtype=torch.int64)),
        (nn.LSTM(4, 8), torch.ones(3, 1, 4)),
    ],
)
@pytest.mark.filterwarnings("ignore:var_mean")
def test_unusual_work_is_profiled_and_saved(ticking, model, args, tmp_path):
    report = opcost.profile(model, args, repeats=1)
    assert report.macs == opcost.count(model, args).macs
    for suffix in ("html", "md", "csv", "json"):
        report.save(tmp_path / f"r.{suffix}")
    assert str(opcost.load(tmp_path / "r.json")) == str(report)


@pytest.mark.parametrize(
    ("device", "repeats", "message"), [("meta", 1, "use opcost.count"), ("cpu", 0, "repeats must be")]
)
def test_what_cannot_be_timed_is_refused(device, repeats, message):
    with pytest.raises(opcost.OpcostError, match=message):
        opcost.profile(torch.relu, torch.ones(1, device=device), repeats=repeats)


def test_the_warning_of_an_uncounted_operator_names_the_callers_line(ticking):
    @torch.library.custom_op("opcost_tests::unpriced", mutates_args=())
    def unpriced(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    with pytest.warns(UserWarning, match="no cost rule") as caught:
        opcost.profile(unpriced, torch.ones(2), repeats=1, remedies=False)
    assert [warning.filename for warning in caught] == [__file__]
