"""Record the ATen operators that a call runs on tensors that have no values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opcost.lowering.decompositions import decomposition_of
from opcost.lowering.fragment import AtenCall, StridedSpec, TensorRef, leaves, map_leaves
from opcost.torch_private.dispatch import Args, Kwargs, Mode, is_operator, schema_of


class MetadataChanged(Exception):
    """An operator would change the shape, strides or memory of a tensor that existed before the call."""


class Recording(Mode):
    """A dispatch mode that decomposes the operators which it sees, and records them in `calls`.

    `describe` returns a tensor's spec, and `convert` returns what to record for any other argument. Either
    returns None for a value that it can't describe.
    """

    def __init__(
        self, describe: Callable[[Tensor], StridedSpec | None], convert: Callable[[Any], Any]
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._describe, self._convert = describe, convert
        self._refs: dict[int, tuple[TensorRef, Tensor]] = {}
        self._input_storages: set[int] = set()
        self._grad_enabled = torch.is_grad_enabled()
        self.calls: list[AtenCall] = []
        self.is_complete = True
        """False if replaying `calls` wouldn't do the same, as when a value can't be described."""
        self.is_pure = True
        """False if an operator writes to an input, draws random numbers or isn't torch's own."""

    def add_input(self, tensor: Tensor) -> TensorRef:
        """Register a tensor that exists before the call, and return its reference."""
        self._input_storages.add(id(tensor.untyped_storage()))
        return self.ref(tensor) or self._new(tensor)

    def ref(self, tensor: Tensor) -> TensorRef | None:
        """Return a tensor's reference, or None if the recording hasn't seen the tensor."""
        return self._refs[id(tensor)][0] if id(tensor) in self._refs else None

    def is_input_memory(self, tensor: Tensor) -> bool:
        """Return whether a tensor shares its storage with an input."""
        return tensor.layout is torch.strided and id(tensor.untyped_storage()) in self._input_storages

    def _new(self, tensor: Tensor) -> TensorRef:
        spec = self._describe(tensor)
        self.is_complete &= spec is not None
        self._refs[id(tensor)] = TensorRef(spec), tensor  # type: ignore[arg-type]
        return self._refs[id(tensor)][0]

    def _argument(self, value: Any) -> Any:
        """Return what to record for one argument, and mark the recording incomplete if nothing fits."""
        found = self.ref(value) if isinstance(value, Tensor) else self._convert(value)
        self.is_complete &= found is not None or value is None
        return found

    def dispatch(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        """Decompose an operator if it can be, or else run it and record the call."""
        schema = schema_of(op)
        if schema.name.startswith("prim."):
            return op(*args, **kwargs)
        parts = decomposition_of(op) or (op.decompose if schema.is_composite else None)
        if parts:
            with self.pushed():
                if (result := parts(*args, **kwargs)) is not NotImplemented:
                    return result
        bound = schema.bind(args, kwargs)
        written = leaves([bound[parameter.name] for parameter in schema.parameters if parameter.written])
        writes_input = any(isinstance(t, Tensor) and self.is_input_memory(t) for t in written)
        if schema.writes and (schema.is_view or any(p.written and p.keyword_only for p in schema.parameters)):
            if writes_input:
                raise MetadataChanged(schema.name)
            self.is_complete = False
        random = is_operator(op) and torch.Tag.nondeterministic_seeded in op.tags
        self.is_pure &= schema.name.startswith("aten.") and not (writes_input or random)
        named_args, named_kwargs = map_leaves((tuple(args), kwargs), self._argument)
        result = op(*args, **kwargs)
        self._add(op, named_args, named_kwargs, result, list(leaves((args, tuple(kwargs.values())))))
        return result

    def _add(self, op: Any, args: Any, kwargs: Any, result: Any, operands: list[Any]) -> None:
        """Record a call. A non-tensor result or an undeclared alias makes the recording incomplete."""
        schema, returns_many = schema_of(op), isinstance(result, tuple | list)
        results = list(result) if returns_many else [] if result is None else [result]
        while results and results[-1] is None:
            results.pop()
        if not (is_operator(op) and all(isinstance(tensor, Tensor) for tensor in results)):
            self.is_complete = False
            return
        if not (schema.is_view or schema.writes or schema.name == "aten._unsafe_view"):
            dense = [t for t in (*operands, *results) if isinstance(t, Tensor) and t.layout is torch.strided]
            memory = [id(tensor.untyped_storage()) for tensor in dense]
            self.is_complete &= all(
                memory.count(id(t.untyped_storage())) == 1 for t in dense[-len(results) :]
            )
        refs = tuple(self.ref(tensor) or self._new(tensor) for tensor in results)
        detached = self._grad_enabled and not torch.is_grad_enabled()
        self.calls.append(AtenCall(op, args, kwargs, refs, detached, returns_many))

    def live_calls(self, results: list[TensorRef]) -> list[AtenCall]:
        """Return the calls without the views that `results` don't need, such as autograd's own."""
        live, kept = set(results), []
        for call in reversed(self.calls):
            if not (schema_of(call.op).is_view and live.isdisjoint(call.results)):
                live.update(call.operands)
                kept.append(call)
        return kept[::-1]
