"""A device's peak rates and memory, for work that is planned on a machine that isn't here."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from os import PathLike
from pathlib import Path

from opcost.errors import ReportError
from opcost.reports import files
from opcost.reports.amounts import BYTES, BYTES_A_SECOND, COMPUTED_BYTES, FLOPS, amount

# "fp16acc" and "fp8acc" are float16 and float8 with sums in float16, which some cards run at twice the rate.
DTYPES = (
    "float4",
    "float8",
    "fp8acc",
    "int8",
    "bfloat16",
    "float16",
    "fp16acc",
    "tf32",
    "float32",
    "float64",
)
_OTHER_NAMES = {"h10080gbhbm3": "h100", "h10080gb": "h100", "h200141gb": "h200", "a10040g": "a10040gb"}
_SHORT = {
    "fp4": "float4",
    "fp8": "float8",
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp32": "float32",
    "fp64": "float64",
}
# The units on which a dtype's products run, in order of preference, where a device has none for it.
_FALLBACKS = {
    "float4": ("float8", "bfloat16", "float16", "float32"),
    "float8": ("bfloat16", "float16", "float32"),
    "int8": ("bfloat16", "float16", "float32"),
    "bfloat16": ("float32", "float16"),
    "float16": ("bfloat16", "float32"),
    "tf32": ("float32",),
}
# The other units that a fast implementation may use for a dtype's products.
_SUBSTITUTES = {
    "float4": ("float8", "int8", "bfloat16", "float16", "fp16acc"),
    "float8": ("fp8acc", "bfloat16", "float16", "fp16acc"),
    "int8": ("bfloat16", "float16", "fp16acc"),
    "bfloat16": ("float16",),
    "float16": ("fp16acc",),
    "float32": ("tf32",),
}
_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


@dataclass(frozen=True)
class Hardware:
    """One device::

        opcost.Hardware("my card", flops={"bfloat16": 200e12, "float32": 50e12}, bandwidth=1e12, memory=48e9)

    Attributes:
        name: What reports call the device.
        flops: Dense FLOP/s of matrix products, by dtype. One number stands for every dtype.
        bandwidth: Bytes a second, to and from the device's main memory.
        memory: The bytes of that memory. Without it, nothing is said of what fits.
        source: Where the figures come from.
        interconnect: The bytes a second that it can send to other devices.

    Each figure may also be text with its units, such as ``"768 GB/s"`` or ``"48 GiB"``. In a JSON
    file, a number under a million must have its units.

    The keys of ``flops`` are "float4", "float8", "int8", "bfloat16", "float16", "tf32", "float32", "float64",
    and "fp16acc" and "fp8acc" for products with sums in float16. A dtype with no rate takes the nearest one.
    """

    name: str
    flops: Mapping[str, float] = field(hash=False)
    bandwidth: float
    memory: float | None = None
    source: str = ""
    interconnect: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not isinstance(self.source, str):
            raise ReportError(
                f"a device's name and source must be text, not {self.name!r} and {self.source!r}"
            )
        given = self.flops if isinstance(self.flops, Mapping) else dict.fromkeys(DTYPES, self.flops)
        if not given:
            raise ReportError(f"{self.name} needs flops for a dtype, such as {{'bfloat16': 989e12}}")
        rates = {_known_dtype(dtype): amount(rate, "flops", FLOPS) for dtype, rate in given.items()}
        object.__setattr__(self, "flops", rates)
        object.__setattr__(self, "bandwidth", amount(self.bandwidth, "bandwidth", BYTES_A_SECOND))
        for name, unit in (("memory", COMPUTED_BYTES), ("interconnect", BYTES_A_SECOND)):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, amount(getattr(self, name), name, unit))

    @staticmethod
    def of(choice: HardwareLike) -> Hardware:
        """A device by its name, such as ``"h100"``, or from a JSON file with the constructor's arguments.

        A name's case, spaces and maker don't matter, and a plain name means the SXM form. The rates are
        without sparsity, and come from the public tables in ``source``, not from the makers' data sheets. A
        GPU's memory is the total that its driver reports. A PCIe card's link is its slot, without an NVLink
        bridge.
        """
        if isinstance(choice, Hardware):
            return choice
        if not isinstance(choice, str | PathLike):
            raise ReportError(f"a device is a name, a JSON file or an opcost.Hardware, not {choice!r}")
        if isinstance(choice, str) and (known := _by_plain_name().get(_plain(choice))):
            return known
        if isinstance(choice, PathLike) or choice.lower().endswith(".json"):
            return _read(files.expanded(choice))
        raise ReportError(
            f"unknown device {choice!r}: use {', '.join(devices())}, here, a JSON file or an opcost.Hardware"
        )

    def unit_for(self, dtype: object) -> str:
        """The key of ``flops`` that products in ``dtype`` run at: its own, or the nearest that there is."""
        wanted = family_of(dtype)
        choices = (
            wanted,
            *_FALLBACKS.get(wanted, ()),
            "float32",
            *sorted(self.flops, key=self.flops.__getitem__),
        )
        return next(choice for choice in choices if choice in self.flops)

    def peak_flops(self, dtype: object) -> float:
        """The dense FLOP/s of products in ``dtype``."""
        return self.flops[self.unit_for(dtype)]

    def fastest_unit(self, *dtypes: object) -> str:
        """The key of ``flops`` with the best rate that any implementation could use for one of ``dtypes``."""
        units = [self.unit_for(dtype) for dtype in dtypes]
        units += [
            unit for dtype in dtypes for unit in _SUBSTITUTES.get(family_of(dtype), ()) if unit in self.flops
        ]
        return max(units, key=self.flops.__getitem__)


HardwareLike = Hardware | str | PathLike[str]


def is_here(choice: object) -> bool:
    """Return whether a choice of device asks for this machine to be measured."""
    return isinstance(choice, str) and choice.strip().lower() == "here"


def family_of(dtype: object) -> str:
    """``torch.float8_e4m3fn`` as "float8", "bf16" as "bfloat16", and a complex dtype as that of its parts."""
    name = str(dtype).lower().removeprefix("torch.").partition("_")[0]
    if name.endswith(("int8", "int4")):
        return "int8"
    return _SHORT.get(name) or _PARTS.get(name, name)


@cache
def devices() -> dict[str, Hardware]:
    """The devices that opcost knows by name."""
    listed = json.loads(files.asset("hardware.json"))
    return {key: Hardware(**figures) for key, figures in listed.items()}


def _by_plain_name() -> dict[str, Hardware]:
    return {_plain(name): device for key, device in devices().items() for name in (key, device.name)}


def _plain(name: str) -> str:
    plain = re.sub(r"nvidia|amd|apple|geforce|tesla|instinct|rtx|sxm[2-5]?|[\s_-]", "", name.lower())
    return _OTHER_NAMES.get(plain, plain)


def _read(path: Path) -> Hardware:
    """Read a device's figures from a JSON file, or raise `ReportError` with what is wrong."""
    data = files.read(path)
    try:
        figures = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ReportError(f"{path} is not JSON that can be read: {error}") from error
    names = [member.name for member in fields(Hardware)]
    if not (isinstance(figures, dict) and {"flops", "bandwidth"} <= figures.keys() <= set(names)):
        found = ", ".join(figures) if isinstance(figures, dict) else f"a {type(figures).__name__}"
        raise ReportError(
            f"{path} must be an object with flops and bandwidth, and may have name, memory, interconnect "
            f"and source; it has {found or 'nothing'}"
        )
    try:
        device = Hardware(**{"name": path.stem, **figures})
        if device.memory is not None:
            amount(figures["memory"], "memory", BYTES)
    except ReportError as error:
        raise ReportError(f"{path}: {error}") from error
    return device


def _known_dtype(dtype: object) -> str:
    if family_of(dtype) not in DTYPES:
        raise ReportError(f"flops has the dtype {dtype!r}; use {', '.join(DTYPES)}")
    return family_of(dtype)
