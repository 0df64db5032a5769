"""The two things about a function that no proxy can observe, and that we therefore read from its bytecode.

One is which names it loads, for `guards`. The other is what it compares with `is` or `id`, for `identity`.
Bytecode that we don't recognise always gets the cautious answer.
"""

from __future__ import annotations

import dis
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

Path = tuple[str, ...]
"""A global's name, followed by the attributes that are read from it."""


class NamesRead(NamedTuple):
    """The names that some code loads."""

    globals: tuple[str, ...]
    members: tuple[str, ...]
    """The attributes of a method's own module, in the order of their first use."""
    attributes: frozenset[str]
    """The attributes of anything else."""


def names_read(code: CodeType, is_method: bool) -> NamesRead | None:
    """List the names that code loads, or return None if it does more with names than that.

    More is to store to a global, an attribute or a closure, to import, to define a function, or to use a
    method's module otherwise than by reading its attributes.
    """
    if CodeType in map(type, code.co_consts) or (is_method and not code.co_argcount):
        return None
    module = code.co_varnames[0] if is_method else None
    global_names, members, attributes = [], [], []
    follows_module = False
    for step in dis.get_instructions(code):
        if follows_module:
            if step.opname != "LOAD_ATTR":
                return None
            members.append(step.argval)
            follows_module = False
        elif "FAST" in step.opname:
            # From Python 3.13, one instruction may name two variables.
            variables = step.argval if type(step.argval) is tuple else (step.argval,)
            follows_module = module in variables
            if follows_module and ("STORE" in step.opname or module in variables[:-1]):
                return None
        elif step.opname == "LOAD_GLOBAL":
            global_names.append(step.argval)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            attributes.append(step.argval)
        elif step.opcode in dis.hasname or step.opname in ("STORE_DEREF", "DELETE_DEREF"):
            return None
    return NamesRead(tuple(dict.fromkeys(global_names)), tuple(dict.fromkeys(members)), frozenset(attributes))


@lru_cache(maxsize=256)
def loads_global(code: CodeType, name: str) -> bool:
    """Return whether code loads a global or a builtin of this name."""
    return any(step.opname == "LOAD_GLOBAL" and step.argval == name for step in dis.get_instructions(code))


@lru_cache(maxsize=256)
def identity_operands(code: CodeType, proxied: int) -> tuple[Path | None, ...]:
    """Return the right operand of each `is` that may compare tensors: a path, or None if it is no global.

    Proxies answer rightly for a constant, a dtype, or a pair of the first `proxied` parameters, so those
    comparisons are left out.
    """
    steps = list(dis.get_instructions(code))
    parameters = set(code.co_varnames[:proxied])
    parameters -= {step.argval for step in steps if step.opname == "STORE_FAST"}
    operands: list[Path | None] = []
    for at, step in enumerate(steps):
        if step.opname != "IS_OP":
            continue
        if step.is_jump_target:  # The operand is a conditional expression.
            operands.append(None)
            continue
        left, right = steps[at - 2], steps[at - 1]
        is_pair = all(load.opname == "LOAD_FAST" and load.argval in parameters for load in (left, right))
        if (is_pair and not right.is_jump_target) or right.opname == "LOAD_CONST" or right.argval == "dtype":
            continue
        operands.append(_last_path(steps[:at]))
    return tuple(operands)


def _last_path(steps: list[dis.Instruction]) -> Path | None:
    """Return the path that these instructions end by loading, or None if they end in something else."""
    start = len(steps) - 1
    while steps[start].opname in ("LOAD_ATTR", "LOAD_METHOD"):
        start -= 1
    if steps[start].opname != "LOAD_GLOBAL":
        return None
    return tuple(step.argval for step in steps[start:])
