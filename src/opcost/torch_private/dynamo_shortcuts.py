"""Sparing Dynamo work that changes nothing about a graph or its guards. Hold its lock around each change."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch._dynamo import guards
from torch._dynamo.output_graph import SubgraphTracer

from opcost.torch_private.dynamo_patches import patched_here

_LAYOUT = re.compile(r"(?<![\w.])(?P<tensor>[LG]\['\w+'\](?:\.\w+|\[[\w']+\])*)\.(?:size|stride)\(\)")


def without_stack_traces() -> AbstractContextManager[None]:
    """Trace without writing out the stack of each call, which only error messages would show."""
    return patched_here(SubgraphTracer, "create_node", _create_node)


def _create_node(create: Callable[..., Any], *args: Any, **options: Any) -> Any:
    node = create(*args, **options)
    node.meta.setdefault("stack_trace", "")
    return node


def reading_each_size_once() -> AbstractContextManager[None]:
    """Share subexpressions among the guards on sizes, without Dynamo's search of their syntax trees."""
    return patched_here(guards, "PyExprCSEPass", lambda _: _LayoutReads())


class _LayoutReads:
    """Gives a variable to each tensor that conditions name, and to its sizes and its strides."""

    def __init__(self) -> None:
        self._variables: dict[str, str] = {}

    def count(self, conditions: list[str]) -> None:
        """Do nothing: Dynamo calls this first."""

    def replace(self, condition: str) -> tuple[list[str], str]:
        """Return the lines that have to run before a condition, and its new form."""
        lines: list[str] = []

        def variable(code: str) -> str:
            if code not in self._variables:
                self._variables[code] = f"_read{len(self._variables)}"
                lines.append(f"{self._variables[code]} = {code}")
            return self._variables[code]

        def shared(read: re.Match[str]) -> str:
            return variable(variable(read["tensor"]) + read[0].removeprefix(read["tensor"]))

        return lines, _LAYOUT.sub(shared, condition)
