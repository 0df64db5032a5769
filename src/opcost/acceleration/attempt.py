"""The record of one attempt to accelerate a call."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from torch import nn

from opcost.acceleration import saved
from opcost.acceleration.forwards import GraphForward
from opcost.acceleration.graphs import Captures
from opcost.graph.widths import Widths
from opcost.runtime.call import Call
from opcost.runtime.snapshot import Snapshot
from opcost.torch_private.dynamo_frames import CapturedFunction
from opcost.torch_private.dynamo_saved_frames import SavedFrame
from opcost.trials.discovery import Participants
from opcost.trials.trial import Change, Trial


@dataclass
class Attempt:
    """What preparing for one kind of call changes, kept so that it can be rolled back."""

    known_graphs: int
    known_forms: int
    forwards_before: dict[nn.Module, GraphForward]
    earlier_before: list[GraphForward]
    widths_before: Widths | None
    displaced: list[GraphForward] = field(default_factory=list)
    """The forwards that the model had, which are taken out for the checks."""
    forwards: list[GraphForward] = field(default_factory=list)
    """The forwards that are being tried."""
    known_frames: dict[CapturedFunction, int] = field(default_factory=dict)
    captures: Captures = field(default_factory=Captures)
    entry: saved.Entry = field(default_factory=saved.Entry)
    """What the cache on disk had for the call."""
    error: float = 0.0
    """The outputs' relative distance from the original's, in the latest check."""

    def frames(self) -> list[SavedFrame | None]:
        """Return each new frame as plain data, or None for one that can't be saved."""
        return [f for function, count in self.known_frames.items() for f in function.saved_after(count)]

    def is_cached(self) -> bool:
        """Return whether there are new frames, and all came from disk."""
        new = set(map(id, self.frames()))
        return bool(new) and new <= set(map(id, self.entry.frames))

    @contextmanager
    def applied(self, call: Call) -> Iterator[Call]:
        """Install the forwards for one run of the call."""
        try:
            for forward in self.forwards:
                forward.install()
            yield call
        finally:
            for forward in self.forwards:
                forward.remove()

    def trial(self, example: Participants, snapshot: Snapshot) -> Trial:
        """Return a trial of the example's call with and without the forwards."""
        return Trial(example, Change(partial(self.applied, example.call), runs_graphs=True), snapshot)
