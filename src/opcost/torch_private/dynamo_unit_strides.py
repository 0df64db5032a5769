"""Letting a contiguous input have any stride in a dimension of size 1.

No element depends on such a stride, and it varies: NumPy's `image[None]` gives 0, and `tokens[:1, :3]` the
length of the whole row. `contiguous` leaves it as it is. Dynamo would make each a miss.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch._dynamo.guards import CheckFunctionManager
from torch._dynamo.variables import TensorVariable
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opcost.torch_private.dynamo_patches import patched_here
from opcost.torch_private.patching import patched

_ARGUMENT = re.compile(r"L\['\w+'\](\[[\w']+\])*")  # A variable or an item of one, and so not a weight.


@contextmanager
def allowing_any_unit_stride() -> Iterator[None]:
    """Loosen those guards for the trace that this thread makes in the block, unless it reads a stride."""
    methods: set[str] = set()

    def call_method(call: Callable[..., Any], tensor: Any, tx: Any, name: str, *arguments: Any) -> Any:
        methods.add(name)
        return call(tensor, tx, name, *arguments)

    def build(
        init: Callable[..., None], checks: Any, code: Any, output: Any, *rest: Any, **named: Any
    ) -> None:
        conditions = {} if "stride" in methods else _loosen(output.input_source_to_sizes_strides)
        produce = partial(_with_conditions, conditions, output.shape_env.produce_guards_verbose)
        with patched(output.shape_env, "produce_guards_verbose", produce):
            init(checks, code, output, *rest, **named)

    with (
        patched_here(TensorVariable, "call_method", call_method),
        patched_here(CheckFunctionManager, "__init__", build),
    ):
        yield


def _with_conditions(
    conditions: dict[str, str], produce: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Produce the guards on sizes, with these conditions in place of Dynamo's on the same strides."""
    languages = produce(*args, **kwargs)
    for guards in languages:
        kept = [text for text in guards.exprs if text.partition(" == ")[0] not in conditions]
        guards.exprs[:] = [*kept, *filter(None, conditions.values())]
    return languages


def _loosen(layouts: dict[Any, dict[str, Any]]) -> dict[str, str]:
    """Take the strides out of the tensors' guards. Return what each must still meet, by its source code."""
    conditions = {}
    for source, layout in layouts.items():
        sizes, strides, name = layout["size"], list(layout["stride"]), source.name
        units = [dim for dim, size in enumerate(sizes[:-1]) if type(size) is int and size == 1]
        if not (units and _ARGUMENT.fullmatch(name) and _is_contiguous(sizes, strides)):
            continue
        for dim in units:
            strides[dim], stride = None, f"{name}.stride()[{dim}]"
            # Past the first dimension, another stride may mean another memory format.
            conditions[stride] = f"{stride} in (0, {name}.size()[{dim + 1}:].numel())" if dim else ""
        layout["stride"] = strides
    return conditions


def _is_contiguous(sizes: Any, strides: Any) -> bool:
    """Return whether each stride is the product of the later sizes, whatever those are."""
    product = 1
    for size, stride in zip(reversed(sizes), reversed(strides), strict=True):
        if stride is None or not statically_known_true(stride == product):
            return False
        product = product * size
    return True
