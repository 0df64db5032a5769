"""Accessors for the nodes of a `torch.fx.Graph` of ATen operators.

The graph differs from Inductor's in three ways. An operator that works in place has no result, so later nodes
name the tensor that it changed. A call that couldn't be decomposed into operators stays as an *opaque* node.
Such a call, or another library's operator, is a *barrier* unless its `Effects` are known. And most views are
*inlined*: a kernel reads one as an offset and strides into its base, so torch makes the view only if one of
torch's calls needs it.

These are all the keys of `node.meta`. `GraphBuilder` sets the first group:

- `val`: the value's `StridedSpec`, a tuple of those for a call with many results, or else None.
- `origin`: the `NodeOrigin`.
- `notes`: the `PassNotes`.
- `aten`: whether the target is one of torch's own operators, or `opcost::recurrent`.
- `opaque`: the call wasn't decomposed.
- `effects`: the `Effects` of a call that is no ATen operator.
- `constant`: the value of a `get_attr` node.
- `requires_grad`: whether an input or an opaque call's result may require a gradient. `mark_gradients` sets
  this on every other value.

The front end for Dynamo sets these:

- `symbols`: on an input, the symbolic sizes that it supplies, as in `{"s0": ".size(1)"}`.
- `weight`: the input is a parameter or a buffer, and so may be frozen.
- `unguarded`: the input is a Python number passed as a tensor, whose dtype Dynamo doesn't guard.
- `part`: the input is this attribute of a quantised weight, as (the weight's index, a name).
- `reason`: why an opaque call wasn't decomposed.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from opcost.lowering.fragment import StridedSpec
from opcost.lowering.operators import COMPUTE_OPS, name_of
from opcost.lowering.sizes import Size
from opcost.lowering.strides import VIEW_LAYOUTS, ViewLayout
from opcost.torch_private.dispatch import is_operator, schema_of

_INDEX_DTYPES = (torch.int32, torch.int64)
_DIVISIONS = ("div", "floor_divide", "fmod", "remainder")


class Effects(Enum):
    """What a call may do besides giving its results, where no ATen schema says so."""

    NONE = auto()
    """The call only computes new tensors."""
    READS = auto()
    """The call reads its operands, and may raise."""
    STATE = auto()
    """The call switches gradients, autocast or inference mode, and touches no tensor."""
    UNKNOWN = auto()
    """The call may write or keep anything that it can reach."""


class NodeOrigin(NamedTuple):
    """The user's call that a node came from, and the state in which that call ran."""

    operation: str = ""
    """The call's name as the user wrote it, such as `layer_norm`."""
    module: str = ""
    """The name of the module that made the call, if the front end knows it."""
    module_id: int = 0
    """The `id` of that module."""
    source: Any = None
    """The front end's own record of the call."""
    needs_grad: bool = False
    """Whether autograd records the call. A front end may overestimate this: see `mark_gradients`."""
    autocast: bool = False


@dataclass
class PassNotes:
    """What the passes and the partitioner have found out or decided about a node."""

    tracked: Sequence[Node] = ()
    """The operands that require a gradient when the call is made."""
    is_write_back: bool = False
    """Whether the call is the `copy_` that gives a changed input its last value."""
    eager_spec: StridedSpec | None = None
    """The spec that the value had, if the layout pass gave it other strides."""
    offset: Size | None = None
    """For an inlined view, the offset in elements from the tensor that is viewed."""
    on_demand: bool = False
    """Whether the call is an `arange` that is no step, and is fetched from a cache where it is used."""


def notes_of(node: Node) -> PassNotes:
    notes: PassNotes = node.meta["notes"]
    return notes


def requires_grad(node: Node) -> bool:
    return bool(node.meta.get("requires_grad"))


def origin_of(node: Node) -> NodeOrigin:
    origin: NodeOrigin = node.meta["origin"]
    return origin


def spec_of(node: Node) -> StridedSpec:
    """Return the spec of a node for which `is_tensor` is true."""
    spec: StridedSpec = node.meta["val"]
    return spec


def is_tensor(node: Node) -> bool:
    """Return whether a node's value is a plain, strided tensor whose sizes don't depend on values."""
    return isinstance(node.meta.get("val"), StridedSpec)


def is_aten(node: Node) -> bool:
    """Return whether a node calls one of torch's own operators, whose schemas declare all their effects."""
    return bool(node.meta.get("aten"))


def is_opaque(node: Node) -> bool:
    """Return whether a node is a call that wasn't decomposed into operators."""
    return "opaque" in node.meta


def effects_of(node: Node) -> Effects | None:
    """Return a call's effects, or None for a node that is no call or whose schema declares them."""
    return node.meta.get("effects")


def is_barrier(node: Node) -> bool:
    """Return whether a node is a call whose effects are unknown."""
    return effects_of(node) is Effects.UNKNOWN


def is_getitem(node: Node) -> bool:
    """Return whether a node picks one result of an operator that has many."""
    return node.target is operator.getitem and not is_opaque(node)


def aten_name(node: Node) -> str:
    """Return the name of a node's operator in the lowering's tables, or "" if it isn't an ATen call."""
    return name_of(node.target) if is_aten(node) else ""


def first_arg(node: Node) -> Node:
    """Return a node's first argument, which must be a node."""
    argument = node.args[0]
    assert isinstance(argument, Node)
    return argument


def producer(node: Node) -> Node:
    """Return the call that computes a value: the node itself, unless it is a `getitem`."""
    return first_arg(node) if is_getitem(node) else node


def result_index(value: Node) -> int:
    """Return a value's position among its producer's results."""
    index = value.args[1] if is_getitem(value) else 0
    assert isinstance(index, int)
    return index


def results_of(call: Node) -> list[Node]:
    """Return the nodes that stand for a call's results: its `getitem` users in order, or the call itself."""
    returns_many = type(call.meta.get("val")) is tuple
    return sorted(call.users, key=result_index) if returns_many else [call]


def arguments_of(call: Node) -> dict[str, Any]:
    """Return an operator call's arguments by their names in its schema, with defaults filled in."""
    return schema_of(call.target).bind(call.args, call.kwargs)


def view_parent(node: Node) -> Node | None:
    """Return the tensor that a value is directly a view of, or None if the value is no view."""
    call = producer(node)
    return first_arg(call) if is_aten(call) and schema_of(call.target).is_view else None


def view_chain(node: Node) -> list[Node]:
    """Return a value, the value that it is a view of, and so on down to the one that owns the memory."""
    chain = [node]
    while (parent := view_parent(chain[-1])) is not None:
        chain.append(parent)
    return chain


def past_views(users: Iterable[Node]) -> Iterator[Node]:
    """Yield these nodes, with the users of each view among them in its place."""
    for user in users:
        if view_parent(user) is None:
            yield user
        else:
            yield from past_views(user.users)


def without_detaches(node: Node) -> Node:
    """Return x for a value such as `x.detach().data`, and any other value itself."""
    return next(value for value in view_chain(node) if aten_name(value) != "detach")


def is_data(node: Node) -> bool:
    """Return whether a node is `x.data`: a `detach` that doesn't share x's version counter."""
    return aten_name(node) == "detach" and origin_of(node).operation == "data"


def is_through_data(node: Node) -> bool:
    """Return whether a write to this value is hidden from its base's version counter."""
    return any(map(is_data, view_chain(node)))


def written_by(node: Node) -> list[Node]:
    """Return the tensors that an operator call changes in place."""
    if not (is_operator(node.target) and (schema := schema_of(node.target)).writes) or is_opaque(node):
        return []
    return [x for x in schema.written(node.args, node.kwargs) if isinstance(x, Node)]


def is_pure(node: Node) -> bool:
    """Return whether a node only gives results, which depend on nothing but its operands."""
    if is_getitem(node) or node.op == "get_attr":
        return True
    if not is_aten(node):
        return effects_of(node) is Effects.NONE
    return not (is_random(node) or schema_of(node.target).writes or node.meta["val"] is None)


def is_repeatable(node: Node) -> bool:
    """Return whether a node leaves the graph's inputs, the random state and all else outside as they were."""
    if is_barrier(node) or (is_aten(node) and is_random(node)):
        return False
    return all(view_chain(x)[-1].op == "call_function" for x in written_by(node))


def may_raise(call: Node) -> bool:
    """Return whether some values would make a pure call raise, as an index out of range would."""
    if is_getitem(call) or view_parent(call) is not None or aten_name(call).startswith("new_"):
        return False
    if is_opaque(call):
        return True
    dtypes = [spec_of(node).dtype for node in call.all_input_nodes if is_tensor(node)]
    if aten_name(call) in _DIVISIONS and isinstance(call.args[1], int | float) and call.args[1] != 0:
        return False
    if aten_name(call) in (*_DIVISIONS, "gather"):  # A gather of floats comes with a check of its own.
        return not (is_tensor(call) and spec_of(call).dtype.is_floating_point)
    if aten_name(call) in COMPUTE_OPS:
        return False
    return any(dtype in _INDEX_DTYPES for dtype in dtypes)


def is_random(call: Node) -> bool:
    """Return whether a call draws random numbers. torch tags attention so even without dropout."""
    tagged = torch.Tag.nondeterministic_seeded in call.target.tags  # type: ignore[union-attr]
    return tagged and arguments_of(call).get("dropout_p") != 0


def view_layout_of(view: Node) -> ViewLayout | None:
    """Return a view's strides and offset in its parent, or None if they can't be worked out."""
    call, parent = producer(view), view_parent(view)
    if parent is None or aten_name(call) not in VIEW_LAYOUTS or not (is_tensor(view) and is_tensor(parent)):
        return None
    if len(call.all_input_nodes) > 1:  # A size is known only when the graph runs.
        return None
    return VIEW_LAYOUTS[aten_name(call)](
        spec_of(parent), spec_of(view).shape, result_index(view), *call.args[1:], **call.kwargs
    )


def is_inlined_view(node: Node) -> bool:
    """Return whether a node is a view that kernels read as an offset and strides into its base."""
    return notes_of(node).offset is not None


def inline_view(view: Node) -> bool:
    """Mark a view as inlined and record its strides and offset. Return False if they are unknown."""
    if (window := view_layout_of(view)) is None:
        return False
    view.meta["val"] = spec_of(view)._replace(strides=window.strides)
    notes_of(producer(view)).offset = 0  # A call that makes many views is inlined with them.
    notes_of(view).offset = window.offset
    return True


def base_and_offset(node: Node) -> tuple[Node, Size]:
    """Follow inlined views back to the tensor that holds a value, and add up their offsets."""
    offset: Size = 0
    while (own := notes_of(node).offset) is not None:
        offset, node = own + offset, first_arg(producer(node))
    return node, offset


def readers(value: Node) -> Iterator[Node]:
    """Yield the nodes that use a value, directly or through inlined views."""
    for user in value.users:
        if is_inlined_view(user):
            yield from readers(user)
        else:
            yield user
