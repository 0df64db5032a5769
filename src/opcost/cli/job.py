"""Counting or profiling the model that a command names."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import opcost
from opcost.cli.inputs import parse_convention, parse_float_dtype, parse_inputs
from opcost.cli.messages import Progress, log
from opcost.costs import Convention
from opcost.errors import OpcostError

if TYPE_CHECKING:
    from opcost.cli.models import Request
    from opcost.reports import Report


@dataclass(frozen=True)
class Job:
    """A model's name and options, as the user typed them."""

    model: str
    inputs: list[str] | None = None
    batch: int | None = None
    seq: int | None = None
    decode: int | None = None
    dtype: str | None = None
    device: str | None = None
    backward: bool = False
    pretrained: bool = False
    trust_remote_code: bool = False
    convention: str | None = None
    strict: bool = False

    def count(self) -> Report:
        """Count the model."""
        with Progress():
            request = self.request(timed=False)
            from opcost.cli.models.known_values import known_values
            from opcost.cli.models.workload import ValuesNeeded

            with suppress(ValuesNeeded):
                return self._run(opcost.count, request)
            with known_values():  # Several times slower, so only the second try.
                return self._run(opcost.count, request)

    def profile(self, threads: int | None = None, repeats: int | None = None) -> Report:
        """Profile the model."""
        with Progress():
            request = self.request(timed=True, threads=threads)
            return self._run(partial(opcost.profile, repeats=repeats), request)

    def _run(self, verb: Callable[..., Report], request: Request) -> Report:
        from opcost.cli.models import load_workload

        convention = Convention.of(parse_convention(self.convention or "standard"))
        log.debug("building %s", self.model)
        workload = load_workload(self.model, request)
        log.debug("running the model")
        with workload.running(self.model, self.backward):
            report = verb(
                workload.model,
                workload.args,
                workload.kwargs,
                backward=self.backward,
                convention=convention,
                strict=self.strict,
            )
        notes = (*workload.notes, *report.setup.notes)
        return replace(report, setup=replace(report.setup, model=self.model, notes=notes))

    def request(self, timed: bool, threads: int | None = None) -> Request:
        """Read the options. What can be checked without torch is checked first."""
        inputs = parse_inputs(self.inputs or ())
        dtype = parse_float_dtype(self.dtype) if self.dtype else None
        if self.decode and self.backward:
            raise OpcostError("--decode generates without gradients; leave out --backward")
        for spec in inputs:
            if self.batch and spec.shape[:1] != (self.batch,):
                raise OpcostError(
                    f"--batch {self.batch} disagrees with --input; put the batch in the shape alone"
                )

        log.debug("loading torch")
        import torch

        from opcost.cli.models import Request
        from opcost.cli.models.workload import parse_device

        if threads:
            torch.set_num_threads(threads)
        return Request(
            inputs=inputs,
            batch=self.batch,
            seq=self.seq,
            decode=self.decode,
            dtype=getattr(torch, dtype) if dtype else None,
            device=parse_device(self.device, timed) if self.device else None,
            backward=self.backward,
            timed=timed,
            pretrained=self.pretrained,
            trust_remote_code=self.trust_remote_code,
        )
