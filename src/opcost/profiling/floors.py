"""The least time that the machine's ceilings allow for some work."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import torch

from opcost.costs import Convention, Cost
from opcost.measure.precision import has_convolution_precision
from opcost.profiling.records import OperatorCall, TensorInfo
from opcost.reports.ceilings import Ceilings
from opcost.reports.measurement import Bound

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
# A call's overhead, in trivial calls, is at most this. Setting up a convolution or a product takes longer.
_MOST_OVERHEAD, _MOST_PRODUCT_OVERHEAD = 20, 45
_TRIVIAL_BYTES = 8192  # However slow the kernel, so few values are no work to speak of.
# The probe multiplies square matrices that are in cache. A model's are oblong, and come from memory.
_USUAL_SHARE_OF_BEST = 0.75


class Floors:
    """Works out floors for one model's operator calls. ``measure`` gives the ceilings for a dtype."""

    def __init__(
        self, calls: Sequence[OperatorCall], measure: Callable[[torch.dtype], Ceilings], weight_bytes: int
    ) -> None:
        work: Counter[torch.dtype] = Counter()
        for call in calls:
            if call.cost and (dtype := _dtype(call.inputs)) in _FLOATS:
                work[dtype] += call.cost.macs + call.cost.ops
        self.ceilings = measure(max(work, key=work.__getitem__, default=torch.float32))
        self._measure = measure
        self._by_dtype: dict[torch.dtype, Ceilings] = {}
        self._executed = Convention.of("executed")
        # Weights that are well beyond the caches have been pushed out by the time that they are needed again.
        self._cold_weights = weight_bytes > 2 * max(level.capacity or 0 for level in self.ceilings.levels)

    def floor(self, cost: Cost, inputs: Sequence[TensorInfo], op: str = "") -> tuple[float, Bound]:
        """The larger of the compute time and the memory time of operator ``op``, and which that is."""
        traffic = cost.bytes or 0
        compute = max(
            self._matrix_seconds(cost, inputs, op),
            (self._executed.flops(cost) - 2 * cost.macs) / self.ceilings.vector_flops,
        )
        levels = self.ceilings.levels
        # An in-place operator moves twice the bytes that it has to hold.
        nearest = next(level for level in levels if level.capacity is None or traffic <= 2 * level.capacity)
        weights = sum(value.bytes for value in set(inputs) if value.weight) if self._cold_weights else 0
        cold = weights if weights <= traffic else 0  # A lookup reads only a little of its table.
        memory = max(traffic / nearest.bytes_per_second, cold / levels[-1].bytes_per_second)
        return (compute, "compute") if compute > memory else (memory, "memory")

    def assign(self, call: OperatorCall) -> None:
        """Set a timed call's floor and bound. A call with no cost rule gets neither."""
        if call.cost is not None:
            call.floor_seconds, call.bound = self.floor(call.cost, call.inputs, call.name)
            trivial_call = self.ceilings.call_seconds
            most_overhead = trivial_call * (_MOST_PRODUCT_OVERHEAD if call.cost.macs else _MOST_OVERHEAD)
            is_tiny = (call.cost.bytes or 0) <= _TRIVIAL_BYTES
            if call.floor_seconds < trivial_call and (call.seconds < most_overhead or is_tiny):
                call.bound = "overhead"

    def within_reach(self, call: OperatorCall) -> float:
        """The time that a call could reach: its floor, or for a product torch's usual time."""
        floor, best = call.floor_seconds or 0.0, self.ceilings.product_flops
        if not (best and call.cost) or has_convolution_precision(call.name):
            return floor
        slack = self.ceilings.matrix_flops / (_USUAL_SHARE_OF_BEST * best)
        return max(floor, slack * self._matrix_seconds(call.cost, call.inputs, call.name))

    def _matrix_seconds(self, cost: Cost, inputs: Sequence[TensorInfo], op: str) -> float:
        macs = cost.macs - cost.masked_macs
        return 2 * macs / self._matrix_flops(_dtype(inputs).to_real(), op) if macs else 0.0

    def _matrix_flops(self, dtype: torch.dtype, op: str) -> float:
        if dtype not in _FLOATS:  # Integers and 8-bit floats have no probe. Each halving can double the rate.
            return 4 * max(self.ceilings.matrix_flops, self.ceilings.convolution_flops or 0.0)
        if dtype not in self._by_dtype:
            self._by_dtype[dtype] = self._measure(dtype)
        ceilings = self._by_dtype[dtype]
        if has_convolution_precision(op) and ceilings.convolution_flops:
            return ceilings.convolution_flops
        return ceilings.matrix_flops


def _dtype(inputs: Iterable[TensorInfo]) -> torch.dtype:
    largest = max(inputs, key=lambda value: value.bytes, default=None)
    return largest.dtype if largest else torch.float32
