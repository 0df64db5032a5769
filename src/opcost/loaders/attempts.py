"""Loading a model and running it, with slower fallbacks if the quickest way fails."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import TypeVar

import torch

from opcost.counting.known_values import known_values
from opcost.errors import OpcostError
from opcost.loaders.allocation import seeded
from opcost.loaders.names import load_workload
from opcost.loaders.workload import Request, ValuesNeeded, Workload

log = logging.getLogger("opcost")
_ResultT = TypeVar("_ResultT")


def load_and_run(
    name: str, request: Request, run: Callable[[Workload], _ResultT], with_values: bool = False
) -> _ResultT:
    """Build the model called ``name``, and return the result of ``run`` on its `Workload`.

    A failure is retried in a slower way if one could help: by tracking the values of meta buffers while the
    model is built (which ``with_values`` does from the start), by trying other guesses at the inputs, or by
    moving a small model to the CPU.
    """
    notes: list[str] = []
    while True:
        workload = None
        try:
            with seeded(), ExitStack() as guards:
                log.debug("building %s", name)
                with known_values() if with_values else nullcontext():
                    workload = load_workload(name, request, guards)
                workload.notes += notes
                log.debug("running the model")
                return run(workload)
        except OpcostError as error:
            if isinstance(error, ValuesNeeded) and not with_values:
                with_values = True
            elif workload and workload.may_search and not request.search and error.__cause__:
                request = replace(request, search=True)
            elif isinstance(error, ValuesNeeded) and error.may_use_cpu:
                log.warning(
                    "%s needs real values, so it now runs on the CPU, which can take minutes; "
                    "--device meta forbids that",
                    name,
                )
                with_values, request = False, replace(request, device=torch.device("cpu"))
                notes = [
                    "Its path depends on values, so it ran on the CPU. Trained weights may take another."
                ]
            else:
                raise
