"""Ask torch's real kernels what a call does, by running it on tiny tensors.

That gives eager's strides and errors, where those of meta and fake kernels sometimes differ. It is also
quicker, since the first use of a meta kernel imports torch's compiler, which takes seconds.

The arguments of these functions have a `TensorRef` in place of each tensor.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import cache

import torch
from torch import Tensor

from opcost.lowering.fragment import StridedSpec, TensorRef, hashable_key, leaves, map_leaves, refs_in
from opcost.lowering.new_thread import on_new_thread
from opcost.lowering.operators import has_tag, is_random, name_of
from opcost.lowering.pointwise import POINTWISE
from opcost.lowering.products import ATTENTION, PRODUCTS
from opcost.lowering.reductions import REDUCTIONS
from opcost.lowering.sizes import Symbolic, hint
from opcost.torch_private.dispatch import Args, Kwargs, Operator, schema_of
from opcost.torch_private.kernels import modes_disabled, without_autocast

_SMALL = 2**22  # Up to this many elements, an operator is asked on real tensors of the true shapes.
_KEPT_SIZE = 16  # Windows and pads need some room, so `in_eager_order` shrinks only longer dimensions.
_MAX_ANSWERS = 4096
MakeTensor = Callable[[TensorRef, StridedSpec], Tensor]

_saved: dict[Hashable, tuple[list[int], list[int]]] = {}


def _resized(spec: StridedSpec, resize: Callable[[int], int]) -> StridedSpec:
    """Return a spec with other sizes, in the same order, and with gaps and broadcasts in the same places."""
    shape, strides = tuple(resize(hint(size)) for size in spec.shape), [0] * len(spec.shape)
    step = dense_stride = 1
    for at in reversed(spec.order):
        if not (stride := hint(spec.strides[at])):
            continue
        has_gap = stride > dense_stride and spec.shape[at] != 1
        strides[at] = step + 1 if has_gap else step
        if spec.shape[at] != 1:
            step = strides[at] * max(shape[at], 1)
            dense_stride = stride * hint(spec.shape[at])
    return spec._replace(shape=shape, strides=tuple(strides))


def _filled(spec: StridedSpec, value: int) -> Tensor:
    """Return a real CPU tensor with this layout, full of one value."""
    shape, strides = list(map(hint, spec.shape)), list(map(hint, spec.strides))
    count = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    return torch.full((count,), value, dtype=spec.dtype, device="cpu").as_strided(shape, strides)


def _ones(ref: TensorRef, spec: StridedSpec) -> Tensor:
    return _filled(spec, 1)


def _run(
    op: Operator, args: Args, kwargs: Kwargs, make: Callable[[TensorRef], Tensor], device: str = "cpu"
) -> list[Tensor]:
    """Run an operator with `make(ref)` in place of each tensor, and return the tensors that it gives."""
    make = cache(make)  # Some operators treat a tensor that is passed twice specially.

    def real(value: object) -> object:
        if isinstance(value, TensorRef):
            return make(value)
        return hint(value) if isinstance(value, Symbolic) else value

    if any(parameter.name == "device" and parameter.keyword_only for parameter in schema_of(op).parameters):
        kwargs = {name: value for name, value in kwargs.items() if name != "pin_memory"} | {"device": device}
    args, kwargs = map_leaves((args, kwargs), real)
    return [tensor for tensor in leaves(op(*args, **kwargs)) if isinstance(tensor, Tensor)]


def _try_to_run(
    op: Operator, args: Args, kwargs: Kwargs, make: Callable[[TensorRef], Tensor]
) -> list[Tensor] | None:
    """Do as `_run`, but return None if torch refuses the arguments."""
    try:
        return _run(op, args, kwargs, make)
    except (RuntimeError, IndexError, ValueError):
        return None


def _specs(tensors: Sequence[Tensor]) -> list[StridedSpec]:
    return list(map(StridedSpec.of, tensors))


def _in_miniature(
    op: Operator, args: Args, kwargs: Kwargs, make: MakeTensor
) -> tuple[list[Tensor] | None, list[int]]:
    """Run an elementwise or reducing operator on tensors whose sizes are shrunk to 0, 1, 2...

    Equal sizes stay equal and others stay apart, so whatever broadcasts or fails at full size still does.
    Returns the results, or None if torch refuses the arguments, and the true size for each shrunk one.
    """
    name, args = name_of(op), list(args)
    normalized = list(map(hint, args[1])) if name in ("native_layer_norm", "_fused_rms_norm") else []
    lengths = (hint(size) for ref in refs_in(args, kwargs) for size in ref.spec.shape)
    sizes = sorted({0, 1, *normalized, *lengths})
    if normalized:
        args[1] = list(map(sizes.index, normalized))
    if name == "native_group_norm":
        batch, channels, *area = (sizes.index(hint(size)) for size in args[0].spec.shape)
        args[3:7] = batch, channels, math.prod(area), 1
    if name in ("_softmax", "_log_softmax"):  # Only CUDA turns half into float here.
        args[2] = False
    if kwargs.get("correction"):
        kwargs = {**kwargs, "correction": 0}
    shrunk = {ref: _resized(ref.spec, sizes.index) for ref in refs_in(args, kwargs)}
    return _try_to_run(op, args, kwargs, lambda ref: make(ref, shrunk[ref])), sizes


def _is_arithmetic(op: Operator) -> bool:
    """Return whether an operator can be run in miniature."""
    return (name_of(op) in POINTWISE or name_of(op) in REDUCTIONS) and not schema_of(op).has_out


def _arithmetic_results(op: Operator, args: Args, kwargs: Kwargs) -> list[StridedSpec]:
    """Describe the results of an elementwise or reducing operator, or raise torch's error."""
    results, sizes = _in_miniature(op, args, kwargs, _ones)
    if results is None:  # Again at full size, for a message that has the caller's own shapes.
        return _specs(_run(op, args, kwargs, lambda ref: _filled(ref.spec, 1)))
    specs = [_resized(spec, sizes.__getitem__) for spec in _specs(results)]
    if name_of(op) == "native_group_norm":
        shape, strides = (specs[0].shape[0], hint(args[6])), (hint(args[6]), 1)
        specs[1:] = [spec._replace(shape=shape, strides=strides) for spec in specs[1:]]
    if name_of(op) in ("_softmax", "_log_softmax") and args[2]:
        return [specs[0]._replace(dtype=torch.float32)]
    return specs


def _is_safe_to_run(op: Operator) -> bool:
    schema = schema_of(op)
    return schema.name.startswith("aten.") and not (is_random(op) or schema.is_view)


def needs_values(op: Operator, operands: Sequence[StridedSpec]) -> bool:
    """Return whether an operator's result, or its shape, depends on its operands' values."""
    if name_of(op) == "index":
        return any(spec.dtype in (torch.bool, torch.uint8) for spec in operands[1:])
    return has_tag(op, torch.Tag.data_dependent_output) or has_tag(op, torch.Tag.dynamic_output_shape)


def result_specs(op: Operator, args: Args, kwargs: Kwargs) -> list[StridedSpec]:
    """Describe an operator's results, but for their device. Bad arguments raise torch's own error."""
    if _is_arithmetic(op):
        return _arithmetic_results(op, args, kwargs)
    if 0 < sum(ref.spec.elements for ref in refs_in(args, kwargs)) <= _SMALL and _is_safe_to_run(op):
        # Zeros are good indices. An operator that these values don't suit is asked on the meta device.
        results = _try_to_run(op, args, kwargs, lambda ref: _filled(ref.spec, 0))
        if results is not None:
            return _specs(results)

    def meta(ref: TensorRef) -> Tensor:
        shape, strides = list(map(hint, ref.spec.shape)), list(map(hint, ref.spec.strides))
        return torch.empty_strided(shape, strides, dtype=ref.spec.dtype, device="meta")

    return in_eager_order(op, args, kwargs, _specs(_run(op, args, kwargs, meta, "meta")))


def in_eager_order(
    op: Operator, args: Args, kwargs: Kwargs, predicted: Sequence[StridedSpec]
) -> list[StridedSpec]:
    """Return the specs that were predicted for a call's results, in the memory order of the CPU's kernel.

    For an elementwise or reducing operator, arguments that the kernel refuses raise its error.
    """
    operands = [ref.spec for ref in refs_in(args, kwargs)]
    on_cpu = all(spec.device.type == "cpu" for spec in operands)
    found: list[StridedSpec] = []
    with modes_disabled(), without_autocast():
        if _is_arithmetic(op):
            found = _arithmetic_results(op, args, kwargs)
        elif on_cpu and _is_safe_to_run(op) and name_of(op) not in (*PRODUCTS, ATTENTION):
            found = _shrunk_results(op, args, kwargs, operands)
    specs = list(predicted)
    if not on_cpu:
        return specs
    for at, (spec, real) in enumerate(zip(predicted, found, strict=False)):
        is_alike = [size == 1 for size in spec.shape] == [size == 1 for size in real.shape]
        if is_alike and spec.is_dense and real.is_dense and not spec.same_layout(spec.dense(real.order)):
            specs[at] = spec.dense(real.order)
    return specs


def _shrunk_results(
    op: Operator, args: Args, kwargs: Kwargs, operands: list[StridedSpec]
) -> list[StridedSpec]:
    """Describe a call's results on smaller tensors, or return [] if that fails or can tell nothing new."""
    if all(spec.same_layout(spec.dense(range(len(spec.shape)))) for spec in operands):
        return []
    longer = sorted({hint(size) for spec in operands for size in spec.shape if hint(size) > _KEPT_SIZE})

    def shrink(size: int) -> int:
        return min(size, _KEPT_SIZE + 2 * longer.index(size)) if size in longer else size

    def make(ref: TensorRef) -> Tensor:
        return _filled(_resized(ref.spec, shrink) if longer else ref.spec, 0)

    return _specs(_try_to_run(op, args, kwargs, make) or [])


def saved_for_backward(
    op: Operator, args: Args, kwargs: Kwargs, tracked: Collection[TensorRef]
) -> tuple[list[TensorRef], list[int]]:
    """Return the operands that autograd saves for a call, and the positions of the results that it saves.

    The operator is elementwise or reducing. `tracked` holds its operands that require a gradient.
    """
    operands = list(dict.fromkeys(refs_in(args, kwargs)))

    def described(value: object) -> object:
        if isinstance(value, TensorRef):
            return operands.index(value), len(value.spec.shape), value.spec.dtype, value in tracked
        return value

    def ask() -> tuple[list[int], list[int]]:
        tensors: dict[TensorRef, Tensor] = {}
        packed: list[Tensor] = []

        def make(ref: TensorRef, spec: StridedSpec) -> Tensor:
            can_track = spec.dtype.is_floating_point or spec.dtype.is_complex
            return tensors.setdefault(ref, _filled(spec, 1).requires_grad_(ref in tracked and can_track))

        with torch.autograd.graph.saved_tensors_hooks(packed.append, lambda x: x):
            results, _ = _in_miniature(op, args, kwargs, make)
        memory = {tensor.untyped_storage().data_ptr() for tensor in packed}

        def saved(candidates: Sequence[Tensor]) -> list[int]:
            return [at for at, x in enumerate(candidates) if x.untyped_storage().data_ptr() in memory]

        return saved([tensors[ref] for ref in operands]), saved(results or [])

    key = op, hashable_key((args, kwargs), described)
    if (answer := _saved.get(key)) is None:
        if len(_saved) >= _MAX_ANSWERS:
            _saved.clear()
        answer = _saved[key] = on_new_thread(ask)
    saved_operands, saved_results = answer
    return [operands[at] for at in saved_operands], saved_results
