"""A processor's name, memory and caches, as the operating system reports them."""

from __future__ import annotations

import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import torch

_KIB, _MIB = 1 << 10, 1 << 20
_LINUX_CPU = Path("/sys/devices/system/cpu/cpu0/cache")


def device_name(device: torch.device) -> str:
    """The processor's name."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return match[1].strip()
    return _sysctl("machdep.cpu.brand_string") or platform.processor() or platform.machine()


def memory_bytes(device: torch.device) -> int | None:
    """The size of the device's memory, or None if the system doesn't report it."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    with suppress(AttributeError, ValueError, OSError):  # Windows has no sysconf.
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return None


def caches(device: torch.device, threads: int) -> dict[str, int]:
    """The bytes of each level of data cache that ``threads`` threads can reach together, smallest first."""
    if device.type == "cuda":
        return {"L2": torch.cuda.get_device_properties(device).L2_cache_size}
    cores = _sysctl_number("hw.perflevel0.logicalcpu") or os.cpu_count() or 1
    # Each is a size, and how many logical processors share one such cache.
    levels = linux_caches(_LINUX_CPU) or _macos_caches(cores)
    if not levels:
        levels = {1: (32 * _KIB, 1), 2: (_MIB, 1), 3: (16 * _MIB, cores)}
    return {
        f"L{level}": size * min(threads, max(cores // sharers, 1))
        for level, (size, sharers) in sorted(levels.items())
    }


def linux_caches(folder: Path) -> dict[int, tuple[int, int]]:
    """Each level's size and sharers, from a processor's cache folder in sysfs."""
    levels = {}
    for index in folder.glob("index*"):
        with suppress(OSError, ValueError, KeyError):
            kind, level, size, mask = (
                (index / name).read_text().strip() for name in ("type", "level", "size", "shared_cpu_map")
            )
            if kind != "Instruction" and int(size[:-1]):
                sharers = int(mask.replace(",", ""), 16).bit_count()
                levels[int(level)] = (int(size[:-1]) * {"K": _KIB, "M": _MIB}[size[-1]], max(sharers, 1))
    return levels


def _macos_caches(cores: int) -> dict[int, tuple[int, int]]:
    """Each level's size and sharers, from sysctl.

    On Apple silicon the plain `hw` names describe the efficiency cores. `hw.perflevel0` has the performance
    cores, on which busy threads run.
    """
    prefix = "hw.perflevel0" if _sysctl_number("hw.perflevel0.l1dcachesize") else "hw"
    sizes = [_sysctl_number(f"{prefix}.{name}cachesize") for name in ("l1d", "l2", "l3")]
    found = [size for size in sizes if size]
    levels = {}
    for level, size in enumerate(found, 1):
        sharers = _sysctl_number(f"{prefix}.cpusperl{level}")
        levels[level] = size, sharers or (cores if level == len(found) else 1)
    return levels


def _sysctl_number(name: str) -> int:
    """The value of a name, or 0 if this system has no such name."""
    return int(text) if (text := _sysctl(name)).isdecimal() else 0


def _sysctl(name: str) -> str:
    if sys.platform == "darwin":
        with suppress(OSError):
            command = ["/usr/sbin/sysctl", "-n", name]  # That folder isn't always on the PATH.
            return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    return ""
