"""`Meter`."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from types import TracebackType
from typing import Any

import torch
from torch import nn

from opcost.costs import ConventionLike
from opcost.counting import Counter
from opcost.counting.registry import RuleFunction
from opcost.errors import CountError
from opcost.profiling.ceilings import matrix_ceiling
from opcost.reports import Report
from opcost.torch_private.dispatch import unobserved
from opcost.training.products import Products
from opcost.training.shapes import shapes_in
from opcost.training.stopwatch import Stopwatch, start_stopwatch

_MOST_UNREAD = 64


@dataclass(slots=True)
class _Work:
    """The work of a step, of a part of one, or of many."""

    model_flops: int = 0
    hardware_flops: int = 0
    counted: bool = False  # Whether any of it ran under a counter, and so slowly.

    def add(self, other: _Work) -> None:
        self.model_flops += other.model_flops
        self.hardware_flops += other.hardware_flops
        self.counted |= other.counted


class _Steps:
    """The sums over some steps."""

    def __init__(self) -> None:
        self.number, self.seconds, self.work = 0, 0.0, _Work()


class Meter:
    """Gives a training loop's step time, FLOP/s and utilisation. It counts one step of each input shape::

        meter = opcost.Meter(model)
        for batch in loader:
            with meter.step(batch):
                ...  # forward, backward, optimizer
            log(meter.metrics())

    Args:
        model: With one, a step is counted again when its mode or the parameters that train change.
        peak_flops: One device's best FLOP/s. Left out, it is measured after the first step, on the device and
            in the dtype of that step's matrix products.
        convention, strict, rules: As in `count`, but ``"matmul"`` is the usual convention for utilisation.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        *,
        peak_flops: float | None = None,
        convention: ConventionLike = "matmul",
        strict: bool = False,
        rules: Mapping[Any, RuleFunction] | None = None,
    ) -> None:
        if not (model is None or isinstance(model, nn.Module)):
            raise CountError(f"Meter takes a module or nothing, not {type(model).__name__}")
        if not (peak_flops is None or (isinstance(peak_flops, int | float) and 1 < peak_flops < math.inf)):
            raise CountError(f"peak_flops must be one device's FLOP/s, such as 989e12, not {peak_flops!r}")
        self._options: dict[str, Any] = {"convention": convention, "strict": strict, "rules": rules}
        Counter(model, **self._options)  # Bad options are better found before the run.
        self._model = model
        self._parameters: list[nn.Parameter] | None = None
        self._measures_peak = peak_flops is None
        self._peak = float(peak_flops or 0)
        self._place: tuple[torch.device, torch.dtype] | None = None
        self._known: dict[Hashable, _Work] = {}  # Each kind of step, without the steps inside it.
        self._open: list[_Work] = []  # For each step in progress, the work of those inside it.
        self._unread: deque[tuple[Stopwatch, _Work]] = deque()
        self._plain, self._counted = _Steps(), _Steps()
        self._metrics: dict[str, float] | None = None
        self._report: Report | None = None

    @property
    def report(self) -> Report:
        """The full count of the latest step that was counted."""
        if self._report is None:
            raise CountError("this Meter hasn't seen a step yet: run one inside `with meter.step(batch):`")
        return self._report

    def step(self, *inputs: Any, key: Hashable = None) -> AbstractContextManager[None]:
        """A ``with`` block around one step. A step inside another, such as a micro-batch, is a part of it.

        ``inputs`` are tensors, or containers and objects that hold them. Anything else that changes the work
        goes in ``key``. A step that raises is left out.
        """
        kind = (*map(shapes_in, inputs), key, torch.is_grad_enabled(), self._model_state())
        try:
            return _Step(self, kind, self._known.get(kind))
        except TypeError:
            raise CountError(f"key must be hashable, such as a number or a string, not {key!r}") from None

    def metrics(self) -> dict[str, float]:
        """Means over the steps since the last call, or the same again if there were none.

        Counting slows a step, so counted steps are left out if there are others. On a GPU, this waits for the
        steps to finish.
        """
        self._read_stopwatches(wait=True)
        plain, counted = self._plain, self._counted
        if (steps := plain if plain.number else counted).number:
            self._plain, self._counted = _Steps(), _Steps()
            peak, work, seconds = self._peak, steps.work, steps.seconds
            self._metrics = {
                "step_seconds": seconds / steps.number,
                "model_flops": work.model_flops / steps.number,
                "hardware_flops": work.hardware_flops / steps.number,
                "flops_per_second": _ratio(work.model_flops, seconds),
                "peak_flops": peak,
                "mfu": _ratio(work.model_flops, seconds * peak),
                "hfu": _ratio(work.hardware_flops, seconds * peak),
                "counted_share": counted.number / (plain.number + counted.number),
            }
        if self._metrics is None:
            raise CountError("this Meter has no finished step: read it after `with meter.step(batch):` ends")
        return dict(self._metrics)

    def _timing(self) -> AbstractContextManager[None]:
        """A step that is never counted itself: its work is that of the steps inside it."""
        return _Step(self, None, _Work())

    def _begin(self) -> Stopwatch | None:
        stopwatch = None if self._open else start_stopwatch(self._device())
        self._open.append(_Work())
        return stopwatch

    @contextmanager
    def _counting(self, kind: Hashable) -> Iterator[None]:
        products, counter = Products(), Counter(self._model, **self._options)
        with products.pushed(), counter:
            yield
        self._report = report = counter.report
        self._place = products.main or self._place
        inside = self._open[-1]
        own = self._known[kind] = _Work(
            report.forward.flops + report.backward.flops - inside.model_flops,
            report.flops - inside.hardware_flops,
        )
        inside.add(own)
        inside.counted = True

    def _end(self, stopwatch: Stopwatch | None, work: _Work) -> None:
        if stopwatch is None:
            self._open[-1].add(work)
            return
        stopwatch.stop()
        self._unread.append((stopwatch, work))
        if len(self._unread) > _MOST_UNREAD:
            self._read_stopwatches(wait=False)
        if work.counted and self._measures_peak and self._place is not None:
            with unobserved():
                self._peak = matrix_ceiling(*self._place)

    def _device(self) -> torch.device | None:
        if self._place is not None:
            return self._place[0]
        return self._parameters[0].device if self._parameters else None

    def _model_state(self) -> Hashable:
        if self._model is None:
            return None
        if self._parameters is None:  # Not sooner: sharding a model replaces them.
            self._parameters = list(self._model.parameters())
        return self._model.training, bytes([parameter.requires_grad for parameter in self._parameters])

    def _read_stopwatches(self, *, wait: bool) -> None:
        while self._unread and (wait or self._unread[0][0].is_ready()):
            stopwatch, work = self._unread.popleft()
            steps = self._counted if work.counted else self._plain
            steps.number += 1
            steps.seconds += stopwatch.seconds()
            steps.work.add(work)


class _Step:
    """One ``with`` block. It runs with cold caches, so it is kept leaner than a generator."""

    __slots__ = ("_counting", "_kind", "_meter", "_own", "_stopwatch")

    def __init__(self, meter: Meter, kind: Hashable, own: _Work | None) -> None:
        self._meter, self._kind, self._own = meter, kind, own

    def __enter__(self) -> None:
        if self._own is None:
            self._counting = self._meter._counting(self._kind)
            self._counting.__enter__()
        self._stopwatch = self._meter._begin()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        meter = self._meter
        try:
            if self._own is None:
                self._counting.__exit__(kind, error, traceback)
            else:
                meter._open[-1].add(self._own)
        finally:
            work = meter._open.pop()
        if error is None:
            meter._end(self._stopwatch, work)


def _ratio(amount: int, whole: float) -> float:
    return amount / whole if whole else 0.0
