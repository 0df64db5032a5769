"""Record the ATen operators that a call runs on tensors that have no values. Every front end does so here."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opcost.lowering.decompositions import decomposition_of
from opcost.lowering.eager import in_eager_order
from opcost.lowering.fragment import AtenCall, StridedSpec, TensorRef, leaves, map_leaves, refs_in
from opcost.lowering.operators import is_random
from opcost.lowering.refusals import Refusal
from opcost.torch_private.dispatch import Args, Kwargs, Mode, Operator, decomposition, is_operator, schema_of
from opcost.torch_private.tensor_state import is_fake

aten = torch.ops.aten


class MetadataChanged(Exception):
    """An operator would change the shape, strides or memory of a tensor that existed before the call."""


class Recording(Mode):
    """A dispatch mode that decomposes the operators which it sees, and records them in `calls`.

    Results have the strides of eager's kernels, and arguments that those refuse raise their errors. A front
    end overrides the methods from `describe` to `refuse` to suit its stand-ins for tensors.
    """

    def __init__(self, grad_enabled: bool | None = None) -> None:
        """`grad_enabled` is the mode in which the calls will be replayed, by default the current one."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._refs: dict[int, tuple[TensorRef, Tensor]] = {}
        self._input_storages: set[int] = set()
        self._grad_enabled = torch.is_grad_enabled() if grad_enabled is None else grad_enabled
        self.calls: list[AtenCall] = []
        self.is_complete = True
        """False if replaying `calls` wouldn't do the same, as when a value can't be described."""
        self.is_pure = True
        """False if an operator writes to an input, draws random numbers or isn't torch's own."""

    def describe(self, tensor: Tensor) -> StridedSpec | None:
        """Return a tensor's spec, or None if it has none."""
        return StridedSpec.of(tensor)

    def convert(self, value: Any) -> object:
        """Return what to record for an argument that is no tensor, or None if it can't be described."""
        return value

    def reordered(self, tensor: Tensor, order: tuple[int, ...]) -> Tensor:
        """Return a new stand-in like `tensor`, with its dimensions in this memory order."""
        return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device)

    def run(self, op: Operator, args: Args, kwargs: Kwargs, described: tuple[Args, Kwargs]) -> Any:
        """Return stand-ins for an operator's results. `described` is its arguments as they are recorded."""
        result = op(*args, **kwargs)
        return self._in_eager_order(op, described, result, copy=False) if self.is_complete else result

    def refuse(self, kind: Refusal, predicate: str) -> None:
        """Note that the call can't be replayed from its record, for this reason."""
        self.is_complete = False

    def add_input(self, tensor: Tensor, ref: TensorRef | None = None) -> TensorRef:
        """Register a tensor that exists before the call, and return its reference."""
        self._input_storages.add(id(tensor.untyped_storage()))
        if ref is not None:
            self._refs[id(tensor)] = ref, tensor
        return self.ref(tensor) or self._new(tensor)

    def ref(self, tensor: Tensor) -> TensorRef | None:
        """Return a tensor's reference, or None if the recording hasn't seen the tensor."""
        return self._refs[id(tensor)][0] if id(tensor) in self._refs else None

    def is_input_memory(self, tensor: Tensor) -> bool:
        """Return whether a tensor shares its storage with an input."""
        return tensor.layout is torch.strided and id(tensor.untyped_storage()) in self._input_storages

    def _new(self, tensor: Tensor) -> TensorRef:
        if (spec := self.describe(tensor)) is None:
            self.refuse(Refusal.OPAQUE, "gives a tensor that isn't plain")
        ref = TensorRef(spec)  # type: ignore[arg-type]
        self._refs[id(tensor)] = ref, tensor
        return ref

    def _argument(self, value: object) -> object:
        """Return what to record for one argument."""
        found = self.ref(value) if isinstance(value, Tensor) else self.convert(value)
        if found is None and value is not None:
            self.refuse(Refusal.OPAQUE, "makes a tensor of its own")
        return found

    def dispatch(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        """Decompose an operator if it can be, or else run it and record the call."""
        schema = schema_of(op)
        if schema.name.startswith("prim."):
            return op(*args, **kwargs)
        if (result := self._decompose(op, args, kwargs)) is not NotImplemented:
            return result
        self._check_effects(op, args, kwargs)
        described = map_leaves((tuple(args), kwargs), self._argument)
        result = self.run(op, args, kwargs, described)
        self._add(op, described, result, list(leaves((args, tuple(kwargs.values())))))
        return result

    def _decompose(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        """Record the parts of an operator and return its result, or NotImplemented if it stays whole."""
        if ours := decomposition_of(op):
            first = len(self.calls)
            with self.pushed():
                result = ours(*args, **kwargs)
            if result is not NotImplemented:
                if schema_of(op).secretly_written(args, kwargs):
                    self._hide_writes(first)
                described = map_leaves((tuple(args), kwargs), self._argument)
                return self._in_eager_order(op, described, result, copy=True) if self.is_complete else result
        if not schema_of(op).is_composite:
            return NotImplemented
        # The C++ kernel is eager's, but only the Python one is sure to take symbolic sizes.
        has_fakes = any(map(is_fake, leaves(args)))
        parts = op.decompose if has_fakes else decomposition(op, nested=False)  # type: ignore[attr-defined]
        with self.pushed():
            return parts(*args, **kwargs)

    def _hide_writes(self, first: int) -> None:
        """Have the calls from the `first` on write through `.data`, as batch norm's kernel does."""
        for at, call in enumerate(self.calls[first:], first):
            if schema_of(call.op).writes:
                self.calls[at] = replace(call, through_data=True)

    def _check_effects(self, op: Operator, args: Args, kwargs: Kwargs) -> None:
        """Note what an operator changes, and refuse the changes that a graph can't express."""
        schema = schema_of(op)
        hidden = schema.secretly_written(args, kwargs)
        writes_input = any(map(self.is_input_memory, [*schema.written(args, kwargs), *hidden]))
        if writes_input or is_random(op) or not schema.name.startswith("aten."):
            self.is_pure = False
        if hidden:
            self.refuse(Refusal.IN_PLACE, "changes tensors without saying so")
        if schema.writes and (schema.is_view or schema.has_out):
            self.refuse(Refusal.IN_PLACE, "changes a tensor's shape or an `out` tensor in place")
            if writes_input:
                raise MetadataChanged(schema.name)

    def _in_eager_order(self, op: Operator, described: tuple[Args, Kwargs], result: Any, copy: bool) -> Any:
        """Return an operator's result, in the memory order of eager's. With `copy`, a copy is recorded."""
        tensors = [value for value in leaves(result) if isinstance(value, Tensor)]
        specs = [spec for spec in map(self.describe, tensors) if spec is not None]
        if not is_operator(op) or len(specs) < len(tensors) or not refs_in(*described):
            return result
        replacements = {}
        for tensor, spec, wanted in zip(tensors, specs, in_eager_order(op, *described, specs), strict=True):
            if wanted != spec and not schema_of(op).writes:
                replacements[id(tensor)] = moved = self.reordered(tensor, wanted.order)
                if copy:
                    self._add(aten.clone.default, ((self.ref(tensor),), {}), moved, [tensor])
        if not replacements:
            return result
        return map_leaves(result, lambda value: replacements.get(id(value), value))

    def _add(self, op: Operator, described: tuple[Args, Kwargs], result: Any, operands: list[object]) -> None:
        """Record a call, unless it gives something other than tensors or an alias that it doesn't declare."""
        schema, returns_many = schema_of(op), isinstance(result, tuple | list)
        results = list(result) if returns_many else [result]
        while results and results[-1] is None:
            results.pop()
        if not (is_operator(op) and all(isinstance(tensor, Tensor) for tensor in results)):
            self.refuse(Refusal.OPAQUE, "gives something that a kernel can't")
            return
        if results and not (schema.is_view or schema.writes or op is aten._unsafe_view.default):
            dense = [t for t in (*operands, *results) if isinstance(t, Tensor) and t.layout is torch.strided]
            memory = [id(tensor.untyped_storage()) for tensor in dense]
            if any(memory.count(storage) > 1 for storage in memory[-len(results) :]):
                self.refuse(Refusal.OPAQUE, "gives a view without saying so")
        refs = tuple(self.ref(tensor) or self._new(tensor) for tensor in results)
        detached = self._grad_enabled and not torch.is_grad_enabled()
        args, kwargs = described
        self.calls.append(AtenCall(op, tuple(args), kwargs, refs, detached, returns_many))

    def live_calls(self, results: list[TensorRef]) -> list[AtenCall]:
        """Return the calls without the views that `results` don't need, such as autograd's own."""
        live, kept = set(results), []
        for call in reversed(self.calls):
            if not (schema_of(call.op).is_view and live.isdisjoint(call.results)):
                live.update(call.operands)
                kept.append(call)
        return kept[::-1]
