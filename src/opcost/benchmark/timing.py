"""Timing a kernel and its alternatives in turns."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from opcost.benchmark.cases import CASES, Function
from opcost.measure.timers import Timing, take_turns, timer_for

TimedCalls = Callable[[int], float]
"""A function that makes the given number of calls, and returns the seconds that they took."""

TURN = 0.004  # seconds that are timed at a go
LEAD_IN = 0.012  # untimed seconds before a turn, in which caches refill and threads wake and find their cores
PAUSE = 0.01  # seconds in which a pool's idle threads stop spinning


@dataclass(frozen=True)
class KernelBenchmark:
    """One kernel, with the shape, dtype and device to time it on."""

    name: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    backward: bool = False
    device: str = "cpu"

    def operands(self) -> list[torch.Tensor]:
        """Make the kernel's random operands."""
        tensors = CASES[self.name].make(self.shape, getattr(torch, self.dtype), torch.device(self.device))
        return [tensor.requires_grad_(self.backward) for tensor in tensors]

    def timed(self, function: Function, operands: Sequence[torch.Tensor]) -> TimedCalls:
        """Wrap a function for timing, with its backward pass if asked. Each call allocates its results."""
        if not self.backward:
            return timed(partial(function, *operands), self.device)
        results = function(*operands)
        if not isinstance(results, tuple):
            results = (results,)
        incoming = [torch.randn_like(y) for y in results]
        return timed(lambda: torch.autograd.grad(function(*operands), operands, incoming), self.device)

    def alternatives(self, operands: Sequence[torch.Tensor]) -> dict[str, TimedCalls]:
        """Our kernel, eager torch's, and a floor: a sum for a reduction, or else a plain copy."""
        case, x = CASES[self.name], operands[0].detach()
        return {
            "opcost": self.timed(case.ours, operands),
            "eager": self.timed(case.torchs, operands),
            "floor": timed(x.sum if case.reduces else partial(torch.empty_like(x).copy_, x), self.device),
        }


def timed(call: Callable[[], object], device: str = "cpu") -> TimedCalls:
    """Wrap a call for timing. On a GPU, the time includes the wait for its queued work."""
    clock = timer_for(torch.device(device)).now

    def run(calls: int) -> float:
        start = clock()
        for _ in range(calls):
            call()
        return clock() - start

    return run


def time_in_turns(
    functions: Mapping[str, TimedCalls], rounds: int = 7, pause: bool = False
) -> dict[str, Timing]:
    """Time each function's seconds per call, in turns that are long enough to measure.

    With `pause`, each turn waits until the threads of the one before it have gone to sleep.
    """
    for run in functions.values():
        run(1)
    latest = {name: run(1) for name, run in functions.items()}

    def turn(name: str) -> float:
        if pause:
            time.sleep(PAUSE)
        if calls := round(LEAD_IN / latest[name]):
            latest[name] = functions[name](calls) / calls
        calls = max(1, round(TURN / latest[name]))
        latest[name] = functions[name](calls) / calls
        return latest[name]

    samples = take_turns([partial(turn, name) for name in functions], lambda taken: len(taken[0]) >= rounds)
    return {name: Timing(tuple(taken)) for name, taken in zip(functions, samples, strict=True)}
