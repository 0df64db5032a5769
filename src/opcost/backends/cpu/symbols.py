"""This module finds the functions that compiled code calls, and checks that the process has them.

LLVM adds calls of its own, such as `memset`, and on Windows `__chkstk`. Its loader ends the process if one is
missing, so we read their names from the object file and look them up first. Our own addresses are never
part of the code: each is stored in a variable of the module when it is loaded.
"""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Iterator

import llvmlite.binding as llvm
from llvmlite import ir

_ELF, _MACH_O = b"\x7fELF\x02\x01", b"\xcf\xfa\xed\xfe"  # Both mean 64-bit and little-endian.
_ELF_SYMBOL_TABLE = _MACH_O_SYMBOL_TABLE = 2
_MACH_O_UNDEFINED = 1
_SUPPLIED_BY_THE_LOADER = "_GLOBAL_OFFSET_TABLE_"
_STACK_PROBES = ("__chkstk", "___chkstk_ms")  # These are MSVC's and MinGW's names for one routine.


class Routine(int):
    """The address of a function that we have generated."""

    name: str
    """The name of the variable through which other code calls it, which is the same in every process."""


def import_slot(module: ir.Module, address: int) -> ir.GlobalVariable:
    """Return the module's variable that will hold an address of this process, adding it on first use."""
    slots = imports_of(module)
    if address not in slots:
        name = address.name if isinstance(address, Routine) else f"import_{len(slots)}"
        slots[address] = ir.GlobalVariable(module, ir.IntType(64), name)
        slots[address].initializer = ir.Constant(ir.IntType(64), 0)
    return slots[address]


def imports_of(module: ir.Module) -> dict[int, ir.GlobalVariable]:
    """Return the addresses that a module needs, each with the variable to store it in."""
    slots: dict[int, ir.GlobalVariable] = vars(module).setdefault("imports", {})
    return slots


def undefined_symbols(code: bytes) -> set[str]:
    """Return the C names that an object file uses and doesn't define. LLVM loads ELF on Windows too."""
    if code.startswith(_ELF):
        return set(_undefined_in_elf(code)) - {"", _SUPPLIED_BY_THE_LOADER}
    return set(_undefined_in_mach_o(code)) if code.startswith(_MACH_O) else set()


def missing_symbols(code: bytes) -> list[str]:
    """Return an object file's undefined symbols that this process lacks. An LLVM engine must exist first."""
    return sorted(name for name in undefined_symbols(code) if not _resolves(name))


def _resolves(name: str) -> bool:
    """Return whether LLVM can find a symbol, after registering it if it is Windows's stack probe."""
    # Windows grows a stack a page at a time, so a frame of over a page calls this routine to touch each.
    if name in _STACK_PROBES and sys.platform == "win32":
        probe = getattr(ctypes.CDLL("ntdll"), "__chkstk", None)
        if probe is not None:
            llvm.add_symbol(name, ctypes.cast(probe, ctypes.c_void_p).value)
    return bool(llvm.address_of_symbol(name))


def _string_at(code: bytes, start: int) -> str:
    return code[start : code.index(0, start)].decode()


def _undefined_in_elf(code: bytes) -> Iterator[str]:
    """Yield the name of each symbol of a 64-bit ELF file that lies in no section."""
    start, header_size, count = struct.unpack_from("<Q10xHH", code, 0x28)
    sections = [struct.unpack_from("<4xI16xQQI", code, start + at * header_size) for at in range(count)]
    for kind, offset, size, strings in sections:
        if kind == _ELF_SYMBOL_TABLE:
            for name, section in struct.iter_unpack("<I2xH16x", code[offset : offset + size]):
                if not section:
                    yield _string_at(code, sections[strings][1] + name)


def _undefined_in_mach_o(code: bytes) -> Iterator[str]:
    """Yield the name of each undefined symbol of a 64-bit Mach-O file, without its leading underscore."""
    (commands,), position = struct.unpack_from("<I", code, 16), 32
    for _ in range(commands):
        command, size = struct.unpack_from("<II", code, position)
        if command == _MACH_O_SYMBOL_TABLE:
            offset, count, strings = struct.unpack_from("<III", code, position + 8)
            for name, kind in struct.iter_unpack("<IB11x", code[offset : offset + 16 * count]):
                if kind == _MACH_O_UNDEFINED:
                    yield _string_at(code, strings + name).removeprefix("_")
        position += size
