"""Finding what some of the user's code takes from the function around it, to pass that as arguments."""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeVar

from torch import nn

from opcost.profiling.frames import FrameState, is_constant, is_plain_tensor
from opcost.profiling.naming import unused_name
from opcost.profiling.records import TensorInfo

_Tree = TypeVar("_Tree", bound=ast.AST)
_MISSING = object()
# No kernel of `fuse` holds these, so their results are computed outside and passed in.
_PRODUCTS = frozenset(
    {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "embedding", "conv1d", "conv2d", "conv3d"}
    | {"scaled_dot_product_attention"}
)
_STATEMENTS = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.With, ast.If, ast.Expr, ast.Assert, ast.Pass)
_WITH_OWN_SCOPE = (
    ast.Lambda,
    ast.ListComp,
    ast.SetComp,
    ast.DictComp,
    ast.GeneratorExp,
    ast.Yield,
    ast.Await,
)


class NotExtractable(Exception):
    """The code can't be moved to a function of its own without changing what it does."""


@dataclass(frozen=True)
class Argument:
    """One parameter of an extracted function, and what the caller passes for it."""

    name: str
    expression: str  # Such as "self.weight".
    value: Any  # A TensorInfo or a constant.
    is_computed: bool = False  # Whether the expression calls a module or a product. Its value is unknown.
    default: str = ""

    @property
    def is_tensor(self) -> bool:
        return self.is_computed or isinstance(self.value, TensorInfo)

    @property
    def parameter(self) -> str:
        """The parameter as the function's header has it."""
        return f"{self.name}={self.default}" if self.default else self.name


class FreeVariables(ast.NodeTransformer):
    """Rewrites statements, in their order, to read only arguments, globals and their own results."""

    def __init__(self, frame: FrameState, taken: Iterable[str]) -> None:
        """``taken`` are the names that a new argument must not have."""
        self._frame, self._taken = frame, {*taken, *frame.variables, "torch", "opcost"}
        code = frame.run.code
        self._locals = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        self._arguments: dict[str, Argument] = {}  # By name.
        self._assigned: set[str] = set()
        self._depth = 0  # Of the `with` blocks and conditions around the node that is being visited.
        self.imports: dict[str, None] = {}
        self.writes_in_place = False  # Whether the code so far may have, so that its order matters.

    def rewritten(self, tree: _Tree) -> _Tree:
        """A copy of a statement or an expression, with an argument in place of each attribute or product."""
        self.writes_in_place |= any(map(_may_write, ast.walk(tree)))
        result: _Tree = self.visit(copy.deepcopy(tree))
        return result

    def arguments(self) -> tuple[Argument, ...]:
        """Tensors, then other variables, then settings with defaults; each group in the order of use."""
        return tuple(sorted(self._arguments.values(), key=lambda a: (not a.is_tensor, bool(a.default))))

    def reserve_name(self, wanted: str) -> str:
        """Reserve a name, with a number after it if need be."""
        name = unused_name(wanted, self._taken)
        self._taken.add(name)
        return name

    def visit(self, node: ast.AST) -> Any:
        is_effect = isinstance(getattr(node, "ctx", None), ast.Store) and isinstance(node, ast.Attribute)
        if is_effect or isinstance(node, _WITH_OWN_SCOPE):
            raise NotExtractable
        if isinstance(node, ast.stmt) and not isinstance(node, _STATEMENTS):
            raise NotExtractable
        if isinstance(node, ast.With | ast.If | ast.IfExp | ast.BoolOp):
            return self._visit_block(node)
        return super().visit(node)

    def _visit_block(self, node: ast.AST) -> Any:
        if not isinstance(node, ast.With):  # A variable keeps its old value where the branch isn't taken.
            for part in ast.walk(node):
                if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
                    self._read(part.id)
        self._depth += 1
        node = self.generic_visit(node)
        self._depth -= 1
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        node.value = self.visit(node.value)
        node.targets = [self.visit(target) for target in node.targets]
        return node

    def visit_AugAssign(self, node: ast.AugAssign | ast.AnnAssign | ast.NamedExpr) -> ast.AST:
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            self._read(node.target.id)
        if node.value is None:
            raise NotExtractable
        node.value = self.visit(node.value)
        node.target = self.visit(node.target)
        return node

    visit_AnnAssign = visit_NamedExpr = visit_AugAssign

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        """A statement that only calls something is there for its effect, which must be on a tensor."""
        if not getattr(getattr(node.value, "func", None), "attr", "").endswith("_"):
            raise NotExtractable
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if isinstance(node.ctx, ast.Store):
            self._assigned.add(node.id)
        else:
            self._read(node.id)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        """Replace an attribute that holds a tensor or a constant, such as `self.eps`, by a new argument."""
        value = self._attribute(node)
        if value is _MISSING:
            return self.generic_visit(node)
        text = ast.unparse(node)
        if known := next((a for a in self._arguments.values() if a.expression == text), None):
            return ast.Name(known.name)
        name = self.reserve_name(node.attr)
        if is_plain_tensor(value):
            self._arguments[name] = Argument(name, text, TensorInfo.of(value, name))
        elif is_constant(value):
            is_literal = value is None or (type(value) in (bool, int, float) and abs(value) < 1e300)
            self._arguments[name] = Argument(name, text, value, default=repr(value) if is_literal else "")
        else:
            raise NotExtractable
        return ast.Name(name)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if _called_name(node) in _PRODUCTS or isinstance(self._object(node.func), nn.Module):
            return self._computed_outside(node)
        return self.generic_visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        return self._computed_outside(node) if isinstance(node.op, ast.MatMult) else self.generic_visit(node)

    def _computed_outside(self, node: ast.expr) -> ast.AST:
        names = [part for part in ast.walk(node) if isinstance(part, ast.Name)]
        is_order_kept = not (self._depth or self.writes_in_place)
        if not is_order_kept or any(n.id in self._assigned or isinstance(n.ctx, ast.Store) for n in names):
            raise NotExtractable
        name = self.reserve_name("y")
        self._arguments[name] = Argument(name, ast.unparse(node), None, is_computed=True)
        return ast.Name(name)

    def _read(self, name: str) -> None:
        """Note a name that the code reads, as an argument or an import, unless the code assigned it."""
        if name in self._assigned or name in self._arguments:
            return
        if name in self._locals:
            value = self._frame.variables.get(name, _MISSING)
            if not (isinstance(value, TensorInfo) or is_constant(value)):
                raise NotExtractable
            self._arguments[name] = Argument(name, name, value)
        elif is_plain_tensor(value := self._frame.run.globals.get(name)):
            self._arguments[name] = Argument(name, name, TensorInfo.of(value))
        elif isinstance(value, ModuleType) and name not in ("torch", "opcost"):
            alias = "" if name == value.__name__ else f" as {name}"
            self.imports[f"import {value.__name__}{alias}"] = None

    def _object(self, node: ast.expr) -> Any:
        """What a dotted name such as ``self.config.eps`` refers to, or ``_MISSING``."""
        if isinstance(node, ast.Attribute):
            return self._attribute(node)
        if not isinstance(node, ast.Name) or node.id in self._assigned:
            return _MISSING
        scope = self._frame.variables if node.id in self._locals else self._frame.run.globals
        return scope.get(node.id, _MISSING)

    def _attribute(self, node: ast.Attribute) -> Any:
        """An attribute of an object, or ``_MISSING`` for one of a tensor, a constant or a Python module."""
        owner = self._object(node.value)
        if owner is _MISSING or isinstance(owner, TensorInfo | ModuleType | type):
            return _MISSING
        if is_plain_tensor(owner) or is_constant(owner):
            return _MISSING
        try:
            return getattr(owner, node.attr)
        except Exception as error:  # The run made the attribute, and it has been taken away again.
            raise NotExtractable from error


def _called_name(call: ast.Call) -> str:
    """Return the name of the function or method that is called, or "" if it has none."""
    return getattr(call.func, "attr", getattr(call.func, "id", ""))


def _may_write(node: ast.AST) -> bool:
    """Whether a node is one of the ways to change a tensor in place."""
    if isinstance(node, ast.Call):
        has_option = any(keyword.arg in ("inplace", "out") for keyword in node.keywords)
        return has_option or _called_name(node).endswith("_")
    is_item = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
    return is_item or isinstance(node, ast.AugAssign)
