"""Two observers of a run: one records all about each operator call, and the other only times the calls."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from opcost.counting.pricing import Pricer
from opcost.graph.observed import Watcher, module_id_of
from opcost.graph.regions import GraphStep
from opcost.measure.timers import Span, Timer
from opcost.profiling.frames import FrameRecorder, checkpoint_line, is_constant, is_plain_tensor
from opcost.profiling.masks import has_causal_mask
from opcost.profiling.records import ModuleRun, OperatorCall, TensorInfo
from opcost.reports.report import lineage
from opcost.runtime.observer import Observer
from opcost.runtime.scopes import Place, Scopes
from opcost.runtime.tensors import named_tensors, tensors_in
from opcost.source_lines import SourceLine, calling_line
from opcost.torch_private import autograd_graph as graph
from opcost.torch_private import dispatch
from opcost.torch_private.dispatch import Args, Kwargs, Operator, schema_of
from opcost.torch_private.interception import FUSION
from opcost.torch_private.module_state import class_name

# An operator's place, the operator, and its number among the calls of it there. It is the same in every run.
CallKey = tuple[Place, Operator, int]


class _RegionWatcher(Watcher):
    """Makes an accelerated model run region by region, and puts each in the module that it starts in."""

    def __init__(self, scopes: Scopes) -> None:
        self._scopes = scopes

    def around(self, step: GraphStep) -> AbstractContextManager[None]:
        return self._scopes.inside(module_id_of(step))


class _KernelObserver(Observer):
    """An observer of the operators that have kernels, which passes each call to `run_kernel` with its key."""

    def __init__(self, model: nn.Module | None, pricer: Pricer) -> None:
        super().__init__(model)
        self.pricer = pricer
        self._seen: Counter[tuple[Place, Operator]] = Counter()

    @contextmanager
    def observing(self) -> Iterator[None]:
        # Interception is so that torch.cond and its like show what they run.
        with super().observing(), FUSION.active(), _RegionWatcher(self.scopes).watching():
            yield

    def run_kernel(
        self, key: CallKey, place: Place, op: Operator, args: Args, kwargs: Kwargs, inputs: list[Tensor]
    ) -> Any:
        raise NotImplementedError

    def observe(self, place: Place, op: Operator, args: Args, kwargs: Kwargs, inputs: list[Tensor]) -> Any:
        # Under inference_mode these arrive whole, and torch would take them apart next.
        if schema_of(op).is_composite and (kernel := dispatch.composite_kernel(op, inputs)):
            rule = self.pricer.rule_for(op)
            if rule is None or rule.is_builtin:
                return self.run_parts(op, kernel, args, kwargs)
        self._seen[place, op] += 1
        return self.run_kernel((place, op, self._seen[place, op]), place, op, args, kwargs, inputs)


class CallRecorder(_KernelObserver):
    """An observer that notes each call's cost, arguments and line, and which calls feed and cause which."""

    def __init__(self, model: nn.Module | None, pricer: Pricer) -> None:
        super().__init__(model, pricer)
        self.calls: dict[CallKey, OperatorCall] = {}
        self._infos = WeakIdKeyDictionary()
        self._makers: dict[int, OperatorCall] = {}  # By the number of the autograd node that each made.
        self._next_node = graph.next_node_number()
        self._forward_calls: dict[Hashable, OperatorCall] = {}  # By what a recomputation has in common.
        self._module_calls: Counter[str] = Counter()
        self._module_runs: list[ModuleRun] = []
        self.scopes.listener = self
        self._frames = FrameRecorder(self._info)
        self.checkpoint_line = SourceLine()  # The first line that calls torch's checkpoint.
        named = [*model.named_parameters(), *model.named_buffers()] if model is not None else []
        self._weights = {id(tensor): name.rpartition(".")[2] for name, tensor in named}

    @contextmanager
    def observing(self) -> Iterator[None]:
        with super().observing(), closing(self._frames):
            yield

    def run_kernel(
        self, key: CallKey, place: Place, op: Operator, args: Args, kwargs: Kwargs, inputs: list[Tensor]
    ) -> Any:
        """Run one operator, and record its arguments, results, cost and source line under `key`."""
        source = calling_line()
        is_forward = place.phase == "forward"
        with dispatch.unobserved():
            infos = [self._info(tensor) for tensor in inputs]
            described_args = self._template(args)
            described_kwargs = {name: self._template(value) for name, value in kwargs.items()}
            frames = self._frames.capture(source) if is_forward else ()
            is_causal = is_forward and has_causal_mask(op, args, kwargs)
        if is_forward and not self.checkpoint_line.file:
            self.checkpoint_line = checkpoint_line()
        out = dispatch.run(op, args, kwargs, inputs)
        call = self.calls[key] = OperatorCall(
            op,
            place,
            described_args,
            described_kwargs,
            infos,
            cost=self.pricer.price(op, args, kwargs, out),
            source=source,
            frames=frames,
            returns_many=not isinstance(out, Tensor),
            grad_enabled=torch.is_grad_enabled(),
            has_causal_mask=is_causal,
            begins=self._newly_called(place.module),
        )
        with dispatch.unobserved():
            for tensor in tensors_in(out):
                info = self._infos[tensor] = TensorInfo.of(tensor, self._weights.get(id(tensor), ""))
                info.producer = call
                if not info.weight and call.is_free and infos:  # A view of a weight is a weight.
                    info.weight = infos[0].weight
                call.outputs.append(info)
        self._link(call)
        if is_forward:
            self._place_in_modules(call)
        return out

    def enter_module(self, module: nn.Module) -> None:
        self._module_runs.append(ModuleRun(module))

    def leave_module(
        self, module: nn.Module, name: str | None, args: Args, kwargs: Kwargs | None, output: object
    ) -> None:
        """End a module's run, and describe its arguments if random ones can stand in for them."""
        if not (self._module_runs and self._module_runs[-1].module is module):
            return
        run = self._module_runs.pop()
        values = [*args, *(kwargs or {}).values()]
        if all(is_plain_tensor(value) or is_constant(value) for value in values):
            with dispatch.unobserved():
                run.arguments = [self._info(v) if isinstance(v, Tensor) else v for v in values]
            run.keywords = tuple(kwargs or ())

    def module_in_other_thread(self, name: str | None) -> None:
        """Ignore a module in another thread, as its operators aren't seen either."""

    def _place_in_modules(self, call: OperatorCall) -> None:
        call.module_runs = tuple(self._module_runs)
        for run in call.module_runs:
            run.calls.append(call)
            run.has_products = run.has_products or bool(call.cost and call.cost.macs)
        if call.place.module:  # A graph's region is put down to a module that isn't running.
            call.kind = class_name(self.scopes.named_modules()[call.place.module])
        elif call.module_runs:
            call.kind = class_name(call.module_runs[-1].module)

    def note_returned(self, output: object) -> None:
        """Mark the tensors in the model's output."""
        for _, tensor in named_tensors(output):
            if tensor in self._infos:
                self._infos[tensor].returned = True

    def _newly_called(self, module: str) -> str | None:
        """Return the outermost of a module and its ancestors that has been called since the last operator."""
        outermost = None
        for name in filter(None, lineage(module)):
            if (calls := self.scopes.calls_of(name)) != self._module_calls[name]:
                outermost, self._module_calls[name] = name, calls
        return outermost

    def _link(self, call: OperatorCall) -> None:
        """Connect a forward call to those that feed it, or a backward call to the one that caused it."""
        phase = call.place.phase
        if phase == "backward":
            node = graph.running_node()
            if node is not None and (maker := self._makers.get(graph.node_number(node))):
                maker.backward_calls.append(call)
        elif phase != "optimizer":
            identity = call.place.module, call.name, call.source
            if phase == "forward":
                self._forward_calls[identity] = call
                for info in call.inputs:
                    info.consumers.append(call)
            # A reentrant checkpoint runs forward with no gradients, and makes its nodes when it recomputes.
            maker = self._forward_calls.get(identity, call)
            # Autograd makes an operator's node just before the operator runs.
            end = graph.next_node_number()
            self._makers.update(dict.fromkeys(range(self._next_node, end), maker))
            self._next_node = end

    def _info(self, tensor: Tensor) -> TensorInfo:
        """Return the `TensorInfo` that all calls share for this tensor, with `requires_grad` refreshed."""
        if tensor not in self._infos:
            self._infos[tensor] = TensorInfo.of(tensor, self._weights.get(id(tensor), ""))
        info: TensorInfo = self._infos[tensor]
        info.requires_grad = tensor.requires_grad  # Autograd sets it on a result only after we have seen it.
        return info

    def _template(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [self._template(item) for item in argument]
        return self._info(argument) if isinstance(argument, Tensor) else argument


class CallTimer(_KernelObserver):
    """An observer that times each operator call, with none of opcost's own work inside the timed span."""

    def __init__(self, model: nn.Module | None, pricer: Pricer, timer: Timer) -> None:
        super().__init__(model, pricer)
        self._timer = timer
        self._spans: list[tuple[CallKey, Span]] = []

    def run_kernel(
        self, key: CallKey, place: Place, op: Operator, args: Args, kwargs: Kwargs, inputs: list[Tensor]
    ) -> Any:
        plain = not any(tensor.dtype.is_complex for tensor in inputs)
        start = self._timer.start()
        out = op(*args, **kwargs) if plain else dispatch.run(op, args, kwargs, inputs)
        span = self._timer.stop(start)
        self._spans.append((key, span))
        return out

    def add_samples(self, calls: dict[CallKey, OperatorCall]) -> bool:
        """Give each call its time in this run. Returns whether the run made just the recorded calls."""
        times = {key: self._timer.seconds(span) for key, span in self._spans}
        for key, call in calls.items():
            call.samples.append(times.get(key, 0.0))
        # Whether autograd copies a gradient or takes it over hangs on who holds it, which recording changes.
        return all(key[0].phase == "backward" for key in times.keys() ^ calls.keys())
