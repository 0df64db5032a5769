"""Measuring a device's ceilings, with probes: operations that are each limited by one resource.

A ceiling set too low would let operators beat their floors, so each is the best run of the best probe.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from opcost import hardware
from opcost.backends import backend_for
from opcost.compiler.graph import fma
from opcost.compiler.program import Program, dense_spec
from opcost.graph.kernel import kernel_for
from opcost.lowering.values import dtype_name
from opcost.measure.precision import FULL, MatrixPrecision, matrix_precision
from opcost.measure.timers import compare, timer_for
from opcost.reports.ceilings import Ceilings, MemoryLevel

_MIB = 1 << 20
_PROBE_SECONDS = 0.04
_LONG_ENOUGH_SECONDS = 0.003  # A call's own overhead no longer shows in a run this long.
_LINE = 32  # float32 values in a GPU's cache line, which is two of a CPU's.
# The multiply-adds for each value in the vector probe. With fewer, memory would limit it on some GPUs.
_MULTIPLY_ADDS = {"cpu": 64, "cuda": 512}
# The bytes that a thread, or a GPU, moves in one call of a cache's probe. That dwarfs the call's overhead.
_CACHE_TRAFFIC = {"cpu": 8 * _MIB, "cuda": 1024 * _MIB}

_known: dict[Hashable, Ceilings] = {}


class _Probe(NamedTuple):
    run: Callable[[], object]
    work: int
    """The FLOPs or bytes of one run."""


class _MatrixRates(NamedTuple):
    """FLOPs a second."""

    mm: float
    """What `torch.mm` reached."""
    products: float
    convolutions: float


def measure_ceilings(device: torch.device, dtype: torch.dtype, *, again: bool = False) -> Ceilings:
    """A device's ceilings in a dtype, at torch's present thread count and precision settings.

    They are measured once in a process. ``again`` measures anew and keeps the better of each rate, for when
    the machine turns out to have been busy.
    """
    threads = torch.get_num_threads()
    key = (device, dtype, threads, matrix_precision(device, dtype))
    if key in _known and not again:
        return _known[key]
    if again:
        _levels.cache_clear()
        _measure_matrix_rates.cache_clear()
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        matrix = _matrix_rates(device, dtype)
        new = Ceilings(
            device=hardware.device_name(device),
            dtype=dtype_name(dtype),
            threads=threads,
            levels=_levels(device, threads),
            matrix_flops=matrix.products,
            vector_flops=_vector_flops(device, dtype),
            call_seconds=_call_seconds(device),
            product_flops=matrix.mm,
            convolution_flops=matrix.convolutions,
        )
    _known[key] = _better_of(_known.get(key, new), new)
    return _known[key]


def matrix_ceiling(device: torch.device, dtype: torch.dtype, *, convolutions: bool = False) -> float:
    """Measure only the ceiling of matrix products, or of ``convolutions``, in FLOPs a second."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        rates = _matrix_rates(device, dtype)
    return rates.convolutions if convolutions else rates.products


def _better_of(old: Ceilings, new: Ceilings) -> Ceilings:
    names = "matrix_flops", "product_flops", "convolution_flops", "vector_flops"
    levels = zip(old.levels, new.levels, strict=True)
    return replace(
        new,
        levels=tuple(max(pair, key=attrgetter("bytes_per_second")) for pair in levels),
        **{name: max(getattr(old, name), getattr(new, name)) for name in names},
    )


def _rate(probe: _Probe, device: torch.device) -> float:
    (timing,) = compare([probe.run], timer_for(device), budget=_PROBE_SECONDS, min_rounds=3)
    return probe.work / timing.best


def _best_rate(make: Callable[[int], _Probe], sizes: list[int], device: torch.device) -> float:
    """Try ever larger sizes, and stop at the first that takes a while: a slow dtype must not take minutes."""
    best = 0.0
    for size in sizes:
        probe = make(size)
        rate = _rate(probe, device)
        best = max(best, rate)
        if probe.work / rate > _LONG_ENOUGH_SECONDS:
            break
    return best


def _values(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Values in [0, 1), drawn without touching the user's random state."""
    return torch.rand(shape, generator=torch.Generator(device), device=device, dtype=torch.float32).to(dtype)


def _matrix_rates(device: torch.device, dtype: torch.dtype) -> _MatrixRates:
    return _measure_matrix_rates(device, dtype, torch.get_num_threads(), matrix_precision(device, dtype))


@cache
def _measure_matrix_rates(
    device: torch.device, dtype: torch.dtype, threads: int, precision: MatrixPrecision
) -> _MatrixRates:
    """Time products and convolutions. ``threads`` is only a part of the cache's key."""

    def product(n: int) -> _Probe:
        a, b = _values((2, n, n), dtype, device)
        return _Probe(partial(torch.mm, a, b.T, out=torch.empty_like(a)), 2 * n**3)

    def convolution(side: int) -> _Probe:
        channels = min(4 * side, 256)
        image, weight = (
            _values(shape, dtype, device).contiguous(memory_format=torch.channels_last)
            for shape in ((1, channels, side + 2, side + 2), (channels, channels, 3, 3))
        )
        return _Probe(partial(torch.conv2d, image, weight), 2 * weight.numel() * side**2)

    mm = _best_rate(product, [128 << step for step in range(7)], device)
    conv2d = _best_rate(convolution, [16 << step for step in range(6)], device)
    # What one library reaches, the other could too, unless it was allowed a narrower format. cuDNN's rate
    # says nothing of products, since it may use Winograd's algorithm, which does fewer MACs than we count.
    same = precision.products == precision.convolutions
    products_could = device.type == "cpu" and (same or precision.convolutions == FULL)
    convolutions_could = same or precision.products == FULL
    best = max(mm, conv2d)
    return _MatrixRates(mm, best if products_could else mm, best if convolutions_could else conv2d)


def multiply_add_program(dtype: str, count: int) -> Program:
    """A kernel of ``count`` fused multiply-adds for each value, in two chains that don't wait for each other.

    It is built from primitives because `fuse` rounds each product, as torch does, which halves the rate.
    """
    slot = dense_spec(dtype, (0,))
    x = slot.leaf(0)
    a, b = x, x + 1
    for _ in range(count // 2):
        a, b = fma(a, x, 1), fma(b, x, 1)
    return Program((slot,), (slot,), (a + b,))


def _vector_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Time a kernel of our own, since no operator of torch's does enough for each value to outrun memory."""
    wide = torch.promote_types(dtype, torch.float32)
    if backend_for(device) is None:
        return _matrix_rates(device, wide).products
    count = _MULTIPLY_ADDS[device.type]
    program = multiply_add_program(dtype_name(dtype), count)

    def multiply_adds(length: int) -> _Probe:
        kernel = kernel_for(program, (length,), (), "")
        return _Probe(partial(kernel, [_values((length,), dtype, device) / 2]), (2 * count + 2) * length)

    rate = _best_rate(multiply_adds, [1 << power for power in (18, 21, 24)], device)
    if device.type == "cpu" and matrix_precision(device, wide) == MatrixPrecision():
        return max(rate, _matrix_rates(device, wide).products)  # A CPU runs these on its vector units.
    return rate


@cache
def _levels(device: torch.device, threads: int) -> tuple[MemoryLevel, ...]:
    """The bandwidth of each cache, and of main memory."""
    capacities = hardware.caches(device, threads)
    parts = threads if device.type == "cpu" else 1
    beyond = 512 * _MIB
    if device.type == "cpu":
        beyond = min(max(4 * max(capacities.values()), 128 * _MIB), beyond)
    rates = []
    for capacity in capacities.values():
        size = min(capacity // (2 if capacity < 8 * _MIB * parts else 4), beyond // 4)
        rates.append(_bandwidth(size, parts, max(1, _CACHE_TRAFFIC[device.type] * parts // size), device))
    rates.append(_bandwidth(beyond, parts, 1, device))
    # Data in a nearer level can always move as fast as it would from a farther one.
    rates = list(accumulate(reversed(rates), max))[::-1]
    names: dict[str, int | None] = {**capacities, "memory": None}
    return tuple(
        MemoryLevel(name, capacity, rate) for (name, capacity), rate in zip(names.items(), rates, strict=True)
    )


def _bandwidth(size: int, parts: int, passes: int, device: torch.device) -> float:
    """The faster of reading, and of rewriting in place, ``size`` bytes in one part for each thread.

    One pass over a cache takes no longer than starting a call. So one call makes many passes, through a view
    whose rows are all the same window, moved on by a cache line each.
    """
    window = size // 4 // parts
    block = window + _LINE * (passes - 1)
    view = torch.ones(parts * block, dtype=torch.float32, device=device).as_strided(
        (parts, passes, window), (block, _LINE, 1)
    )
    reading = _Probe(partial(view.sum, -1), 4 * view.numel())
    rewriting = _Probe(view.neg_, 8 * view.numel())
    return max(_rate(reading, device), _rate(rewriting, device))


def _call_seconds(device: torch.device) -> float:
    one = torch.ones(1, device=device)
    (timing,) = compare([partial(torch.add, one, one)], timer_for(device))
    return timing.median
