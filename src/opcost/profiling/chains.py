"""An observed run as a graph, and the partitioner's regions as chains of its steps."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, Node

from opcost.graph.nodes import Builder, Origin, origin_of
from opcost.graph.partition import partition
from opcost.graph.regions import Region
from opcost.graph.support import Policy
from opcost.lowering.decompositions import decomposition_of
from opcost.lowering.fragment import Entry, Ref, Spec, leaves, mapped
from opcost.lowering.operators import supports
from opcost.lowering.recording import Recording
from opcost.profiling.records import OperatorCall, TensorInfo
from opcost.torch_private.dispatch import is_operator, schema_of
from opcost.torch_private.kernels import undisturbed

_NEED_VALUES = ("aten._local_scalar_dense", "aten.nonzero", "aten.equal")


@dataclass(frozen=True, eq=False)
class Chain:
    """Steps that feed each other, in order, with the views between them. It may be one step."""

    steps: tuple[OperatorCall, ...]
    fusable: bool = False
    accelerable: bool = False
    """Whether it is in a module that `accelerate` can capture."""
    is_epilogue: bool = False
    is_inline: bool = False
    """Whether it is part of one module's own code, where a fused function could stand in for it."""

    @cached_property
    def working(self) -> list[OperatorCall]:
        """The steps that aren't free."""
        return [step for step in self.steps if not step.is_free]

    @cached_property
    def inputs(self) -> list[TensorInfo]:
        """What it takes from outside."""
        taken = dict.fromkeys(value for step in self.steps for value in step.inputs)
        return [value for value in taken if value.producer not in self.steps]

    @cached_property
    def needed(self) -> list[OperatorCall]:
        """The steps without the copies that autograd made for itself."""
        return [step for step in self.steps if _is_needed(step)]

    @cached_property
    def outputs(self) -> list[TensorInfo]:
        """What is used outside, and the first result of an unused step, as the model may keep it."""
        found = []
        for step in self.needed:
            users = [set(filter(_is_needed, value.consumers)) for value in step.outputs]
            pairs = zip(step.outputs, users, strict=True)
            leaving = [value for value, by in pairs if value.returned or not by.issubset(self.steps)]
            found += leaving if leaving or any(users) else step.outputs[:1]
        return found


def _is_needed(step: OperatorCall) -> bool:
    saving = step.name in ("aten.detach", "aten.clone")
    return not saving or any(value.consumers or value.returned for value in step.outputs)


def _spec(value: TensorInfo) -> Spec | None:
    return None if value.stride is None else Spec(value.shape, value.stride, value.dtype, value.device)


class _RunGraph:
    def __init__(self, backward: bool) -> None:
        self.builder, self.backward = Builder(), backward
        self.nodes: dict[TensorInfo, Node] = {}

    def node(self, value: TensorInfo) -> Node:
        if value not in self.nodes:
            with self.builder.graph.inserting_after():
                self.nodes[value] = self.builder.input(_spec(value))
        return self.nodes[value]

    def add(self, step: OperatorCall) -> None:
        trains = self.backward and step.grad_enabled and any(value.requires_grad for value in step.inputs)
        origin, schema = Origin(step.name, step.place.module, source=step, trains=trains), schema_of(step.op)
        operands = [self.node(value) for value in step.inputs]
        is_plain = all(map(_spec, (*step.inputs, *step.outputs))) and is_operator(step.op)
        # Dynamo ends a graph where Python needs a tensor's values.
        if not is_plain or schema.name in _NEED_VALUES or (schema.writes and schema.is_view):
            call = self.builder.opaque(step.op, operands, {}, None, origin)
            for value in step.outputs:
                self.nodes[value] = self.builder.opaque(next, [call], {}, _spec(value), origin)
            return
        refs = {value: Ref(_spec(value)) for value in step.inputs}  # type: ignore[arg-type]
        entries, results = _entries(step, refs)
        nodes: dict[Ref, Any] = {ref: self.nodes[value] for value, ref in refs.items()}
        self.builder.replay(entries, nodes, origin)
        self.nodes |= {value: nodes[ref] for value, ref in zip(step.outputs, results, strict=True)}

    def finish(self, steps: Sequence[OperatorCall]) -> Graph:
        """The model may keep the first result of a step that nothing uses."""
        kept = [value for step in steps for value in step.outputs if value.returned]
        unused = (step for step in steps if not any(value.consumers for value in step.outputs))
        kept += [value for step in unused if not step.is_free for value in step.outputs[:1]]
        return self.builder.output([self.nodes[value] for value in kept])


def _entries(step: OperatorCall, refs: dict[TensorInfo, Ref]) -> tuple[Sequence[Entry], Sequence[Ref]]:
    """A step as a captured graph would have it, and the tensors that stand for its results."""
    if decomposition_of(step.op):
        device = step.inputs[0].device
        recording = Recording(lambda tensor: Spec.of(tensor)._replace(device=device), lambda value: value)
        metas = {v: torch.empty_strided(v.shape, v.stride or (), dtype=v.dtype, device="meta") for v in refs}
        refs |= {value: recording.give(tensor) for value, tensor in metas.items()}
        args, kwargs = mapped(
            (step.args, step.kwargs), lambda v: metas[v] if isinstance(v, TensorInfo) else v
        )
        with recording.pushed():
            results = [recording.ref(t) for t in leaves(step.op(*args, **kwargs)) if t is not None]
        if recording.is_complete and len(results) == len(step.outputs):
            return recording.entries, results  # type: ignore[return-value]
    schema = schema_of(step.op)
    args, kwargs = mapped(
        (tuple(step.args), step.kwargs), lambda v: refs[v] if isinstance(v, TensorInfo) else v
    )
    bound = schema.bind(args, kwargs)
    written = [ref for ref in leaves([bound[p.name] for p in schema.parameters if p.written]) if ref]
    outputs = [Ref(_spec(value)) for value in step.outputs]  # type: ignore[arg-type]
    outputs = written if len(written) == len(outputs) else outputs
    return [
        Entry(step.op, args, kwargs, tuple(outputs), several=step.returns_many and bool(outputs))
    ], outputs


def find_chains(steps: Sequence[OperatorCall], model: nn.Module | None, backward: bool) -> list[Chain]:
    """Put every forward step that isn't free in one chain: a kernel's or an epilogue's, or its own."""
    forward = [step for step in steps if step.place.phase == "forward"]
    with undisturbed():
        run = _RunGraph(backward)
        for step in filter(_is_needed, forward):
            run.add(step)
        regions = [
            step
            for step in partition(run.finish(list(filter(_is_needed, forward))), Policy())
            if isinstance(step, Region)
        ]
    order = {step: index for index, step in enumerate(forward)}
    left = {step: None for step in forward if not step.is_free}
    work = Counter(step.place.module for step in left)
    modules = dict(model.named_modules()) if model is not None else {}
    parents = {name for name, module in modules.items() if next(module.children(), None) is not None}
    chains = []
    for group in (group for region in regions for group in region.groups):
        # A copy that a pass put in has the origin of its reader, which may be a step that kernels don't take.
        found = (origin_of(node).source for node in group.nodes)
        members = [
            step
            for step in dict.fromkeys(found)
            if step in left and (supports(step.op) or decomposition_of(step.op))
        ]
        if members and all(step.cost for step in members):
            names = {step.place.module for step in members}
            is_inline = len(names) == 1 and (work[name := names.pop()] > len(members) or name in parents)
            accelerable = all(_can_capture(modules.get(step.place.module), step) for step in members)
            # Autograd copies a tensor that is about to be overwritten, and a kernel has no need to.
            users = (user for step in members for value in step.outputs for user in value.consumers)
            members += dict.fromkeys([user for user in users if user in left and not _is_needed(user)])
            for step in members:
                del left[step]
            ordered = sorted(_with_views(members), key=order.__getitem__)
            chains.append(Chain(tuple(ordered), True, accelerable, bool(group.products), is_inline))
    return sorted([*chains, *(Chain((step,)) for step in left)], key=lambda chain: order[chain.steps[0]])


def _can_capture(module: nn.Module | None, step: OperatorCall) -> bool:
    """A step of an exported graph brings the text of its line along."""
    return module is not None and not (isinstance(module, torch.jit.ScriptModule) or step.source.text)


def _with_views(members: Iterable[OperatorCall]) -> set[OperatorCall]:
    """Some steps, and the views through which they feed each other."""
    found = set(members)
    for value in [value for step in found for value in step.inputs]:
        views, feeder = [], value.producer
        while feeder is not None and feeder.is_free and feeder.inputs and feeder.place.phase == "forward":
            views.append(feeder)
            feeder = feeder.inputs[0].producer
        if feeder in found:
            found.update(views)
    return found
