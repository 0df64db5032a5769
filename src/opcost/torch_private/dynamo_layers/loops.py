"""Choosing which calls of modules to record, and which to replay.

A trace is replayed only once a second layer has given the same one. That shows up what held for the first by
chance, such as an argument that was also kept elsewhere.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.side_effects import SideEffects

from opcost.torch_private.dynamo_layers.outlines import Outliner, is_new
from opcost.torch_private.dynamo_layers.recorder import LayerRecorder
from opcost.torch_private.dynamo_layers.traces import Diverged, LayerTrace
from opcost.torch_private.dynamo_patches import patches_here
from opcost.torch_private.dynamo_repeats import Indescribable, global_modes

_FILES: Any = variables
_CAN_REPLAY = torch.__version__ >= "2.14"
_MOST_RECORDINGS = 6  # For one loop, whose layers may be of a few kinds.

log = logging.getLogger("opcost")


@dataclass
class _Loop:
    """The calls that one instruction of one frame has made of one class of layer, with like arguments."""

    recordings: int = 0
    unconfirmed: list[LayerTrace] = field(default_factory=list)
    confirmed: list[LayerTrace] = field(default_factory=list)


class _Replays:
    def __init__(self) -> None:
        self._loops: dict[tuple[Any, ...], _Loop] = {}
        self._with_unseen_writes: set[Any] = set()  # Tracers, as Dynamo starts again after a graph break.
        self._is_recording = self._has_diverged = False

    def note_write(self, check: Callable[..., Any], effects: Any, variable: Any) -> Any:
        """Note a write to a global, a class or a container, as a recording doesn't see what reads those."""
        if not (is_new(variable) or isinstance(variable, _FILES.UserDefinedObjectVariable)):
            self._with_unseen_writes.add(effects.output_graph_weakref().root_tracer)
        return check(effects, variable)

    def call_module(self, call: Callable[..., Any], layer: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        """Stand in for Dynamo's call of a module."""
        interpret = partial(call, layer, tx, args, kwargs)
        if layer.source is None or not layer.value._modules or self._is_recording or not self._may_replay(tx):
            return interpret()
        outliner = Outliner(tx, layer.source)
        try:
            arguments = outliner.outline_call(args, kwargs)
        except Indescribable:
            return interpret()
        key = tx, tx.instruction_pointer, type(layer.value), arguments, global_modes()
        if (loop := self._loops.get(key)) is None:  # The first layer also guards what all of them share.
            self._loops[key] = _Loop()
            return interpret()
        effects = tx.output.side_effects
        for trace in loop.confirmed:
            if trace.fits(layer, effects):
                return self._replay(trace, tx, layer, outliner)
        if loop.recordings == _MOST_RECORDINGS:
            return interpret()
        loop.recordings += 1
        fitting = [t for t in loop.unconfirmed if t.layer is not layer.value and t.fits(layer, effects)]
        try:
            self._is_recording = True
            result, recorded = LayerRecorder(tx, layer, outliner).record(interpret)
        finally:
            self._is_recording = False
        if recorded and _are_unchanged(arguments, outliner, args, kwargs):
            is_confirmed = any(trace.agrees_with(recorded) for trace in fitting)
            (loop.confirmed if is_confirmed else loop.unconfirmed).append(recorded)
        return result

    def _may_replay(self, tx: Any) -> bool:
        if self._has_diverged or tx.output.root_tracer in self._with_unseen_writes or torch.is_grad_enabled():
            return False
        return tx.output.is_root_tracer() and not tx.symbolic_torch_function_state.mode_stack

    def _replay(self, trace: LayerTrace, tx: Any, layer: Any, outliner: Outliner) -> Any:
        log.debug("replaying a layer's trace for %s", layer.source.name)
        try:
            result = trace.replay(tx, layer, outliner)
            if self._may_replay(tx):  # A method may have written to a global, say.
                return result
        except Diverged:
            pass
        self._has_diverged = True
        tx.speculation_log.clear()
        raise RestartAnalysis(restart_reason="a layer differs from those before it")


def _are_unchanged(arguments: Hashable, outliner: Outliner, args: Any, kwargs: Any) -> bool:
    """Return whether a call's arguments still have their outline, as a tensor may be reshaped in place."""
    try:
        return outliner.outline_call(args, kwargs) == arguments
    except Indescribable:
        return False


def replaying_layers() -> AbstractContextManager[None]:
    """Replay layers in the trace that this thread makes in the block. Hold Dynamo's lock meanwhile."""
    if not _CAN_REPLAY:
        return nullcontext()
    replays = _Replays()
    return patches_here(
        (_FILES.UnspecializedNNModuleVariable, "call_function", replays.call_module),
        (SideEffects, "check_allowed_side_effect", replays.note_write),
    )
