"""`Meter`, which measures the steps of a training loop.

A step leaves the processor's caches cold, and each Python call or new object then costs microseconds. So the
path of a step that is already counted is flat, and works on plain tuples and lists.
"""

from __future__ import annotations

import math
import warnings
from collections import Counter, deque
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from numbers import Real
from operator import attrgetter
from os import PathLike
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from opcost.costs import ConventionLike
from opcost.counting.counter import SteadyCounter
from opcost.counting.registry import Rules
from opcost.errors import CountError, ReportError
from opcost.measure.precision import has_convolution_precision, matrix_precision
from opcost.profiling.ceilings import matrix_ceiling
from opcost.reports.hardware import Hardware, HardwareLike
from opcost.reports.interface import Report
from opcost.reports.report import Row
from opcost.torch_private.dispatch import unobserved
from opcost.training.device_span import DeviceSpan
from opcost.training.products import ProductObserver
from opcost.training.shapes import shapes_in

_MOST_UNREAD = 64
_PACKING = (
    "this step packs sequences, so its work depends on their lengths and not only on shapes. Pass "
    "key=int(lengths.sum()) to meter.step, or every step of these shapes is taken to cost what this one did"
)
_needs_gradient = attrgetter("requires_grad")

# Model FLOPs, hardware FLOPs, and whether any of it ran under a counter, and so slowly.
_Work = tuple[int, int, bool]
_NO_WORK: _Work = (0, 0, False)
# The number of some steps, and the sums of their seconds, model FLOPs and hardware FLOPs.
_StepSums = tuple[int, float, int, int]
_NO_STEPS: _StepSums = (0, 0.0, 0, 0)


class Meter:
    """Gives a training loop's step time, FLOP/s and utilisation. It counts one step of each input shape::

        meter = opcost.Meter(model)
        for batch in loader:
            with meter.step(batch):
                ...  # forward, backward, optimizer
            log(meter.metrics())

    Args:
        model: With one, a step is counted again when its mode or the parameters that train change.
        peak_flops: One device's best FLOP/s, or a device as `Report.on` takes it, such as ``"h100"``, whose
            rate in the dtype of the step's products is used. Left out, it is measured after the first step.
        skip_masked: Leave out the pairs that attention's masks hide, as fused kernels do.
        convention, strict, rules: As in `count`, but ``"matmul"`` is the usual convention for utilisation.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        *,
        peak_flops: float | HardwareLike | None = None,
        skip_masked: bool = False,
        convention: ConventionLike = "matmul",
        strict: bool = False,
        rules: Rules | None = None,
    ) -> None:
        if not (model is None or isinstance(model, nn.Module)):
            raise CountError(f"Meter takes a module or nothing, not {type(model).__name__}")
        if isinstance(peak_flops, str) and peak_flops.strip().lower() == "here":
            peak_flops = None
        self._hardware, self._peak = _device_or_rate(peak_flops)
        self._skips_masked = skip_masked
        self._options: dict[str, Any] = {"convention": convention, "strict": strict, "rules": rules}
        SteadyCounter(model, **self._options)  # Bad options are better found before the run.
        self._model = model
        self._parameters: list[nn.Parameter] | None = None
        self._measures_peak = peak_flops is None
        self._place: tuple[torch.device, torch.dtype] | None = None
        self._mostly_convolutions = False  # Whether they have most of the latest counted step's MACs.
        self._queue: torch.device | None = None  # The device, if its work is queued.
        self._known: dict[Hashable, _Work] = {}  # Each kind of step, without the steps inside it.
        self._work: _Work | None = None  # Of the innermost step in progress, with those that ended inside it.
        self._unread: deque[tuple[DeviceSpan, _Work]] = deque()
        self._totals = [_NO_STEPS, _NO_STEPS]  # Of the steps that were only timed, and of the counted ones.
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

        Work that depends on values, such as dropping layers at random, is taken to be that of the counted
        step. So under ``skip_masked``, masks that differ from batch to batch need a key, such as
        ``int(document_lengths.square().sum())``. A compiled model runs eagerly in a counted step, so its
        first timed step includes compiling.
        """
        kind: tuple[Any, ...] = (key, torch.is_grad_enabled())
        for value in inputs:
            if type(value) is Tensor and not value.is_nested:
                kind += (value.shape, value.dtype, value.requires_grad)
            else:
                kind += (shapes_in(value),)
        if (model := self._model) is not None:
            parameters = self._parameters or self._list_parameters(model)
            kind += (getattr(model, "training", False), bytes(map(_needs_gradient, parameters)))
        try:
            work = self._known.get(kind)
        except TypeError:
            raise CountError(f"key must be hashable, such as a number or a string, not {key!r}") from None
        return self._counting(kind, warns_of_packing=key is None) if work is None else _TimedBlock(self, work)

    def metrics(self) -> dict[str, float]:
        """Means over the steps since the last call, or the same again if there were none.

        Counting slows a step, so counted steps are left out if there are others. On a GPU, this waits for the
        steps to finish.

        These are the keys, and on many ranks each figure is this rank's:

        - ``step_seconds``: The time of the ``with`` block. Load the batch inside it to include the loading.
        - ``model_flops``: One step's forward and backward passes.
        - ``hardware_flops``: Those, plus recomputation and the optimizer's own products.
        - ``flops_per_second``: ``model_flops`` divided by ``step_seconds``.
        - ``peak_flops``: One device's peak rate, or 0 if none was given and no product has run. A measured
          peak is that of products, or of convolutions if they have most of the MACs, in the dtype that the
          step uses.
        - ``mfu`` and ``hfu``: The rates of model FLOPs and of hardware FLOPs, as shares of the peak.
        - ``counted_share``: The share of the steps that were counted. At 1, the times include the counting.
        """
        if self._unread:
            self._read_spans(wait=True)
        timed, counted = self._totals
        timed_steps, counted_steps = timed[0], counted[0]
        steps, seconds, model_flops, hardware_flops = timed if timed_steps else counted
        if steps:
            self._totals = [_NO_STEPS, _NO_STEPS]
            most = seconds * self._peak
            self._metrics = {
                "step_seconds": seconds / steps,
                "model_flops": model_flops / steps,
                "hardware_flops": hardware_flops / steps,
                "flops_per_second": model_flops / seconds if seconds else 0.0,
                "peak_flops": self._peak,
                "mfu": model_flops / most if most else 0.0,
                "hfu": hardware_flops / most if most else 0.0,
                "counted_share": counted_steps / (timed_steps + counted_steps),
            }
        if self._metrics is None:
            raise CountError("this Meter has no finished step: read it after `with meter.step(batch):` ends")
        return {**self._metrics}

    def _timing(self) -> AbstractContextManager[None]:
        """A step that is never counted itself: its work is that of the steps inside it."""
        return _TimedBlock(self, _NO_WORK)

    @contextmanager
    def _counting(self, kind: Hashable, warns_of_packing: bool) -> Iterator[None]:
        """Count the block's work instead of timing it, and keep the count for later steps of this kind."""
        products, counter = ProductObserver(), SteadyCounter(self._model, **self._options)
        with _TimedBlock(self, _NO_WORK):
            with products.pushed(), counter:
                yield
            self._report = report = counter.report
            if place := products.main:
                self._place, self._queue = place, _queue_of(place[0])
            if dtype := _main_dtype(report):
                self._mostly_convolutions = _is_mostly_convolutions(report)
                if self._hardware is not None:
                    self._peak = self._hardware.peak_flops("tf32" if self._uses_tf32() else dtype)
            if warns_of_packing and "aten._pack_padded_sequence" in report.by_op():
                warnings.warn(_PACKING, stacklevel=3)
            model_flops = self._flops(report.forward) + self._flops(report.backward)
            all_flops = self._flops(report)
            inner_model, inner_hardware, _ = self._work or _NO_WORK
            self._known[kind] = (model_flops - inner_model, all_flops - inner_hardware, False)
            self._work = (model_flops, all_flops, True)

    def _flops(self, part: Row | Report) -> int:
        if not self._skips_masked:
            return part.flops
        return part.flops - part.convention.weights["macs"] * part.cost.masked_macs

    def _list_parameters(self, model: nn.Module) -> list[nn.Parameter]:
        """List the parameters at the first step and not sooner, as sharding a model replaces them."""
        if self._parameters is None:
            self._parameters = list(model.parameters())
            self._queue = _queue_of(self._parameters[0].device) if self._parameters else None
        return self._parameters

    def _add(self, seconds: float, work: _Work) -> None:
        model_flops, hardware_flops, was_counted = work
        steps, time, model_sum, hardware_sum = self._totals[was_counted]
        self._totals[was_counted] = (
            steps + 1,
            time + seconds,
            model_sum + model_flops,
            hardware_sum + hardware_flops,
        )

    def _add_later(self, span: DeviceSpan, work: _Work) -> None:
        span.stop()
        self._unread.append((span, work))
        if len(self._unread) > _MOST_UNREAD:
            self._read_spans(wait=False)

    def _read_spans(self, *, wait: bool) -> None:
        while self._unread and (wait or self._unread[0][0].is_ready()):
            span, work = self._unread.popleft()
            self._add(span.seconds(), work)

    def _uses_tf32(self) -> bool:
        """Whether most of the MACs are float32 ones that torch's settings send to a GPU's tensor cores."""
        if self._place is None or self._place[0].type != "cuda":
            return False
        precision = matrix_precision(*self._place)
        return (precision.convolutions if self._mostly_convolutions else precision.products) == "tf32"

    def _measure_peak(self) -> None:
        if self._measures_peak and self._place is not None:
            with unobserved():
                self._peak = matrix_ceiling(*self._place, convolutions=self._mostly_convolutions)


class _TimedBlock:
    """One ``with`` block. The outermost is timed, and any other adds its work to the one around it."""

    __slots__ = ("_meter", "_outer", "_own", "_span", "_start")

    def __init__(self, meter: Meter, own: _Work) -> None:
        self._meter, self._own = meter, own

    def __enter__(self) -> None:
        meter = self._meter
        self._outer, meter._work = meter._work, self._own
        self._span = None if meter._queue is None or self._outer else DeviceSpan(meter._queue)
        self._start = perf_counter()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        seconds = perf_counter() - self._start
        meter, outer = self._meter, self._outer
        work = meter._work or _NO_WORK
        meter._work = outer
        if error is not None:
            return
        model_flops, hardware_flops, was_counted = work
        if outer:
            meter._work = (outer[0] + model_flops, outer[1] + hardware_flops, outer[2] or was_counted)
            return
        if self._span is None:
            meter._add(seconds, work)
        else:
            meter._add_later(self._span, work)
        if was_counted:
            meter._measure_peak()


def _device_or_rate(peak: object) -> tuple[Hardware | None, float]:
    if peak is None:
        return None, 0.0
    if isinstance(peak, Real) and 1 < float(peak) < math.inf:
        return None, float(peak)
    problem = f"peak_flops must be one device's FLOP/s, such as 989e12, or a device, not {peak!r}"
    if not isinstance(peak, Hardware | str | PathLike):
        raise CountError(problem)
    try:
        return Hardware.of(peak), 0.0
    except ReportError as error:
        raise CountError(f"{problem}: {error}") from error


def _main_dtype(report: Report) -> str | None:
    """The dtype of most of a step's MACs."""
    macs: Counter[str] = Counter()
    for entry in report.entries:
        macs.update(entry.macs_by_dtype or {report.setup.dtype: entry.cost.macs})
    return max(+macs, key=macs.__getitem__, default=None)


def _is_mostly_convolutions(report: Report) -> bool:
    return 2 * sum(e.cost.macs for e in report.entries if has_convolution_precision(e.op)) > report.macs


def _queue_of(device: torch.device) -> torch.device | None:
    return None if device.type in ("cpu", "meta") else device
