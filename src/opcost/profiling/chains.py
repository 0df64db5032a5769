"""Grouping a run's operator calls into chains, as the partitioner groups a graph's nodes into kernels."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from opcost.graph.builder import GraphBuilder
from opcost.graph.nodes import NodeOrigin, origin_of
from opcost.graph.partition import partition
from opcost.graph.regions import Region
from opcost.graph.support import Policy
from opcost.lowering.decompositions import decomposition_of
from opcost.lowering.fragment import AtenCall, StridedSpec, TensorRef, leaves, map_leaves
from opcost.lowering.operators import supports
from opcost.lowering.recording import Recording
from opcost.profiling.layers import layer_of
from opcost.profiling.records import OperatorCall, TensorInfo
from opcost.torch_private.dispatch import is_operator, schema_of
from opcost.torch_private.kernels import modes_disabled

_NEED_VALUES = ("aten._local_scalar_dense", "aten.nonzero", "aten.equal")


@dataclass(frozen=True, eq=False)
class Chain:
    """Operator calls that feed each other, in order, with the views between them. It may be one call."""

    calls: tuple[OperatorCall, ...]
    fusable: bool = False  # Whether one kernel can hold them all.

    @cached_property
    def working(self) -> list[OperatorCall]:
        """The calls that compute or move something, and so aren't views."""
        return [call for call in self.calls if not call.is_free]

    def within_function_of(self, member: OperatorCall) -> Chain:
        """Return the part of the chain that is made inside the same call of a function as ``member``."""
        run = member.frames[0].run if member.frames else None
        inside = (call for call in self.calls if call is member or any(f.run is run for f in call.frames))
        return Chain(tuple(inside), self.fusable)

    @property
    def with_backward(self) -> list[OperatorCall]:
        """The calls, and those of the backward pass that they cause."""
        return [part for call in self.calls for part in (call, *call.backward_calls)]

    @property
    def trains(self) -> bool:
        """Whether a gradient flows through the chain."""
        return any(call.backward_calls for call in self.calls) and any(t.requires_grad for t in self.inputs)

    @cached_property
    def inputs(self) -> list[TensorInfo]:
        """The tensors that the chain takes from outside."""
        taken = dict.fromkeys(value for call in self.calls for value in call.inputs)
        return [value for value in taken if value.producer not in self.calls]

    @cached_property
    def needed(self) -> list[OperatorCall]:
        """The calls without the copies that autograd made for itself."""
        return [call for call in self.calls if _is_needed(call)]

    @cached_property
    def outputs(self) -> list[TensorInfo]:
        """The tensors that are used outside. The model may keep an unused call's first result too."""
        found = []
        for call in self.needed:
            users = [set(filter(_is_needed, value.consumers)) for value in call.outputs]
            pairs = zip(call.outputs, users, strict=True)
            leaving = [value for value, by in pairs if value.returned or not by.issubset(self.calls)]
            is_unused = not leaving and not any(users)
            found += call.outputs[:1] if is_unused else leaving
        return found


class Repeats(NamedTuple):
    """All the runs of one chain from one line, the one that loses most first."""

    chains: Sequence[Chain]
    position: int  # Of the operator that loses most, among a chain's working calls.

    @property
    def leads(self) -> list[Chain]:
        """Each run's call of that operator, as a chain of its own."""
        return [Chain((chain.working[self.position],)) for chain in self.chains]


def _is_needed(call: OperatorCall) -> bool:
    """Return False for a copy or an alias that autograd made only to save it for the backward pass."""
    saving = call.name in ("aten.detach", "aten.clone")
    return not saving or any(value.consumers or value.returned for value in call.outputs)


def _spec(value: TensorInfo) -> StridedSpec | None:
    return None if value.stride is None else StridedSpec(value.shape, value.stride, value.dtype, value.device)


class _RunGraph:
    """A builder of the graph of a recorded forward pass, for the partitioner."""

    def __init__(self, backward: bool) -> None:
        self.builder, self.backward = GraphBuilder(), backward
        self.nodes: dict[TensorInfo, Node] = {}

    def node(self, value: TensorInfo) -> Node:
        if value not in self.nodes:
            with self.builder.graph.inserting_after():
                self.nodes[value] = self.builder.input(_spec(value), requires_grad=value.requires_grad)
        return self.nodes[value]

    def add(self, call: OperatorCall) -> None:
        """Add a recorded call to the graph: as its ATen operators, or else as an opaque node."""
        trains = self.backward and call.grad_enabled and any(value.requires_grad for value in call.inputs)
        origin = NodeOrigin(call.name, call.place.module, source=call, needs_grad=trains)
        schema = schema_of(call.op)
        operands = [self.node(value) for value in call.inputs]
        is_plain = all(map(_spec, (*call.inputs, *call.outputs))) and is_operator(call.op)
        # Dynamo ends a graph where Python needs a tensor's values.
        if not is_plain or schema.name in _NEED_VALUES or (schema.writes and schema.is_view):
            node = self.builder.opaque(call.op, operands, {}, None, origin)
            for value in call.outputs:
                self.nodes[value] = self.builder.opaque(next, [node], {}, _spec(value), origin)
            return
        refs = {value: TensorRef(_spec(value)) for value in call.inputs}  # type: ignore[arg-type]
        entries, results = _entries(call, refs)
        nodes: dict[TensorRef, Any] = {ref: self.nodes[value] for value, ref in refs.items()}
        self.builder.replay(entries, nodes, origin)
        self.nodes |= {value: nodes[ref] for value, ref in zip(call.outputs, results, strict=True)}

    def finish(self, calls: Sequence[OperatorCall]) -> Graph:
        """Return the graph. Its outputs are the model's, and the first result of each unused call."""
        kept = [value for call in calls for value in call.outputs if value.returned]
        unused = (call for call in calls if not any(value.consumers for value in call.outputs))
        kept += [value for call in unused if not call.is_free for value in call.outputs[:1]]
        return self.builder.output([self.nodes[value] for value in kept])


class _MetaRecording(Recording):
    """Records on meta tensors that stand for those of a real device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def describe(self, tensor: torch.Tensor) -> StridedSpec:
        return StridedSpec.of(tensor)._replace(device=self._device)


def _entries(
    call: OperatorCall, refs: dict[TensorInfo, TensorRef]
) -> tuple[Sequence[AtenCall], Sequence[TensorRef]]:
    """A call as a captured graph would have it, and the tensors that stand for its results."""
    if decomposition_of(call.op):
        recording = _MetaRecording(call.inputs[0].device)
        metas = {v: torch.empty_strided(v.shape, v.stride or (), dtype=v.dtype, device="meta") for v in refs}
        refs |= {value: recording.add_input(tensor) for value, tensor in metas.items()}
        args, kwargs = map_leaves(
            (call.args, call.kwargs), lambda v: metas[v] if isinstance(v, TensorInfo) else v
        )
        # If the decomposition declines, the operator itself runs, and it may have no kernel for meta tensors.
        with suppress(NotImplementedError):
            with recording.pushed():
                results = [recording.ref(t) for t in leaves(call.op(*args, **kwargs)) if t is not None]
            if recording.is_complete and len(results) == len(call.outputs):
                return recording.calls, results  # type: ignore[return-value]
    schema = schema_of(call.op)
    args, kwargs = map_leaves(
        (tuple(call.args), call.kwargs), lambda v: refs[v] if isinstance(v, TensorInfo) else v
    )
    written = schema.written(args, kwargs)
    outputs = [TensorRef(_spec(value)) for value in call.outputs]  # type: ignore[arg-type]
    if len(written) == len(outputs):
        outputs = written
    returns_many = call.returns_many and bool(outputs)
    return [AtenCall(call.op, args, kwargs, tuple(outputs), returns_many=returns_many)], outputs


def find_chains(calls: Sequence[OperatorCall], backward: bool) -> list[Chain]:
    """Put every forward call that isn't free in one chain: a kernel's or an epilogue's, or its own.

    A chain ends where one of the user's layers begins or ends, since each is mended by itself.
    """
    forward = [call for call in calls if call.place.phase == "forward"]
    needed = list(filter(_is_needed, forward))
    with modes_disabled():
        run = _RunGraph(backward)
        for call in needed:
            run.add(call)
        regions = [part for part in partition(run.finish(needed), Policy()) if isinstance(part, Region)]
    order = {call: index for index, call in enumerate(forward)}
    left = {call: None for call in forward if not call.is_free}
    chains = []
    for group in (group for region in regions for group in region.groups):
        # A copy that a pass put in has the origin of its reader, which may be a call that kernels don't take.
        found = (origin_of(node).source for node in group.nodes)
        members = [
            call
            for call in dict.fromkeys(found)
            if call in left and (supports(call.op) or decomposition_of(call.op))
        ]
        if members and all(call.cost for call in members):
            # Autograd copies a tensor that is about to be overwritten, and a kernel has no need to.
            users = (user for call in members for value in call.outputs for user in value.consumers)
            members += dict.fromkeys([user for user in users if user in left and not _is_needed(user)])
            for call in members:
                del left[call]
            for _, part in groupby(sorted(members, key=order.__getitem__), layer_of):
                chains.append(Chain(tuple(sorted(_with_views(part), key=order.__getitem__)), fusable=True))
    return sorted([*chains, *(Chain((call,)) for call in left)], key=lambda chain: order[chain.calls[0]])


def _with_views(members: Iterable[OperatorCall]) -> set[OperatorCall]:
    """Some calls, and the views through which they feed each other."""
    found = set(members)
    for value in [value for call in found for value in call.inputs]:
        views, feeder = [], value.producer
        while feeder is not None and feeder.is_free and feeder.inputs and feeder.place.phase == "forward":
            views.append(feeder)
            feeder = feeder.inputs[0].producer
        if feeder in found:
            found.update(views)
    return found
