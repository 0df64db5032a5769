import copy
import json
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import opcost
from examples import training_loop
from opcost.training import meter as meter_module
from opcost.training.shapes import shapes_in
from tests.profiling.precision import precision

ROW_FLOPS = 2 * (2 * 32 + 3 * 16)  # One row through network(), forward and backward.


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(), nn.Linear(8, 2), nn.Tanh())


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(meter_module, "perf_counter", lambda: clock.now)
    return clock


def step(meter, model, rows, **options):
    """One step. Returns whether it was counted."""
    x = torch.ones(rows, 4)
    with meter.step(x, **options):
        model(x).sum().backward()
        return torch._C._len_torch_dispatch_stack() > 0


def test_the_figures_with_recomputation(clock):
    model, x = network(), torch.ones(5, 4)
    meter = opcost.Meter(model, peak_flops=10_000)
    for seconds in (60.0, 1.0, 3.0):
        with meter.step(x):
            checkpoint(model, x, use_reentrant=False).sum().backward()
            clock.now += seconds
    model_flops, hardware_flops = 5 * ROW_FLOPS, 5 * (ROW_FLOPS + 2 * 48)
    metrics = meter.metrics()
    assert metrics == {
        "step_seconds": 2.0,
        "model_flops": model_flops,
        "hardware_flops": hardware_flops,
        "flops_per_second": model_flops / 2,
        "peak_flops": 10_000,
        "mfu": model_flops / 20_000,
        "hfu": hardware_flops / 20_000,
        "counted_share": 1 / 3,
    }
    assert {type(value) for value in metrics.values()} == {float}
    assert json.loads(json.dumps(metrics, allow_nan=False)) == meter.metrics()
    assert meter.report.recompute.macs == 5 * 48


def test_each_kind_of_step_is_counted_once():
    model = network()
    meter = opcost.Meter(model, peak_flops=1e9)
    for rows, is_new in [(1, True), (2, True), (1, False), (3, True), (2, False)]:
        assert step(meter, model, rows) == is_new
        assert (meter.metrics()["model_flops"], meter.metrics()["counted_share"]) == (
            rows * ROW_FLOPS,
            is_new,
        )
    assert [step(meter, model, 1, key="other") for _ in range(2)] == [True, False]
    assert step(meter, model.eval(), 1)
    meter.metrics()
    model[0].requires_grad_(False)
    assert step(meter, model, 1)
    assert meter.metrics()["model_flops"] == 2 * (32 + 2 * 16)


def test_micro_batches_are_parts_of_a_step(clock):
    model = network()
    meter = opcost.Meter(model, peak_flops=1e9)
    step(meter, model, 1)
    meter.metrics()
    for sizes, is_new in [((1, 2, 2), True), ((2, 1), False), ((3,), True), ((3, 3, 1), False)]:
        with meter.step():
            for rows in sizes:
                step(meter, model, rows)
            torch.ones(3, 3) @ torch.ones(3, 3)
            clock.now += 2
        metrics = meter.metrics()
        assert (metrics["model_flops"], metrics["step_seconds"]) == (sum(sizes) * ROW_FLOPS + 54, 2)
        assert metrics["counted_share"] == is_new


def test_an_optimizers_products_are_the_hardwares_work_alone():
    model = nn.Linear(4, 8, bias=False)
    meter, optimizer = opcost.Meter(model, peak_flops=1e9), torch.optim.Muon(model.parameters())
    with meter.step():
        model(torch.ones(3, 4)).sum().backward()
        optimizer.step()
    metrics = meter.metrics()
    assert metrics["model_flops"] == 2 * 2 * 3 * 32
    assert metrics["hardware_flops"] - metrics["model_flops"] == 2 * 5 * (2 * 4 * 4 * 8 + 4**3)


def test_training_gives_the_same_bits_and_a_failed_step_is_left_out(clock):
    models = network(), network()
    meter = opcost.Meter(models[0], peak_flops=1e9)
    with pytest.raises(MemoryError), meter.step(torch.ones(2, 4)):
        raise MemoryError
    with pytest.raises(opcost.OpcostError, match="no finished step"):
        meter.metrics()
    torch.manual_seed(1)
    assert [step(meter, models[0], rows) for rows in (2, 2, 3)] == [True, False, True]
    torch.manual_seed(1)
    for rows in (2, 2, 3):
        models[1](torch.ones(rows, 4)).sum().backward()
    assert torch.equal(models[0][0].weight.grad, models[1][0].weight.grad)
    assert meter.metrics()["model_flops"] == 2 * ROW_FLOPS


@pytest.mark.parametrize("autocast", [False, True])
def test_the_peak_is_measured_in_the_products_dtype_and_outside_the_step(clock, monkeypatch, autocast):
    def ceiling(device, dtype, convolutions):
        clock.now += 100
        return {torch.float32: 1e9, torch.bfloat16: 4e9}[dtype]

    monkeypatch.setattr(meter_module, "matrix_ceiling", ceiling)
    meter = opcost.Meter()
    with torch.autocast("cpu", enabled=autocast):
        step(meter, network(), 1)
    assert (meter.metrics()["peak_flops"], meter.metrics()["step_seconds"]) == (4e9 if autocast else 1e9, 0)


@pytest.mark.parametrize(
    ("layer", "products", "convolutions", "measured", "on_h100"),
    [
        (lambda: nn.Linear(8, 8), "ieee", "tf32", 1e9, 67e12),
        (lambda: nn.Linear(8, 8), "tf32", "ieee", 1e9, 494.5e12),
        (lambda: nn.Conv1d(8, 8, 3), "ieee", "tf32", 7e9, 494.5e12),
        (lambda: nn.Conv1d(8, 8, 3), "tf32", "ieee", 7e9, 67e12),
    ],
)
def test_on_a_gpu_the_peak_is_that_of_the_steps_main_operators(
    monkeypatch, layer, products, convolutions, measured, on_h100
):
    monkeypatch.setattr(meter_module.ProductObserver, "main", (torch.device("cuda"), torch.float32))
    monkeypatch.setattr(meter_module, "_queue_of", lambda _: None)
    monkeypatch.setattr(meter_module, "matrix_ceiling", lambda *_, convolutions: 7e9 if convolutions else 1e9)
    for peak_flops, expected in ((None, measured), ("h100", on_h100)):
        meter = opcost.Meter(model := layer(), peak_flops=peak_flops)
        with (
            precision(torch.backends.cuda.matmul, products),
            precision(torch.backends.cudnn.conv, convolutions),
            meter.step(x := torch.ones(2, 8, 8)),
        ):
            model(x)
        assert meter.metrics()["peak_flops"] == pytest.approx(expected, rel=0.01)


def test_a_compiled_model_is_counted_once_and_then_compiles():
    graphs = []
    model = torch.compile(network(), backend=lambda graph, _: graphs.append(graph) or graph)
    meter = opcost.Meter(model, peak_flops=1e9)
    assert [(step(meter, model, 2), len(graphs)) for _ in range(3)] == [(True, 0), (False, 1), (False, 1)]
    assert meter.metrics()["model_flops"] == 2 * ROW_FLOPS


def test_a_device_is_waited_for_only_when_the_meter_is_read(monkeypatch):
    device = SimpleNamespace(queued=0.0, done=0.0)

    class Event:
        def __init__(self, where, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.at = device.queued

        def query(self):
            return self.at <= device.done

        def synchronize(self):
            device.done = max(device.done, self.at)

        def elapsed_time(self, end):
            assert end.query()
            return 1000 * (end.at - self.at)

    monkeypatch.setattr(torch, "Event", Event)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda _: None)
    monkeypatch.setattr(meter_module, "_queue_of", lambda _: torch.device("cuda"))
    meter = opcost.Meter(network(), peak_flops=np.float32(1e9))
    for seconds in (9.0, 1.0, 2.0):
        with meter.step():
            device.queued += seconds
    assert device.done == 0
    assert meter.metrics()["step_seconds"] == 1.5

    for seconds in range(201):  # A meter that is never read doesn't grow.
        with meter.step():
            device.done = device.queued = device.queued + seconds
    assert len(meter._unread) < 100
    assert meter.metrics()["step_seconds"] == 100


@dataclass(slots=True)
class Slotted:
    name: str
    values: object


@pytest.mark.parametrize(
    "pack",
    [
        lambda x, name: {"names": [name], "x": (x, len(name))},
        lambda x, name: Slotted(name, x),
        lambda x, name: SimpleNamespace(name=name, inner=SimpleNamespace(x=x)),
        lambda x, name: [np.asarray(x), name],
        lambda x, name: torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged),
    ],
)
def test_shapes_tell_batches_apart_and_values_do_not(pack):
    x = torch.ones(2, 3)
    assert len({shapes_in(pack(x, "a")), shapes_in(pack(x + 1, "bb"))}) == 1
    assert len({shapes_in(pack(other, "a")) for other in (x, x.T, x.double())}) == 3


def test_a_batch_may_refer_to_itself():
    batch = SimpleNamespace(x=torch.ones(2))
    batch.first = batch.last = batch
    assert shapes_in(batch) == shapes_in(copy.deepcopy(batch))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        *(
            (lambda p=p: opcost.Meter(peak_flops=p), "peak_flops")
            for p in (0, -1, "9e12", float("nan"), True)
        ),
        (lambda: opcost.Meter(torch.relu), "module"),
        (lambda: opcost.Meter(convention="fast"), "convention"),
        (lambda: opcost.Meter().step(key=[1]), "hashable"),
        (lambda: opcost.Meter().report, "hasn't seen a step"),
    ],
)
def test_misuse_is_named(call, words):
    with pytest.raises(opcost.OpcostError, match=words):
        call()


def test_the_example_runs(capsys, monkeypatch):
    monkeypatch.setattr(meter_module, "matrix_ceiling", lambda *_, convolutions: 1e9)
    training_loop.main(steps=5)
    assert "'counted_share': '0.4'" in capsys.readouterr().out


def test_masked_pairs_can_be_skipped():
    q = torch.randn(1, 2, 16, 8, requires_grad=True)
    for skip_masked, pairs in ((False, 16 * 16), (True, 16 * 17 // 2)):
        meter = opcost.Meter(peak_flops=1e12, skip_masked=skip_masked)
        for _ in range(2):
            with meter.step(q):
                torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True).sum().backward()
        metrics = meter.metrics()
        assert metrics["model_flops"] == metrics["hardware_flops"] == 3 * 2 * (2 * pairs * 16)


@pytest.mark.parametrize(("autocast", "peak"), [(False, 67e12), (True, 989e12)])
def test_a_devices_name_gives_the_peak_in_the_steps_dtype(autocast, peak):
    model, x = torch.nn.Linear(4, 4), torch.ones(2, 4)
    meter = opcost.Meter(model, peak_flops="h100")
    with meter.step(x), torch.autocast("cpu", enabled=autocast):
        model(x)
    assert meter.metrics()["peak_flops"] == peak


def test_the_report_has_the_steady_peak():
    model, x = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 32)), torch.ones(512, 32)
    optimizer, meter = torch.optim.AdamW(model.parameters()), opcost.Meter(model, peak_flops=1e12)
    for block in (meter.step(x), later := opcost.Counter(model)):
        with block:
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert meter.report.memory.optimizer >= 2 * meter.report.memory.weights
    assert meter.report.peak_bytes == pytest.approx(later.report.peak_bytes, abs=4 * 4)  # Adam's step counts.


def test_packed_lengths_need_a_key():
    model, x = torch.nn.GRU(4, 4), torch.ones(5, 2, 4)
    meter = opcost.Meter(model, peak_flops=1e12)

    def step(lengths, **key):
        with meter.step(x, **key):
            model(torch.nn.utils.rnn.pack_padded_sequence(x, lengths))
        return meter.metrics()["model_flops"]

    with pytest.warns(UserWarning, match=r"key=int\(lengths.sum\(\)\)"):
        step([5, 5])
    assert [step(lengths, key=sum(lengths)) for lengths in ([5, 5], [2, 1])] == [10 * 192, 3 * 192]
