"""Print a library kernel's generated code for a typical call, for `opcost explain`."""

from __future__ import annotations

from collections.abc import Callable
from difflib import get_close_matches
from functools import partial
from typing import Any

import torch

from opcost import functional
from opcost.errors import OpcostError
from opcost.fusion.trace_tree import TraceTree
from opcost.fusion.traced import compile_call

WIDTH = 768


def example(name: str, dtype: torch.dtype = torch.float32) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Return the library function of this name, and typical arguments for it on the meta device.

    The name "gelu_tanh" stands for `gelu` with `approximate="tanh"`.
    """
    names = [*functional.__all__, "gelu_tanh"]
    if name not in names:
        close = get_close_matches(name, names) or names
        raise OpcostError(f"there is no kernel named {name!r}: try {', '.join(close)}")
    empty = partial(torch.empty, dtype=dtype, device="meta")
    x, other, image = empty(128, WIDTH), empty(128, WIDTH), empty(8, WIDTH, 14, 14)
    weight, bias = empty(WIDTH), empty(WIDTH)
    arguments = {
        "gelu_tanh": (x, "tanh"),
        "swish": (x, weight),
        "layer_norm": (x, (WIDTH,), weight, bias),
        "rms_norm": (x, (WIDTH,), weight),
        "add_layer_norm": (x, other, (WIDTH,), weight, bias),
        "add_rms_norm": (x, other, (WIDTH,), weight),
        "group_norm": (image, 32, weight, bias),
        "instance_norm": (image, None, None, weight, bias),
        "batch_norm": (image, None, None, weight, bias, True),
        "cross_entropy": (x, x.new_empty(128, dtype=torch.int64)),
        "rotary_embedding": (x, *other[:, : WIDTH // 2].expand(2, -1, -1)),
        **dict.fromkeys(("swiglu", "geglu"), (x, other)),
        **dict.fromkeys(("var", "std", "var_mean", "std_mean", "softmax", "log_softmax"), (x, -1)),
    }
    return getattr(functional, "gelu" if name == "gelu_tanh" else name), arguments.get(name, (x,))


def kernel_code(name: str, emit: str, cpu: str | None = None) -> str:
    """Return a library kernel's code in the form that `emit` names, such as "llvm" or "asm".

    `cpu` names an instruction set to emit for, in place of this machine's.
    """
    return compile_call(TraceTree(), *example(name), {}).code(emit, cpu)
