"""Putting back grad mode, inference mode and autocast when a graph raises.

Dynamo turns a ``with torch.no_grad()`` block into two plain calls. An error or Ctrl-C between them would
leave gradients off for the rest of the program.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch.amp import autocast_mode
from torch.autograd import grad_mode
from torch.fx import GraphModule

_SWITCHES = (torch._C._set_grad_enabled, grad_mode._enter_inference_mode, autocast_mode._enter_autocast)
_DEVICES = ("cpu", "cuda")


def restoring_modes(module: GraphModule, run: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the function that runs one of Dynamo's graphs, if the graph switches a mode."""
    if not any(node.target is switch for node in module.graph.nodes for switch in _SWITCHES):
        return run

    def run_graph(*inputs: Any) -> Any:
        has_gradients = torch.is_grad_enabled()
        torch.autocast_increment_nesting()  # Only a change of the depth returns it.
        depth = torch.autocast_decrement_nesting()
        casts = [(d, torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in _DEVICES]
        try:
            return run(*inputs)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # Inference mode ends when its guard is freed.
            torch._C._set_grad_enabled(has_gradients)
            for device, is_enabled, dtype in casts:
                torch.set_autocast_enabled(device, is_enabled)
                torch.set_autocast_dtype(device, dtype)
            while torch.autocast_decrement_nesting() >= depth:
                torch.clear_autocast_cache()
            torch.autocast_increment_nesting()
            raise

    return run_graph
