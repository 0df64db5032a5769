"""Run the emitters for other processors' register tiles here: LLVM splits vectors that are too wide."""

import dataclasses
from functools import cache

import pytest

from opcost.backends.cpu.products import machine as machines
from opcost.backends.cpu.target import Target, host


@cache
def _like(lanes, registers):
    name = f"Reshaped{lanes}x{registers}"  # The cache on disk tells targets apart by their class and fields.
    kind = type(name, (Target,), {"lanes": lanes, "registers": registers})
    return machines.Machine(kind(*dataclasses.astuple(host())), l1=2**15, l2=2**17)


@pytest.fixture(params=["host", "avx512", "neon"])
def machine(request, monkeypatch):
    if request.param != "host":
        reshaped = _like({"avx512": 16, "neon": 4}[request.param], 32)
        monkeypatch.setattr(machines, "current", lambda: reshaped)
    return machines.current()
