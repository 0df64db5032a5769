"""Find the shape, dtype and memory order of an operator's results, by running it on tiny tensors.

Meta tensors would tell too, but their first use imports torch's compiler, which takes seconds, and
their strides and errors aren't always those of the real kernels.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch

from opcost.lowering.fragment import StridedSpec, leaves, map_leaves
from opcost.lowering.operators import name_of, supports
from opcost.lowering.views import DATA_MOVEMENT, SLICES, VIEWS
from opcost.torch_private.dispatch import Args, Kwargs, schema_of

_SMALL = 2**22  # elements, up to which an operator is asked on real tensors of the true shapes
Resize = Callable[[Any], int]


def _resized(spec: StridedSpec, resize: Resize) -> StridedSpec:
    """A dense spec with other sizes, in the same memory order and broadcast along the same dimensions."""
    shape, strides, step = tuple(map(resize, spec.shape)), [0] * len(spec.shape), 1
    for at in reversed(spec.order):
        if spec.strides[at]:
            strides[at] = step
            step *= max(shape[at], 1)
    return spec._replace(shape=shape, strides=tuple(strides))


def _run(
    op: Any, args: Args, kwargs: Kwargs, make: Callable[[torch.Tensor], torch.Tensor]
) -> list[StridedSpec]:
    """Run an operator with `make(tensor)` in place of each tensor, and describe its results."""
    args, kwargs = map_leaves((args, kwargs), lambda v: make(v) if isinstance(v, torch.Tensor) else v)
    result = op(*args, **kwargs)
    return [StridedSpec.of(tensor) for tensor in leaves(result) if tensor is not None]


def _filled(spec: Any, value: int = 1) -> torch.Tensor:
    """A real CPU tensor with this layout, full of one value."""
    count = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(spec.shape, spec.strides, strict=True))
    return torch.full((count,), value, dtype=spec.dtype).as_strided(spec.shape, spec.strides)


def _in_miniature(op: Any, args: Args, kwargs: Kwargs) -> list[StridedSpec]:
    """Run an operator on tensors whose sizes are shrunk to 0, 1, 2..., and scale its results' sizes back.

    Equal sizes stay equal and others stay apart, so whatever broadcasts or fails at full size still does.
    """
    name, args = name_of(op), list(args)
    shape_argument = args[1] if name in ("native_layer_norm", "_fused_rms_norm") else []
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
    sizes = sorted({0, 1, *shape_argument, *(size for tensor in tensors for size in tensor.shape)})
    small = sizes.index
    if shape_argument:
        args[1] = [small(size) for size in shape_argument]
    if name == "native_group_norm":
        batch, channels, *area = map(small, args[0].shape)
        groups, args[3:7] = args[6], (batch, channels, math.prod(area), 1)
    if name in ("_softmax", "_log_softmax") and args[2]:  # only CUDA turns half into float here
        return [spec._replace(dtype=torch.float32) for spec in _in_miniature(op, [*args[:2], False], kwargs)]
    if kwargs.get("correction"):
        kwargs = {**kwargs, "correction": 0}
    results = _run(op, args, kwargs, lambda tensor: _filled(_resized(StridedSpec.of(tensor), small)))
    specs = [_resized(spec, sizes.__getitem__) for spec in results]
    if name == "native_group_norm":
        specs[1:] = [
            spec._replace(shape=(specs[0].shape[0], groups), strides=(groups, 1)) for spec in specs[1:]
        ]
    return specs


def _meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def needs_values(op: Any, operands: Sequence[StridedSpec]) -> bool:
    """Whether an operator's result, or its shape, depends on its operands' values."""
    if name_of(op) == "index":
        return any(spec.dtype in (torch.bool, torch.uint8) for spec in operands[1:])
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def infer_results(op: Any, args: Args, kwargs: Kwargs) -> list[StridedSpec]:
    """Describe an operator's results. Arguments that torch refuses raise torch's own error."""
    kwargs = {name: value for name, value in kwargs.items() if name != "device"}
    name = name_of(op)
    tensors = [value for value in leaves((args, tuple(kwargs.values()))) if isinstance(value, torch.Tensor)]
    if name in VIEWS or name in SLICES or name in DATA_MOVEMENT or not supports(op):
        small = 0 < sum(tensor.numel() for tensor in tensors) <= _SMALL and not schema_of(op).is_view
        if (
            small
            and schema_of(op).name.startswith("aten.")
            and torch.Tag.nondeterministic_seeded not in op.tags
        ):
            # Zeros are good indices. An operator that these values don't suit is asked on the meta device.
            with suppress(RuntimeError, IndexError):
                return _run(op, args, kwargs, lambda tensor: _filled(StridedSpec.of(tensor), 0))
        on_meta = {"device": "meta"} if any(p.name == "device" for p in schema_of(op).parameters) else {}
        return _run(op, args, kwargs | on_meta, _meta)
    try:
        specs = _in_miniature(op, args, kwargs)
    except (RuntimeError, IndexError, ValueError):
        # Again at full size, for a message that has the caller's own shapes.
        specs = _run(op, args, kwargs, lambda tensor: _filled(StridedSpec.of(tensor)))
    return [StridedSpec.of(args[0])] if schema_of(op).writes else specs
