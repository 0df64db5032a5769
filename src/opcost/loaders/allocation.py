"""Making weights and inputs: on which device, from which seed, and only if they fit."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from opcost.errors import OpcostError
from opcost.hardware import memory_bytes
from opcost.loaders import limits
from opcost.loaders.failures import LESS_MEMORY
from opcost.loaders.inputs import InputSpec
from opcost.reports import units
from opcost.runtime.tensors import distinct_bytes


def parse_device(text: str, timed: bool) -> torch.device:
    """Return the device that ``--device`` names, or raise if this machine doesn't have it."""
    match = re.fullmatch(r"cpu|meta|(cuda|gpu)(?::(\d+))?", text.strip().lower())
    if match is None or (timed and match[0] == "meta"):
        raise OpcostError(f"--device can't be {text!r}; use cpu, cuda, cuda:1 or, for a count, meta")
    if not match[1]:
        return torch.device(match[0])
    index, found = int(match[2] or 0), torch.cuda.device_count()
    if index >= found:
        fix = f"use cuda:0 to cuda:{found - 1}" if found else "use --device cpu"
        raise OpcostError(f"torch {torch.__version__} sees no device {text}; {fix}")
    return torch.device("cuda", index)


@contextmanager
def seeded() -> Iterator[None]:
    """Seed torch's generators inside the block, and restore them afterwards."""
    gpus = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    with torch.random.fork_rng(range(gpus)):
        torch.manual_seed(0)
        yield


@contextmanager
def limited_modules() -> Iterator[None]:
    """Raise inside the block once a constructor has made more modules than could be counted."""
    built = 0

    def note(*_: object) -> None:
        nonlocal built
        built += 1
        if built > limits.MODULES:
            raise OpcostError(f"the model has more than {limits.MODULES:,} modules, which is the limit")

    with torch.nn.modules.module.register_module_module_registration_hook(note):
        yield


@contextmanager
def creating(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Make this device and dtype the defaults inside the block, and limit the number of modules."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with device, limited_modules():
            yield
    finally:
        torch.set_default_dtype(previous)


def make_tensor(spec: InputSpec, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Make a tensor of random values. Integers are 0 or 1, which index any table, and masks are all true."""
    if spec.dtype:
        dtype = getattr(torch, spec.dtype)
    check_input_size(spec.shape, dtype, device)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(spec.shape, dtype=dtype, device=device)
    if dtype is torch.bool or "mask" in (spec.name or ""):
        return torch.ones(spec.shape, dtype=dtype, device=device)
    return torch.randint(2, spec.shape, dtype=dtype, device=device)


def check_input_size(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
    """Refuse a tensor that the device can't hold, or whose size torch can't express."""
    needed = math.prod(shape) * dtype.itemsize
    room = None if device.type == "meta" else memory_bytes(device)
    what = f"an input of {'x'.join(map(str, shape))}"
    if max(needed, *shape, 0) >= 2**63:
        raise OpcostError(f"{what} is past torch's limit of 2^63 bytes")
    if room and needed > room:
        raise OpcostError(
            f"{what} takes {units.size(needed)}, and {device} has {units.size(room)}; {LESS_MEMORY}"
        )


def check_room(outline: torch.nn.Module, device: torch.device, backward: bool) -> None:
    """Raise if the weights of ``outline``, a meta copy of a model, won't fit on the device.

    Otherwise the operating system might kill the process with no message.
    """
    needed, room = distinct_bytes(list(outline.parameters())), memory_bytes(device)
    if backward:
        needed *= 2
    if room and needed > room:
        what = "weights and gradients" if backward else "weights"
        raise OpcostError(
            f"the model's {what} take {units.size(needed)}, and {device} has {units.size(room)}; "
            "`opcost count` on the meta device needs none of that"
        )
