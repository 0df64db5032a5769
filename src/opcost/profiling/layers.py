"""The user's own layers: which operator calls belong to one, and whether fusing its `forward` pays."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from opcost.fusion import fuse
from opcost.measure.timers import TimingPair
from opcost.profiling.benchmarks import Benchmarks, Candidate, results_agree
from opcost.profiling.records import ModuleRun, OperatorCall
from opcost.profiling.samples import needing_gradients
from opcost.source_lines import is_own_code
from opcost.torch_private.module_state import has_hooks
from opcost.torch_private.patching import patched


def layer_of(call: OperatorCall) -> ModuleRun | None:
    """Return the run of the layer that makes a call, if there is one.

    A layer is the innermost module whose forward isn't torch's, provided that it runs no product, or is a
    part of the model with no parts of its own. Other modules are blocks, which only join layers together.
    """
    for depth, run in reversed(list(enumerate(call.module_runs))):
        if not is_torchs(run.module):
            is_leaf = depth > 0 and next(run.module.children(), None) is None
            return run if is_leaf or not run.has_products else None
    return None


def is_torchs(module: nn.Module) -> bool:
    """Return whether a module's forward is torch's own code."""
    if isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule):
        return True
    return str(type(module).forward.__module__).startswith("torch.")


def fusing_instruction(module: nn.Module) -> str:
    """Say how to fuse the forward of a module's class, which may be an installed library's."""
    forward = type(module).forward
    if is_own_code(forward.__code__.co_filename):
        return f"Decorate {forward.__qualname__.rpartition('<locals>.')[2]} with @opcost.fuse"
    name = f"{type(module).__name__}.forward"
    return f"Set {name} = opcost.fuse({name})"


class ForwardFuser:
    """Times layers' runs against the same under ``@opcost.fuse``, with their weights and random inputs."""

    def __init__(self, benchmarks: Benchmarks) -> None:
        self._benchmarks = benchmarks
        self._fused: dict[type, Callable[..., Any]] = {}

    def time(self, run: ModuleRun, backward: bool) -> TimingPair | None:
        """Time a run both ways. None if the fused forward can't run, or differs in any mode or gradient."""
        module, kind = run.module, type(run.module)
        is_plain = "forward" not in vars(module) and hasattr(kind.forward, "__code__")
        if run.arguments is None or run.has_products or not is_plain:
            return None
        if any(has_hooks(part) for part in module.modules() if part is not module):
            return None  # They would be given tensors with no values.
        if kind not in self._fused:
            self._fused[kind] = fuse(kind.forward)
        plain, fused = (
            Candidate(partial(_call, forward, module, run.keywords), run.arguments, module)
            for forward in (kind.forward, self._fused[kind])
        )
        name = self._fused[kind], run.keywords, tuple(call.name for call in run.calls)
        timings = self._benchmarks.time(name, plain, fused, backward, reference=plain)
        if timings is None or not timings.wins:
            return timings
        return timings if self._benchmarks.once(name, partial(_is_safe, plain, fused, module)) else None


def _call(forward: Callable[..., Any], module: nn.Module, keywords: tuple[str, ...], *operands: Any) -> Any:
    """Call a forward whose last operands are passed by keyword."""
    count = len(operands) - len(keywords)
    return forward(module, *operands[:count], **dict(zip(keywords, operands[count:], strict=True)))


def _is_safe(plain: Candidate, fused: Candidate, module: nn.Module) -> bool:
    """Return whether fusing keeps the results and all gradients, in both train and eval mode."""
    arguments = needing_gradients(plain.arguments)
    plain, fused = (Candidate(each.function, arguments, module) for each in (plain, fused))
    for is_training in (False, True):
        with torch.inference_mode(False), torch.enable_grad(), _in_mode(module, is_training):
            if plain.runs() and not results_agree(plain, fused):
                return False
    return True


@contextmanager
def _in_mode(module: nn.Module, is_training: bool) -> Iterator[None]:
    with ExitStack() as stack:
        for part in module.modules():
            stack.enter_context(patched(part, "training", is_training))
        yield
