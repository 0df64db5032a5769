"""Guarding the order of a dict's keys when the traced code looks at it through a copy.

Dynamo guards the order of a dict that the code iterates over, but forgets where a copy came from, and
`**kwargs` is always one. `torch.cat(list(kwargs.values()))` would then keep the example's order.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import ConstDictVariable
from torch._guards import Source

from opcost.torch_private.dynamo_patches import patches_here

_ORDERED_METHODS = ("items", "keys", "values", "popitem", "__iter__", "__reversed__")
_ORDERED_STEPS = ("tp_iter_impl", "tp_repr_impl", "unpack_var_sequence", "reconstruct")  # Of Dynamo's own.


class _Copies:
    def __init__(self) -> None:
        self._originals: dict[Source, set[Any]] = {}
        """The keys of each dict that may have been copied."""

    def note_original(self, install: Callable[..., None], table: Any) -> None:
        """Stand in for the guard on all of a dict's keys, which every way of copying installs."""
        install(table)
        if table.source and len(table.original_items) > 1:
            self._originals.setdefault(table.source, set(table.items))

    def call_method(self, call: Callable[..., Any], table: Any, tx: Any, name: str, *arguments: Any) -> Any:
        if name in _ORDERED_METHODS:
            self._guard_originals_of(table)
        return call(table, tx, name, *arguments)

    def take_step(self, step: Callable[..., Any], table: Any, *arguments: Any) -> Any:
        self._guard_originals_of(table)
        return step(table, *arguments)

    def _guard_originals_of(self, table: Any) -> None:
        ordered = InstructionTranslator.current_tx().output.guard_on_key_order
        for source, keys in self._originals.items():
            if source not in ordered and len(keys.intersection(table.items)) > 1:
                ordered.add(source)


def guarding_key_order() -> AbstractContextManager[None]:
    """Add those guards to the trace that this thread makes in the block."""
    copies = _Copies()
    replacements: dict[str, Callable[..., Any]] = {
        "install_dict_keys_match_guard": copies.note_original,
        "call_method": copies.call_method,
        **{name: copies.take_step for name in _ORDERED_STEPS if name in vars(ConstDictVariable)},
    }
    return patches_here(*((ConstDictVariable, name, method) for name, method in replacements.items()))
