"""The attributes that traced code reads and writes. Dynamo keeps a write to itself until the frame's end."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, cast

from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables import ConstantVariable, VariableTracker

from opcost.torch_private.dynamo_patches import patches_here
from opcost.torch_private.dynamo_repeats import Indescribable

_ANY_NAME = ""  # Stands for a use of the object's whole `__dict__`.
Written = dict[Any, dict[str, Any]]
"""The values that a frame has given to attributes, by the object's variable and the name."""


class Accesses:
    """The attributes that some code has read and written, each as the object's variable and a name."""

    def __init__(self) -> None:
        self.reads: set[tuple[Any, str]] = set()
        self.writes: set[tuple[Any, str]] = set()

    def watching(self, counts: Callable[[Any], bool] = lambda _: True) -> AbstractContextManager[None]:
        """Add the accesses that are traced in the block, to each variable that counts."""

        def read(has: Any, effects: Any, variable: Any, name: str, *rest: Any, **named: Any) -> Any:
            if counts(variable):
                self.reads.add((variable, name))
            return has(effects, variable, name, *rest, **named)

        def read_all(get: Any, variable: Any, tx: Any) -> Any:
            if counts(variable):
                self.reads.add((variable, _ANY_NAME))
            return get(variable, tx)

        def write(store: Any, effects: Any, variable: Any, name: str, *rest: Any, **named: Any) -> Any:
            if counts(variable):
                self.writes |= {(variable, name), (variable, _ANY_NAME)}
            return store(effects, variable, name, *rest, **named)

        return patches_here(
            (SideEffects, "has_pending_mutation_of_attr", read),
            (VariableTracker, "get_dict_vt", read_all),
            (SideEffects, "store_attr", write),
        )

    def is_independent_of(self, other: Accesses) -> bool:
        """Return whether neither code uses an attribute that the other writes."""
        return self.writes.isdisjoint(other.reads | other.writes) and other.writes.isdisjoint(self.reads)

    def state_in(self, written: Written) -> dict[tuple[Any, str], Hashable]:
        """Return what a frame has put in these attributes. Raise `Indescribable` if that may yet change."""
        used, state = self.reads | self.writes, {}
        for variable, values in written.items():
            for name, value in values.items():
                if (variable, name) in used or (variable, _ANY_NAME) in used:
                    state[variable, name] = _lasting(value.unwrap())
        return state


def _lasting(value: Any) -> Hashable:
    if value.source is not None:
        return cast(Hashable, value.source)
    if type(value) is ConstantVariable:
        return repr(value.value)
    raise Indescribable
