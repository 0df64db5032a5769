"""Our own guards among Dynamo's, and finding out which guard a call has failed."""

from __future__ import annotations

import math
import re
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
import torch._functorch._aot_autograd.utils  # Dynamo's guards use this, and don't import it.
from torch._dynamo.guards import CheckFunctionManager, GuardBuilder

from opcost.torch_private.dynamo_assumptions import Assumptions
from opcost.torch_private.dynamo_module_guards import ModuleGuard
from opcost.torch_private.dynamo_module_tests import ModuleTests, split_guards
from opcost.torch_private.patching import patched


class MissKind(Enum):
    """The causes for which a call runs the original code."""

    GUARD = auto()
    LAYOUT = auto()
    GRAD_MODE = auto()
    REPLACED_CODE = auto()
    NO_GRAPH = auto()
    NOT_CAPTURED = auto()
    INTERCEPTED = auto()
    COMPILER_OFF = auto()


class Miss(NamedTuple):
    """Why a call runs the original code."""

    kind: MissKind
    text: str


_PATH = r"([\w.]+(?:\[[\w']+\][\w.]*)*)"
_GUARD_SUBJECTS = (
    (rf"{_PATH}\._(?:forward|backward)\w*_hooks", MissKind.GUARD, r"the hooks of `\1` have changed"),
    (rf"'{_PATH}' stride mismatch", MissKind.LAYOUT, r"`\1` has other strides than the example's"),
    (rf"{_PATH}\.(?:stride|storage_offset)\(", MissKind.LAYOUT, r"`\1` has other strides than the example's"),
    (
        rf"'{_PATH}' size mismatch at index (\d+)",
        MissKind.GUARD,
        r"no graph takes this size of `\1` in dimension \2",
    ),
    (
        rf"{_PATH}\.size\(\)\[(\d+)\]",
        MissKind.GUARD,
        r"no graph takes this size of `\1` in dimension \2 (the nearest needs `{guard}`)",
    ),
    (
        rf"'{_PATH}' (dtype|requires_grad) mismatch",
        MissKind.GUARD,
        r"`\1` has another \2 than in the example",
    ),
    (
        rf"'{_PATH}' dispatch key set",
        MissKind.GUARD,
        r"`\1` differs from the example's in its device, in autocast, or in being made under inference_mode",
    ),
    (rf"^{_PATH} (?:==|is) (.*)", MissKind.GUARD, r"`\1` has changed (the nearest graph needs `{guard}`)"),
)


class _LastFailure(threading.local):
    """Explains the failure of one of our guards, which can only tell Dynamo yes or no."""

    explain: Callable[[Any], Miss] | None = None
    """The function that describes the failure, given the frame's variables."""


_last = _LastFailure()


def allowing_any_thread_count() -> AbstractContextManager[None]:
    """Leave the thread count out of the guards that Dynamo makes in the block. Hold its lock meanwhile."""
    return patched(GuardBuilder, "GLOBAL_STATE", _guard_all_but_threads)


def _guard_all_but_threads(builder: Any, guard: Any) -> None:
    """Install Dynamo's guard on torch's global state, ignoring a change in the number of threads."""
    state = builder.check_fn_manager.output_graph.global_state_guard

    def changed_settings() -> list[str]:
        return [name for name in state.reason().split() if name != "num_threads"]

    def explain(_: Any) -> Miss:
        changed = changed_settings()
        if "grad_mode" in changed:
            return Miss(MissKind.GRAD_MODE, "gradients are on where the example had them off, or the reverse")
        return Miss(MissKind.GUARD, f"a setting of torch's differs from the example's: {', '.join(changed)}")

    def holds(_: Any) -> bool:
        if state.check() or not changed_settings():
            return True
        _last.explain = explain
        return False

    add_guard(builder.guard_manager.root.add_lambda_guard, holds, "torch's global state")


def guard_assumptions(manager: Any, assumptions: Assumptions) -> None:
    """Add a guard on a trace's assumptions, which the caller must keep alive.

    Python's collector can't see into Dynamo's cache, and a class there may hold a whole model.
    """
    reference = weakref.ref(assumptions)

    def holds(_: Any) -> bool:
        if (assumed := reference()) is None:
            return False
        if assumed.hold():
            return True
        miss = Miss(MissKind.REPLACED_CODE, f"{assumed.first_broken()} was replaced")
        _last.explain = lambda _: miss
        return False

    add_guard(manager.root.add_lambda_guard, holds, "the methods that were traced")


def guarding_modules_apart(
    assumptions: Assumptions, note: Callable[[Any, ModuleTests, list[Any]], None] | None
) -> AbstractContextManager[None]:
    """Turn Dynamo's guards on modules into a `ModuleGuard`, in the block. Hold its lock meanwhile.

    ``note`` is given the `OutputGraph`, that guard's tests, and the other guards once they are built.
    """
    build = CheckFunctionManager.build_guards

    def build_apart(checks: Any, guards: Any, *args: Any, **options: Any) -> Any:
        tests, others = split_guards(guards, checks.output_graph)
        builder, manager = build(checks, others, *args, **options)
        guard_modules(manager, ModuleGuard(tests, checks.output_graph.local_scope), assumptions)
        if note:
            note(checks.output_graph, tests, others)
        return builder, manager

    return patched(CheckFunctionManager, "build_guards", build_apart)


def guard_modules(manager: Any, guard: ModuleGuard, assumptions: Assumptions) -> None:
    """Add a guard on modules, which lives as long as the assumptions. It runs last, as it seldom fails."""
    assumptions.guards.append(guard)
    reference = weakref.ref(guard)

    def explain(variables: Any) -> Miss:
        failures = alive.failures(variables) if (alive := reference()) else iter(())
        return _in_plain_words(next(failures, "the model that it was captured for"))

    def holds(variables: Any) -> bool:
        if (alive := reference()) and alive.holds(variables):
            return True
        _last.explain = explain
        return False

    add_guard(manager.root.add_epilogue_lambda_guard, holds, "the modules")


def give_way(manager: Any, others: list[Any]) -> None:
    """Keep a trace from taking the calls that others fit.

    One that ends at a graph break has no guards on the rest of the frame, and Dynamo tries it first.
    """
    references = [weakref.ref(other) for other in others]

    def holds(variables: Any) -> bool:
        return not any((other := reference()) and other.check(variables) for reference in references)

    if references:
        add_guard(manager.root.add_lambda_guard, holds, "no whole graph fits")


def add_guard(add: Any, holds: Callable[[Any], bool], description: str) -> None:
    """Add a guard that is written in Python, with one of a guard manager's methods for that."""
    if "user_stack" in add.__doc__ or "arg2" in add.__doc__:  # Later versions of torch take one.
        add(holds, [description], None)
    else:
        add(holds, [description])


def failed_guard(entries: list[Any], variables: Any) -> Miss | None:
    """Describe the failed guard of the cache entry that passes the most, unless one passes them all."""
    failures = []
    for entry in entries:
        _last.explain = None
        failures.append((entry.guard_manager.check_verbose(dict(variables)), _last.explain))
    if any(result.result for result, _ in failures):
        return None
    result, explain = max(failures, key=lambda failure: failure[0].num_guards_executed)
    if explain:
        return explain(variables)
    parts = result.verbose_code_parts or ["a guard failed"]
    lines = [str(part).partition("  #")[0].partition("\n")[0].strip() for part in parts]
    # The conditions on sizes are one guard, which lists them all.
    return _in_plain_words(next((line for line in lines if _is_false(line, variables)), lines[0]))


def _in_plain_words(text: str) -> Miss:
    """Say what a guard is about. Dynamo gives only its source code, or a message."""
    text = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", text.partition(". Guard fail")[0])
    text = re.sub(r"[LG]\['(\w+)'\]", r"\1", text)
    text = re.sub(r"kwargs\['(\w+)'\]", r"\1", text)
    guard = re.sub(r",? (?:type_id=)?\b\d{10,}\b", "", text)[:160]
    for pattern, kind, words in _GUARD_SUBJECTS:
        if found := re.search(pattern, guard):
            return Miss(kind, found.expand(words).format(guard=guard))
    return Miss(MissKind.GUARD, f"the nearest graph needs `{guard}`")


def _is_false(condition: str, variables: Any) -> bool:
    """Return whether a guard's source code evaluates to false for a frame's variables."""
    try:
        return not eval(condition, {"L": variables, "math": math, "torch": torch})
    except Exception:  # The text is a message, or uses names that only Dynamo's scope has.
        return False
