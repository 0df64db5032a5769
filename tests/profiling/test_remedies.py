"""Remedies are offered only where they were run, agreed and won. Times are the fake machine's."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import opcost
from opcost.loaders.demo import Norm
from opcost.profiling import model_remedies
from opcost.reports.swaps import Swap, Swaps

approx = pytest.approx
ATTENTION = "aten._scaled_dot_product_flash_attention_for_cpu"


def text_of(report):
    return " ".join(str(report).split())


class CountingNorm(Norm):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


def test_accelerate_is_advised_for_what_it_really_swaps(machine, graphs):
    model, x = nn.Sequential(CountingNorm(16), nn.Softmax(0)).eval(), torch.randn(8, 16)
    with torch.no_grad():
        report = machine.profile(model, x)
    assert "forward" not in vars(model) and "calls" not in vars(model[0])
    (remedy,) = report.remedies
    assert remedy.change == "Call opcost.accelerate(model, args)"
    assert (remedy.speedup, remedy.saved_seconds) == approx((1.25, 0.2 * report.seconds))
    promised = {finding.module for finding in report.findings if "opcost.accelerate" in finding.advice}
    assert "0" in promised
    assert promised <= {name for swap in opcost.accelerate(model, x).swaps for name in swap.modules}


@pytest.mark.parametrize(
    ("time", "reason"),
    [(1.25, "the graph isn't faster: it runs at 0.80 times the speed"), (0.99, "no faster beyond the noise")],
)
def test_accelerate_is_not_advised_where_it_gains_nothing(machine, graphs, time, reason):
    graphs.with_graph = lambda: time
    report = machine.profile(Norm(16), torch.randn(8, 16))
    assert report.remedies == [] and report.measurement.dismissed == (f"accelerate ({reason})",)
    assert "accelerate" not in report.findings[0].advice and "@opcost.fuse" in report.findings[0].advice


def test_accelerate_is_not_advised_for_a_part_that_it_cannot_capture(machine, graphs):
    class Opaque(Norm):
        @torch.compiler.disable
        def forward(self, x):
            return torch.var_mean(x.exp(), -1, keepdim=True)[0].expand_as(x).cumsum(0)

    findings = machine.profile(nn.Sequential(Opaque(16), Norm(16)), torch.randn(8, 16)).findings
    assert {f.module for f in findings if "opcost.accelerate" in f.advice} == {"1"}
    assert "0" in {finding.module for finding in findings}


@pytest.mark.parametrize("frozen", [0.5, 0.8])
def test_freeze_is_advised_with_its_price_where_it_gains_more(machine, graphs, monkeypatch, frozen):
    acceleration_of = model_remedies.acceleration_of

    def accelerate(call, freeze, quantize=None):
        graphs.with_graph = lambda: frozen if freeze else 0.8
        return acceleration_of(call, freeze, quantize)

    monkeypatch.setattr(model_remedies, "acceleration_of", accelerate)
    report = machine.profile(nn.Sequential(nn.Linear(64, 64), nn.GELU()), torch.randn(32, 64))
    if frozen == 0.8:
        assert "accelerate with freeze (no faster than without)" in report.measurement.dismissed
        return
    assert [remedy.speedup for remedy in report.remedies] == approx([2, 1.25])
    assert "freeze=True" in report.remedies[0].change and "must then stay" in report.remedies[0].caveat
    assert "torch.no_grad()" in report.remedies[1].caveat


def test_int8_is_advised_only_as_a_change_of_the_numbers(machine, graphs, monkeypatch):
    acceleration_of = model_remedies.acceleration_of

    def accelerate(call, freeze, quantize=None):
        graphs.with_graph = lambda: 0.25 if quantize else 0.8
        return acceleration_of(call, freeze, quantize)

    monkeypatch.setattr(model_remedies, "acceleration_of", accelerate)
    report = machine.profile(nn.Sequential(nn.Linear(64, 64), nn.GELU()), torch.randn(32, 64))
    rounded, plain = report.remedies
    assert 'quantize="int8"' in rounded.change and "the outputs differ by 0." in rounded.caveat
    assert (rounded.changes_numbers, plain.changes_numbers) == (True, False)
    assert not any("quantize" in finding.advice for finding in report.findings)


def test_a_kernel_that_beats_torchs_floor_is_credited_in_full(machine, monkeypatch):
    swap = Swap(("",), "Linear", 1, 100e-6, 10e-6, False, ("addmm",))
    result = Swaps((swap,), (), 100e-6, 10e-6, False)
    monkeypatch.setattr("opcost.profiling.model_remedies.acceleration_of", lambda call, *options: result)
    (finding,) = machine.profile(nn.Linear(128, 128), torch.randn(256, 128)).findings  # Its floor is 84 us.
    assert (finding.speedup, finding.saved_seconds) == approx((10, 90e-6))


def test_each_chain_in_a_block_has_the_gain_of_its_own_kernel(machine, monkeypatch):
    class Two(nn.Module):
        def forward(self, x):
            y = (x * 2).exp() @ x.T
            return (y * 3).tanh()

    swaps = [
        Swap(("",), "Two", 1, 200e-6, t, False, ("mul", op)) for op, t in (("exp", 1e-4), ("tanh", 5e-5))
    ]
    result = Swaps(tuple(swaps), (), 500e-6, 250e-6, False)
    monkeypatch.setattr("opcost.profiling.model_remedies.acceleration_of", lambda call, *options: result)
    gains = {
        finding.ops[-1]: finding.speedup for finding in machine.profile(Two(), torch.randn(4, 8)).findings
    }
    assert gains == {"aten.exp": approx(2), "aten.tanh": approx(4), "aten.mm": None}


def test_an_accelerated_model_is_left_alone(machine, graphs):
    model, x = nn.Sequential(nn.Conv2d(4, 4, 1), nn.SiLU()).eval(), torch.randn(2, 4, 8, 8)
    result = opcost.accelerate(model, x)
    with torch.no_grad():
        measurement = machine.profile(model, x).measurement
        assert (measurement.remedies, measurement.dismissed) == ((), ())
        assert graphs.run(model, x)[1] == len(result.swaps) == 1


def test_the_findings_open_with_what_can_be_gained_in_all(machine, tmp_path):
    report = machine.profile(nn.Sequential(Norm(16), nn.Linear(16, 16), nn.GELU()), torch.randn(8, 16))
    assert report.measurement.saved_seconds == approx(2550e-6 + 450e-6)
    opening = "In all, the measured remedies save about 3.00 ms of 3.20 ms (94%)."
    assert f"Findings {opening}" in text_of(report)
    for suffix in ("md", "html"):
        report.save(tmp_path / f"r.{suffix}")
        assert opening in (tmp_path / f"r.{suffix}").read_text("utf-8")


def by_layout(contiguous, channels_last):
    return lambda x, *_: contiguous if x.is_contiguous() else channels_last


def test_channels_last_is_measured_on_the_whole_call_and_taken_back(machine):
    machine.seconds["aten.convolution"] = by_layout(4e-3, 1e-3)
    model, x = nn.Conv2d(3, 4, 3), torch.randn(2, 3, 8, 8)
    address = model.weight.data_ptr()
    report = machine.profile(model, x)
    (remedy,), (finding,) = report.remedies, report.findings
    assert remedy.change == "Move the model and the input .to(memory_format=torch.channels_last)"
    assert remedy.speedup == approx(4 / 1.1)  # Converting the input takes 0.1 ms.
    assert "channels_last" in finding.advice and finding.speedup == approx(4)
    assert model.weight.is_contiguous() and model.weight.data_ptr() == address and x.is_contiguous()


class Flattening(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).view(len(x), -1)


class ReadingMemory(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).as_strided((16,), (1,))


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()), "no faster beyond the noise"),
        (Flattening(3, 4, 3), "it raises RuntimeError"),
        (ReadingMemory(3, 4, 3), "its results don't agree: output differs in"),
    ],
)
def test_channels_last_is_not_advised_if_only_the_operator_gains(machine, model, reason):
    machine.seconds |= {"aten.convolution": by_layout(4e-3, 1e-3), "aten.relu": by_layout(1e-4, 5e-3)}
    report = machine.profile(model, torch.randn(2, 3, 8, 8))
    assert any(text.startswith(f"channels last ({reason}") for text in report.measurement.dismissed)
    assert "channels_last" not in str(report) and all(p.is_contiguous() for p in model.parameters())


@pytest.mark.parametrize(
    ("dtype", "backward", "change"),
    [
        (torch.float32, False, "Move the model and its inputs .to(torch.bfloat16)"),
        (torch.bfloat16, False, "Move the model and its inputs .to(torch.float32)"),
        (torch.float32, True, 'Run the call under torch.autocast("cpu", torch.bfloat16)'),
    ],
)
def test_another_dtype_is_marked_as_changing_the_numbers(machine, dtype, backward, change):
    machine.seconds["aten.addmm"] = lambda x, *_: 10e-3 if x.dtype == dtype else 1e-3
    model, x = nn.Linear(16, 16).to(dtype), torch.randn(8, 16, dtype=dtype)
    model.bias.grad = torch.ones_like(model.bias)
    before, gradient = copy.deepcopy(model.state_dict()), model.bias.grad
    report = machine.profile(model, x, backward=backward)
    (remedy,) = report.remedies
    assert (remedy.change, remedy.changes_numbers) == (change, True)
    assert change in report.findings[0].advice and "changes the numbers" in report.findings[0].advice
    assert report.measurement.saved_seconds == 0 and "only by changing the numbers" in text_of(report)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.bias.grad is gradient


def test_a_dtype_in_which_a_product_is_slow_is_not_run_on_the_whole_model(machine):
    seen = set()
    machine.seconds["aten.addmm"] = lambda x, *_: 1e-3 if x.dtype == torch.float32 else 0.1
    machine.seconds["aten.cumsum"] = lambda x, *_: seen.add(x.dtype) or 1e-4
    model = nn.Linear(16, 16)
    report = machine.profile(lambda x: model(x).cumsum(0), torch.randn(8, 16))
    assert seen == {torch.float32}
    assert "bfloat16 (the costliest product is no faster in it)" in report.measurement.dismissed


CAUSAL = torch.ones(6, 6, dtype=torch.bool).tril()
PADDED = (torch.arange(6) < torch.tensor([[6], [4]]))[:, None, None]
MASKS = {
    "causal": (CAUSAL, True),
    "causal, as a bias": (torch.zeros(2, 1, 6, 6).masked_fill(~CAUSAL, torch.finfo(torch.float32).min), True),
    "none": (None, False),
    "padding": (PADDED, False),
    "causal and padding": (CAUSAL & PADDED, False),
    "a window": (CAUSAL.triu(-2), False),
    "causal with a slope": ((torch.arange(6.0) / 8).expand(6, 6).masked_fill(~CAUSAL, -torch.inf), False),
    "the future alone": (CAUSAL.T, False),
}


@pytest.mark.parametrize("name", MASKS)
def test_is_causal_is_advised_only_where_the_mask_is_causal(machine, name):
    mask, is_advised = MASKS[name]
    machine.seconds[ATTENTION] = lambda q, k, v, dropout=0.0, is_causal=False: 2e-3 if is_causal else 4e-3
    q = torch.randn(2, 2, 6, 8)
    first = machine.profile(lambda q: F.scaled_dot_product_attention(q, q, q, mask), q).findings[0]
    assert (first.op, "is_causal" in first.advice) == (ATTENTION, is_advised)
    assert first.speedup == (approx(2) if is_advised else None)


def test_is_causal_is_not_advised_for_queries_after_a_cache(machine):
    machine.seconds[ATTENTION] = lambda q, k, v, dropout=0.0, is_causal=False: 2e-3 if is_causal else 4e-3
    inputs = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 6, 8), torch.randn(1, 2, 6, 8), CAUSAL[3:]
    assert "is_causal" not in str(machine.profile(F.scaled_dot_product_attention, inputs))


@pytest.mark.parametrize(
    ("model", "shape"), [(nn.Linear(384, 1536), (16, 384)), (nn.Conv2d(512, 512, 3), (1, 512, 4, 4))]
)
def test_a_loss_with_no_remedy_says_only_what_bounds_it(machine, model, shape):
    machine.seconds |= {"aten.addmm": 0.01, "aten.convolution": 0.01}
    report = machine.profile(model, torch.randn(shape))
    (finding,) = report.findings
    limit = {"compute": "arithmetic", "memory": "memory traffic"}[finding.bound]
    share = f"{100 * finding.floor_seconds / finding.seconds:.1f}%"
    assert finding.advice == f"Bound by {limit}, and runs at {share} of the rate that this machine allows."
    assert "No remedy that was tried saves time." in str(report)


def test_a_change_is_not_tried_on_a_model_too_slow_or_too_large_for_it(machine, monkeypatch):
    machine.seconds["aten.addmm"] = 7.0
    model, x = nn.Linear(16, 16), torch.randn(8, 16)
    assert (
        "accelerate (not tried, as it would take too long)" in machine.profile(model, x).measurement.dismissed
    )
    machine.seconds["aten.addmm"] = lambda x, *_: 1e-3 * x.element_size()
    monkeypatch.setattr("opcost.profiling.model_remedies.memory_bytes", lambda device: 4000)
    dismissed = machine.profile(model, x).measurement.dismissed
    assert "bfloat16 (not tried, as it might not fit in memory)" in dismissed


def test_remedies_can_be_turned_off(machine):
    report = machine.profile(Norm(16), torch.randn(8, 16), remedies=False)
    (finding,) = report.findings
    assert (finding.speedup, finding.replacement, report.measurement.saved_seconds) == (None, "", None)
    assert "In all" not in str(report)


class Noisy(nn.Conv2d):
    def forward(self, x):
        return self.noise(super().forward(x))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "noise",
    [
        torch.nn.functional.dropout,
        lambda y: y + torch.randn_like(y),
        lambda y: torch.native_dropout(y, 0.5, True)[0],
    ],
)
def test_channels_last_is_advised_for_a_model_that_draws_noise_like_its_images(machine, noise, mode):
    machine.seconds["aten.convolution"] = by_layout(9e-3, 1e-3)
    machine.seconds["aten.conv2d"] = machine.seconds["aten.convolution"]
    model = Noisy(3, 4, 3)
    model.noise = noise
    with mode():
        report = machine.profile(model, torch.randn(2, 3, 8, 8), backward=mode is torch.enable_grad)
    assert any("channels_last" in remedy.change for remedy in report.remedies)
