"""Cache sizes, from stand-ins for what Linux and macOS report."""

import subprocess
from types import SimpleNamespace

import pytest
import torch

from opcost import hardware

CPU, KIB, MIB = torch.device("cpu"), 1 << 10, 1 << 20
M1_MAX = {
    "hw.l1dcachesize": 64 * KIB,
    "hw.l2cachesize": 4 * MIB,
    "hw.perflevel0.logicalcpu": 8,
    "hw.perflevel0.l1dcachesize": 128 * KIB,
    "hw.perflevel0.l2cachesize": 12 * MIB,
    "hw.perflevel0.cpusperl2": 4,
    "hw.perflevel1.l1dcachesize": 64 * KIB,
}
OLD_INTEL_MAC = {"hw.l1dcachesize": 32 * KIB, "hw.l2cachesize": 256 * KIB, "hw.l3cachesize": 8 * MIB}


def test_caches_come_from_sysfs_and_add_up_over_cores(tmp_path, monkeypatch):
    rows = [
        ("Data", 1, "48K", "00000000,00000011"),
        ("Instruction", 1, "32K", "11"),
        ("Unified", 3, "32M", "ff"),
    ]
    for index, row in enumerate(rows):
        (tmp_path / f"index{index}").mkdir()
        for name, value in zip(("type", "level", "size", "shared_cpu_map"), row, strict=True):
            (tmp_path / f"index{index}" / name).write_text(f"{value}\n")
    monkeypatch.setattr(hardware, "_LINUX_CPU", tmp_path)
    monkeypatch.setattr(hardware, "sys", SimpleNamespace(platform="linux"))
    monkeypatch.setattr("os.cpu_count", lambda: 8)
    assert hardware.caches(CPU, 1) == {"L1": 48 * KIB, "L3": 32 * MIB}
    assert hardware.caches(CPU, 8) == {"L1": 4 * 48 * KIB, "L3": 32 * MIB}


@pytest.mark.parametrize(
    ("sysctl", "threads", "expected"),
    [
        (M1_MAX, 1, {"L1": 128 * KIB, "L2": 12 * MIB}),
        (M1_MAX, 10, {"L1": 8 * 128 * KIB, "L2": 2 * 12 * MIB}),
        (OLD_INTEL_MAC, 2, {"L1": 64 * KIB, "L2": 512 * KIB, "L3": 8 * MIB}),
        ({}, 1, {"L1": 32 * KIB, "L2": MIB, "L3": 16 * MIB}),
    ],
)
def test_a_macs_caches_are_those_of_its_performance_cores(tmp_path, monkeypatch, sysctl, threads, expected):
    def run(command, **_):
        return subprocess.CompletedProcess(command, 0, f"{sysctl.get(command[-1], '')}\n")

    monkeypatch.setattr(hardware, "_LINUX_CPU", tmp_path)
    monkeypatch.setattr(hardware, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.setattr("os.cpu_count", lambda: 10)
    assert hardware.caches(CPU, threads) == expected
