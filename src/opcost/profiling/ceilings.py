"""The machine's ceilings: the best rates of a few operations that are each limited by one thing.

A ceiling set too low would let operators beat their floors, so each is the best run of the best probe.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate
from operator import attrgetter

import torch
from torch import Tensor

from opcost import hardware
from opcost.fusion import fuse
from opcost.measure.timers import compare, timer_for
from opcost.reports.ceilings import Ceilings, MemoryLevel

_MIB = 1 << 20
_PROBE_SECONDS = 0.04
_LONG_ENOUGH_SECONDS = 0.003  # A call's own overhead no longer shows in a run this long.
_LINE = 16  # float32 values in a cache line.
_DEGREE = 32

Probe = tuple[Callable[[], object], int]  # A call, and the FLOPs or bytes of it.

_known: dict[Hashable, Ceilings] = {}


def measure_ceilings(device: torch.device, dtype: torch.dtype, *, again: bool = False) -> Ceilings:
    """The ceilings at the current thread count.

    Each is measured once in a process. ``again`` measures anew and keeps the better of each rate, for when
    the machine turns out to have been busy.
    """
    threads, precision = torch.get_num_threads(), _matmul_precision(device)
    key = (device, dtype, threads, precision)
    if key in _known and not again:
        return _known[key]
    if again:
        for measurement in (_levels, _matrix_rates):
            measurement.cache_clear()
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        products, convolutions = _matrix_rates(device, dtype, threads, precision)
        new = Ceilings(
            device=hardware.device_name(device),
            dtype=str(dtype).removeprefix("torch."),
            threads=threads,
            levels=_levels(device, threads),
            matrix_flops=max(products, convolutions),
            vector_flops=_vector_flops(device, dtype, threads),
            call_seconds=_call_seconds(device),
            product_flops=products,
        )
    old = _known.get(key, new)
    _known[key] = replace(
        new,
        matrix_flops=max(old.matrix_flops, new.matrix_flops),
        product_flops=max(old.product_flops or 0.0, products),
        vector_flops=max(old.vector_flops, new.vector_flops),
        levels=tuple(
            max(pair, key=attrgetter("bytes_per_second")) for pair in zip(old.levels, new.levels, strict=True)
        ),
    )
    return _known[key]


def matrix_ceiling(device: torch.device, dtype: torch.dtype) -> float:
    """The ceiling of matrix products and convolutions alone, in FLOPs a second."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        return max(_matrix_rates(device, dtype, torch.get_num_threads(), _matmul_precision(device)))


def _rate(probe: Probe, device: torch.device) -> float:
    run, amount = probe
    (timing,) = compare([run], timer_for(device), budget=_PROBE_SECONDS, min_rounds=3)
    return amount / timing.best


def _best_rate(make: Callable[[int], Probe], sizes: list[int], device: torch.device) -> float:
    """Try ever larger sizes, and stop at the first that takes a while: a slow dtype must not take minutes."""
    best = 0.0
    for size in sizes:
        probe = make(size)
        rate = _rate(probe, device)
        best = max(best, rate)
        if probe[1] / rate > _LONG_ENOUGH_SECONDS:
            break
    return best


def _values(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Values in [0, 1), drawn without touching the user's random state."""
    return torch.rand(shape, generator=torch.Generator(device), device=device, dtype=torch.float32).to(dtype)


def _matmul_precision(device: torch.device) -> str:
    return str(torch.backends.cuda.matmul.fp32_precision) if device.type == "cuda" else ""


@cache
def _matrix_rates(
    device: torch.device, dtype: torch.dtype, threads: int, precision: str
) -> tuple[float, float]:
    """Of products, and of convolutions. They come from different libraries, and either may be the faster."""

    def product(n: int) -> Probe:
        a, b = _values((2, n, n), dtype, device)
        return partial(torch.mm, a, b.T, out=torch.empty_like(a)), 2 * n**3

    def convolution(side: int) -> Probe:
        channels = min(4 * side, 256)
        image, weight = (
            _values(shape, dtype, device).contiguous(memory_format=torch.channels_last)
            for shape in ((1, channels, side + 2, side + 2), (channels, channels, 3, 3))
        )
        return partial(torch.conv2d, image, weight), 2 * weight.numel() * side**2

    products = _best_rate(product, [128 << step for step in range(7)], device)
    return products, _best_rate(convolution, [16 << step for step in range(6)], device)


def _polynomials(x: Tensor) -> Tensor:
    """Nothing but multiplies and adds, two pairs at a time that don't wait for each other."""
    a, b = x + 1, x + 2
    for _ in range(_DEGREE):
        a, b = a * x + b, b * x + a
    return a + b


def _vector_flops(device: torch.device, dtype: torch.dtype, threads: int) -> float:
    """No operator of torch's does enough for each value to outrun memory, so this fuses one that does."""
    kernel = fuse(_polynomials)

    def polynomials(length: int) -> Probe:
        return partial(kernel, _values((length,), dtype, device) / 4), (4 * _DEGREE + 3) * length

    rate = _best_rate(polynomials, [1 << power for power in (18, 21, 24)], device)
    if device.type != "cpu":
        return rate
    # A CPU's wide floats are multiplied as matrices by these same units, and there with fused multiply-adds.
    return max(rate, *_matrix_rates(device, torch.promote_types(dtype, torch.float32), threads, ""))


@cache
def _levels(device: torch.device, threads: int) -> tuple[MemoryLevel, ...]:
    capacities = hardware.caches(device, threads)
    lanes = threads if device.type == "cpu" else 1
    beyond = min(max(4 * max(capacities.values()), 128 * _MIB), 512 * _MIB)
    sizes = [capacity // (2 if capacity < 8 * _MIB * lanes else 4) for capacity in capacities.values()]
    rates = [_bandwidth(min(size, beyond // 4), lanes, device) for size in sizes] + [
        _bandwidth(beyond, lanes, device)
    ]
    # Data in a nearer level can always move as fast as it would from a farther one.
    rates = list(accumulate(reversed(rates), max))[::-1]
    names: dict[str, int | None] = {**capacities, "memory": None}
    return tuple(
        MemoryLevel(name, capacity, rate) for (name, capacity), rate in zip(names.items(), rates, strict=True)
    )


def _bandwidth(size: int, lanes: int, device: torch.device) -> float:
    """The faster of reading, and of rewriting in place, ``size`` bytes shared among the threads.

    One pass over a small cache is over sooner than a call is made. So one call makes many passes, through a
    view whose rows are all the same window, moved on by a cache line each.
    """
    window = size // 4 // lanes
    passes = max(1, 8 * _MIB * lanes // size)
    block = window + _LINE * (passes - 1)
    view = torch.ones(lanes * block, dtype=torch.float32, device=device).as_strided(
        (lanes, passes, window), (block, _LINE, 1)
    )
    reading, rewriting = (partial(view.sum, -1), 4 * view.numel()), (view.neg_, 8 * view.numel())
    return max(_rate(reading, device), _rate(rewriting, device))


def _call_seconds(device: torch.device) -> float:
    one = torch.ones(1, device=device)
    (timing,) = compare([partial(torch.add, one, one)], timer_for(device))
    return timing.median
