"""Saving what a training step may write to, though its first run didn't.

A `Snapshot` copies a weight when it sees the first run write to it. But a step that accumulates gradients, or
keeps a moving average, updates its weights only on some calls.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from threading import get_ident

from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from opcost.runtime.snapshot import Snapshot
from opcost.runtime.tensors import named_tensors
from opcost.torch_private.autograd_graph import works_for
from opcost.torch_private.dispatch import unobserved

_SMALL = 4096  # Elements.
_MOST_TEACHERS = 2


@contextmanager
def optimizers_saved_in(snapshot: Snapshot) -> Iterator[None]:
    """Add each optimizer to the snapshot just before it first steps in this thread."""
    thread = get_ident()
    saved = snapshot.optimizers

    def save(optimizer: Optimizer, args: object, kwargs: object) -> None:
        if not works_for(thread) or optimizer in saved:
            return
        saved.add(optimizer)
        with unobserved():
            snapshot.objects.keep([], [optimizer])
            for _, tensor in named_tensors((optimizer.param_groups, list(optimizer.state.values()))):
                snapshot.keep_tensor(tensor)
                snapshot.keep_values(tensor, written=True)

    with register_optimizer_step_pre_hook(save):
        yield


def save_weights(snapshot: Snapshot, modules: Iterable[nn.Module]) -> None:
    """Copy every weight that the call reaches, and the tensors that may be averages of weights or counters.

    The frozen weights of the ``modules`` that it runs may fill the machine, as the base of a LoRA model does,
    and so may a data set. Those are copied only if they are small, or have the shapes of trained weights, as
    a teacher's or a moving average's do.
    """
    frozen = {id(p): p for module in modules for p in module.parameters(recurse=False) if not p.requires_grad}
    reached = (*snapshot.objects.tensors, *snapshot.objects.distant_tensors)
    tensors = [t for t in reached if not (nn.parameter.is_lazy(t) or t.is_nested)]
    shapes = Counter(t.shape for t in tensors if isinstance(t, nn.Parameter) and t.requires_grad)
    frozen_shapes = Counter(t.shape for t in tensors if id(t) in frozen)

    def may_change(tensor: Tensor) -> bool:
        if tensor.numel() <= _SMALL:
            return True
        if id(tensor) in frozen:  # If only the last block is trained, the others have its shapes too.
            return frozen_shapes[tensor.shape] <= _MOST_TEACHERS * shapes[tensor.shape]
        return isinstance(tensor, nn.Parameter) or tensor.shape in shapes

    with unobserved():
        for tensor in filter(may_change, tensors):
            snapshot.keep_values(tensor, written=False)
            if isinstance(tensor, nn.Parameter) and tensor.grad is not None:
                snapshot.keep_values(tensor.grad, written=True)  # Another thread may add to it, unwatched.
