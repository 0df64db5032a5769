"""Turning some lines of the user's function into a function of their own, as an editor's refactoring does.

The new function is the user's own text. So it keeps ``no_grad``, ``detach`` and sizes such as ``x.shape[1]``,
none of which a recording of operators can show.
"""

from __future__ import annotations

import ast
import copy
import linecache
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from opcost.profiling.frames import FrameState
from opcost.profiling.free_variables import Argument, FreeVariables, NotExtractable
from opcost.profiling.records import TensorInfo

_MOST_EXPRESSIONS = 8
_WITH_VALUE = (ast.Return, ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr)
_OPERATIONS = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call, ast.Tuple)
_SIZE_NODES = (ast.Name, ast.Attribute, ast.Subscript, ast.Slice, ast.Constant, ast.BinOp, ast.UnaryOp)


@dataclass(frozen=True)
class Extraction:
    """A new function, and the edit that calls it. Each is source text."""

    arguments: tuple[Argument, ...]  # The tensors first.
    imports: tuple[str, ...]
    definition: str
    line: int  # Where ``replaced`` starts.
    replaced: str
    call: str


def extractions(frame: FrameState, last_line: int, name: str) -> Iterator[Extraction]:
    """The ways to move the code from a frame's line to ``last_line`` into a function, the widest first.

    The last statement may do more than is wanted, as in ``return self.fc(x * y)``, so each of its
    subexpressions is one way to end.
    """
    code = frame.run.code
    text = "".join(linecache.getlines(code.co_filename, frame.run.globals))
    function = _function_at(text, code.co_name, code.co_firstlineno)
    if function is None:
        return
    if isinstance(function, ast.Lambda):
        body: list[ast.stmt] = [ast.copy_location(ast.Expr(function.body), function.body)]
    else:
        body = function.body
    earlier, statements = _statements_on(body, frame.line, last_line)
    if not statements:
        return
    endings: list[ast.expr | None] = []
    if not isinstance(statements[-1], ast.Return | ast.Assign | ast.AnnAssign) and body is function.body:
        endings.append(None)  # The whole statement.
    if isinstance(statements[-1], _WITH_VALUE) and statements[-1].value is not None:
        endings += _subexpressions(statements[-1].value)[:_MOST_EXPRESSIONS]
    for ending in endings:
        with suppress(NotExtractable):
            yield _Extractor(frame, function, earlier, statements, name).extract(ending, text)


class _Extractor:
    """Writes one `Extraction` of ``statements``, which follow ``earlier`` in their block."""

    def __init__(
        self,
        frame: FrameState,
        function: ast.AST,
        earlier: Sequence[ast.stmt],
        statements: Sequence[ast.stmt],
        name: str,
    ) -> None:
        self._frame, self._function, self._name = frame, function, name
        self._earlier, self._statements = earlier, statements
        self._variables = FreeVariables(frame, {name, *_names(function, ast.Load, ast.Store)})

    def extract(self, ending: ast.expr | None, text: str) -> Extraction:
        """The function ends by returning ``ending``, a part of the last statement, or else after it."""
        *moved, last = self._statements
        inside: list[ast.AST] = [*moved, ending or last]
        if ending is None:
            moved.append(last)
        statements = [*self._size_statements(inside), *moved]
        body = [self._variables.rewritten(statement) for statement in statements]
        kept = sorted(_names_in_all(inside, ast.Store) & self._read_later(inside))
        results: list[ast.expr] = [ast.Name(name) for name in kept]
        if ending is not None:
            results.append(self._variables.rewritten(ending))
        if not results:
            raise NotExtractable
        returned = results[0] if len(results) == 1 else ast.Tuple(results)
        arguments = self._variables.arguments()
        lines = "\n".join([*map(ast.unparse, body), f"return {_bare(returned)}"])
        header = f"def {self._name}({', '.join(argument.parameter for argument in arguments)}):"
        call = f"{self._name}({', '.join(argument.expression for argument in arguments)})"
        return Extraction(
            arguments,
            tuple(self._variables.imports),
            f"{header}\n{textwrap.indent(lines, '    ')}",
            self._statements[0].lineno,
            _text_of(self._statements, text),
            self._edit(call, kept, ending),
        )

    def _edit(self, call: str, kept: list[str], ending: ast.expr | None) -> str:
        """The code to write in the statements' place. ``kept`` are the variables that the call gives back."""
        last = self._statements[-1]
        if ending is None:
            return f"{', '.join(kept)} = {call}"
        # Within the last statement, the call would run after the parts that come before it.
        if not (kept or (len(self._statements) > 1 and self._variables.writes_in_place)):
            return ast.unparse(_substituted(last, ending, call))
        if isinstance(self._function, ast.Lambda):
            raise NotExtractable
        result = self._variables.reserve_name("result")
        return f"{', '.join([*kept, result])} = {call}\n{ast.unparse(_substituted(last, ending, result))}"

    def _read_later(self, inside: Sequence[ast.AST]) -> set[str]:
        """The variables that the code which stays behind may read after the call."""
        last = self._statements[-1]
        moved = {id(node) for part in inside for node in ast.walk(part)}
        staying = [node for node in ast.walk(self._function) if id(node) not in moved]
        read = _reads(node for node in ast.walk(last) if id(node) not in moved)
        later = _reads(node for node in staying if getattr(node, "lineno", 0) > (last.end_lineno or 0))
        for node in staying[1:]:
            is_loop = isinstance(node, ast.For | ast.While) and last in ast.walk(node)
            if is_loop or isinstance(node, ast.FunctionDef | ast.Lambda | ast.GeneratorExp):
                later |= _reads(ast.walk(node))
            elif isinstance(node, ast.Global | ast.Nonlocal):
                later.update(node.names)
        if id(last) not in moved and isinstance(last, ast.Assign):
            later -= _names_in_all(last.targets, ast.Store)
        return read | later

    def _size_statements(self, inside: Sequence[ast.AST]) -> list[ast.stmt]:
        """Earlier statements such as ``n = x.shape[1]`` to repeat, so that a size needs no argument."""
        wanted = _names_in_all(inside, ast.Load)
        changed: set[str] = set()
        found = []
        for statement in reversed(self._earlier):
            stored, loaded = _names(statement, ast.Store), _names(statement, ast.Load)
            if stored & wanted and self._is_size(statement) and not (stored | loaded) & changed:
                found.append(statement)
                wanted |= loaded
            elif not isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign):
                break  # It might change a shape in place.
            changed |= stored
        return found[::-1]

    def _is_size(self, statement: ast.stmt) -> bool:
        """Whether a statement only assigns numbers that it works out from the shapes of tensors."""
        if not isinstance(statement, ast.Assign):
            return False
        stored, loaded = _names(statement, ast.Store), _names(statement, ast.Load)
        variables = self._frame.variables
        is_plain = all(
            isinstance(node, (*_SIZE_NODES, ast.Tuple))
            or (isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("size", "numel"))
            for node in ast.walk(statement.value)
            if isinstance(node, ast.expr)
        )
        return (
            is_plain
            and not stored & loaded
            and all(isinstance(variables.get(name), int | float | tuple) for name in stored)
            and any(isinstance(variables.get(name), TensorInfo) for name in loaded)
        )


@lru_cache(maxsize=16)
def _function_at(text: str, name: str, line: int) -> ast.FunctionDef | ast.Lambda | None:
    """The one function in a file's text with this name and first line, as a code object gives them."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return None
    found = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.Lambda) and getattr(node, "name", "<lambda>") == name
        if min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))) == line
    ]
    return found[0] if len(found) == 1 else None


def _statements_on(block: list[ast.stmt], first: int, last: int) -> tuple[list[ast.stmt], list[ast.stmt]]:
    """In the innermost block that holds some lines: the statements before them, and those on them."""
    found = [node for node in block if node.lineno <= last and (node.end_lineno or 0) >= first]
    if len(found) == 1:
        for field in ("body", "orelse", "finalbody"):
            inner = getattr(found[0], field, None)
            if inner and inner[0].lineno <= first and last <= inner[-1].end_lineno:
                return _statements_on(inner, first, last)
    return [node for node in block if (node.end_lineno or 0) < first], found


def _subexpressions(value: ast.expr) -> list[ast.expr]:
    """An expression and the operations in it that are always evaluated, the outermost first."""
    found = [value]
    for node in found:
        if isinstance(node, (*_OPERATIONS, ast.Attribute, ast.Subscript, ast.List)):
            parts = (
                part.value if isinstance(part, ast.keyword) else part for part in ast.iter_child_nodes(node)
            )
            found += [part for part in parts if isinstance(part, ast.expr)]
    return [node for node in found if isinstance(node, _OPERATIONS)]


def _substituted(statement: ast.stmt, part: ast.expr, text: str) -> ast.stmt:
    """A copy of a statement with ``text`` in place of one of its parts."""
    return copy.deepcopy(statement, {id(part): ast.parse(text, mode="eval").body})


def _text_of(statements: Sequence[ast.stmt], text: str) -> str:
    span = ast.copy_location(ast.Pass(), statements[0])
    span.end_lineno, span.end_col_offset = statements[-1].end_lineno, statements[-1].end_col_offset
    return textwrap.dedent(" " * span.col_offset + (ast.get_source_segment(text, span) or ""))


def _bare(value: ast.expr) -> str:
    """An expression's text, with no brackets around a tuple."""
    text = ast.unparse(value)
    return text[1:-1] if isinstance(value, ast.Tuple) and value.elts else text


def _names(tree: ast.AST, *uses: type) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, uses)}


def _names_in_all(trees: Iterable[ast.AST], use: type) -> set[str]:
    return {name for tree in trees for name in _names(tree, use)}


def _reads(nodes: Iterable[ast.AST]) -> set[str]:
    """The variables that must have a value for some nodes to run."""
    names = set()
    for node in nodes:
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            names.add(node.target.id)
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names
