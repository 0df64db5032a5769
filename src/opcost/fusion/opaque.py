"""The call that torch.compile puts in its graph whole. Importing this loads torch's compiler."""

from __future__ import annotations

from typing import Any

import torch

from opcost.fusion.ready_made import READY_MADE, Operands


def call(name: str, operands: Operands, options: tuple[Any, ...]) -> Any:
    return READY_MADE[name].run(operands, options)


torch.compiler.allow_in_graph(call)
