"""Counting or profiling the model that a command names."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import opcost
from opcost.cli.messages import Progress, log
from opcost.costs import Convention
from opcost.errors import OpcostError
from opcost.loaders.inputs import parse_convention
from opcost.loaders.options import ModelOptions
from opcost.reports.interface import Report

if TYPE_CHECKING:  # These load torch.
    from opcost.graph.widths import Quantize
    from opcost.loaders.workload import Request, Workload


@contextmanager
def _working() -> Iterator[None]:
    """Show progress, and keep whatever the model prints out of the report on standard output."""
    with Progress(), redirect_stdout(sys.stderr):
        yield


@dataclass(frozen=True, kw_only=True)
class ModelCommand(ModelOptions):
    """A model's name and options, as the user typed them."""

    model: str
    convention: str | None = None
    strict: bool = False
    freeze: bool = False
    quantize: Quantize | None = None
    tolerance: float | None = None

    def check(self) -> None:
        """Raise for an option that can't be read, before any model is built."""
        self.request(timed=False)
        self._convention()

    def count(self) -> Report:
        """Count the model."""
        with _working():
            request = self.request(timed=False)
            return self._run(opcost.count, request)

    def profile(
        self,
        threads: int | None = None,
        repeats: int | None = None,
        accelerate: bool = False,
        remedies: bool = True,
    ) -> Report:
        """Profile the model, and then accelerate it if asked."""
        if accelerate and self.model.strip().lower().endswith(".pt2"):
            raise OpcostError("an exported graph can't be changed; name file.py:factory to --accelerate")
        self._check_weights(accelerate)
        with _working():
            request = self.request(timed=True)
            import torch

            if threads:
                torch.set_num_threads(threads)
            return self._run(partial(self._profile, repeats, accelerate, remedies), request)

    def _check_weights(self, accelerate: bool) -> None:
        """Raise if --freeze, --quantize or --tolerance doesn't go with the other options."""
        option = "--quantize" if self.quantize else "--freeze"
        is_frozen = self.quantize or self.freeze
        if self.quantize not in (None, "int8", "int4"):
            raise OpcostError(f"--quantize takes int8 or int4, not {self.quantize!r}")
        if is_frozen and not accelerate:
            raise OpcostError(f"{option} is an option of --accelerate; give both")
        if is_frozen and self.backward:
            raise OpcostError(f"frozen weights can't be trained; leave out {option} or --backward")
        if self.tolerance is not None and not self.quantize:
            raise OpcostError("--tolerance is an option of --quantize; give both")
        if self.tolerance is not None and not 0 < self.tolerance < math.inf:
            raise OpcostError(
                f"--tolerance takes a relative error above 0, such as 0.05, not {self.tolerance:g}"
            )

    def _profile(
        self,
        repeats: int | None,
        accelerate: bool,
        remedies: bool,
        model: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        backward: bool,
        **options: Any,
    ) -> Report:
        """Profile a built model. If that tries `accelerate` as a remedy, the same result is shown."""
        from opcost.acceleration.interface import acceleration_of
        from opcost.profiling.profiler import profile_call
        from opcost.runtime.call import Call

        call = Call.of(model, args, kwargs, backward)
        report, accelerations = profile_call(call, repeats=repeats, remedies=remedies, **options)
        if not accelerate:
            return report
        if self.quantize or self.freeze not in accelerations:
            log.info("accelerating the model")
            accelerations[self.freeze] = acceleration_of(call, self.freeze, self.quantize, self.tolerance)
        return replace(report, accelerated=accelerations[self.freeze])

    def _convention(self) -> Convention:
        return Convention.of(parse_convention(self.convention or "standard"))

    def _run(self, verb: Callable[..., Report], request: Request) -> Report:
        """Load the model, run `count` or `profile` on it, and add the loader's notes to the report."""
        from opcost.loaders.attempts import load_and_run

        options = {"backward": self.backward, "convention": self._convention(), "strict": self.strict}

        def run(workload: Workload) -> tuple[Workload, Report]:
            with workload.running(self.model, self.backward):
                return workload, verb(workload.model, workload.args, workload.kwargs, **options)

        workload, report = load_and_run(self.model, request, run)
        remarks = (note for remark in workload.remarks for note in remark(report))
        notes = tuple(dict.fromkeys((*workload.notes, *workload.size_notes, *remarks, *report.setup.notes)))
        setup = replace(report.setup, model=self.model, notes=notes, batch=workload.batch)
        return replace(report, setup=setup)
