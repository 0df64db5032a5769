"""Runs of small operators that could be one kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from torch import nn

from opcost.profiling.observers import Step, Value
from opcost.reports.report import lineage
from opcost.torch_private.dispatch import Operator, schema_of

_LONGEST = 48  # An unrolled loop can go on for thousands of operators, and no one would paste that.


@dataclass(frozen=True, eq=False)
class Chain:
    """Steps that feed each other, in order, with the views between them. It may be one step."""

    steps: tuple[Step, ...]
    fusable: bool = False
    in_small_module: bool = False  # Whether it is all that some module does, so that a swap can reach it.

    @cached_property
    def working(self) -> list[Step]:
        """The steps that aren't free."""
        return [step for step in self.steps if not step.is_free]

    @cached_property
    def inputs(self) -> list[Value]:
        """What it takes from outside."""
        taken = dict.fromkeys(value for step in self.steps for value in step.inputs)
        return [value for value in taken if value.producer not in self.steps]

    @cached_property
    def needed(self) -> list[Step]:
        """The steps without the copies that autograd made for itself."""
        return [step for step in self.steps if _is_needed(step)]

    @cached_property
    def outputs(self) -> list[Value]:
        """What is used outside, and the first result of an unused step, as the model may keep it."""
        found = []
        for step in self.needed:
            users = [set(filter(_is_needed, value.consumers)) for value in step.outputs]
            pairs = zip(step.outputs, users, strict=True)
            leaving = [value for value, by in pairs if value.returned or not by.issubset(self.steps)]
            found += leaving if leaving or any(users) else step.outputs[:1]
        return found


def _is_needed(step: Step) -> bool:
    saving = step.name in ("aten.detach", "aten.clone")
    return not saving or any(value.consumers or value.returned for value in step.outputs)


def find_chains(
    steps: Sequence[Step], modules: Mapping[str, nn.Module], supports: Callable[[Operator], bool]
) -> list[Chain]:
    """Put every forward step that isn't free in one chain. ``modules`` are those that were called."""
    forward = [step for step in steps if step.place.phase == "forward"]
    working = [step for step in forward if not step.is_free]
    fusable = {step for step in working if supports(step.op) and _has_plain_operands(step)}
    large = {name for step in working if step not in fusable for name in lineage(step.place.module)}

    def scope(step: Step) -> tuple[str, bool] | None:
        """A chain stays within one small module, or neighbours in a Sequential, or one module's own code."""
        if step not in fusable:
            return None
        small = [name for name in lineage(step.place.module) if name in modules and name not in large]
        if not small:
            return step.place.module, False
        parent = small[-1].rpartition(".")[0]
        return (parent if isinstance(modules.get(parent), nn.Sequential) else small[-1]), True

    order = {step: index for index, step in enumerate(forward)}
    chains = []
    for key, group in groupby(working, key=scope):
        run = list(group)
        if key is None:
            chains += [Chain((step,)) for step in run]
            continue
        for start in range(0, len(run), _LONGEST):
            parts = _connected(run[start : start + _LONGEST])
            chains += [Chain(tuple(sorted(part, key=order.__getitem__)), True, key[1]) for part in parts]
    return chains


def _has_plain_operands(step: Step) -> bool:
    values = (*step.inputs, *step.outputs)
    # A write through a view changes another tensor too, which the flow of values doesn't show.
    writes_to_view = schema_of(step.op).writes and step.inputs[0].is_view
    floats = any(value.dtype.is_floating_point for value in step.inputs)
    return (
        step.cost is not None and floats and not writes_to_view and all(v.stride is not None for v in values)
    )


def _connected(run: list[Step]) -> Iterator[set[Step]]:
    """The groups of steps that feed each other, directly or through views."""
    group_of: dict[Step, set[Step]] = {}
    for step in run:
        group = {step}
        for value in step.inputs:
            views, feeder = [], value.producer
            while feeder is not None and feeder.is_free and feeder.inputs and feeder.place.phase == "forward":
                views.append(feeder)
                feeder = feeder.inputs[0].producer
            if feeder in group_of:
                group |= group_of[feeder] | set(views)
        group_of.update(dict.fromkeys((member for member in group if not member.is_free), group))
    yield from {id(group): group for group in group_of.values()}.values()
