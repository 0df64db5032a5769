"""tools/gpu_check.py, rehearsed on the CPU."""

import itertools
import json
import math
import os
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import opcost
from opcost import backends
from opcost.benchmark.cases import CASES
from opcost.benchmark.timing import KernelBenchmark
from opcost.measure.timers import HostTimer, Timing
from tests.acceleration.conftest import fake_machine
from tools import gpu_check
from tools.gpu import bounds, compiled, kernels, layers, memory, models, runtime, speed, workers
from tools.gpu.workers import Check, Skipped, run_checks, unrun


def script(folder, *arguments):
    command = [
        sys.executable,
        gpu_check.__file__,
        "--rehearse",
        "--workers",
        "1",
        "--seconds",
        "1e6",
        *arguments,
    ]
    finished = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout, json.loads((folder / "gpu_check.json").read_text())


def test_the_script_prints_a_table_and_writes_json(tmp_path):
    printed, record = script(tmp_path, "huge", "library", "contract")
    assert {result["status"] for result in record["results"]} == {"passed"}
    assert ["library", "2", "0", "0", "0"] in [line.split() for line in printed.splitlines()]


@pytest.mark.sweep
def test_the_whole_rehearsal(tmp_path):
    _, record = script(tmp_path)
    assert {r["section"] for r in record["results"] if r["status"] == "passed"} == set(gpu_check.SECTIONS)


def test_counts():
    skipped = []
    for name, check in gpu_check.SECTIONS["counts"].checks("cpu", True).items():
        try:
            assert json.dumps(check())
        except Skipped:
            skipped.append(name.partition("_")[0])
    assert set(skipped) == {"efficient", "cudnn"}


def test_the_step_that_streams_and_graphs_run():
    step = runtime.NormPass("cpu")
    results = step()
    step.verify(results)
    step.operands[0].normal_()
    with pytest.raises(AssertionError, match="off by"):
        step.verify(results)


@pytest.fixture
def ticking_clock(monkeypatch):
    clock = HostTimer(itertools.count(step=0.05).__next__)
    monkeypatch.setattr("opcost.benchmark.timing.timer_for", lambda device: clock)


def test_timings_make_a_table(ticking_clock):
    rows = {name: check() for name, check in speed.checks("cpu", True).items()}
    assert all(set(row["microseconds"]) == {"opcost", "eager", "compile", "copy"} for row in rows.values())
    assert len(list(speed.table(json.loads(json.dumps(rows))))) == 3


def test_the_real_run_has_the_real_sizes():
    for check in speed.checks("cuda", False).values():
        cell = check.args[0]
        assert math.prod(cell.shape) * getattr(torch, cell.dtype).itemsize == 256 * 2**20
    [huge] = kernels.huge_checks("cuda", False).values()
    assert math.prod(huge.args[:2]) > 2**31


@pytest.mark.parametrize(
    ("name", "backward", "ours", "behind"),
    [
        ("silu", False, 105, []),
        ("silu", False, 115, ["copy"]),
        ("softmax", False, 115, []),
        ("softmax", False, 125, ["copy", "compile"]),
        ("users_norm", True, 99, []),
        ("users_norm", True, 110, ["eager"]),
    ],
)
def test_slow_kernels_are_marked(name, backward, ours, behind):
    times = {"opcost": ours, "eager": 300, "compile": 120, "copy": 100}
    timings = {peer: Timing((taken,) * 15) for peer, taken in times.items()}
    assert speed.judge(KernelBenchmark(name, (1,), backward=backward), timings, 8, 8)["behind"] == behind


def test_a_wrong_kernel_or_a_fallback_fails(monkeypatch):
    case = CASES["silu"]
    for ours, message in ((CASES["gelu"].ours, "off by"), (case.torchs, "torch's operators")):
        monkeypatch.setitem(CASES, "silu", replace(case, ours=ours))
        with pytest.raises(AssertionError, match=message):
            kernels.library_kernel("silu", (4, 24), torch.float32, "cpu")
    monkeypatch.setitem(CASES, "silu", replace(case, ours=CASES["gelu"].ours))
    with pytest.raises(AssertionError, match="off by"):
        kernels.huge_tensor(70, 24, "cpu")


def test_a_failure_or_a_crash_leaves_the_rest_to_run():
    checks = [partial(int, "x"), partial(os._exit, 3), partial(int, "7")]
    checks = [Check("s", "", check) for check in checks]
    run_checks(checks, results := unrun(checks), 1, math.inf, "cpu")
    assert [result["status"] for result in results] == ["failed", "failed", "passed"]
    assert results[0]["reason"].startswith("ValueError")
    assert "status 3" in results[1]["reason"]
    assert results[2]["found"] == 7


def test_a_hang_ends_at_the_deadline_and_fails_the_run(monkeypatch, tmp_path):
    checks = {"hangs": partial(time.sleep, 600), "waits its turn": int}
    readings = itertools.chain([0, 0], itertools.repeat(2))  # The deadline passes during the first check.
    for module in (gpu_check, workers):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=readings.__next__))
    monkeypatch.setattr(workers, "PATIENCE", 0)
    monkeypatch.setitem(gpu_check.SECTIONS, "huge", gpu_check.Section(lambda *_: checks, 1))
    output = tmp_path / "out.json"
    assert gpu_check.main(["huge", "--rehearse", "--workers=1", f"--output={output}"]) == 1
    assert [result["status"] for result in json.loads(output.read_text())["results"]] == ["failed", "unrun"]


def test_layers_pass_and_a_wrong_one_or_a_fallback_fails(monkeypatch):
    check, fuse = layers.checks("cpu", True)["large pad"], opcost.fuse
    assert check() == {"kernels": 2}
    monkeypatch.setattr(opcost, "fuse", lambda function: fuse(lambda x: function(x) + 0.01))
    with pytest.raises(AssertionError, match="not close"):
        check()
    monkeypatch.setattr(opcost, "fuse", lambda function: function)
    with pytest.raises(AssertionError, match="torch's operators"):
        check()


def test_the_compile_back_end_passes_and_a_fallback_fails(monkeypatch):
    assert compiled.compiled_model("convnet", "training", "cpu")["regions"]
    monkeypatch.setitem(backends.BACKENDS, "cpu", lambda device: None)
    with pytest.raises(AssertionError, match="no kernel ran"):
        compiled.compiled_model("convnet", "inference", "cpu")


@pytest.mark.parametrize("trains", [False, True])
def test_a_whole_model_makes_a_row(ticking_clock, monkeypatch, trains):
    fake_machine(monkeypatch)
    row = json.loads(json.dumps(models.whole_model("convnet", trains, "cpu", rehearsal=True)))
    _, line = models.table({"convnet": row})
    assert row["swaps"] and line.split() == ["convnet", "50.00", "1.00", "1.00", str(row["swaps"])]


def test_memory_passes_and_a_peak_that_the_count_missed_fails(monkeypatch):
    found = memory.peak("transformer", True, "cpu", tiny=True)
    monkeypatch.setattr(memory, "peak_growth", lambda *_: 2 * found["allocated"])
    with pytest.raises(AssertionError, match="bytes are counted"):
        memory.peak("transformer", True, "cpu", tiny=True)


H100 = {"float32": 51e12, "tf32": 350e12, "bfloat16": 700e12, "vector": 63e12, "L2": 5e12, "memory": 3e12}


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({}, None),
        ({"float32": 350e12}, "float32 reaches 522%"),
        ({"tf32": 51e12}, "tf32 reaches 10%"),
        ({"vector": 31e12}, "vector probe is slower"),
        ({"L2": 3e12}, "L2 probe"),
    ],
)
def test_ceilings_are_held_against_each_other_and_the_table(change, fault):
    rates, hardware = H100 | change, opcost.Hardware.of("NVIDIA H100 80GB HBM3")
    faults = bounds.inconsistencies(rates) + bounds.departures(rates, 85e9, hardware)
    assert any(fault in text for text in faults) if fault else not faults


def test_no_gpu_is_said_plainly(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        gpu_check.main([])
    assert "no GPU" in capsys.readouterr().err
