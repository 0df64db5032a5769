"""Saving what a training step may write to, though its first run didn't.

A `Snapshot` copies a weight when it sees the first run write to it. But a step that accumulates gradients, or
keeps a moving average, updates its weights only on some calls.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any

from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from opcost.runtime.snapshot import Snapshot
from opcost.runtime.tensors import named_tensors
from opcost.torch_private.dispatch import unobserved


@contextmanager
def optimizers_saved_in(snapshot: Snapshot, saved: set[Optimizer]) -> Iterator[set[Optimizer]]:
    """Add each optimizer to the snapshot just before it first steps in this thread, and to ``saved``."""
    thread = get_ident()

    def save(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if get_ident() != thread or optimizer in saved:
            return
        saved.add(optimizer)
        with unobserved():
            snapshot.objects.keep([], [optimizer])
            for _, tensor in named_tensors((optimizer.param_groups, list(optimizer.state.values()))):
                snapshot.keep_tensor(tensor)
                snapshot.keep_values(tensor, written=True)

    with register_optimizer_step_pre_hook(save):
        yield saved


def save_weights(snapshot: Snapshot, modules: Iterable[nn.Module]) -> None:
    """Copy every parameter that the call reaches, except the frozen ones of the ``modules`` that it runs.

    Those are left out because they may fill the machine, as the base of a LoRA model does.
    """
    frozen = {id(p) for module in modules for p in module.parameters(recurse=False) if not p.requires_grad}
    with unobserved():
        for tensor in (*snapshot.objects.tensors, *snapshot.objects.distant_tensors):
            if isinstance(tensor, nn.Parameter) and id(tensor) not in frozen:
                snapshot.keep_values(tensor, written=False)
