"""Giving the layers of a key-value cache one symbol for their length.

Dynamo would give each layer's keys and values symbols of their own. No layer could then reuse what was
worked out for the one before, in a trace or in the plan for each new length. Dynamo guards that sizes with
one symbol are equal, so a cache whose layers come to differ only misses.
"""

from __future__ import annotations

import re
from collections import defaultdict
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from opcost.torch_private.dynamo_patches import patched_here
from opcost.torch_private.patching import patched

_LAYERS_SIZE = re.compile(r"(L.*\.layers)(\[\d+\])\.(?:keys|values)(\.(?:size|stride)\(\)\[\d+\])")
_VARYING = (DimDynamic.DUCK, DimDynamic.DYNAMIC)


def sharing_cache_sizes() -> AbstractContextManager[None]:
    """Share the symbols in the trace that this thread makes in the block. Hold Dynamo's lock meanwhile."""
    symbols: dict[Any, dict[int, Any]] = defaultdict(dict)

    def create_symbol(create: Any, shapes: Any, val: Any, source: Any, *args: Any, **options: Any) -> Any:
        found = _LAYERS_SIZE.fullmatch(source.name)
        if not found or (args[0] if args else options.get("dynamic_dim")) not in _VARYING:
            return create(shapes, val, source, *args, **options)
        cache, index, size = found.groups()
        layer = eval(cache + index, {"L": InstructionTranslator.current_tx().output.local_scope})
        # A layer with a sliding window stops growing, and the others don't.
        alike = symbols[shapes, cache, size, type(layer), getattr(layer, "sliding_window", None)]
        options |= {"dynamic_dim": DimDynamic.DUCK, "constraint_dim": None}
        with (
            patched(shapes, "settings", replace(shapes.settings, duck_shape=True)),
            patched(shapes, "val_to_var", alike),
        ):
            return create(shapes, val, source, **options)

    return patched_here(ShapeEnv, "create_symbol", create_symbol)
