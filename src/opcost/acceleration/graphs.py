"""An accelerated model's graphs, and the choice on each call between them and the original forward."""

from __future__ import annotations

import builtins
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx import GraphModule

from opcost.acceleration.hooks import collecting_hooks
from opcost.acceleration.misses import Form, OnMiss, Tally, form_of, in_terms_of_the_call, reason_for
from opcost.acceleration.probation import Probation
from opcost.acceleration.variants import SeenCall
from opcost.capture.backend import CompiledGraph
from opcost.capture.executable import Executable
from opcost.errors import OpcostError
from opcost.graph.freezing import FrozenValues, PackedWeights
from opcost.graph.observed import Watcher, watch
from opcost.graph.runner import GraphFunction
from opcost.graph.widths import FLOAT, Widths
from opcost.measure.timers import collector_paused
from opcost.runtime.scopes import Scopes
from opcost.torch_private.autograd_graph import works_for
from opcost.torch_private.compiled import is_forced_eager
from opcost.torch_private.dispatch import Args, Kwargs, Mode, active_modes
from opcost.torch_private.dynamo_frames import (
    CapturedFunction,
    TraceOptions,
    call_without_dynamo,
    is_from_first_graph,
)
from opcost.torch_private.dynamo_guards import Miss, MissKind
from opcost.torch_private.dynamo_saved_frames import FrameRecorder, SavedFrame
from opcost.torch_private.kernels import intercepted, needs_torch_operators
from opcost.torch_private.mode_switches import restoring_modes
from opcost.torch_private.module_state import global_hooks
from opcost.trials.values import held_tensors

_MOST_CAPTURING_CALLS = 16
_MODE = Miss(MissKind.INTERCEPTED, "a mode, a transform or a tracer has to see each operator")
_GLOBAL_HOOK = Miss(MissKind.INTERCEPTED, "a global hook has to see each module")
COMPILER_OFF = Miss(MissKind.COMPILER_OFF, "torch's compiler is turned off")


def _forward(model: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    return type(model).forward(model, *args, **kwargs)


class _CallInProgress:
    """One outermost call of an accelerated module, and how it has fared so far."""

    miss: Miss | None = None
    """Why it has run original code, if it has."""
    ran_graphs = is_capturing = is_counted = False
    may_capture = False
    """Whether a new graph could be checked during the call, which a backward pass can't be."""
    failed_graph: CompiledGraph | None = None

    def __init__(self, function: CapturedFunction, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        self.function, self.module, self.args, self.kwargs = function, module, args, kwargs

    @cached_property
    def form(self) -> Form:
        return form_of(self.module, self.args, self.kwargs)


class _ThreadState(threading.local):
    call: _CallInProgress | None = None


@dataclass
class Captures:
    """What a run that captures can take from disk, and the calls of modules in it that needed graphs."""

    saved: list[SavedFrame] | None = None
    """The frames from disk, or None if the cache isn't used."""
    calls: list[SeenCall] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    """The number of elements in each tensor that those calls were given."""


class _Run(NamedTuple):
    """One of `accelerate`'s own runs. A checkpoint's recomputation belongs to it, on whatever thread."""

    thread: int
    captures: Captures | None
    watcher: Watcher | None


class ModelGraphs:
    """The graphs of one acceleration. A deep copy of the model shares them, as weights are their inputs."""

    __slots__ = (
        "_capturing_calls",
        "_probations",
        "_run",
        "_shared",
        "_thread",
        "bits",
        "compiled",
        "counters",
        "forms",
        "is_preparing",
        "on_miss",
        "packed",
        "tally",
        "widths",
    )

    def __init__(self, freeze: bool, on_miss: OnMiss, bits: int) -> None:
        """With fewer `bits` than `FLOAT`, a graph copies no weights until it has been checked."""
        self.packed, self.is_preparing = PackedWeights() if freeze or bits < FLOAT else None, False
        self.bits = bits
        self.widths: Widths | None = None
        """The layers' widths, once they are quantised."""
        self.on_miss, self.tally = on_miss, Tally()
        self.compiled: list[CompiledGraph] = []
        self.counters: set[str] = set()
        """The names of the attributes whose numbers or sizes calls change."""
        self.forms: list[tuple[CapturedFunction, Form]] = []
        """The calls that graphs were captured for."""
        self._shared: dict[type, CapturedFunction] = {}
        self._thread = _ThreadState()
        self._run: _Run | None = None
        self._capturing_calls = 0
        self._probations: dict[Probation, Callable[[], None]] = {}

    def __deepcopy__(self, memo: Any) -> ModelGraphs:
        return self

    def frozen(self) -> list[FrozenValues]:
        """The values that each graph has computed from frozen weights."""
        return [graph.frozen for graph in self.compiled if graph.frozen]

    def quantize(self, widths: Widths | None) -> None:
        """Give the layers these widths. None undoes that."""
        assert self.packed is not None
        self.widths = widths
        for graph in self.compiled:
            graph.quantize(self.packed, widths)

    def note_copy(self, module: nn.Module, copy: nn.Module) -> None:
        """Give a deep copy's layers the widths of the original's, for any graph that is captured from it."""
        if (widths := self.widths) and widths.exceptions:
            pairs = zip(module.modules(), copy.modules(), strict=False)
            own = {id(twin): widths.exceptions.get(id(layer), widths.usual) for layer, twin in pairs}
            merged = {**widths.exceptions, **own}
            self.widths = widths._replace(
                exceptions={k: bits for k, bits in merged.items() if bits != widths.usual}
            )

    @contextmanager
    def unrounded(self) -> Iterator[None]:
        """Run no quantised layer inside the block. The graphs that it captures are quantised after."""
        with ExitStack() as stack:
            known = len(self.compiled)
            for graph in self.compiled:
                stack.enter_context(graph.unrounded())
            yield
        if self.packed and self.widths:
            for graph in self.compiled[known:]:
                graph.quantize(self.packed, self.widths)

    def _compiled(
        self, module: GraphModule, executable_of: Callable[[GraphModule], Executable]
    ) -> CompiledGraph:
        return CompiledGraph(module, None if self.bits < FLOAT else self.packed, executable_of)

    def function_for(self, module: nn.Module) -> CapturedFunction:
        """The function that holds a module's graphs. Leaf modules of one class share it, to capture once."""
        is_leaf = next(module.children(), None) is None
        if is_leaf and type(module) in self._shared:
            return self._shared[type(module)]
        # Dynamo keeps graphs with the code, and their functions among its globals.
        names = {"__name__": __name__, "__builtins__": vars(builtins)}
        captured = CapturedFunction(FunctionType(_forward.__code__.replace(), names), self)
        if is_leaf:
            self._shared[type(module)] = captured
        return captured

    @contextmanager
    def own_run(self, captures: Captures | None = None, watcher: Watcher | None = None) -> Iterator[None]:
        """Show this thread's calls inside the block to a watcher, or let them capture the graphs they lack.

        They capture if ``captures`` is given, and each call that lacked a graph is added to it.
        """
        self._run = _Run(threading.get_ident(), captures, watcher)
        try:
            yield
        finally:
            self._run = None

    def compile(
        self, module: GraphModule, discard: Callable[[], None], recorder: FrameRecorder | None
    ) -> GraphFunction:
        """Compile one of Dynamo's graphs. If a caller is waiting for it, its first run checks it."""

        def executable_of(module: GraphModule) -> Executable:
            executable = Executable.of(module, quantizes=self.bits < FLOAT)
            if recorder:
                recorder.add_graph(module, executable.dumps)
            return executable

        graph, probation = self._compiled(module, executable_of), None
        if (call := self._thread.call) and call.is_capturing:
            probation = Probation(graph, self.packed, self.widths)
            self._probations[probation] = discard
            self._count_capture(call)
        return self._add(graph, probation)

    def _count_capture(self, call: _CallInProgress) -> None:
        if not call.is_counted:
            call.is_counted = True
            self._capturing_calls += 1
            self.forms.append((call.function, call.form))

    def link(self, data: bytes, module_ids: dict[int, int]) -> GraphFunction:
        """Link a graph from disk."""
        executable = Executable.loads(data, module_ids)
        return self._add(self._compiled(executable.module, lambda _: executable), None)

    def _add(self, graph: CompiledGraph, probation: Probation | None) -> GraphFunction:
        """Keep a graph, and return the function that Dynamo's bytecode calls for it."""
        self.compiled.append(graph)
        thread = self._thread  # Dynamo keeps the function, so that mustn't hold the model.

        def run(*inputs: Any) -> Any:
            failure = probation.failure_on(inputs) if probation else None
            if (call := thread.call) and failure:
                call.miss = call.miss or failure
            elif call:
                call.ran_graphs = True
            try:
                return graph(*inputs)
            except Exception:
                if call:
                    call.failed_graph = graph
                raise

        return restoring_modes(graph.module, run)

    def discard_failed(self) -> None:
        """Forget the graphs that failed their check during a call, so that `add` can capture them afresh."""
        for probation in [probation for probation in self._probations if probation.failure]:
            self._probations.pop(probation)()

    def may_capture(self, miss: Miss | None) -> bool:
        """Return whether the call in progress should capture a frame that has no graph."""
        if self.on_miss != "capture" or self.is_preparing or (call := self._thread.call) is None:
            return False
        return call.is_capturing or (miss is not None and call.may_capture)

    def start_capture(self) -> TraceOptions | None:
        """Let the call in progress capture, unless too many calls have."""
        call = self._thread.call
        assert call is not None
        if not call.is_capturing:
            if self._capturing_calls >= _MOST_CAPTURING_CALLS:
                return None
            call.is_capturing = True
        return TraceOptions(self.counters, collecting_hooks(call.module))

    def note_miss(self, miss: Miss) -> None:
        """Keep the first reason why the call in progress runs original code."""
        if (call := self._thread.call) and not call.miss:
            known = [form for function, form in self.forms if function is call.function]
            call.miss = in_terms_of_the_call(miss, call.form, known)

    def call(self, function: CapturedFunction, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        """Run a module through its graphs, or run the original and count a miss."""
        watcher, run = watch.watcher, self._run
        if run is not None and works_for(run.thread):
            if run.captures is not None and not _obstacle(observed=False):
                return self._capture(_CallInProgress(function, module, args, kwargs), run.captures)
            watcher = run.watcher
        if watcher is None:
            return self._call(function, module, args, kwargs, observed=False)
        with watcher.watching(), watcher.calling(module):
            return self._call(function, module, args, kwargs, observed=True)

    def _capture(self, call: _CallInProgress, captures: Captures) -> Any:
        """Run one of our own calls, and capture the graphs that it lacks."""
        known, form = len(self.compiled), call.form
        seen = SeenCall.of(call.module, call.args, call.kwargs)
        sizes = [tensor.numel() for _, tensor in held_tensors((call.args, call.kwargs), "")]
        options = TraceOptions(self.counters, collecting_hooks(call.module), captures.saved)
        with collector_paused():  # Most of what a trace makes lives to its end.
            result = call.function.capture(options, call.module, call.args, call.kwargs)
            if len(self.compiled) > known:
                gc.collect(1)  # The graph then passes both young generations in one step.
        if len(self.compiled) > known:
            self.forms.append((call.function, form))
            captures.sizes += sizes
            if seen:
                captures.calls.append(seen)
        return result

    def _call(
        self, function: CapturedFunction, module: nn.Module, args: Args, kwargs: Kwargs, observed: bool
    ) -> Any:
        thread = self._thread
        if thread.call:  # A layer with graphs of its own is part of the model's call.
            return self._run_call(function, module, args, kwargs, observed)
        call = _CallInProgress(function, module, args, kwargs)
        call.may_capture = not (observed or torch.is_grad_enabled())
        try:
            thread.call = call
            result = self._run_call(function, module, args, kwargs, observed)
        except (IndexError, RuntimeError) as error:
            # A graph makes its Python effects last, so only the original makes those that precede an error.
            if _has_had_no_effect(call, error):
                call_without_dynamo(_forward, module, args, kwargs)
            raise
        finally:
            thread.call = None
        if call.is_capturing:  # One that raised with no new graph isn't counted, as a bad request may recur.
            self._count_capture(call)
        if call.miss:
            reason = reason_for(call.miss, call.ran_graphs)
            self.tally.count_miss(reason, warns=not self.is_preparing and self.on_miss != "raise")
            if self.on_miss == "raise" and not self.is_preparing:
                raise OpcostError(f"an accelerated call missed its graphs: {reason}")
        elif call.ran_graphs:
            self.tally.hits += 1
        return result

    def _run_call(
        self, function: CapturedFunction, module: nn.Module, args: Args, kwargs: Kwargs, observed: bool
    ) -> Any:
        if not (obstacle := _obstacle(observed)):
            return function.run(observed, module, args, kwargs)
        # Our own observers run the original on purpose, so that a count's figures don't change.
        if not any(isinstance(mode, Mode) for mode in active_modes()):
            self.note_miss(obstacle)
        return call_without_dynamo(_forward, module, args, kwargs)


def _has_had_no_effect(call: _CallInProgress, error: Exception) -> bool:
    """Return whether a call has failed in its first graph, which has changed nothing."""
    return bool(call.failed_graph and call.failed_graph.is_repeatable()) and is_from_first_graph(error)


def _obstacle(observed: bool) -> Miss | None:
    """Return a reason to run the original that Dynamo's guards can't see, if there is one."""
    if is_forced_eager():
        return COMPILER_OFF
    if needs_torch_operators() or (intercepted() and not observed):
        return _MODE
    for hook in global_hooks():
        if not isinstance(getattr(hook, "__self__", None), Scopes):
            return _GLOBAL_HOOK
    return None
