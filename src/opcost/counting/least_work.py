"""Finding the work that no implementation of a model avoids: its products, and one read of what it holds."""

from __future__ import annotations

import weakref
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from fractions import Fraction

from torch import Tensor

from opcost.costs import Cost
from opcost.counting.attention_flow import BATCHED_PRODUCTS, AttentionFlow, EntryKey, Operand
from opcost.counting.memory import MemoryTracker
from opcost.counting.plan import Plan
from opcost.counting.structure import ExpertShares
from opcost.counting.timeline import MemoryKind
from opcost.reports.least_work import CACHE_BITS, LeastWork
from opcost.reports.report import Entry
from opcost.runtime.tensors import distinct_bytes

_STATE = (MemoryKind.WEIGHTS, MemoryKind.OPTIMIZER)
_WRITTEN = -1  # In place of an offset, this marks a storage that the optimizer has written.


class LeastWorkTracker:
    """A tracker of the bytes that each step has to move, and of the MACs that attention wastes."""

    def __init__(self, memory: MemoryTracker, plan: Plan) -> None:
        self._memory, self._plan = memory, plan
        self._bytes: Counter[EntryKey] = Counter()
        self.flow = AttentionFlow(self._bytes, CACHE_BITS.get(plan.cache_dtype or ""))
        self._moved: dict[int, dict[int, int]] = defaultdict(dict)  # In this step, by storage and offset.
        self._step_start = 0
        self._appended: tuple[weakref.ref[Tensor], int] | None = None  # By the operator before this one.
        self.steps = 1

    def start_step(self) -> None:
        """Start another call of the model, which has to read its weights and its cache again."""
        self._moved.clear()
        self._step_start = self._memory.timeline.now
        self.steps += 1

    def note(self, entry: EntryKey, cost: Cost, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        """Account for one operator's call, after its memory has been tracked."""
        if results and not any(result.numel() for result in results):  # As for an expert with no tokens.
            return
        phase, _, op = entry
        operands = self._memory.operands(inputs)
        is_tagged = False
        for operand in operands:
            block = operand[1]
            is_input = phase == "forward" and not block.origin.op
            is_cached = block.kind is MemoryKind.CACHE and block.since <= self._step_start
            if block.kind in _STATE or is_input or is_cached:
                self._read(entry, cost, operand, inputs, results)
            is_tagged = is_tagged or block.tag is not None
        if phase == "forward":
            if (cost.macs or is_tagged) and (made := self._memory.operands(results)):
                self.flow.follow(entry, cost, operands, made)
            self._note_append(op, inputs, results)
        elif phase == "optimizer":
            # A fused or foreach step returns nothing, and writes all the state that it takes.
            for tensor, block in self._memory.operands(results) or operands:
                if block.kind in _STATE:
                    self._move(entry, block.key, _WRITTEN, distinct_bytes(tensor), 2 * block.size)

    def _note_append(self, op: str, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        """Mark the second copy that a cache makes of entries which are both its keys and its values."""
        previous, self._appended = self._appended, None
        if op == "aten.cat" and len(inputs) == 2 and not inputs[1].is_nested:
            self._appended = weakref.ref(inputs[1]), results[0].numel()
            if previous and previous[0]() is inputs[1] and previous[1] == results[0].numel():
                for _, block in self._memory.operands(results):
                    block.is_duplicate = True
                    self.flow.refund(block)

    def _read(
        self,
        entry: EntryKey,
        cost: Cost,
        operand: Operand,
        inputs: Sequence[Tensor],
        results: Sequence[Tensor],
    ) -> None:
        """Charge an operator for the part of a tensor that it is the first in this step to read."""
        tensor, block = operand
        if block.key in self._moved and self._moved[block.key].get(0) == block.size:
            return
        # A lookup or a grouped product reads only a part, which is what its cost has beyond the rest.
        rest = distinct_bytes([other for other in inputs if other is not tensor]) + distinct_bytes(results)
        size = min(distinct_bytes(tensor), (cost.bytes or 0) - rest)
        if size > 0:
            offset = int(tensor.storage_offset()) if size < block.size and not tensor.is_nested else 0
            size = self._move(entry, block.key, offset, size, block.size)
            if size and block.kind is MemoryKind.CACHE and entry[0] == "forward":
                self.flow.read_cache(entry, tensor, block, size)

    def _move(self, entry: EntryKey, storage: int, offset: int, size: int, limit: int) -> int:
        """Add the bytes at one offset of a storage that this step hasn't moved yet, and return them."""
        moved = self._moved[storage]
        new = max(min(size - moved.get(offset, 0), limit - sum(moved.values())), 0)
        moved[offset] = moved.get(offset, 0) + new
        self._bytes[entry] += new
        return new

    def work(
        self, entries: Sequence[Entry], dtype: str, experts: Mapping[str, ExpertShares]
    ) -> tuple[LeastWork, ...]:
        """Return the least work of each entry that has any. ``dtype`` is the model's."""
        needed = self._needed_macs(entries, experts)
        serves = not any(entry.phase == "backward" for entry in entries)
        work = {}
        for entry in entries:
            key = entry.phase, entry.module, entry.op
            if macs := needed.get(key):
                dtypes = entry.macs_by_dtype or {dtype: entry.cost.macs}
                if serves and (narrow := self._narrow_dtype(key)):
                    dtypes = {narrow: entry.cost.macs}
                work[key] = {name or "float32": n * macs // entry.cost.macs for name, n in dtypes.items()}
        sizes = {key: size for key, size in self._bytes.items() if size > 0}
        for key in sizes:
            phase, module, _ = key
            if phase == "forward" and module in experts:
                sizes[key] = round(sizes[key] * experts[module].bytes)
            sizes[key] //= self._plan.sharers_of(module)
        return tuple(LeastWork(*key, work.get(key, {}), sizes.get(key, 0)) for key in work | sizes)

    def _needed_macs(
        self, entries: Sequence[Entry], experts: Mapping[str, ExpertShares]
    ) -> dict[EntryKey, int]:
        """Return each entry's MACs without those that a mask, a selection or a router makes needless."""
        products = {
            (e.phase, e.module, e.op): e.cost.macs - e.cost.masked_macs for e in entries if e.cost.macs
        }
        forward: Counter[tuple[str, bool]] = Counter()
        spared: Counter[tuple[str, bool]] = Counter()
        for key, macs in products.items():
            phase, module, op = key
            if phase == "forward":
                group = module, op in BATCHED_PRODUCTS
                forward[group] += macs
                spared[group] += self.flow.spared_macs[key]
        needed = {}
        for key, macs in products.items():
            phase, module, op = key
            group = module, op in BATCHED_PRODUCTS
            if phase == "forward":
                macs -= self.flow.spared_macs[key]
            elif op in BATCHED_PRODUCTS and forward[group]:  # Gradients skip what the forward pass skips.
                macs = int(macs * (1 - Fraction(spared[group], forward[group])))
            if module in experts:
                if phase == "backward" and experts[module].is_frozen:  # Only the input needs a gradient.
                    macs = min(macs, forward[group])
                macs = int(macs * experts[module].macs)
            needed[key] = max(macs, 0) // self._plan.sharers_of(module)
        return needed

    def _narrow_dtype(self, key: EntryKey) -> str | None:
        """Return the dtype of the quantised weights or cache that an entry multiplies by, if it does."""
        if key in self.flow.attention_entries:
            return self._plan.cache_dtype
        return self._plan.narrow_dtypes.get(key[1])
