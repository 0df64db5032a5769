"""Sparing Dynamo work that changes nothing about a graph or its guards. Hold its lock around each change."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._dynamo import guards
from torch._dynamo.output_graph import OutputGraph, SubgraphTracer
from torch._dynamo.symbolic_convert import InstructionTranslatorBase

from opcost.torch_private.dynamo_patches import patched_here, patches_here

_LAYOUT = re.compile(r"(?<![\w.])(?P<tensor>[LG]\['\w+'\](?:\.\w+|\[[\w']+\])*)\.(?:size|stride)\(\)")


def without_needless_work() -> AbstractContextManager[None]:
    """Trace without what only torch's logs and messages would show, such as the stack of each call."""
    return patches_here(
        (SubgraphTracer, "create_node", _create_node),
        (InstructionTranslatorBase, "get_line_of_code_header", lambda *_, **__: ""),
        (OutputGraph, "get_graph_sizes_structured", lambda *_: {}),
        (guards, "profile_guard_manager", lambda *_: 0.0),
        (OutputGraph, "compile_and_call_fx_graph", _finish_graph),
    )


def _finish_graph(finish: Callable[..., Any], output: Any, *args: Any, **options: Any) -> Any:
    """Skip the pass that adds assertions, unless a size comes from data. It writes out the whole graph."""
    shapes = output.shape_env
    if shapes.deferred_runtime_asserts or any(map(shapes.is_unbacked_symint, shapes.var_to_range)):
        return finish(output, *args, **options)
    with torch._dynamo.config.patch(do_not_emit_runtime_asserts=True):
        return finish(output, *args, **options)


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
