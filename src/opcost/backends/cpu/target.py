"""The instruction sets that we emit for, and compiling IR for one of them."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from opcost import disk_cache
from opcost.backends.cpu.symbols import imports_of, missing_symbols
from opcost.backends.fallback import LoadError
from opcost.compiler.locks import fork_safe_lock
from opcost.errors import OpcostError
from opcost.version import __version__

_compiling = fork_safe_lock()
_engines: list[Any] = []  # an engine owns its machine code, so each lives as long as the process


@dataclass(frozen=True)
class Target:
    """An instruction set and a system, as LLVM names them."""

    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def lanes(self) -> int:
        """float32 values in one machine vector."""
        if self.has("avx512f"):
            return 16
        return 8 if self.has("avx2") else 4

    @property
    def registers(self) -> int:
        """How many vector registers there are."""
        return 16 if self.x86 and not self.has("avx512f") else 32

    @property
    def fma(self) -> bool:
        return not self.x86 or self.has("fma")

    @property
    def half(self) -> bool:
        """Whether float16 converts in hardware."""
        return not self.x86 or self.has("f16c")

    def masks(self, bits: int) -> bool:
        """Whether a masked load of elements this wide is one instruction."""
        return self.has("avx512bw") or (bits >= 32 and self.has("avx2"))


_AVX2 = "+avx2,+fma,+f16c"
NAMED = {
    "x86-64": ("x86_64", "x86-64", ""),
    "avx2": ("x86_64", "x86-64-v3", _AVX2),
    "avx512": ("x86_64", "x86-64-v4", _AVX2 + ",+avx512f,+avx512bw,+avx512dq,+avx512vl"),
    "neon": ("aarch64", "generic", "+neon"),
}


@cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def named(name: str) -> Target:
    """Return the target of this name in `NAMED`: for this system if its architecture fits, else for Linux."""
    if name not in NAMED:
        raise OpcostError(f"unknown instruction set {name!r}: choose from {', '.join(NAMED)}")
    architecture, cpu, features = NAMED[name]
    native, _, system = llvm.get_process_triple().replace("arm64", "aarch64").partition("-")
    return Target(
        f"{architecture}-{system if native == architecture else 'unknown-linux-gnu'}", cpu, features
    )


@cache
def host() -> Target:
    """This machine's instruction set, or the lesser one that OPCOST_CPU names."""
    triple = llvm.get_process_triple()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM can't list them on some Arm systems, where the CPU's name suffices
        features = ""
    simd = np.show_config(mode="dicts").get("SIMD Extensions", {})
    if "ASIMDDP" in (*simd.get("baseline", ()), *simd.get("found", ())):  # LLVM doesn't list this one.
        features = f"{features},+dotprod".lstrip(",")
    target = Target(triple, llvm.get_host_cpu_name(), features)
    if not (name := os.environ.get("OPCOST_CPU")):
        return target
    chosen = named(name)
    needed = [feature[1:] for feature in chosen.features.split(",") if feature and chosen.x86]
    if chosen.x86 != target.x86 or not all(map(target.has, needed)):
        raise OpcostError(f"OPCOST_CPU={name} names instructions that this CPU ({target.cpu}) lacks")
    return chosen


def _optimised(module: ir.Module, target: Target) -> tuple[Any, Any]:
    """Parse and tidy a module's IR, and return it with the LLVM target machine that will compile it."""
    _initialise()
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, jit=True
    )
    parsed = llvm.parse_assembly(str(module))
    parsed.triple, parsed.data_layout = target.triple, str(machine.target_data)
    parsed.verify()
    # The IR is already vector code: it only needs its variables in registers.
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_dead_code_elimination_pass()
    passes.add_simplify_cfg_pass()
    passes.run(parsed, builder)
    return parsed, machine


def listing(module: ir.Module, target: Target, assembly: bool) -> str:
    """A module's optimised IR, or its assembly."""
    with _compiling:
        parsed, machine = _optimised(module, target)
        return str(machine.emit_assembly(parsed) if assembly else parsed)


def object_code(module: ir.Module, target: Target) -> bytes:
    """A module compiled to an object file."""
    with _compiling:
        parsed, machine = _optimised(module, target)
        return bytes(machine.emit_object(parsed))


def toolchain() -> str:
    """Name all that decides, besides its source, what machine code a module becomes."""
    return f"{__version__}\n{llvmlite.__version__} {llvm.llvm_version_info}\n{host()}"


def load(module: ir.Module, name: str) -> int:
    """Compile a module for this machine, unless it is cached, and return one function's address."""
    addresses = {slot.name: address for address, slot in imports_of(module).items()}
    return link(cached_code(str(module), lambda: module), addresses, name)


def cached_code(description: str, module: Callable[[], ir.Module]) -> bytes:
    """Return a module's object code, from the cache on disk if that has code of this description."""
    key = f"object code\n{toolchain()}\n{description}"
    if (code := disk_cache.read(key)) is None:
        code = object_code(module(), host())
        disk_cache.write(key, code)
    return code


def link(code: bytes, addresses: dict[str, int], name: str) -> int:
    """Load object code, set those of these variables that it has, and return one function's address.

    Raises `LoadError` if the code calls a function that this process lacks.
    """
    with _compiling:
        engine = llvm.create_mcjit_compiler(*_optimised(ir.Module("empty"), host()))
        if missing := missing_symbols(code):
            raise LoadError(f"generated code needs {', '.join(missing)}, which this system lacks")
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        _engines.append(engine)
        for variable, address in addresses.items():
            if slot := engine.get_global_value_address(variable):
                ctypes.c_uint64.from_address(slot).value = address
        return int(engine.get_function_address(name))
