"""Finding a routine's machine code on disk by its emitter and arguments, so that a restart writes no IR."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

from llvmlite import ir

from opcost import disk_cache
from opcost.backends.cpu import target
from opcost.backends.cpu.symbols import Routine, imports_of
from opcost.compiler.graph import Node

_ATOMS = (type(None), bool, int, float, str)


class _Recipe:
    """Spells an emitter's arguments out in full, in the same way in every process."""

    def __init__(self) -> None:
        self.callees: dict[str, int] = {}
        """The address of each routine among the arguments, by the name of its variable."""
        self.lines: list[str] = []
        self._nodes: dict[Node, str] = {}

    def spell(self, value: Any) -> str:
        if type(value) in _ATOMS or isinstance(value, Enum):
            return repr(value)
        if isinstance(value, Routine):
            self.callees[value.name] = value
            return value.name
        if isinstance(value, Node):
            if value not in self._nodes:  # Expressions share their parts, so each gets a line of its own.
                self.lines.append(
                    self.spell((value.op, value.args, value.compute_dtype, value.attr, value.axes))
                )
                self._nodes[value] = f"%{len(self.lines)}"
            return self._nodes[value]
        if isinstance(value, frozenset):
            parts = sorted(map(self.spell, value))
        elif isinstance(value, tuple):
            parts = list(map(self.spell, value))
        elif is_dataclass(value):
            parts = [self.spell(getattr(value, field.name)) for field in fields(value)]
        else:
            raise TypeError(f"an emitter can't take a {type(value).__name__}")
        return f"{type(value).__name__}({', '.join(parts)})"


def load_routine(emit: Callable[..., ir.Module], arguments: tuple[Any, ...], name: str) -> Routine:
    """Load the function of this name from ``emit(*arguments)``, which may call the routines among those."""
    recipe = _Recipe()
    call = f"{disk_cache.source_digest()} {emit.__module__}.{emit.__qualname__} {recipe.spell(arguments)}"
    digest = hashlib.sha256("\n".join([*recipe.lines, call]).encode()).hexdigest()

    def module() -> ir.Module:
        emitted = emit(*arguments)
        assert all(slot.name in recipe.callees for slot in imports_of(emitted).values())
        return emitted

    routine = Routine(target.link(target.cached_code(digest, module), recipe.callees, name))
    routine.name = f"import_{digest}"
    return routine
