"""Tracking live tensor memory by storage, which works on meta tensors too."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from opcost.counting.peak_tensors import Lifetime, Origin, PeakTensors
from opcost.counting.timeline import MemoryKind, Timeline
from opcost.reports.memory import LiveTensor
from opcost.reports.report import Phase
from opcost.runtime.tensors import storages_of
from opcost.torch_private.storage import trackers

FROM_WEIGHTS = (MemoryKind.WEIGHTS, MemoryKind.GRADIENTS, MemoryKind.WEIGHT_SIZED)
_MADE_IN: dict[Phase, MemoryKind] = {
    "forward": MemoryKind.ACTIVATIONS,
    "recompute": MemoryKind.ACTIVATIONS,
    "backward": MemoryKind.OTHER,
    "optimizer": MemoryKind.WEIGHT_SIZED,
}


class LiveStorage(weakref.ref[torch.UntypedStorage]):
    """A weak reference to one live storage, with its size and kind."""

    __slots__ = ("checkpoint", "is_duplicate", "key", "kind", "origin", "since", "size", "tag", "was_read")

    key: int  # The storage's id.
    size: int
    since: int  # The timeline's clock when it got this size.
    kind: MemoryKind
    was_read: bool
    checkpoint: int  # The id of the checkpoint region that made it.
    origin: Origin
    is_duplicate: bool  # Whether it is a cache's values, and they are the same as its keys.
    tag: object  # What `AttentionFlow` knows of its contents, or None.

    def lifetime(self) -> Lifetime:
        return Lifetime(self.size, self.since, self.kind, self.origin)


class MemoryTracker:
    """A tracker of the live bytes of each kind over a run, and of the most that backward needs saved."""

    def __init__(self, *, steady: bool = False) -> None:
        """Start tracking. With ``steady``, new optimizer state counts from the start, as in later steps."""
        self.timeline = Timeline()
        self.peak_saved = 0
        self.phase: Phase = "forward"
        self._steady = steady
        self._sizes = [0] * len(MemoryKind)
        self._live = self._saved_total = 0
        self._blocks: dict[int, LiveStorage] = {}
        self._saved: dict[int, int] = {}
        self._made_in_step: dict[int, LiveStorage] = {}
        self._may_have_shrunk = False
        self._at_peak = PeakTensors()
        self._module = self._op = ""  # The origin of the storages that are found next.
        trackers.add(self)

    def label(
        self, tensors: Iterable[Tensor], kind: MemoryKind, *, preexisting: bool = False, module: str = ""
    ) -> None:
        """Track tensors as ``kind``. If ``preexisting``, an untracked one was alive before the count."""
        self._module, self._op = module, ""
        for tensor in tensors:
            if not nn.parameter.is_lazy(tensor):
                for storage in storages_of(tensor):
                    block = self._block(storage, tensor, kind, preexisting=preexisting)
                    if block.kind is not MemoryKind.WEIGHTS:
                        self._relabel(block, kind)

    def mark_weight_sized(self, tensors: Iterable[Tensor]) -> None:
        """Note that these buffers hold weights or their gradients, and so don't grow with the batch."""
        for tensor in tensors:
            for storage in storages_of(tensor):
                block = self._block(storage, tensor, MemoryKind.WEIGHT_SIZED)
                if block.kind in (MemoryKind.ACTIVATIONS, MemoryKind.OTHER):
                    self._relabel(block, MemoryKind.WEIGHT_SIZED)

    def add_preexisting(self, size: int, kind: MemoryKind) -> None:
        """Add bytes that have been alive since before the count began."""
        self.timeline.backdate(self.timeline.now + 1, size, kind)
        self._live += size
        self._at_peak.peak += size
        self._sizes[kind] += size
        self.sample(0)

    def release(self, tensor: Tensor) -> None:
        """Count a tensor as freed, for when only our snapshot keeps it alive."""
        for storage in storages_of(tensor):
            if (block := self._blocks.get(id(storage))) is not None:
                self._free(block)

    def add(
        self,
        module: str,
        op: str,
        inputs: Sequence[Tensor],
        results: Sequence[Tensor],
        checkpoint: object = None,
    ) -> None:
        """Track the inputs and results of ``op``, which ``module`` runs, until they are freed.

        ``checkpoint`` is its region, if any.
        """
        in_step = self.phase == "optimizer"
        self._module = self._updated_module(inputs) if in_step else module
        self._op = ""
        read_weights = read_others = False
        for tensor in inputs:
            for storage in storages_of(tensor):
                block = self._blocks.get(id(storage))
                if block is None and in_step and tensor.dim():  # A scalar may be a literal.
                    block = self._block(storage, tensor, MemoryKind.OPTIMIZER, preexisting=True)
                elif block is None or block.size != storage.nbytes():
                    kind = MemoryKind.WEIGHT_SIZED if in_step else MemoryKind.OTHER
                    block = self._block(storage, tensor, kind)
                # The first two tests only spare most tensors the slow third.
                is_unlabelled = block.kind is not MemoryKind.WEIGHTS and type(tensor) is not Tensor
                if is_unlabelled and isinstance(tensor, nn.Parameter):
                    self._relabel(block, MemoryKind.WEIGHTS)
                block.was_read = True
                if block.kind in FROM_WEIGHTS:
                    read_weights = True
                else:
                    read_others = True
        kind = MemoryKind.WEIGHT_SIZED if read_weights and not read_others else _MADE_IN[self.phase]
        self._op = op
        for tensor in results:
            for storage in storages_of(tensor):
                self._block(storage, tensor, kind, checkpoint)

    def operands(self, tensors: Iterable[Tensor]) -> list[tuple[Tensor, LiveStorage]]:
        """Pair each tracked tensor with the record of its storage, or of its first if it has several."""
        pairs = []
        for tensor in tensors:
            if (storages := storages_of(tensor)) and (block := self._blocks.get(id(storages[0]))) is not None:
                pairs.append((tensor, block))
        return pairs

    def largest_at_peak(self) -> tuple[LiveTensor, ...]:
        return self._at_peak.largest(block.lifetime() for block in list(self._blocks.values()))

    def is_tracked(self, tensor: Tensor) -> bool:
        """Return whether all of a tensor's storages are being tracked."""
        return all(id(storage) in self._blocks for storage in storages_of(tensor))

    def is_duplicate(self, tensor: Tensor) -> bool:
        return any(block.is_duplicate for _, block in self.operands([tensor]))

    def was_never_read(self, tensor: Tensor) -> bool:
        """Return whether a tensor is tracked, and no operator has taken it as an input."""
        blocks = [self._blocks.get(id(storage)) for storage in storages_of(tensor)]
        return bool(blocks) and all(block is not None and not block.was_read for block in blocks)

    def save(self, tensors: Iterable[Tensor], unless_made_in: object = None) -> None:
        """Count tensors as saved for backward, except those made in the checkpoint ``unless_made_in``."""
        for tensor in tensors:
            for storage in storages_of(tensor):
                block = self._block(storage, tensor, MemoryKind.ACTIVATIONS)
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
                    if block.since > self._at_peak.time:
                        self._at_peak.peak += block.size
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
            self._at_peak.note_total(self._live + size, self.timeline.now)

    def expect_shrinking(self) -> None:
        """Read every storage's size again before the next sample."""
        self._may_have_shrunk = True

    def stop(self) -> None:
        """Stop tracking, so that buffer pools may reuse storages again."""
        self._blocks.clear()
        self._made_in_step.clear()
        trackers.discard(self)

    def _updated_module(self, inputs: Iterable[Tensor]) -> str:
        """Return the module whose weight an optimizer's operator works on, or "" if there are several."""
        modules = {block.origin.module for _, block in self.operands(inputs)} - {""}
        return modules.pop() if len(modules) == 1 else ""

    def _block(
        self,
        storage: torch.UntypedStorage,
        tensor: Tensor,
        kind: MemoryKind,
        checkpoint: object = None,
        *,
        preexisting: bool = False,
    ) -> LiveStorage:
        """Return a storage's record, updating its size. The other arguments matter only if it is new."""
        key, size = id(storage), storage.nbytes()
        block = self._blocks.get(key)
        if block is None:
            block = self._blocks[key] = LiveStorage(storage, self._free)
            block.key, block.kind, block.checkpoint = key, kind, id(checkpoint)
            block.size, block.since, block.was_read = 0, self.timeline.now, False
            shape = () if tensor.is_nested or nn.parameter.is_lazy(tensor) else tensor.shape
            block.origin = Origin(self._module, self._op, shape, tensor.dtype)
            block.tag, block.is_duplicate = None, False
            if preexisting:
                block.size, block.since = size, 0
                self.add_preexisting(size, kind)
            elif self.phase == "optimizer":
                self._made_in_step[key] = block
        if size != block.size:  # New, or resized in place.
            self._resize(block, size)
            self.sample(0)
        return block

    def _resize(self, block: LiveStorage, size: int) -> None:
        if block.size and block.since <= self._at_peak.time:
            self._at_peak.note_freed(block.lifetime())
        self._live += size - block.size
        self._sizes[block.kind] += size - block.size
        self.timeline.now += 1
        block.size, block.since = size, self.timeline.now

    def _relabel(self, block: LiveStorage, kind: MemoryKind) -> None:
        if block.kind is not kind:
            self.timeline.relabel(block.since, block.size, block.kind, kind)
            self._sizes[block.kind] -= block.size
            self._sizes[kind] += block.size
            block.kind = kind

    def _free(self, block: LiveStorage) -> None:
        if self._blocks.pop(block.key, None) is not None:
            if block.since <= self._at_peak.time:
                self._at_peak.note_freed(block.lifetime())
            self._live -= block.size
            self._sizes[block.kind] -= block.size
            self._saved_total -= self._saved.pop(block.key, 0)
            self._made_in_step.pop(block.key, None)
