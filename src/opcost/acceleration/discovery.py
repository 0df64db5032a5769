"""The first run of the user's call, which finds its modules and whether it is a whole training step."""

from __future__ import annotations

import re
import threading
from collections import Counter
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from opcost.acceleration.forwards import REPLACED, graphs_bypassed, why_not_replaceable
from opcost.acceleration.optimizers import optimizers_saved_in
from opcost.errors import OpcostError
from opcost.runtime.call import Call
from opcost.runtime.observer import compiled_code_running_eagerly
from opcost.runtime.snapshot import Snapshot
from opcost.runtime.tensors import named_tensors

LAZY = "the model has lazy modules; run it once before you accelerate it"
_DISTRIBUTED = frozenset(("DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule"))
_LACKS_GRADIENTS = re.compile(r"requires?[ _]grad")  # In torch's errors for a backward pass under no_grad.
_PASS_THE_MODEL = (
    "pass the module that computes the outputs or the loss: opcost.accelerate(model, inputs, backward=True)"
)


def refuse_distributed(module: nn.Module) -> None:
    """Each rank would run the model as often as its own timings ask, and wait for the others for ever."""
    if any(kind.__name__ in _DISTRIBUTED for kind in type(module).__mro__):
        raise OpcostError(
            "accelerate the model before you wrap it in DDP or FSDP, "
            'or use torch.compile(model, backend="opcost")'
        )


class CallStructure:
    """What one run of a call showed. Making one runs the original code, and restores all that it changes."""

    def __init__(self, call: Call, grad_enabled: bool) -> None:
        self.call, self.grad_enabled = call, grad_enabled
        self.called: dict[nn.Module, dict[str, int]] = {}
        """Each module that ran, with its integer attributes from before."""
        self.roots: dict[nn.Module, None] = {}
        """The modules that are called from outside any module whose forward we can replace."""
        self.is_training_step = False
        """Whether the call itself runs a backward pass through those modules."""
        self._thread, self._stack = threading.get_ident(), list[nn.Module]()
        self._got_gradient, self._hooks = False, ExitStack()
        snapshot = Snapshot(call)
        with compiled_code_running_eagerly(), graphs_bypassed(), snapshot.watching():
            self._run(snapshot)
            self.counters = {
                name
                for module, before in self.called.items()
                for name, value in before.items()
                if vars(module).get(name) is not value
            }
            """The names of the integer attributes that a run changes."""

    @property
    def modules(self) -> list[nn.Module]:
        """The call's own module and those that it called, with all their submodules."""
        starts = [*([] if self.call.module is None else [self.call.module]), *self.called]
        found: dict[nn.Module, None] = {}
        for start in starts:
            found |= {} if start in found else dict.fromkeys(start.modules())
        return list(found)

    def names(self) -> dict[nn.Module, str]:
        """Each module's name. The modules that a function calls are named for their classes."""
        names: dict[nn.Module, str] = {}
        if self.call.module is not None:
            names = {module: name for name, module in self.call.module.named_modules()}
        inner = {part for module in self.called for part in module.children()}
        seen: Counter[str] = Counter()
        for top in sorted(self.called, key=inner.__contains__):
            if top not in names:
                kind = type(top).__name__
                prefix = f"{kind}_{seen[kind]}" if seen[kind] else kind
                seen[kind] += 1
                names = {module: name for name, module in top.named_modules(prefix=prefix)} | names
        return names

    def _run(self, snapshot: Snapshot) -> None:
        """Run the call once, noting the modules that it calls and whether it is a training step."""
        with torch.set_grad_enabled(self.grad_enabled), self.call.grad_mode():
            with self._hooks as hooks, optimizers_saved_in(snapshot, set()) as optimizers:
                # Hooks on the modules themselves would turn off the fused transformer layer.
                hooks.enter_context(nn.modules.module.register_module_forward_pre_hook(self._enter))
                hooks.enter_context(
                    nn.modules.module.register_module_forward_hook(self._leave, always_call=True)
                )
                try:
                    output = self.call.forward()
                except RuntimeError as error:
                    if _LACKS_GRADIENTS.search(str(error)):
                        _refuse_iterators(snapshot)
                    raise
            self.is_training_step = self._got_gradient and (self.grad_enabled or bool(optimizers))
            if self.is_training_step:
                _refuse_iterators(snapshot)
            elif self.call.backward:
                self.call.run_backward(output)

    def _enter(self, module: nn.Module, args: Any) -> None:
        """Note a module as it is called, and whether it is an outermost one that can take a graph."""
        if threading.get_ident() != self._thread:
            return
        if module not in self.called:
            refuse_distributed(module)
            if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
                raise OpcostError(LAZY)
            self.called[module] = {name: v for name, v in vars(module).items() if type(v) is int}
        if all(why_not_replaceable(outer) == REPLACED for outer in self._stack) and not why_not_replaceable(
            module
        ):
            self.roots[module] = None
        self._stack.append(module)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if threading.get_ident() != self._thread or not (self._stack and self._stack[-1] is module):
            return
        self._stack.pop()
        for _, tensor in named_tensors(output) if module in self.roots or not self._stack else ():
            if tensor.requires_grad:
                self._hooks.enter_context(tensor.register_hook(self._note_gradient))

    def _note_gradient(self, gradient: Tensor) -> None:
        self._got_gradient = True


def discover(call: Call) -> CallStructure:
    """Run a call with gradients as ``backward`` says, or with them on if it turns out to need them itself."""
    try:
        return CallStructure(call, grad_enabled=bool(call.backward))
    except RuntimeError as error:
        if call.backward or not _LACKS_GRADIENTS.search(str(error)):
            raise
    if torch.is_inference_mode_enabled():
        raise OpcostError(
            "a training step needs gradients, which inference_mode forbids; call this outside it"
        )
    structure = CallStructure(call, grad_enabled=True)
    if not structure.is_training_step:
        raise OpcostError(
            "this code takes gradients, but not through a module that it calls, and only modules can be "
            f"accelerated; {_PASS_THE_MODEL}"
        )
    return structure


def _refuse_iterators(snapshot: Snapshot) -> None:
    if advanced := snapshot.objects.advanced_iterators():
        raise OpcostError(
            f"the step takes its data from {advanced[0]}, which has now moved on once. The checks repeat "
            "the step on the same data, so pass the batch as an argument: opcost.accelerate(step, (batch,))"
        )
