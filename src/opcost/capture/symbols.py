"""Convert Dynamo's symbolic sizes to opcost's `Symbolic` sizes."""

from __future__ import annotations

from typing import Any

from opcost.lowering.fragment import StridedSpec
from opcost.lowering.sizes import Symbolic, product
from opcost.torch_private import dynamo_graphs
from opcost.torch_private.dynamo_graphs import SYMBOLIC_TYPES

# This stands for a float's traced value, which may come from the example and isn't to be saved.
_ANY_FLOAT = 0.75


class SymbolTable:
    """Tracks which of Dynamo's symbols can be read from a graph's inputs when the graph runs."""

    def __init__(self) -> None:
        self.known: set[str] = set()
        self._bound: dict[str, Any] = {}
        self._converted: dict[Any, Any] = {}

    def bind(self, example: Any, suffix: str = "") -> dict[str, str]:
        """Register the new symbols that an input supplies, and return the code that reads each of them.

        The code is a suffix to the input's name, as in `{"s0": ".size(1)"}`. For an input that is itself a
        number, it is `suffix`.
        """
        candidates = [(example, suffix)]
        if dynamo_graphs.is_plain_fake(example):
            candidates = [(size, f".size({at})") for at, size in enumerate(example.shape)]
            candidates += [(step, f".stride({at})") for at, step in enumerate(example.stride())]
        found = {}
        for value, code in candidates:
            if (name := dynamo_graphs.symbol_name(value)) and name not in self.known:
                self.known.add(name)
                found[name], self._bound[name] = code, value
        return found

    def are_current(self) -> bool:
        """Whether every bound symbol is still in use. torch replaces one when it proves two sizes equal."""
        return all(dynamo_graphs.symbol_name(value) == name for name, value in self._bound.items())

    def number(self, value: Any) -> Any:
        """Convert a `SymInt` or its like to a `Symbolic` or a constant. Other values are returned unchanged.

        The result is None if the number can't be computed from the bound symbols.
        """
        if not isinstance(value, SYMBOLIC_TYPES):
            return value
        key = dynamo_graphs.expression_of(value)
        if key not in self._converted:
            if (found := dynamo_graphs.factors_of(value, self.known)) is None:
                return None
            constant, factors = found
            factors = [(source, _ANY_FLOAT if type(hint) is float else hint) for source, hint in factors]
            symbols = [Symbolic.of(*factor) for factor in factors]
            self._converted[key] = product([constant, *symbols]) if symbols else constant
        return self._converted[key]

    def spec(self, tensor: Any, is_input: bool = False) -> StridedSpec | None:
        """Describe a fake tensor's shape, strides, dtype and device in terms of the bound symbols.

        The result is None for anything but a plain tensor, or if a size or a stride can't be computed from
        those symbols.
        """
        if not dynamo_graphs.is_plain_fake(tensor):
            return None
        shape = tuple(map(self.number, tensor.shape))
        if None in shape:
            return None
        # A new dense tensor's strides are derived from its shape, to avoid factoring torch's polynomials.
        is_view = dynamo_graphs.is_fake_view(tensor)
        keeps_strides = is_input or is_view or all(type(stride) is int for stride in tensor.stride())
        if not keeps_strides and (hinted := StridedSpec.of(tensor)).is_dense:
            return hinted._replace(shape=shape).dense()
        strides = tuple(map(self.number, tensor.stride()))
        return None if None in strides else StridedSpec(shape, strides, tensor.dtype, tensor.device)
