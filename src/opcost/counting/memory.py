"""Tracking live tensor memory by storage, which works on meta tensors too."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from opcost.counting.timeline import MemoryKind, Timeline
from opcost.reports.report import Phase
from opcost.runtime.tensors import storages_of
from opcost.torch_private.storage import trackers

_FROM_WEIGHTS = (MemoryKind.WEIGHTS, MemoryKind.GRADIENTS, MemoryKind.WEIGHT_SIZED)
_MADE_IN: dict[Phase, MemoryKind] = {
    "forward": MemoryKind.ACTIVATIONS,
    "recompute": MemoryKind.ACTIVATIONS,
    "backward": MemoryKind.OTHER,
    "optimizer": MemoryKind.WEIGHT_SIZED,
}


class _LiveStorage(weakref.ref[torch.UntypedStorage]):
    """A weak reference to one live storage, with its size and kind."""

    __slots__ = ("checkpoint", "key", "kind", "since", "size", "was_read")

    key: int  # The storage's id.
    size: int
    since: int  # The timeline's clock when it got this size.
    kind: MemoryKind
    was_read: bool
    checkpoint: int  # The id of the checkpoint region that made it.


class MemoryTracker:
    """A tracker of the live bytes of each kind over a run, and of the peak bytes saved for a
    backward pass.
    """

    def __init__(self, *, steady: bool = False) -> None:
        """Start tracking. With ``steady``, new optimizer state counts from the start, as in later steps."""
        self.timeline = Timeline()
        self.peak_saved = 0
        self.phase: Phase = "forward"
        self._steady = steady
        self._sizes = [0] * len(MemoryKind)
        self._live = self._saved_total = 0
        self._blocks: dict[int, _LiveStorage] = {}
        self._saved: dict[int, int] = {}
        self._made_in_step: dict[int, _LiveStorage] = {}
        self._may_have_shrunk = False
        trackers.add(self)

    def label(self, tensors: Iterable[Tensor], kind: MemoryKind, *, preexisting: bool = False) -> None:
        """Track tensors as ``kind``. If ``preexisting``, an untracked one was alive before the count."""
        for tensor in tensors:
            if not nn.parameter.is_lazy(tensor):
                for storage in storages_of(tensor):
                    block = self._block(storage, kind, preexisting=preexisting)
                    if block.kind is not MemoryKind.WEIGHTS:
                        self._relabel(block, kind)

    def mark_weight_sized(self, tensors: Iterable[Tensor]) -> None:
        """Note that these buffers hold weights or their gradients, and so don't grow with the batch."""
        for storage in (storage for tensor in tensors for storage in storages_of(tensor)):
            if (block := self._block(storage, MemoryKind.WEIGHT_SIZED)).kind in (
                MemoryKind.ACTIVATIONS,
                MemoryKind.OTHER,
            ):
                self._relabel(block, MemoryKind.WEIGHT_SIZED)

    def add_preexisting(self, size: int, kind: MemoryKind) -> None:
        """Add bytes that have been alive since before the count began."""
        self.timeline.backdate(self.timeline.now + 1, size, kind)
        self._live += size
        self._sizes[kind] += size
        self.sample(0)

    def release(self, tensor: Tensor) -> None:
        """Count a tensor as freed, for when only our snapshot keeps it alive."""
        for storage in storages_of(tensor):
            if (block := self._blocks.get(id(storage))) is not None:
                self._free(block)

    def add(self, inputs: Iterable[Tensor], results: Sequence[Tensor], checkpoint: object = None) -> None:
        """Track an operator's inputs and results until they are freed.

        ``checkpoint`` is its region, if any.
        """
        blocks, from_weights = self._blocks, None
        for tensor in inputs:
            for storage in storages_of(tensor):
                block = blocks.get(id(storage))
                if block is None and self.phase == "optimizer" and tensor.dim():  # A scalar may be a literal.
                    block = self._block(storage, MemoryKind.OPTIMIZER, preexisting=True)
                elif block is None or block.size != storage.nbytes():
                    block = self._block(
                        storage, MemoryKind.WEIGHT_SIZED if self.phase == "optimizer" else MemoryKind.OTHER
                    )
                if block.kind and type(tensor) is not Tensor and isinstance(tensor, nn.Parameter):
                    self._relabel(block, MemoryKind.WEIGHTS)
                block.was_read = True
                from_weights = from_weights is not False and block.kind in _FROM_WEIGHTS
        kind = MemoryKind.WEIGHT_SIZED if from_weights else _MADE_IN[self.phase]
        for tensor in results:
            for storage in storages_of(tensor):
                self._block(storage, kind, checkpoint)

    def is_tracked(self, tensor: Tensor) -> bool:
        """Return whether all of a tensor's storages are being tracked."""
        return all(id(storage) in self._blocks for storage in storages_of(tensor))

    def was_never_read(self, tensor: Tensor) -> bool:
        """Return whether a tensor is tracked, and no operator has taken it as an input."""
        blocks = [self._blocks.get(id(storage)) for storage in storages_of(tensor)]
        return bool(blocks) and all(block is not None and not block.was_read for block in blocks)

    def save(self, tensors: Iterable[Tensor], unless_made_in: object = None) -> None:
        """Count tensors as saved for backward, except those made in the checkpoint ``unless_made_in``."""
        for tensor in tensors:
            for storage in storages_of(tensor):
                block = self._block(storage, MemoryKind.ACTIVATIONS)
                recomputed = unless_made_in is not None and block.checkpoint == id(unless_made_in)
                if not (block.kind is MemoryKind.WEIGHTS or recomputed or id(storage) in self._saved):
                    self._saved[id(storage)] = block.size
                    self._saved_total += block.size
        self.peak_saved = max(self.peak_saved, self._saved_total)

    def start_backward(self) -> None:
        """Reset the saved bytes. Inputs outlive the graph that saved them, and would add up over steps."""
        self._saved.clear()
        self._saved_total = 0

    def finish_step(self) -> None:
        """Relabel as optimizer state whatever an optimizer's step has allocated and kept."""
        made, self._made_in_step = self._made_in_step, {}
        for block in made.values():
            if block.kind is MemoryKind.WEIGHT_SIZED:
                self._relabel(block, MemoryKind.OPTIMIZER)
                if self._steady:
                    self.timeline.backdate(block.since, block.size, MemoryKind.OPTIMIZER)
                    block.since = 0

    def sample(self, size: int) -> None:
        """Sample the live memory, plus ``size`` bytes that are needed at this moment but aren't tracked."""
        if self._may_have_shrunk and self.timeline.is_new_peak(self.phase, self._live + size):
            self._may_have_shrunk = False
            for block in list(self._blocks.values()):
                if (storage := block()) is not None and storage.nbytes() < block.size:
                    self._resize(block, storage.nbytes())
        if self.timeline.is_new_peak(self.phase, self._live + size):
            sizes = self._sizes.copy()
            sizes[MemoryKind.OTHER] += size
            self.timeline.keep(self.phase, sizes)

    def expect_shrinking(self) -> None:
        """Read every storage's size again before the next sample."""
        self._may_have_shrunk = True

    def stop(self) -> None:
        """Stop tracking, so that buffer pools may reuse storages again."""
        self._blocks.clear()
        self._made_in_step.clear()
        trackers.discard(self)

    def _block(
        self,
        storage: torch.UntypedStorage,
        kind: MemoryKind,
        checkpoint: object = None,
        *,
        preexisting: bool = False,
    ) -> _LiveStorage:
        """Return a storage's record, updating its size. The other arguments matter only if it is new."""
        key, size = id(storage), storage.nbytes()
        block = self._blocks.get(key)
        if block is None:
            block = self._blocks[key] = _LiveStorage(storage, self._free)
            block.key, block.kind, block.checkpoint = key, kind, id(checkpoint)
            block.size, block.since, block.was_read = 0, self.timeline.now, False
            if preexisting:
                block.size, block.since = size, 0
                self.add_preexisting(size, kind)
            elif self.phase == "optimizer":
                self._made_in_step[key] = block
        if size != block.size:  # New, or resized in place.
            self._resize(block, size)
            self.sample(0)
        return block

    def _resize(self, block: _LiveStorage, size: int) -> None:
        self._live += size - block.size
        self._sizes[block.kind] += size - block.size
        self.timeline.now += 1
        block.size, block.since = size, self.timeline.now

    def _relabel(self, block: _LiveStorage, kind: MemoryKind) -> None:
        if block.kind is not kind:
            self.timeline.relabel(block.since, block.size, block.kind, kind)
            self._sizes[block.kind] -= block.size
            self._sizes[kind] += block.size
            block.kind = kind

    def _free(self, block: _LiveStorage) -> None:
        if self._blocks.pop(block.key, None) is not None:
            self._live -= block.size
            self._sizes[block.kind] -= block.size
            self._saved_total -= self._saved.pop(block.key, 0)
            self._made_in_step.pop(block.key, None)
