"""Which phase and which module an operator belongs to.

Module hooks give the forward pass. For the backward pass, each autograd node is stamped with the place
that made it, so its work goes to the right call of the right module however often that module runs.
"""

from __future__ import annotations

import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from opcost.costs import Cost
from opcost.fusion import is_tracing
from opcost.reports.report import ModuleInfo, Phase
from opcost.runtime.setup import InputInfo, describe_inputs
from opcost.runtime.tensors import named_tensors
from opcost.runtime.weights import StoredWeight, own_weights
from opcost.torch_private import autograd_graph as graph
from opcost.torch_private.autograd_graph import NO_BACKWARD, AutogradNode
from opcost.torch_private.dispatch import Args, Kwargs
from opcost.torch_private.module_state import after_every_module, class_name, own_parameters


class FusedOperator(Protocol):
    """A call that counts as one operator, though torch runs it and its backward pass as several."""

    name: str
    dtype: torch.dtype

    def backward(self) -> tuple[Cost, int]: ...
    def release(self) -> None: ...


class Place(NamedTuple):
    """The phase and the module that an operator call belongs to."""

    phase: Phase
    module: str
    fused: FusedOperator | None = None  # Set in the backward pass of what ran under `Scopes.fusing`.


class _Origin(NamedTuple):
    """The module whose forward pass made an autograd node."""

    module: str
    checkpointer: str  # The module that called the checkpoint around it; else the same as `module`.
    fused: FusedOperator | None = None


class _Frame(NamedTuple):
    """A module call in progress."""

    module: nn.Module | None
    origin: _Origin
    backward_id: int
    checkpoint: object | None


class ModuleListener(Protocol):
    """A listener to every module's call. ``name`` is None for a module outside the model."""

    def enter_module(self, module: nn.Module) -> None: ...
    def leave_module(
        self, module: nn.Module, name: str | None, args: Args, kwargs: Kwargs | None, output: object
    ) -> None: ...
    def module_in_other_thread(self, name: str | None) -> None: ...


class Scopes:
    """A tracker of one thread's way through a model's modules, backward passes and optimizer's steps."""

    def __init__(
        self, model: nn.Module | None, on_node: Callable[[AutogradNode], None] | None = None
    ) -> None:
        """``on_node`` is called once for each autograd node that we come across, if it isn't fused."""
        self.listener: ModuleListener | None = None
        self._modules = dict(model.named_modules()) if model is not None else {}
        self._names = {id(module): name for name, module in self._modules.items()}
        self._on_node = on_node
        self._calls: Counter[str] = Counter()
        self._stack = [_Frame(None, _Origin("", ""), NO_BACKWARD, None)]
        self._ranges: list[bool] = []  # For each open record_function, whether it is an optimizer's step.
        self._stamp = object()
        # Who made the nodes up to each number. Nodes are stamped as soon as they are used, so a few passes'
        # worth is enough, and a counter left on for a whole run doesn't grow.
        self._makers: deque[tuple[int, _Origin]] = deque(maxlen=64 + 16 * len(self._modules))
        self._first_node = self._claimed = 0
        self._thread: int | None = None
        self._failure: tuple[int, str] | None = None  # The last error's id, and the module that raised it.
        self.first_inputs: list[InputInfo] = []  # The tensors in the model's first call.

    @contextmanager
    def tracking(self) -> Iterator[None]:
        self._thread = threading.get_ident()
        self._first_node = self._claimed = graph.next_node_number()
        # Hooks on the modules themselves would turn off the fused transformer layer.
        with (
            nn.modules.module.register_module_forward_pre_hook(self._before_module),
            after_every_module(self._after_module),
        ):
            yield

    def locate(self, inputs: Sequence[Tensor], *, is_view: bool = False) -> Place:
        """Return the next operator's phase and module, and mark the autograd nodes made since the last."""
        phase, origin = self._current()
        fused = origin.fused if phase == "backward" else None
        if fused is not None:
            # Its rule prices one first-order gradient. A batch of them, or their own gradients, count as run.
            origin = origin._replace(fused=None)
            if graph.is_batching_gradients():
                fused = None
        if graph.next_node_number() != self._claimed:
            self._claim_new_nodes(origin)
        # A view leaves its input to the operator that uses it. Autograd takes one of a result to save it,
        # when the result's node is too young to be asked what it holds.
        if not is_view and torch.is_grad_enabled():
            self.stamp(inputs)
        if phase == "forward" and self.is_in_optimizer and len(self._stack) == 1:
            # A closure that computes the loss inside a step is still the forward pass.
            is_tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
            phase = "forward" if is_tracked else "optimizer"
        return Place(phase, origin.module, fused)

    def stamp(self, tensors: Iterable[Tensor]) -> None:
        """Note where the nodes behind ``tensors`` were made."""
        for tensor in tensors:
            node: AutogradNode | None = tensor.grad_fn
            if node is not None and self._stamp not in node.metadata:
                self._stamp_nodes([node])

    @contextmanager
    def fusing(self, fused: FusedOperator) -> Iterator[None]:
        """Mark the nodes made inside as parts of one operator."""
        origin = self._current()[1]
        self._claim_new_nodes(origin)
        self._stack.append(_Frame(None, origin._replace(fused=fused), graph.backward_id(), None))
        try:
            yield
        finally:
            self._claim_new_nodes(self._stack.pop().origin)

    @contextmanager
    def inside(self, module_id: int) -> Iterator[None]:
        """Put work down to a module that isn't being called, as a graph has taken its place."""
        caller = self._current()[1]
        self._claim_new_nodes(caller)
        name = self._names.get(module_id, caller.module)
        self._stack.append(_Frame(None, _Origin(name, name), graph.backward_id(), self._stack[-1].checkpoint))
        try:
            yield
        finally:
            self._claim_new_nodes(self._stack.pop().origin)

    def enter_range(self, name: str) -> None:
        """Note the start of a named range. torch puts each optimizer's step in one."""
        self._ranges.append(name.startswith("Optimizer.step#"))

    def leave_range(self) -> None:
        if self._ranges:  # A range may have begun before we did.
            self._ranges.pop()

    def failed_in(self, error: BaseException) -> str:
        """The innermost module that ``error`` came out of."""
        return self._failure[1] if self._failure is not None and self._failure[0] == id(error) else ""

    @property
    def is_in_optimizer(self) -> bool:
        return any(self._ranges)

    def calls_of(self, name: str) -> int:
        """How many forward calls of a module have begun."""
        return self._calls[name]

    def named_modules(self) -> dict[str, nn.Module]:
        return self._modules

    def weights(self) -> dict[str, list[StoredWeight]]:
        """Each module's own weights, with a tied one under its first owner."""
        seen: set[int] = set()
        weights = {}
        for name, module in self._modules.items():
            own = {id(w.owner): w for w in own_weights(module) if id(w.owner) not in seen}
            seen.update(own)
            weights[name] = list(own.values())
        return weights

    def modules(self, weights: dict[str, list[StoredWeight]] | None = None) -> dict[str, ModuleInfo]:
        """The model's modules, with their parameters and the calls seen so far."""
        return {
            name: ModuleInfo(
                class_name(self._modules[name]),
                params=sum(weight.params for weight in own),
                calls=self._calls[name],
                trainable_params=sum(weight.params for weight in own if weight.is_trainable),
            )
            for name, own in (weights or self.weights()).items()
        }

    @cached_property
    def _owners(self) -> dict[int, str]:
        return {
            id(p): name for name, module in reversed(self._modules.items()) for p in own_parameters(module)
        }

    def _current(self) -> tuple[Phase, _Origin]:
        """Return the phase that is running now, and the module that its work belongs to."""
        frame, backward_id = self._stack[-1], graph.backward_id()
        if backward_id == NO_BACKWARD:
            return "forward", frame.origin
        if frame.backward_id == backward_id:  # A module called by the backward pass.
            return "recompute", frame.origin
        node = graph.running_node()
        if node is None:
            return "backward", frame.origin
        origin = self._origin_of(node)
        if graph.checkpoint_region() is not None:
            return "recompute", _Origin(origin.checkpointer, origin.checkpointer)
        # A reentrant checkpoint's node reruns its function, then starts a backward pass with its own nodes.
        return ("recompute" if "CheckpointFunction" in type(node).__name__ else "backward"), origin

    def _origin_of(self, node: AutogradNode) -> _Origin:
        leaf = graph.leaf_of(node)
        if leaf is not None:
            return _Origin(self._owners.get(id(leaf), ""), "")
        if self._stamp not in node.metadata:
            self._claim_new_nodes(self._stack[-1].origin)
            self._stamp_nodes([node])
        origin: _Origin = node.metadata.get(self._stamp, self._stack[0].origin)
        return origin

    def _claim_new_nodes(self, origin: _Origin) -> None:
        end = graph.next_node_number()
        if end != self._claimed:
            if self._makers and self._makers[-1][1] == origin:
                self._makers.pop()
            self._makers.append((end, origin))
            self._claimed = end

    def _stamp_nodes(self, pending: list[AutogradNode | None]) -> None:
        """Walk back from these autograd nodes, and mark each new one with the module that made it."""
        while pending:
            node = pending.pop()
            if node is None:
                continue
            number = graph.node_number(node)
            if self._first_node <= number < self._claimed and self._stamp not in node.metadata:
                origin = node.metadata[self._stamp] = self._maker_of(number)
                if self._on_node is not None and origin.fused is None:
                    self._on_node(node)
                for earlier, _ in node.next_functions:
                    pending.append(earlier)

    def _maker_of(self, number: int) -> _Origin:
        later = self._stack[0].origin
        for end, origin in reversed(self._makers):
            if end <= number:
                return later
            later = origin
        return later if len(self._makers) != self._makers.maxlen else self._stack[0].origin

    def _follows(self, module: nn.Module) -> bool:
        if torch.compiler.is_dynamo_compiling():
            return False
        return id(module) in self._names and threading.get_ident() == self._thread

    def _before_module(self, module: nn.Module, args: Args) -> None:
        self._enter_module(module, args)
        if self.listener is not None and not torch.compiler.is_dynamo_compiling():
            if threading.get_ident() == self._thread:
                self.listener.enter_module(module)
            else:
                self.listener.module_in_other_thread(self._names.get(id(module)))

    def _after_module(self, module: nn.Module, args: Args, *rest: Any) -> None:
        kwargs, output = rest if len(rest) == 2 else (None, *rest)  # torch passes no kwargs after an error.
        is_eager = not torch.compiler.is_dynamo_compiling()
        if self.listener is not None and is_eager and threading.get_ident() == self._thread:
            self.listener.leave_module(module, self._names.get(id(module)), args, kwargs, output)
        self._leave_module(module, output)

    def _enter_module(self, module: nn.Module, args: Args) -> None:
        """Push a module on the stack as it is called, and count the call."""
        if not self._follows(module):
            return
        name = self._names[id(module)]
        phase, caller = self._current()
        self._claim_new_nodes(caller)
        if name == "" and not self._calls[name]:
            self.first_inputs = describe_inputs(args, {})
        if phase == "forward":
            self._calls[name] += 1
        checkpoint = graph.checkpoint_region()
        if checkpoint is None:
            checkpointer = name
        elif checkpoint is self._stack[-1].checkpoint:
            checkpointer = caller.checkpointer
        else:
            checkpointer = caller.module
        self._stack.append(_Frame(module, _Origin(name, checkpointer), graph.backward_id(), checkpoint))

    def _leave_module(self, module: nn.Module, output: object) -> None:
        if self._follows(module) and self._stack[-1].module is module:
            origin = self._stack.pop().origin
            self._claim_new_nodes(origin)
            # The outermost output may never meet an operator. A module in a kernel gives no real tensor.
            if len(self._stack) == 1 and torch.is_grad_enabled() and not is_tracing():
                self.stamp(tensor for _, tensor in named_tensors(output))
            error = sys.exc_info()[1]
            if error is not None and (self._failure is None or self._failure[0] != id(error)):
                self._failure = (id(error), origin.module)
