"""Pickling graphs, bytecode and guards as plain data, with nothing of the user's in it.

The data may name the classes and functions of torch, opcost and Python, which the cache's key pins. Any
other object has to be one that the reader supplies.
"""

from __future__ import annotations

import importlib
import io
import operator
import pickle
import sys
from collections.abc import Callable, Collection, Hashable, Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.bytecode_transformation import get_code_keys
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import Graph, Node

from opcost.torch_private.fingerprint import Unsaveable
from opcost.torch_private.fx_nodes import add_node

Reducers = Mapping[type, Callable[[Any], tuple[Any, ...]]]
_PACKAGES = frozenset(("torch", "opcost", *sys.stdlib_module_names))
_NAMESPACES = ("aten", "prim", "prims", "opcost")  # Another library's operator may have changed since.


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, reducers: Reducers, constants: Collection[Tensor]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._reducers: Reducers = {**_REDUCERS, **reducers}
        self._constants = set(map(id, constants))

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind in self._reducers:
            return self._reducers[kind](value)
        if isinstance(value, OpOverload | OpOverloadPacket):
            if str(value).partition(".")[0] not in _NAMESPACES:
                raise Unsaveable(f"it calls {value}")
            return _operator, (str(value),)
        if kind is ModuleType and value.__name__.partition(".")[0] in _PACKAGES:
            return importlib.import_module, (value.__name__,)
        if isinstance(value, Tensor | nn.Module) and id(value) not in self._constants:
            raise Unsaveable(f"it holds a {kind.__name__}")
        named = value if isinstance(value, type | FunctionType | BuiltinFunctionType) else kind
        if (named.__module__ or "builtins").partition(".")[0] not in _PACKAGES:
            raise Unsaveable(f"it refers to {named.__module__}.{named.__qualname__}")
        # Functions such as max_pool2d are made by a factory, and have only their plain names.
        if kind is FunctionType and getattr(sys.modules.get(value.__module__), value.__name__, 0) is value:
            return named.__name__
        return NotImplemented


def dumps(
    value: object,
    *,
    reference: Callable[[Any], Hashable | None] | None = None,
    reducers: Reducers | None = None,
    constants: Collection[Tensor] = (),
) -> bytes:
    """Pickle a value, or raise `Unsaveable`. An fx graph has to come as the list of its nodes.

    Args:
        value: What to pickle.
        reference: Gives a token for each object that the reader will supply, and None for any other.
        reducers: The `__reduce__` to use for each of these classes.
        constants: The only tensors that may be in the data.
    """
    file = io.BytesIO()
    pickler = _Pickler(file, reducers or {}, constants)
    if reference:
        pickler.persistent_id = reference  # type: ignore[method-assign]
    try:
        pickler.dump(value)
    except Exception as error:  # An object's own `__reduce__` may refuse with any error.
        raise Unsaveable(str(error)) from error
    return file.getvalue()


def loads(data: bytes, resolve: Callable[[Any], Any] | None = None) -> Any:
    """Rebuild what `dumps` wrote. ``resolve`` gives the object for each token."""
    unpickler = pickle.Unpickler(io.BytesIO(data))
    if resolve:
        unpickler.persistent_load = resolve  # type: ignore[method-assign]
    return unpickler.load()


def _operator(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)


def _code(*fields: Any) -> CodeType:
    return CodeType(*fields)


def _reduce_node(node: Node) -> tuple[Any, ...]:
    """Pickle a node without its neighbours or its `meta`, so that a long graph needs no deep recursion."""
    if node._erased:
        raise Unsaveable("it refers to a node that was erased")
    return _node, (node.graph, node.op, node.target, node.args, node.kwargs, node.name)


def _node(graph: Graph, op: str, target: Any, args: Any, kwargs: Any, name: str) -> Node:
    node = add_node(graph, op, target, args, kwargs, name)
    node.name = name
    return node


_REDUCERS: Reducers = {
    CodeType: lambda code: (_code, tuple(getattr(code, key) for key in get_code_keys())),
    Graph: lambda _: (Graph, ()),
    Node: _reduce_node,
}
