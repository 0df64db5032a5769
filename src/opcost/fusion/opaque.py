"""The call that torch.compile puts in its graph whole. Importing this loads torch's compiler."""

from __future__ import annotations

from typing import Any

import torch

from opcost.fusion.registry import LIBRARY_KERNELS, Operands, Options


def call(name: str, operands: Operands, options: Options) -> Any:
    """Run the library kernel of this name. Dynamo records the call, and doesn't trace into it."""
    return LIBRARY_KERNELS[name].run(operands, options)


torch.compiler.allow_in_graph(call)
