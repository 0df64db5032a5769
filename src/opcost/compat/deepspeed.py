"""DeepSpeed's profiler interface: ``from opcost.compat.deepspeed import FlopsProfiler``.

FLOPs follow the ``"standard"`` convention.

As in DeepSpeed, only the forward passes of the model's modules count, so a loss outside them doesn't. If none
of them is called, all the work counts. A duration is the sum of the operators' times, without the Python
between them. The printed profile has a layout of its own.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from opcost.compat.common import checked_module, eval_mode
from opcost.compat.deepspeed_units import (
    bytes_to_string,
    duration_to_string,
    flops_to_string,
    macs_to_string,
    number_to_string,
    params_to_string,
)
from opcost.counting import Counter
from opcost.errors import CountError
from opcost.reports.report import lineage
from opcost.reports.units import printable
from opcost.runtime.call import Call, state_of
from opcost.runtime.observer import Observer
from opcost.runtime.scopes import Place
from opcost.runtime.snapshot import Snapshot
from opcost.torch_private import dispatch
from opcost.torch_private.dispatch import Args, Kwargs, Operator

__all__ = [
    "FlopsProfiler",
    "bytes_to_string",
    "duration_to_string",
    "flops_to_string",
    "get_model_profile",
    "macs_to_string",
    "number_to_string",
    "params_to_string",
]

_ROOT = "model"  # The model is wrapped under this name, to tell its own work from the work around it.


@dataclass
class _ModuleTotals:
    """The totals of one module, including its children."""

    type: str = ""
    params: int = 0
    macs: int = 0
    flops: int = 0
    seconds: float = 0.0


class FlopsProfiler:
    """A drop-in for DeepSpeed's profiler, which counts forward passes from `start_profile` to `stop_profile`.

    Args:
        model: The module to count.
        ds_engine: Accepted for compatibility, and not used.
        recompute_fwd_factor: Accepted for compatibility, and not used.

    Raises:
        CountError: ``model`` isn't a module, or a total is read before `start_profile`.
    """

    def __init__(self, model: nn.Module, ds_engine: Any = None, recompute_fwd_factor: float = 0.0) -> None:
        self.model = checked_module(model)
        self.ds_engine = ds_engine
        self.recompute_fwd_factor = recompute_fwd_factor
        self.started = False  # True from `start_profile` until `end_profile`.
        self._ignored: Collection[type] = ()
        self._observers: tuple[Counter, _ModuleTimer] | None = None
        self._running: ExitStack | None = None

    def start_profile(self, ignore_list: Collection[type] | None = None) -> None:
        """Start counting from zero. Modules of a type in ``ignore_list`` get no row, but still count."""
        self.stop_profile()
        holder = nn.ModuleDict({_ROOT: self.model})
        counter, clock = Counter(holder), _ModuleTimer(holder)
        with ExitStack() as stack:
            stack.enter_context(clock.observing())  # Beneath the counter, so that counting isn't timed.
            stack.enter_context(counter)
            self._running = stack.pop_all()
        self._observers = counter, clock
        self._ignored = ignore_list or ()
        self.started = True

    def stop_profile(self) -> None:
        """Stop counting, and keep the figures."""
        running, self._running = self._running, None
        if running is not None:
            running.close()

    def reset_profile(self) -> None:
        """Set the figures to zero."""
        was_running, was_started = self._running is not None, self.started
        self.start_profile(self._ignored)
        self.started = was_started
        if not was_running:
            self.stop_profile()

    def end_profile(self) -> None:
        """Stop counting. Nothing is left on the model."""
        self.stop_profile()
        self.started = False

    def get_total_flops(self, as_string: bool = False) -> Any:
        """Return the FLOPs: as an integer, or with ``as_string`` as text such as "4.09 G"."""
        flops = self._figures()[_ROOT].flops
        return number_to_string(flops) if as_string else flops

    def get_total_macs(self, as_string: bool = False) -> Any:
        """Return the MACs: as an integer, or with ``as_string`` as text such as "4.09 GMACs"."""
        macs = self._figures()[_ROOT].macs
        return macs_to_string(macs) if as_string else macs

    def get_total_duration(self, as_string: bool = False) -> Any:
        """Return the seconds spent in operators: as a float, or with ``as_string`` as text such as "4 ms"."""
        seconds = self._figures()[_ROOT].seconds
        return duration_to_string(seconds) if as_string else seconds

    def get_total_params(self, as_string: bool = False) -> Any:
        """Return the parameter count: as an integer, or with ``as_string`` as text such as "25.56 M"."""
        params = self._figures()[_ROOT].params
        return params_to_string(params) if as_string else params

    def print_model_profile(
        self,
        profile_step: int = 1,
        module_depth: int = -1,
        top_modules: int = 1,
        detailed: bool = True,
        output_file: str | None = None,
    ) -> None:
        """Print the totals, the top types of module at each depth, and optionally every module.

        Nothing is printed unless a profile has been started and not yet ended.

        Args:
            profile_step: The step number to show in the heading.
            module_depth: The deepest level at which to rank types of module, or -1 for all levels.
            top_modules: How many types to list at each level.
            detailed: Whether to add a line for every module.
            output_file: A path to write the text to, in place of printing it.
        """
        if not self.started:
            return
        figures = self._figures()
        lines = [f"Forward pass at step {profile_step}: {_describe(figures[_ROOT])}", ""]
        lines += self._top_types(figures, module_depth, top_modules)
        if detailed:
            lines.append("")
            for name, row in figures.items():
                indent = "  " * name.count(".")
                lines.append(f"{indent}{name.rpartition('.')[2]} ({row.type}): {_describe(row)}")
        text = "\n".join(map(printable, lines))
        if output_file:
            Path(output_file).parent.mkdir(parents=True, exist_ok=True)
            Path(output_file).write_text(text + "\n", encoding="utf-8")
        else:
            print(text)

    def print_model_aggregated_profile(self, module_depth: int = -1, top_modules: int = 1) -> None:
        """Print the types of module with the most parameters, MACs and time, at each depth.

        Args:
            module_depth: The deepest level to show, or -1 for all levels.
            top_modules: How many types to list at each level.
        """
        print("\n".join(map(printable, self._top_types(self._figures(), module_depth, top_modules))))

    @staticmethod
    def _top_types(figures: Mapping[str, _ModuleTotals], module_depth: int, top: int) -> Iterator[str]:
        """Yield the lines that list the ``top`` types of module at each depth."""
        depths: dict[int, list[_ModuleTotals]] = defaultdict(list)
        for name, row in figures.items():
            if module_depth < 0 or name.count(".") <= module_depth:
                depths[name.count(".")].append(row)
        for depth, rows in sorted(depths.items()):
            yield f"Most at depth {depth}"
            for field, unit in (("params", ""), ("macs", "MACs"), ("seconds", "s")):
                sums: dict[str, float] = defaultdict(float)
                for row in rows:
                    sums[row.type] += getattr(row, field)
                best = sorted(sums, key=sums.__getitem__, reverse=True)[:top]
                listed = (f"{kind} {number_to_string(sums[kind])}{unit}".rstrip() for kind in best)
                yield f"  {field}: {', '.join(listed)}"

    def _figures(self) -> dict[str, _ModuleTotals]:
        """Return the totals of each module that gets a row, by name."""
        if self._observers is None:
            raise CountError("this FlopsProfiler hasn't counted yet: call start_profile() first")
        counter, clock = self._observers
        report = counter.report
        rows = report.by_module()
        figures = {}
        for name, module in self.model.named_modules(prefix=_ROOT):
            if name == _ROOT or type(module) not in self._ignored:
                # If no module was called, count all the work between the start and the stop.
                source = name if name != _ROOT or any(row.calls for row in rows.values()) else ""
                forward = rows[source].forward
                figures[name] = _ModuleTotals(
                    type(module).__name__,
                    rows[name].params,
                    forward.macs,
                    forward.flops,
                    clock.seconds[source],
                )
        return figures


def get_model_profile(
    model: nn.Module,
    input_shape: tuple[int, ...] | None = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    print_profile: bool = True,
    detailed: bool = True,
    module_depth: int = -1,
    top_modules: int = 1,
    warm_up: int = 1,
    as_string: bool = True,
    output_file: str | None = None,
    ignore_modules: Collection[type] | None = None,
    mode: str = "forward",
) -> tuple[Any, Any, Any]:
    """Count one call of a model in eval mode, as DeepSpeed's function does, and leave the model as it was.

    Args:
        model: The module to count.
        input_shape: The shape of a tensor of zeros to use as the only positional argument.
        args: Positional arguments, used if there is no ``input_shape``.
        kwargs: Keyword arguments.
        print_profile: Whether to print the profile.
        detailed: Whether the printed profile has a line for every module.
        module_depth: The deepest level at which it ranks types of module, or -1 for all levels.
        top_modules: How many types it lists at each level.
        warm_up: The number of runs before the one that is timed.
        as_string: Whether to return the figures as text such as "4.09 G".
        output_file: A path to write the profile to, in place of printing it.
        ignore_modules: Module classes that get no row. Their work still counts.
        mode: "forward", or "generate" to call ``model.generate``.

    Returns:
        The FLOPs, the MACs and the number of parameters.

    Raises:
        CountError: ``model`` isn't a module, ``mode`` is unknown, or no input is given.
    """
    if is_lazy := any(map(nn.parameter.is_lazy, state_of(checked_module(model)))):
        model = copy.deepcopy(model)  # A lazy module's first call can't be undone.
    profiler = FlopsProfiler(model)
    if mode not in ("forward", "generate"):
        raise CountError(f"mode must be 'forward' or 'generate', not {mode!r}")
    if input_shape is not None:
        like = next(model.parameters(), torch.empty(0))
        args = [torch.zeros(input_shape, dtype=like.dtype, device=like.device)]
    if not (len(args) or kwargs):
        raise CountError("the model has no input: give input_shape, args or kwargs")
    call = Call(model if mode == "forward" else getattr(model, mode), tuple(args), dict(kwargs or {}), False)
    with eval_mode(model), ExitStack() as stack:
        if is_lazy:
            with torch.random.fork_rng(devices=[]):
                call.run()
        for _ in range(max(warm_up, 0) + 1):  # Each starts from zero, so the last one's figures stay.
            with Snapshot(call).watching(), stack:
                profiler.start_profile(ignore_modules)
                stack.callback(profiler.stop_profile)
                call.run()
    if print_profile:
        profiler.print_model_profile(warm_up, module_depth, top_modules, detailed, output_file)
    totals = profiler.get_total_flops, profiler.get_total_macs, profiler.get_total_params
    flops, macs, params = (total(as_string) for total in totals)
    return flops, macs, params


class _ModuleTimer(Observer):
    """An observer that sums the seconds of forward operators in each module, including its children."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.seconds: dict[str, float] = defaultdict(float)

    def observe(self, place: Place, op: Operator, args: Args, kwargs: Kwargs, inputs: list[Tensor]) -> Any:
        start = _now(inputs)
        out = dispatch.run(op, args, kwargs, inputs)
        seconds = _now(inputs) - start
        if place.phase == "forward":
            for name in lineage(place.module):
                self.seconds[name] += seconds
        return out


def _now(inputs: list[Tensor]) -> float:
    """Read the clock, after waiting for the first input's device if it is an accelerator."""
    if inputs and not (inputs[0].is_cpu or inputs[0].is_meta):
        torch.accelerator.synchronize(inputs[0].device)
    return perf_counter()


def _describe(row: _ModuleTotals) -> str:
    rate = row.flops / row.seconds if row.seconds else 0
    figures = {"MACs": row.macs, "FLOPs": row.flops, "s": row.seconds, "FLOP/s": rate}
    parts = (f"{number_to_string(amount)}{unit}" for unit, amount in figures.items())
    return ", ".join([f"{params_to_string(row.params)} params", *parts])
