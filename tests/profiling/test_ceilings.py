"""The ceilings of made-up devices, on fake tensors and a fake clock."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import opcost
from opcost import backends, hardware
from opcost.backends.cuda.launch import CudaLaunch
from opcost.compiler.graph import walk
from opcost.compiler.program import parse
from opcost.measure.timers import HostTimer
from opcost.profiling import ceilings
from opcost.reports.ceilings import Ceilings, MemoryLevel
from opcost.torch_private import dispatch
from opcost.training import local_hardware
from tests.profiling.precision import precision

CPU, GPU, MIB = torch.device("cpu"), torch.device("cuda", 0), 1 << 20
TERA = 1e12


class Device(dispatch.Mode):
    """Like an H100. A call moves the clock on by a launch, and by its work over the rate that limits it."""

    def __init__(self):
        super().__init__()
        self.now, self.launch, self.slowdown = 0.0, 3e-6, 1
        self.cache, self.cache_rate, self.memory_rate = 50 * MIB, 6 * TERA, 3 * TERA
        self.vector, self.mm, self.conv = 60 * TERA, 50 * TERA, 40 * TERA

    def dispatch(self, op, args, kwargs):
        name = dispatch.schema_of(op).name
        if not name.startswith("prim."):
            self.now += self.slowdown * (self.launch + self.seconds(name, *args))
        return op(*args, **kwargs)

    def seconds(self, name, x=None, y=None, *rest):
        settings = torch.backends
        if name == "aten.mm":
            is_narrow = x.is_cuda and settings.cuda.matmul.fp32_precision == "tf32"
            return 2 * x.numel() * y.size(1) / (self.mm * (7 if is_narrow else 1) * 4 / x.element_size())
        if name == "aten.convolution":
            library = settings.cudnn if x.is_cuda else settings.mkldnn
            is_narrow = library.conv.fp32_precision in ("tf32", "bf16")
            return 2 * y.numel() * (x.size(2) - 2) ** 2 / (self.conv * (8 if is_narrow else 1))
        if name == "opcost.fused":  # An instruction does two FLOPs only if it is a fused multiply-add.
            instructions = sum(node.op in ("add", "mul", "fma") for node in walk(parse(rest[1]).results))
            return max(2 * instructions * y[0] / self.vector, 2 * x[0].nbytes / self.memory_rate)
        if name in ("aten.sum", "aten.neg_"):
            rate = self.cache_rate if x.untyped_storage().nbytes() <= self.cache else self.memory_rate
            return (4 if name == "aten.sum" else 8) * x.numel() / rate
        return 0.0

    @contextmanager
    def running(self):
        with FakeTensorMode(), self.pushed():
            yield

    def measure(self, where, dtype=torch.float32, **options):
        with self.running():
            return ceilings.measure_ceilings(where, dtype, **options)


@pytest.fixture
def device(monkeypatch):
    device = Device()
    monkeypatch.setattr(ceilings, "timer_for", lambda _: HostTimer(lambda: device.now))
    monkeypatch.setattr(ceilings, "_PROBE_SECONDS", 0.0)
    monkeypatch.setattr(ceilings, "_known", {})
    monkeypatch.setattr(
        ceilings, "_values", lambda shape, dtype, on: torch.empty(shape, dtype=dtype, device=on)
    )
    monkeypatch.setattr(hardware, "caches", lambda _, threads: {"L2": device.cache})
    monkeypatch.setattr(hardware, "device_name", str)
    monkeypatch.setitem(backends.BACKENDS, "cuda", lambda _: CudaLaunch)
    caches = ceilings._levels, ceilings._measure_matrix_rates
    for cache in caches:
        cache.cache_clear()
    yield device
    for cache in caches:
        cache.cache_clear()


def near(*teras):
    return pytest.approx([TERA * tera for tera in teras], rel=0.02)


def matrix_rates(found):
    return [found.matrix_flops, found.convolution_flops]


def test_products_and_convolutions_follow_their_own_precision_settings(device):
    assert matrix_rates(device.measure(GPU)) == near(50, 320)
    with precision(torch.backends.cudnn.conv, "ieee"):
        assert matrix_rates(device.measure(GPU)) == near(50, 50)
        with precision(torch.backends.cuda.matmul, "tf32"):
            assert matrix_rates(device.measure(GPU)) == near(350, 40)
            with device.running():
                alone = [ceilings.matrix_ceiling(GPU, torch.float32, convolutions=c) for c in (False, True)]
    assert alone == near(350, 40)


def test_a_cpus_libraries_share_a_ceiling_unless_one_computes_in_fewer_bits(device):
    device.mm, device.memory_rate, device.launch = 20 * TERA, 100 * TERA, 1e-7
    found = device.measure(CPU)
    assert [*matrix_rates(found), found.product_flops] == near(40, 40, 20)
    with precision(torch.backends.mkldnn.conv, "bf16"):
        found = device.measure(CPU)
    assert [*matrix_rates(found), found.vector_flops] == near(20, 320, 60)


@pytest.mark.parametrize("memory_rate", [3 * TERA, 0.6 * TERA])
def test_the_vector_probe_reaches_the_rate_of_fused_multiply_adds(device, memory_rate):
    device.memory_rate = memory_rate
    assert [device.measure(GPU).vector_flops] == near(60)


def test_the_bandwidth_probes_outlast_a_launch(device):
    found = device.measure(GPU)
    assert [(level.name, level.capacity) for level in found.levels] == [("L2", 50 * MIB), ("memory", None)]
    assert [level.bytes_per_second for level in found.levels] == near(6, 3)
    assert found.call_seconds == pytest.approx(3e-6)


def test_ceilings_are_kept_for_each_dtype_and_thread_count(device, monkeypatch):
    device.conv = TERA
    wide, narrow = (device.measure(CPU, dtype) for dtype in (torch.float32, torch.bfloat16))
    assert narrow.dtype == "bfloat16" and [wide.matrix_flops, narrow.matrix_flops] == near(50, 100)
    device.mm *= 2
    assert device.measure(CPU) == wide
    monkeypatch.setattr(torch, "get_num_threads", lambda: wide.threads + 1)
    more = device.measure(CPU)
    assert more.threads == wide.threads + 1 and [more.matrix_flops] == near(100)


@pytest.mark.parametrize("slowdowns", [(1, 2), (2, 1)])
def test_measuring_again_keeps_the_better_rates(device, slowdowns):
    for device.slowdown in slowdowns:
        found = device.measure(GPU, again=True)
    rates = [*matrix_rates(found), found.vector_flops, *(level.bytes_per_second for level in found.levels)]
    assert rates == near(50, 320, 60, 6, 3)


def test_the_probes_run_on_real_tensors_and_leave_the_random_state(monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr(ceilings, "timer_for", lambda _: HostTimer(ticks.__next__))
    monkeypatch.setattr(ceilings, "_known", {})
    for name in ("_levels", "_measure_matrix_rates"):
        monkeypatch.setattr(ceilings, name, getattr(ceilings, name).__wrapped__)
    state = torch.get_rng_state()
    assert ceilings.measure_ceilings(CPU, torch.float32).product_flops == 2 * 128**3
    assert torch.equal(state, torch.get_rng_state())


def test_a_convolutions_floor_has_its_own_ceiling(machine):
    levels = (MemoryLevel("memory", None, 1e18),)
    machine.ceilings = Ceilings("", "", 1, 1e12, 1e18, levels, 1e-9, convolution_flops=8e12)
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Linear(6, 6))
    report = machine.profile(model, torch.ones(1, 4, 8, 8))
    rates = {e.module: 2 * e.cost.macs / e.floor_seconds for e in report.entries if e.cost.macs}
    assert rates == pytest.approx({"0": 8e12, "1": 1e12})
    assert "convolution 8000" in " ".join(str(report).split())


def test_this_gpu_bounds_convolutions_at_their_own_rate(device, monkeypatch):
    gpu = SimpleNamespace(is_available=lambda: True, current_device=lambda: 0)
    monkeypatch.setattr(local_hardware, "torch", SimpleNamespace(**vars(torch) | {"cuda": gpu}))
    monkeypatch.setattr(local_hardware, "memory_bytes", lambda _: 80e9)
    device.measure(GPU)
    model = nn.Sequential(nn.Conv2d(512, 512, 3), nn.Flatten(2), nn.Linear(4096, 4096)).to("meta")
    report = opcost.count(model, torch.ones(8, 512, 66, 66, device="meta"))
    rates = [2 * e.cost.macs / e.seconds for e in report.on("here").entries if e.cost.macs]
    assert rates == near(320, 50)
