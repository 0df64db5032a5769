"""Tracking the model itself during a count: its weights, caches, module shapes and routers."""

from __future__ import annotations

import inspect
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from fractions import Fraction
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from opcost.counting.assumptions import BALANCED_ROUTING
from opcost.counting.cache_layout import cache_in
from opcost.counting.known_values import KnownValues
from opcost.counting.kv_caches import cache_buffers, cached_tensors
from opcost.counting.memory import MemoryTracker
from opcost.counting.non_operator_calls import NonOperatorCalls
from opcost.counting.plan import plan_of
from opcost.counting.structure import ExpertShares, ModelStructure, TopKChoice
from opcost.counting.timeline import MemoryKind
from opcost.reports.least_work import KVCache
from opcost.reports.report import Entry, ModuleInfo
from opcost.runtime.call import is_offloaded, state_of
from opcost.runtime.scopes import Scopes
from opcost.runtime.setup import describe_inputs, shape_text
from opcost.runtime.tensors import has_values, named_tensors
from opcost.runtime.weights import StoredWeight, own_weights, weight_of
from opcost.torch_private import autograd_graph as graph
from opcost.torch_private.dispatch import Args, Kwargs, unobserved

_MOST_SHAPES = 4
# A `forward` that calls the real one in a loop has this attribute, set to the number of calls.
CALLS_INSIDE = "_opcost_calls_inside"
_OTHER_THREAD = "Modules also ran in another thread, whose work isn't counted."
_OFFLOADED = "Some weights are offloaded. They are in the memory figures only while a loaded copy is alive."


class ModelDescription(NamedTuple):
    """What a report says of the model itself."""

    modules: dict[str, ModuleInfo]
    notes: list[str]  # On experts and unused modules.
    experts: dict[str, ExpertShares]


class ModelTracker:
    """A listener on a model's modules, which labels the model's memory and describes it for the report."""

    def __init__(
        self,
        model: nn.Module | None,
        scopes: Scopes,
        memory: MemoryTracker,
        values: KnownValues,
        non_operators: NonOperatorCalls,
        start_step: Callable[[], None],
    ) -> None:
        """``start_step`` is called whenever the model is called anew."""
        self._model, self._scopes, self._memory, self._values = model, scopes, memory, values
        self._non_operators, self._start_step = non_operators, start_step
        modules, unsplit = scopes.named_modules(), plan_of(model).unsplit_heads
        self._sharers: dict[Any, int] = {modules[name].layer_idx: ranks for name, ranks in unsplit.items()}
        self._depth = 0  # Of the module calls in progress.
        self._called_in_step: set[int] = set()  # The ids of the outermost modules.
        self.cache: KVCache | None = None  # The last one that the model returned.
        # With no model given, the parameters are those that operators take as inputs.
        self._seen = WeakIdKeyDictionary()
        self._seen_params = self._seen_trainable = 0
        self._shapes: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {}
        self._choices: Counter[TopKChoice] = Counter()
        self._routings: Counter[tuple[str, int]] = Counter()  # Tokens, by module and experts for each.
        self._routes_without_scores = False
        self._older_threads = set(threading.enumerate())
        self.replaceable: set[int] = set()  # The ids of cache tensors that only our snapshot may keep alive.

    def start(self, arguments: Mapping[str, Any], variables: Mapping[str, Any]) -> None:
        """Track the weights, gradients, caches and inputs that are alive before the first operator."""
        memory, state = self._memory, state_of(self._model)
        inputs = [tensor for _, tensor in named_tensors(arguments)]
        own_caches = {
            id(t): t for module in self._scopes.named_modules().values() for t in cache_buffers(module)
        }
        memory.label(own_caches.values(), MemoryKind.CACHE, preexisting=True)
        by_module = self._scopes.weights()
        weights = [weight for own in by_module.values() for weight in own]
        stored = {
            name: [tensor for weight in own for tensor in weight.tensors] for name, own in by_module.items()
        }
        has_offloaded = is_offloaded(self._model, inputs)
        if has_offloaded:
            self._values.notes[_OFFLOADED] = None
        for name, tensors in (*stored.items(), ("", state)):
            held = [t for t in tensors if id(t) not in own_caches and not (has_offloaded and t.is_meta)]
            memory.label(held, MemoryKind.WEIGHTS, preexisting=True, module=name)
        memory.add_preexisting(sum(weight.opaque_bytes for weight in weights), MemoryKind.WEIGHTS)
        if self._model is None:
            self._track_hidden_weights(value for value in variables.values() if isinstance(value, nn.Module))
        self.label_gradients()
        memory.label(inputs, MemoryKind.OTHER, preexisting=True)
        cached = list(cached_tensors((arguments, variables)))
        memory.label(cached, MemoryKind.CACHE, preexisting=True)
        self.replaceable = set(map(id, cached)) - set(map(id, inputs))
        self.assume_inputs({**variables, **arguments})

    @contextmanager
    def assuming_inputs_of(self, models: Iterable[nn.Module]) -> Iterator[None]:
        """Assume values for the meta inputs of each call of ``models``, by hooks that see their names."""

        def hook(model: nn.Module, args: Args, kwargs: Kwargs) -> None:
            self.assume_inputs(by_name(model.forward, args, kwargs))

        with ExitStack() as hooks:
            for model in models:
                with suppress(RuntimeError):  # A scripted module takes no hook.
                    hooks.enter_context(model.register_forward_pre_hook(hook, with_kwargs=True))
            yield

    def assume_inputs(self, arguments: Mapping[str, Any]) -> None:
        """Assume values for the meta tensors among named arguments. The names tell masks from token ids."""
        for name, value in arguments.items():
            for key, tensor in named_tensors(value):
                self._values.assume_input(key or name, tensor)

    def track_parameters(self, inputs: Sequence[Tensor]) -> None:
        """Track the parameters among an operator's inputs, for a count that was given no model."""
        for tensor in inputs:
            is_ready = isinstance(tensor, nn.Parameter) and not nn.parameter.is_lazy(tensor)
            if is_ready and tensor not in self._seen:
                self._track_weight(weight_of(tensor))
                self._label_gradients_of([tensor])

    def label_gradients(self) -> None:
        self._label_gradients_of(self._seen if self._model is None else state_of(self._model))

    def label_caches(self, output: object) -> None:
        self._memory.label(cached_tensors(output), MemoryKind.CACHE, preexisting=True)
        self.cache = cache_in(output, self._memory.is_duplicate, self._sharers) or self.cache

    def note_choice(self, module: str, scores: Tensor, indices: Tensor) -> None:
        """Record that ``module`` picked ``indices`` by their ``scores``, as a router picks experts."""
        rows = scores.shape[:-1]
        if scores.dim() and indices.numel() and indices.shape[: len(rows)] == rows:
            choice = TopKChoice(module, among=scores.size(-1), chosen=indices.numel() // rows.numel())
            self._choices[choice] += rows.numel()
            if not has_values(scores):
                self._routes_without_scores = True

    def _note_routing(self, name: str, arguments: Iterable[Any]) -> None:
        """Record the experts that a module of stacked ones is told to use, however they were chosen."""
        tensors = [value for value in arguments if isinstance(value, Tensor)]
        for indices in tensors[1:]:
            if indices.dtype == torch.int64 and indices.dim() == 2 and len(indices) == len(tensors[0]):
                self._routings[name, indices.size(1)] += len(indices)
                if not has_values(indices):
                    self._routes_without_scores = True

    def enter_module(self, module: nn.Module) -> None:
        self._non_operators.enter_module(module)
        if not _calls_inside(module):
            if not self._depth and graph.backward_id() == graph.NO_BACKWARD:
                if id(module) in self._called_in_step:
                    self._called_in_step.clear()
                    self._start_step()
                self._called_in_step.add(id(module))
            self._depth += 1

    def leave_module(
        self, module: nn.Module, name: str | None, args: Args, kwargs: Kwargs | None, output: object
    ) -> None:
        """Record a module's shapes and label its caches after its call. ``kwargs`` is None if it raised."""
        self._non_operators.leave_module(module, args, kwargs, output)
        if not _calls_inside(module):
            self._depth = max(self._depth - 1, 0)
        if kwargs is None:
            return
        if name is not None and name not in self._shapes:
            self._shapes[name] = _shapes_in((args, kwargs)), _shapes_in(output)
            if name == "":
                self._scopes.first_inputs = describe_inputs(args, kwargs)
        if name and "Experts" in type(module).__name__ and graph.backward_id() == graph.NO_BACKWARD:
            self._note_routing(name, (*args, *kwargs.values()))
        if name == "" or isinstance(output, Mapping):
            self.label_caches(output)
        if name is not None:
            self._memory.label(cache_buffers(module), MemoryKind.CACHE, preexisting=True)

    def module_in_other_thread(self, name: str | None) -> None:
        """Note that a module ran uncounted in another thread, unless that has no part in the model."""
        if name is not None or threading.current_thread() not in self._older_threads:
            self._values.notes[_OTHER_THREAD] = None

    def describe(self, entries: Sequence[Entry], steps: int) -> ModelDescription:
        """Describe the model after a count of ``steps`` calls of it."""
        if self._model is None:
            whole = ModuleInfo("", self._seen_params, trainable_params=self._seen_trainable)
            return ModelDescription({"": whole}, [], {})
        with unobserved():
            own = self._scopes.weights()
            weights = self._whole(own)
        choices = {**self._choices, **self._routed_choices(weights)}  # The later ones take precedence.
        structure = ModelStructure(self._scopes.named_modules(), weights, own, entries, choices)
        modules = structure.with_active_params(self._scopes.modules(weights))
        for name, (inputs, outputs) in self._shapes.items():
            modules[name] = replace(modules[name], inputs=inputs, outputs=outputs)
        if inside := _calls_inside(self._model):
            modules[""] = replace(modules[""], calls=modules[""].calls * inside)
        dense = structure.dense_experts_note()
        has_experts = any(module.active_params is not None for module in modules.values())
        routing = BALANCED_ROUTING if has_experts and self._routes_without_scores and not dense else None
        idle = structure.unused_modules_note(modules, self._memory.was_never_read)
        batches = plan_of(self._model).expert_batches
        experts = structure.expert_shares(Fraction(batches, steps), is_assumed=self._routes_without_scores)
        return ModelDescription(modules, [note for note in (dense, routing, idle) if note], experts)

    def _routed_choices(self, weights: Mapping[str, list[StoredWeight]]) -> dict[TopKChoice, int]:
        """Return the choices that modules of stacked experts were given, each with its tokens."""
        return {
            TopKChoice(name.rpartition(".")[0], len(weight.tensors[0]), chosen): tokens
            for (name, chosen), tokens in self._routings.items()
            for weight in weights[name]
            if weight.tensors and weight.tensors[0].dim() == 3
        }

    def _whole(self, weights: dict[str, list[StoredWeight]]) -> dict[str, list[StoredWeight]]:
        """Return the weights with each rank's slice replaced by a meta tensor of the whole parameter."""
        shapes = plan_of(self._model).whole_shapes
        if self._model is None or not shapes:
            return weights
        wholes = {
            id(parameter): torch.empty(shapes[name], device="meta")
            for name, parameter in self._model.named_parameters()
            if name in shapes
        }

        def whole(weight: StoredWeight) -> StoredWeight:
            tensor = wholes.get(id(weight.owner))
            return weight if tensor is None else weight._replace(params=tensor.numel(), tensors=(tensor,))

        return {name: list(map(whole, own)) for name, own in weights.items()}

    def _track_hidden_weights(self, models: Iterable[nn.Module]) -> None:
        """Track the quantised or frozen weights of ``models``, which reach no operator as parameters."""
        modules = {id(module): module for model in models for module in model.modules()}
        for weight in (weight for module in modules.values() for weight in own_weights(module)):
            is_hidden = not isinstance(weight.owner, nn.Parameter) or len(weight.tensors) > 1
            if is_hidden and weight.owner not in self._seen:
                self._track_weight(weight)

    def _track_weight(self, weight: StoredWeight) -> None:
        """Add a weight to the parameter totals, and label its memory."""
        if isinstance(weight.owner, nn.Parameter):
            self._seen[weight.owner] = None
        self._seen_params += weight.params
        if weight.is_trainable:
            self._seen_trainable += weight.params
        self._memory.label(weight.tensors, MemoryKind.WEIGHTS, preexisting=True)
        self._memory.add_preexisting(weight.opaque_bytes, MemoryKind.WEIGHTS)

    def _label_gradients_of(self, parameters: Iterable[Tensor]) -> None:
        gradients = [p.grad for p in parameters if p.is_leaf and p.grad is not None]
        self._memory.label(gradients, MemoryKind.GRADIENTS, preexisting=True)


def _calls_inside(module: nn.Module) -> int:
    """Return the number of steps in one call of a module whose ``forward`` is a loop of ours, or else 0."""
    return getattr(vars(module).get("forward"), CALLS_INSIDE, 0)


def by_name(function: Callable[..., Any], args: Args, kwargs: Kwargs) -> dict[str, Any]:
    """Return a call's arguments by parameter name, or by position where the name is unknown."""
    names: list[str] = []
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(function).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    names += [str(position) for position in range(len(names), len(args))]
    return dict(zip(names, args, strict=False)) | kwargs


def _shapes_in(value: object) -> tuple[str, ...]:
    return tuple(shape_text(tensor) for _, tensor in islice(named_tensors(value), _MOST_SHAPES))
