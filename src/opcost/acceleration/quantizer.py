"""Rounding an accelerated model's layers to 8 or 4 bits, within a budget for the error of its outputs."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

import torch

from opcost.acceleration import fidelity
from opcost.acceleration.budget import widths_within
from opcost.acceleration.fidelity import Fidelity
from opcost.acceleration.graphs import ModelGraphs
from opcost.backends.cpu import products
from opcost.errors import OpcostError
from opcost.graph.freezing import source_bytes
from opcost.graph.nodes import spec_of
from opcost.graph.regions import Region
from opcost.graph.widths import FLOAT, Layer, Quantize, Widths, layer_of
from opcost.lowering.sizes import hint, product
from opcost.reports import units
from opcost.reports.swaps import Quantization, WiderLayer
from opcost.trials.discovery import Participants
from opcost.trials.trial import Trial

DEFAULT_TOLERANCES = {"int8": 0.05, "int4": 0.17}
_PROBED_CALLS = 3

log = logging.getLogger("opcost")


class OverBudget(Exception):
    """Raised if no layer can be quantised. The message gives the reason."""


def checked_tolerance(quantize: Quantize | None, tolerance: float | None) -> float:
    """Return the tolerance that applies, or raise `OpcostError` for one that makes no sense."""
    if tolerance is None:
        return DEFAULT_TOLERANCES[quantize] if quantize else 0.0
    if quantize is None:
        raise OpcostError(
            'tolerance is a budget for the error of quantize; give quantize="int8" or "int4" too'
        )
    if isinstance(tolerance, bool) or not isinstance(tolerance, int | float) or not 0 < tolerance < 1e300:
        raise OpcostError(f"tolerance must be a relative error above 0, such as 0.05, not {tolerance!r}")
    return float(tolerance)


class Quantizer:
    """Chooses the widths of a model's layers on one example, and links the graphs with them."""

    def __init__(self, graphs: ModelGraphs, example: Participants, trial: Trial, tolerance: float) -> None:
        self._graphs, self._example, self._trial, self._tolerance = graphs, example, trial, tolerance
        self._names = {id(module): name for module, name in example.names().items()}
        self._latest: tuple[Widths, Fidelity] | None = None
        with trial.running(lambda: nullcontext(example.call)) as call:
            self._original = fidelity.record(example, call)

    def run(self, known: Quantization | None, known_error: float | None) -> tuple[Quantization, float]:
        """Quantise the graphs, and return a description and the error. Raises `OverBudget`.

        A choice that is `known` from disk is kept if it gives the very same error, and so has the same
        weights.
        """
        assert self._graphs.packed is not None
        with self._graphs.packed.keeping():
            widths = self._chosen(known, known_error)
            found = self._measure(widths)
        return self._description(widths, found), found.error

    def _chosen(self, known: Quantization | None, known_error: float | None) -> Widths:
        if (widths := self._graphs.widths) is not None:  # The calls of earlier examples keep their results.
            if (error := self._error(widths)) > self._tolerance:
                raise OverBudget(self._too_far("the layers as they are quantised give", error))
            return widths
        if known and self._error(self._widths_of(known)) == known_error:
            return self._widths_of(known)
        return self._search()

    def _search(self) -> Widths:
        log.info("measuring the error of quantising")
        narrowest = Widths(self._graphs.bits)
        error, sizes = self._error(narrowest), self._sizes()
        if not sizes:
            raise OverBudget("no layer can be quantised: that takes a weight of 32 x 32 or more, on a CPU")
        if error > self._tolerance:
            log.info("finding the layers that cost most accuracy")
        probe = partial(self._error, most_calls=_PROBED_CALLS)
        widths = widths_within(self._tolerance, narrowest.usual, sizes, self._error, probe)
        if widths is None or self._error(widths) > self._tolerance:
            raise OverBudget(
                self._too_far(f"no mix of layers is accurate enough; all in int{narrowest.usual} give", error)
            )
        return widths

    def _too_far(self, what: str, error: float) -> str:
        amount = (
            f"an error of {units.percent(error, 1)}" if math.isfinite(error) else "outputs of another form"
        )
        return f"{what} {amount}, where the tolerance is {self._tolerance * 100:.3g}%"

    def _error(self, widths: Widths, most_calls: float = math.inf) -> float:
        return self._measure(widths, most_calls).error

    def _measure(self, widths: Widths, most_calls: float = math.inf) -> Fidelity:
        """Link the graphs with these widths, and compare a run with the original's."""
        if self._latest is None or self._latest[0] != widths:
            self._graphs.quantize(widths)
            with self._trial.running() as call:
                found = fidelity.record(self._example, call, self._original, most_calls)
            if (outcome := fidelity.compare(self._original, found)) is None:
                raise OverBudget("its error can't be measured, as the call gives no tensor or number")
            self._latest = widths, outcome
        return self._latest[1]

    def _rounded_regions(self) -> Iterator[Region]:
        steps = (step for graph in self._graphs.compiled if graph.link for step in graph.link.steps)
        regions = (step for step in steps if isinstance(step, Region) and step.format)
        return (region for region in regions if products.FORMATS[region.format].bits)

    def _sizes(self) -> dict[Layer, int]:
        """Return the number of weights in each layer that is quantised now."""
        sizes: dict[Layer, int] = {}
        for region in self._rounded_regions():
            sizes[layer_of(region)] = max(sizes.get(layer_of(region), 0), _weights_in(region))
        return sizes

    def _widths_of(self, known: Quantization) -> Widths:
        modules = {name: module for module, name in self._names.items()}
        wider = {modules.get(layer.module, 0): 8 if layer.dtype == "int8" else FLOAT for layer in known.wider}
        return Widths(known.bits, wider)

    def _description(self, widths: Widths, found: Fidelity) -> Quantization:
        copies = {id(copy): copy for values in self._graphs.frozen() for copy in values.tensors()}.values()
        rounded = [copy for copy in copies if copy.dtype == torch.uint8 and source_bytes(copy)]
        before, after = sum(map(source_bytes, rounded)), sum(copy.nbytes for copy in rounded)
        wider = tuple(
            WiderLayer(name, "int8" if widths.exceptions[module] == 8 else "float")
            for module, name in self._names.items()
            if module in widths.exceptions
        )
        return Quantization(widths.usual, self._tolerance, len(rounded), before, after, wider, *found[1:])


def _weights_in(region: Region) -> int:
    return sum(hint(product(spec_of(weight).shape)) for weight in region.packed)
