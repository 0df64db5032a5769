"""Reading autograd's state: which backward pass and node are running, and what a node has saved."""

from __future__ import annotations

from collections.abc import Callable
from operator import methodcaller
from threading import get_ident
from typing import Any

import torch

AutogradNode = Any  # torch.autograd.graph.Node, whose private members have no annotations.

_C: Any = torch._C
_saved_attributes: dict[type, list[str]] = {}
_BATCHING = _C._parse_dispatch_key("VmapMode")

NO_BACKWARD = -1

# These run for every operator, so they are torch's own functions with no wrapper of ours.
backward_id: Callable[[], int] = _C._current_graph_task_id  # NO_BACKWARD if no pass is running.
running_node: Callable[[], AutogradNode | None] = _C._current_autograd_node
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr  # A thread numbers its nodes in order.
node_number: Callable[[AutogradNode], int] = methodcaller("_sequence_nr")


def works_for(thread: int) -> bool:
    """Return whether this is that thread, or runs a backward pass, which autograd may do on any thread."""
    return get_ident() == thread or backward_id() != NO_BACKWARD


def leaf_of(node: AutogradNode) -> torch.Tensor | None:
    """Return the tensor whose ``.grad`` an AccumulateGrad node adds to, or None for any other node."""
    return node.variable if type(node) is _C._functions.AccumulateGrad else None


def will_run(node: AutogradNode) -> bool:
    """Return whether the running backward pass needs the gradient that flows into ``node``."""
    try:
        return bool(_C._will_engine_execute_node(node))
    except RuntimeError:  # Raised for the very leaves that autograd.grad was asked about.
        return True


def is_batching_gradients() -> bool:
    """Return whether the running backward pass has ``is_grads_batched``, as a vectorised Jacobian's does."""
    return bool(_C._dispatch_tls_is_dispatch_key_included(_BATCHING))


def saved_tensors(node: AutogradNode) -> list[torch.Tensor]:
    """Return the tensors that a node has saved, without running unpack hooks, which would recompute them."""
    kind = type(node)
    if kind not in _saved_attributes:
        _saved_attributes[kind] = [name for name in dir(kind) if name.startswith("_raw_saved_")]
    found = []
    for name in _saved_attributes[kind]:
        try:
            saved = getattr(node, name)
        except RuntimeError:  # An earlier backward pass freed them.
            continue
        items = saved if isinstance(saved, tuple) else (saved,)
        for item in items:
            if item is not None and isinstance(data := item.data, torch.Tensor):
                found.append(data)
    return found


def checkpoint_region() -> object | None:
    """Return an object that identifies the running non-reentrant checkpoint, or None outside one."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(True)
    if hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint":
        return hooks[0]  # type: ignore[no-any-return]
    return None
