"""The least time that the machine's ceilings allow for some work."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import torch

from opcost.costs import Convention, Cost
from opcost.profiling.records import OperatorCall as Step
from opcost.profiling.records import TensorInfo as Value
from opcost.reports.ceilings import Ceilings
from opcost.reports.measurement import Bound

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
# A call's overhead, in trivial calls, is at most this. Setting up a convolution or a product takes longer.
_MOST_OVERHEAD, _MOST_PRODUCT_OVERHEAD = 20, 45
_TRIVIAL_BYTES = 8192  # However slow the kernel, so few values are no work to speak of.
# The probe multiplies square matrices that are in cache. A model's are oblong, and come from memory.
_USUAL_SHARE_OF_BEST = 0.75


class Floors:
    """Floors for the steps of one model, from ``measure``, which gives the ceilings for a dtype."""

    def __init__(
        self, steps: Sequence[Step], measure: Callable[[torch.dtype], Ceilings], weight_bytes: int
    ) -> None:
        work: Counter[torch.dtype] = Counter()
        for step in steps:
            if step.cost and (dtype := _dtype(step.inputs)) in _FLOATS:
                work[dtype] += step.cost.macs + step.cost.ops
        self.ceilings = measure(max(work, key=work.__getitem__, default=torch.float32))
        self._measure = measure
        self._matrix: dict[torch.dtype, float] = {}
        self._executed = Convention.of("executed")
        # Weights that are well beyond the caches have been pushed out by the time that they are needed again.
        self._cold_weights = weight_bytes > 2 * max(level.capacity or 0 for level in self.ceilings.levels)

    def floor(self, cost: Cost, inputs: Sequence[Value]) -> tuple[float, Bound]:
        """The larger of the compute time and the memory time, and which of them it is."""
        traffic = cost.bytes or 0
        compute = max(
            self._matrix_seconds(cost, inputs),
            (self._executed.flops(cost) - 2 * cost.macs) / self.ceilings.vector_flops,
        )
        levels = self.ceilings.levels
        # An in-place operator moves twice the bytes that it has to hold.
        nearest = next(level for level in levels if level.capacity is None or traffic <= 2 * level.capacity)
        weights = sum(value.bytes for value in set(inputs) if value.weight) if self._cold_weights else 0
        cold = weights if weights <= traffic else 0  # A lookup reads only a little of its table.
        memory = max(traffic / nearest.bytes_per_second, cold / levels[-1].bytes_per_second)
        return (compute, "compute") if compute > memory else (memory, "memory")

    def assign(self, step: Step) -> None:
        """Give a timed step its floor and its bound. With no cost rule it has neither."""
        if step.cost is not None:
            step.floor_seconds, step.bound = self.floor(step.cost, step.inputs)
            work, time = (part / self.ceilings.call_seconds for part in (step.floor_seconds, step.seconds))
            most = _MOST_PRODUCT_OVERHEAD if step.cost.macs else _MOST_OVERHEAD
            if work < 1 and (time < most or (step.cost.bytes or 0) <= _TRIVIAL_BYTES):
                step.bound = "overhead"

    def within_reach(self, step: Step) -> float:
        """The floor, or for a matrix product the time that torch's library usually needs for so many MACs."""
        floor, best = step.floor_seconds or 0.0, self.ceilings.product_flops
        if not (best and step.cost) or "conv" in step.name:
            return floor
        slack = self.ceilings.matrix_flops / (_USUAL_SHARE_OF_BEST * best)
        return max(floor, slack * self._matrix_seconds(step.cost, step.inputs))

    def _matrix_seconds(self, cost: Cost, inputs: Sequence[Value]) -> float:
        macs = cost.macs - cost.masked_macs
        return 2 * macs / self._matrix_flops(_dtype(inputs)) if macs else 0.0

    def _matrix_flops(self, dtype: torch.dtype) -> float:
        if dtype not in self._matrix:
            real = dtype.to_real()
            if real in _FLOATS:
                self._matrix[dtype] = self._measure(real).matrix_flops
            else:  # Integers and 8-bit floats have no probe. Each halving of the width can double the rate.
                self._matrix[dtype] = self.ceilings.matrix_flops * 4
        return self._matrix[dtype]


def _dtype(inputs: Iterable[Value]) -> torch.dtype:
    largest = max(inputs, key=lambda value: value.bytes, default=None)
    return largest.dtype if largest else torch.float32
