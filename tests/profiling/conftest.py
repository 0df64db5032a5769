"""A machine on a fake clock, so that no test depends on how fast the real one is."""

import itertools
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes

from opcost.measure.timers import HostTimer
from opcost.profiling import model_remedies, profiler
from opcost.reports.swaps import Swaps
from opcost.torch_private import dispatch
from tests.acceleration.conftest import fake_machine
from tests.reports.helpers import CEILINGS


class Machine(dispatch.Mode):
    """Each operator that runs moves the clock on: a view not at all, and most others by 100 us."""

    def __init__(self):
        super().__init__()
        self.now = 0.0
        self.seconds = {"aten.var_mean": 2000e-6, "aten.gelu": 500e-6, "opcost.fused": 50e-6}
        self.ceilings = CEILINGS
        self.measured_again = 0
        self.accelerates = False  # If not, `accelerate` swaps nothing, and takes no time to find that out.

    def dispatch(self, op, args, kwargs):
        schema = dispatch.schema_of(op)
        seconds = self.seconds.get(schema.name, 0.0 if schema.is_view else 100e-6)
        self.now += (
            0.0 if schema.name.startswith("profiler.") else seconds(*args) if callable(seconds) else seconds
        )
        return op(*args, **kwargs)

    def measure(self, device, dtype, again):
        self.measured_again += again
        return replace(self.ceilings, dtype=str(dtype).removeprefix("torch."))

    def profile(self, *args, **options):
        with self.pushed():
            return profiler.profile(*args, **{"repeats": 2} | options)


@pytest.fixture
def machine(monkeypatch):
    machine, acceleration_of = Machine(), model_remedies.acceleration_of

    def accelerate(call, *options):
        if not machine.accelerates:
            return Swaps((), (), None, None, False)
        with _disable_current_modes():  # A graph doesn't run under a mode.
            return acceleration_of(call, *options)

    monkeypatch.setattr(profiler, "timer_for", lambda device: HostTimer(lambda: machine.now))
    monkeypatch.setattr(profiler, "measure_ceilings", machine.measure)
    monkeypatch.setattr(model_remedies, "acceleration_of", accelerate)
    monkeypatch.setattr("opcost.profiling.benchmarks._SECONDS_EACH", 0.0)
    return machine


@pytest.fixture
def graphs(machine, monkeypatch):
    """Has the machine's profiles run `accelerate`, on a clock by which a graph takes 0.8 of the time."""
    torch.compiler.reset()
    machine.accelerates = True
    return fake_machine(monkeypatch)


@pytest.fixture
def ticking(machine, monkeypatch):
    """For profiles with no mode of the test's around them. Each reading of the clock moves it on by 1 ms."""
    ticks = itertools.count()
    monkeypatch.setattr(profiler, "timer_for", lambda device: HostTimer(lambda: next(ticks) * 1e-3))
