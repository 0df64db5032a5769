import pytest
import torch

from opcost import hardware
from opcost.measure.timers import HostTimer
from opcost.profiling import ceilings
from tests.profiling.conftest import Machine

CPU = torch.device("cpu")


def test_rates_are_the_probes_work_over_their_time(monkeypatch):
    machine = Machine()
    speed = [1e9]
    machine.seconds = {
        "aten.mm": lambda a, b: 2 * a.size(0) * a.size(1) * b.size(1) / speed[0],
        "aten.convolution": 1.0,
        "opcost.fused": 1.0,
        "aten.sum": 1.0,
        # Rows overlap, so a row's length is what has to stay in cache.
        "aten.neg_": lambda x: 8 * x.numel() / (80e9 if 4 * x.size(0) * x.size(-1) <= 1 << 20 else 10e9),
    }
    monkeypatch.setattr(ceilings, "timer_for", lambda device: HostTimer(lambda: machine.now))
    monkeypatch.setattr(ceilings, "_PROBE_SECONDS", 0.0)
    monkeypatch.setattr(ceilings, "_known", {})
    monkeypatch.setattr(hardware, "caches", lambda device, threads: {"L1": 1 << 20})
    state = torch.get_rng_state()
    try:
        with machine.pushed():
            first = ceilings.measure_ceilings(CPU, torch.float32, again=True)
            speed[0] = 0.5e9
            slower = ceilings.measure_ceilings(CPU, torch.float32, again=True)
    finally:
        ceilings._levels.cache_clear()
        ceilings._matrix_rates.cache_clear()
    assert (first.matrix_flops, slower.matrix_flops, first.call_seconds) == pytest.approx((1e9, 1e9, 100e-6))
    assert {level.name: level.bytes_per_second for level in first.levels} == pytest.approx(
        {"L1": 80e9, "memory": 10e9}
    )
    assert torch.equal(state, torch.get_rng_state())


def test_this_machines_ceilings_are_for_the_dtype_and_threads():
    found = ceilings.measure_ceilings(CPU, torch.bfloat16)
    rates = [level.bytes_per_second for level in found.levels]
    assert (found.dtype, found.threads) == ("bfloat16", torch.get_num_threads())
    assert len(rates) >= 3 and rates == sorted(rates, reverse=True)
    assert min(found.matrix_flops, found.vector_flops, *rates) > 0
