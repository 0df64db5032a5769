"""Writing a graph's values as Python source, and compiling that source to functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Node

from opcost.lowering.sizes import Symbolic


class Namespace:
    """The globals of generated code. Integers and symbols are written as literals, other values
    as globals.
    """

    def __init__(self) -> None:
        self._globals: dict[str, Any] = {"math": math, "torch": torch}
        self._names: dict[int, str] = {}

    def name(self, value: Any) -> str:
        """Return the name of the global that holds ``value``, adding one if needed."""
        if id(value) not in self._names:
            self._names[id(value)] = f"_g{len(self._globals)}"
            self._globals[self._names[id(value)]] = value
        return self._names[id(value)]

    def literal(self, value: Any, variable: Callable[[Node], str] | None = None) -> str:
        """Return a Python expression for a node's argument. ``variable`` names each node inside it."""

        def items(values: Iterable[Any]) -> str:
            return "".join(f"{self.literal(item, variable)}, " for item in values)

        if value is None or type(value) in (int, bool, Symbolic):
            return repr(value)
        if isinstance(value, Node) and variable:
            return variable(value)
        if isinstance(value, tuple):
            return f"{self.name(type(value)) if hasattr(value, '_fields') else ''}({items(value)})"
        if isinstance(value, list):
            return f"[{items(value)}]"
        if isinstance(value, dict):
            return f"dict({self.literal(list(value.items()), variable)})"
        if isinstance(value, slice):
            return f"slice({items((value.start, value.stop, value.step))})"
        return self.name(value)

    def function(self, parameters: Iterable[str], lines: Iterable[str]) -> Callable[..., Any]:
        """Compile a function with these parameters and lines, whose globals are this namespace."""
        text = "\n    ".join([f"def run({', '.join(parameters)}):", *lines])
        made: dict[str, Callable[..., Any]] = {}
        exec(compile(text, "<opcost graph>", "exec"), self._globals, made)
        return made["run"]

    def evaluator(self, symbols: Iterable[str], value: Any) -> Callable[..., Any]:
        """Compile a function from the symbols' values to ``value`` with its symbolic sizes filled in."""
        return self.function(symbols, [f"return {self.literal(value)}"])
