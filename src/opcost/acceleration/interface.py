"""`accelerate`, and the result through which a user extends or undoes it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, get_args

from opcost.acceleration.accelerator import Accelerator
from opcost.acceleration.graphs import ModelGraphs
from opcost.acceleration.misses import OnMiss
from opcost.acceleration.quantizer import checked_tolerance
from opcost.errors import OpcostError
from opcost.graph.widths import Quantize, bits_for
from opcost.reports.swaps import Swaps
from opcost.runtime.call import Backward, Call


def _checked_on_miss(value: OnMiss) -> OnMiss:
    if value not in get_args(OnMiss):
        raise OpcostError(f'on_miss must be "warn", "capture" or "raise", not {value!r}')
    return value


class Acceleration(Swaps):
    """The regions of a model's graph that `accelerate` gave to kernels, and what that gained."""

    def __init__(self, swaps: Swaps, accelerator: Accelerator, backward: Backward, cached: bool) -> None:
        super().__init__(**vars(swaps))
        self._accelerator, self._backward, self._cached = accelerator, backward, cached

    def add(
        self, args: Any = (), kwargs: Mapping[str, Any] | None = None, *, backward: Backward | None = None
    ) -> Acceleration:
        """Prepare for one more kind of call, such as one in another mode or dtype, or with other keywords.

        The new graphs are checked and timed as the first were, and the result describes them. By default,
        ``backward`` is as it was for `accelerate`.
        """
        if self._accelerator.is_undone:
            raise OpcostError("this acceleration was undone; call opcost.accelerate again")
        return self._accelerator.prepare(
            args, kwargs, self._backward if backward is None else backward, Acceleration
        )

    @property
    def cached(self) -> bool:
        """Whether all the graphs came from the cache on disk."""
        return self._cached

    @property
    def hits(self) -> int:
        """How many later calls of a module have run wholly on graphs. Generation makes one for each token."""
        return self._accelerator.graphs.tally.hits

    @property
    def on_miss(self) -> OnMiss:
        """What a call that no graph fits does: "warn", "capture" or "raise". It can be set at any time."""
        return self._accelerator.graphs.on_miss

    @on_miss.setter
    def on_miss(self, value: OnMiss) -> None:
        self._accelerator.graphs.on_miss = _checked_on_miss(value)

    @property
    def misses(self) -> dict[str, int]:
        """How many calls have run the original code, or part of it, for each reason."""
        return dict(self._accelerator.graphs.tally.misses)

    def explain(self) -> str:
        """Each graph's regions and the calls that are left to torch, with the reasons, in their order."""
        graphs = self._accelerator.graphs.compiled
        return "\n\n".join(f"Graph {number}. {graph}" for number, graph in enumerate(graphs, 1))

    def undo(self) -> None:
        """Take the graphs out of the model. Copies that were made of it keep theirs."""
        self._accelerator.undo()

    def __repr__(self) -> str:
        from opcost.reports.render import terminal  # Loading the renderers would lengthen each restart.

        return terminal.plain_text(terminal.swap_lines(self, terminal.terminal_width()))


def acceleration_of(
    call: Call, freeze: bool, quantize: Quantize | None = None, tolerance: float | None = None
) -> Swaps:
    """Measure what `accelerate` would gain on a call now, and leave the model as it was."""
    graphs = ModelGraphs(freeze, "warn", bits_for(quantize))
    accelerator = Accelerator(call.model, graphs, checked_tolerance(quantize, tolerance), will_serve=False)
    result = accelerator.prepare(call.args, call.kwargs, call.backward, Acceleration)
    result.undo()
    return Swaps(**{member.name: getattr(result, member.name) for member in fields(Swaps)})


def accelerate(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backward: Backward = False,
    freeze: bool = False,
    on_miss: OnMiss = "warn",
    quantize: Quantize | None = None,
    tolerance: float | None = None,
) -> Acceleration:
    """Capture a model as a graph of generated kernels, and keep that if it agrees and is faster.

    The model is changed in place, and keeps its classes, parameters and hooks. Print the result to see what
    was swapped and why the rest was left, and call its ``undo`` to take the graph out.

    Args:
        model: A module, or a function or method that calls modules. A whole training step, with its own
            backward pass and optimizer, works too. The checks leave its weights and optimizer as they were.
        args: An example of real inputs, as for `count`. The graph is checked and timed on it.
        kwargs: Its keyword arguments.
        backward: True, or a function from the output to the loss, to accelerate training. Without it the
            example runs with no gradients.
        freeze: A promise that the weights stay as they are, which allows packed and folded copies of them.
        on_miss: What a later call that no graph fits does. "warn" runs the original, and logs the first such
            call. "capture" captures and checks a graph for it, while the caller waits. "raise" runs the
            original and then raises `OpcostError`.
        quantize: "int8" or "int4", to run linear layers and convolutions on rounded copies of their weights,
            on a CPU. This changes the numbers, and implies ``freeze``.
        tolerance: With ``quantize``, the most relative error of the outputs to accept on the example. The
            layers that cost most accuracy stay wider until it is met. By default it is 0.05 for int8, and
            0.17 for int4.
    """
    graphs = ModelGraphs(freeze, _checked_on_miss(on_miss), bits_for(quantize))
    return Accelerator(model, graphs, checked_tolerance(quantize, tolerance)).prepare(
        args, kwargs, backward, Acceleration
    )
