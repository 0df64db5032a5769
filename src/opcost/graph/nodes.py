"""The nodes of a graph: a `torch.fx.Graph` of ATen operators, with what we know of each in its `meta`.

An operator that works in place has no result here: later nodes name the tensor that it changed. An opaque
node is a call that isn't taken apart. It is a barrier if it may do more than compute new tensors.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from opcost.lowering.fragment import StridedSpec, leaves
from opcost.lowering.operators import name_of
from opcost.lowering.sizes import Size
from opcost.lowering.strides import VIEW_LAYOUTS, ViewLayout
from opcost.torch_private.dispatch import is_operator, schema_of


class NodeOrigin(NamedTuple):
    """Where a node came from, and the state that it ran in."""

    operation: str = ""
    """In the user's spelling."""
    module: str = ""
    """The module's name, as far as the front end knows it."""
    module_id: int = 0
    """The module's id."""
    source: Any = None
    """The front end's own record of the call."""
    needs_grad: bool = False
    """Whether autograd records it."""
    autocast: bool = False


def origin_of(node: Node) -> NodeOrigin:
    origin: NodeOrigin = node.meta["origin"]
    return origin


def spec_of(node: Node) -> StridedSpec:
    spec: StridedSpec = node.meta["val"]
    return spec


def is_tensor(node: Node) -> bool:
    """Whether its value is a plain, strided tensor whose sizes are known."""
    return isinstance(node.meta.get("val"), StridedSpec)


def is_aten(node: Node) -> bool:
    """Whether it calls one of torch's own operators, whose schemas tell all that they do."""
    return bool(node.meta.get("aten"))


def is_opaque(node: Node) -> bool:
    return "barrier" in node.meta


def is_barrier(node: Node) -> bool:
    return bool(node.meta.get("barrier"))


def is_getitem(node: Node) -> bool:
    """Whether it picks one of an operator's results."""
    return node.target is operator.getitem and not is_opaque(node)


def aten_name(node: Node) -> str:
    """Its operator's name in the lowering's tables, or nothing."""
    return name_of(node.target) if is_aten(node) else ""


def first_arg(node: Node) -> Node:
    """Its first argument."""
    argument = node.args[0]
    assert isinstance(argument, Node)
    return argument


def producer(node: Node) -> Node:
    """The call that gives a value."""
    return first_arg(node) if is_getitem(node) else node


def results_of(call: Node) -> list[Node]:
    """The nodes that stand for a call's results."""
    returns_many = type(call.meta.get("val")) is tuple
    return sorted(call.users, key=lambda item: item.args[1]) if returns_many else [call]  # type: ignore[arg-type, return-value]


def arguments_of(call: Node) -> dict[str, Any]:
    return schema_of(call.target).bind(call.args, call.kwargs)


def view_parent(node: Node) -> Node | None:
    """The tensor that a value is a view of."""
    call = producer(node)
    return first_arg(call) if is_aten(call) and schema_of(call.target).is_view else None


def written_by(node: Node) -> list[Node]:
    """The tensors that an operator changes in place."""
    if not is_operator(node.target) or is_opaque(node) or not (schema := schema_of(node.target)).writes:
        return []
    bound = arguments_of(node)
    found = leaves([bound[parameter.name] for parameter in schema.parameters if parameter.written])
    return [tensor for tensor in found if isinstance(tensor, Node)]


def is_pure(node: Node) -> bool:
    """Whether it does nothing but give its results."""
    if not is_aten(node):
        return is_getitem(node) or node.op == "get_attr" or (is_opaque(node) and node.meta["pure"])
    return not (is_random(node) or schema_of(node.target).writes or node.meta["val"] is None)


def is_random(call: Node) -> bool:
    """Attention is tagged as random whether or not it has dropout."""
    tagged = torch.Tag.nondeterministic_seeded in call.target.tags  # type: ignore[union-attr]
    return tagged and arguments_of(call).get("dropout_p") != 0


def view_layout_of(view: Node) -> ViewLayout | None:
    """Where a view lies in the tensor that it is taken of, if that follows from sizes and strides."""
    call, parent = producer(view), view_parent(view)
    if parent is None or aten_name(call) not in VIEW_LAYOUTS or not (is_tensor(view) and is_tensor(parent)):
        return None
    if len(call.all_input_nodes) > 1:  # A size is known only when the graph runs.
        return None
    index = view.args[1] if is_getitem(view) else 0
    return VIEW_LAYOUTS[aten_name(call)](
        spec_of(parent), spec_of(view).shape, index, *call.args[1:], **call.kwargs
    )


def is_inlined_view(node: Node) -> bool:
    """Whether it is a view that kernels look through, so that torch need never make it."""
    return "offset" in node.meta


def inline_view(view: Node) -> bool:
    """Give a view its strides and its offset, and say whether they could be worked out."""
    if (window := view_layout_of(view)) is None:
        return False
    view.meta |= {"val": spec_of(view)._replace(strides=window.strides), "offset": window.offset}
    producer(view).meta.setdefault("offset", 0)
    return True


def base_and_offset(node: Node) -> tuple[Node, Size]:
    """The tensor behind a value's transparent views, and the value's offset in it."""
    offset: Size = 0
    while is_inlined_view(node):
        offset, node = node.meta["offset"] + offset, first_arg(producer(node))
    return node, offset


def readers(value: Node) -> Iterator[Node]:
    """The nodes that use a value, directly or through transparent views."""
    for user in value.users:
        if is_inlined_view(user):
            yield from readers(user)
        else:
            yield user
