"""Two ways to watch a run. A survey notes everything about each call, once; a stopwatch only times them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from opcost.counting.pricing import Pricer
from opcost.graph.observed import Watcher, owner_of
from opcost.measure.timers import Timer
from opcost.profiling.records import OperatorCall, TensorInfo
from opcost.runtime.observer import Observer
from opcost.runtime.scopes import Place, Scopes
from opcost.runtime.tensors import distinct_bytes, is_strided, named_tensors, tensors_in
from opcost.source_lines import calling_line
from opcost.torch_private import autograd_graph as graph
from opcost.torch_private import dispatch
from opcost.torch_private.dispatch import Args, Kwargs, Operator, schema_of
from opcost.torch_private.interception import intercepting
from opcost.torch_private.tensor_state import is_view


class _RegionWatcher(Watcher):
    """Has an accelerated model show its regions, each in the module that it starts in."""

    def __init__(self, scopes: Scopes) -> None:
        self._scopes = scopes

    def around(self, step: Any) -> AbstractContextManager[Any]:
        return self._scopes.inside(owner_of(step))


class _KernelObserver(Observer):
    """Sees the operators that have kernels, and gives each call a key that it has in every run."""

    def __init__(self, model: nn.Module | None, pricer: Pricer) -> None:
        super().__init__(model)
        self._pricer = pricer
        self._seen: Counter[Hashable] = Counter()

    @contextmanager
    def observing(self) -> Iterator[None]:
        # Interception is so that torch.cond and its like show what they run.
        with super().observing(), intercepting(), _RegionWatcher(self.scopes).watching():
            yield

    def run_kernel(
        self, key: Hashable, place: Place, op: Operator, args: Args, kwargs: Kwargs, inputs: list[Tensor]
    ) -> Any:
        raise NotImplementedError

    def observe(self, place: Place, op: Operator, args: Args, kwargs: Kwargs, inputs: list[Tensor]) -> Any:
        # Under inference_mode these arrive whole, and torch would take them apart next.
        if schema_of(op).is_composite and (kernel := dispatch.composite_kernel(op, inputs)):
            rule = self._pricer.rule_for(op)
            if rule is None or rule.is_builtin:
                return self.run_parts(op, kernel, args, kwargs)
        self._seen[place, op] += 1
        return self.run_kernel((place, op, self._seen[place, op]), place, op, args, kwargs, inputs)


class CallRecorder(_KernelObserver):
    """Notes each call's cost, arguments, source line, and which calls feed and cause which."""

    def __init__(self, model: nn.Module | None, pricer: Pricer) -> None:
        super().__init__(model, pricer)
        self.steps: dict[Hashable, OperatorCall] = {}
        self._values = WeakIdKeyDictionary()
        self._makers: dict[int, OperatorCall] = {}  # By the number of the autograd node that each made.
        self._next_node = graph.next_node_number()
        named = [*model.named_parameters(), *model.named_buffers()] if model is not None else []
        self._weights = {id(tensor): name.rpartition(".")[2] for name, tensor in named}

    def run_kernel(
        self, key: Hashable, place: Place, op: Operator, args: Args, kwargs: Kwargs, inputs: list[Tensor]
    ) -> Any:
        with dispatch.unobserved():
            values = [self._value(tensor) for tensor in inputs]
            arguments = self._template(args), {name: self._template(value) for name, value in kwargs.items()}
        out = dispatch.run(op, args, kwargs, inputs)
        cost = self._pricer.price(op, args, kwargs, out)
        step = self.steps[key] = OperatorCall(op, place, *arguments, values, cost, calling_line())
        step.returns_many, step.grad_enabled = not isinstance(out, Tensor), torch.is_grad_enabled()
        with dispatch.unobserved():
            for tensor in tensors_in(out):
                value = self._values[tensor] = self._describe(tensor)
                value.producer = step
                value.weight = value.weight or (values[0].weight if step.is_free and values else "")
                step.outputs.append(value)
        self._link(step)
        return out

    def note_returned(self, output: Any) -> None:
        """Mark the tensors in the model's output."""
        for _, tensor in named_tensors(output):
            if tensor in self._values:
                self._values[tensor].returned = True

    def _link(self, step: OperatorCall) -> None:
        if step.place.phase == "forward":
            for value in step.inputs:
                value.consumers.append(step)
            # Autograd makes an operator's node just before the operator runs.
            end = graph.next_node_number()
            self._makers.update(dict.fromkeys(range(self._next_node, end), step))
            self._next_node = end
        elif step.place.phase == "backward":
            node = graph.running_node()
            if node is not None and (maker := self._makers.get(graph.node_number(node))):
                maker.effects.append(step)

    def _value(self, tensor: Tensor) -> TensorInfo:
        if tensor not in self._values:
            self._values[tensor] = self._describe(tensor)
        value: TensorInfo = self._values[tensor]
        # Autograd sets these on a result only after we have seen it.
        value.requires_grad, value.is_view = tensor.requires_grad, is_view(tensor)
        return value

    def _describe(self, tensor: Tensor) -> TensorInfo:
        shape = (tensor.size(0),) if tensor.is_nested else tuple(tensor.shape)
        stride = tensor.stride() if is_strided(tensor) else None
        weight = self._weights.get(id(tensor), "")
        return TensorInfo(shape, stride, tensor.dtype, tensor.device, distinct_bytes(tensor), weight=weight)

    def _template(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [self._template(item) for item in argument]
        return self._value(argument) if isinstance(argument, Tensor) else argument


class CallTimer(_KernelObserver):
    """Times each call. Nothing of ours runs inside a span."""

    def __init__(self, model: nn.Module | None, pricer: Pricer, timer: Timer) -> None:
        super().__init__(model, pricer)
        self._timer = timer
        self._spans: list[tuple[Any, Any]] = []

    def run_kernel(
        self, key: Hashable, place: Place, op: Operator, args: Args, kwargs: Kwargs, inputs: list[Tensor]
    ) -> Any:
        plain = not any(tensor.dtype.is_complex for tensor in inputs)
        start = self._timer.start()
        out = op(*args, **kwargs) if plain else dispatch.run(op, args, kwargs, inputs)
        span = self._timer.stop(start)
        self._spans.append((key, span))
        return out

    def add_samples(self, steps: dict[Any, OperatorCall]) -> bool:
        """Give each step its time in this run. Returns whether the run made just the surveyed calls."""
        times = {key: self._timer.seconds(span) for key, span in self._spans}
        for key, step in steps.items():
            step.samples.append(times.get(key, 0.0))
        # Whether autograd copies a gradient or takes it over hangs on who holds it, which a survey changes.
        return all(key[0].phase == "backward" for key in times.keys() ^ steps.keys())
