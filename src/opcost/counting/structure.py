"""Analysing a model's structure for its report: its experts, and the parts of it that didn't run.

A router is a ``topk`` or an ``argmax`` next to n stacked matrices or a list of n experts. Where a module of
stacked experts is passed each token's indices, as in transformers, k comes from those.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import accumulate, islice, pairwise
from typing import NamedTuple

from torch import Tensor, nn

from opcost.reports import units
from opcost.reports.report import Entry, ModuleInfo, lineage
from opcost.runtime.weights import StoredWeight

_LEVELS_ABOVE_ROUTER = 3
_IDLE_SHARE = 0.01  # Unused modules get a note only if they hold this share of the parameters.
_MOST_NAMES = 3
_EXPERT = re.compile("expert|moe|mixture|rout|gat(e|ing)", re.IGNORECASE)


class TopKChoice(NamedTuple):
    """A module's pick of the ``chosen`` best of ``among`` scores, which may be a router's pick of experts."""

    module: str
    among: int
    chosen: int


class ExpertShares(NamedTuple):
    """The shares of a module of experts' counted work that a sparse implementation has."""

    macs: Fraction
    bytes: float  # Of their weights.
    is_frozen: bool


class _Experts(NamedTuple):
    """A set of experts, with the router's choice that selects among them."""

    choice: TopKChoice
    home: str  # The module that holds them all.
    params: dict[str, int]  # The experts' parameter counts, by the module that owns them.
    matrix_params: int  # On this rank.


class ModelStructure:
    """A model's modules, weights and counted work, from which experts and unused modules are found."""

    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        weights: Mapping[str, list[StoredWeight]],
        slices: Mapping[str, list[StoredWeight]],
        entries: Sequence[Entry],
        choices: Mapping[TopKChoice, int],
    ) -> None:
        """``slices`` are this rank's parts of the ``weights``, and ``choices`` has each choice's tokens."""
        self._slices = slices
        self._modules, self._weights, self._entries, self._choices = modules, weights, entries, choices
        self._inside: dict[str, list[str]] = defaultdict(list)
        if choices:
            for name in modules:
                for ancestor in lineage(name):
                    self._inside[ancestor].append(name)
        found = (experts for choice in choices for experts in self._experts_near(choice))
        self._experts = {experts.home: experts for experts in found}
        self._dense = self._dense_experts()

    def with_active_params(self, modules: Mapping[str, ModuleInfo]) -> dict[str, ModuleInfo]:
        """Add to each module the parameters that one token uses: with k of n experts, k / n of theirs."""
        unused: Counter[str] = Counter()
        for (_, among, chosen), _, params, _ in self._experts.values():
            # Rounded as a running total, so that the shares of separate experts add up.
            totals = (total * (among - chosen) // among for total in accumulate(params.values(), initial=0))
            for name, (before, after) in zip(params, pairwise(totals), strict=True):
                unused[name] = after - before
        return {
            name: replace(info, active_params=info.params - unused[name]) if unused[name] else info
            for name, info in modules.items()
        }

    def dense_experts_note(self) -> str | None:
        """Return a note if every expert runs on every token, with the unchosen ones weighted by zero."""
        if not self._dense:
            return None
        choice, home, *_ = self._experts[self._dense[0]]
        return (
            f"All {choice.among} experts of {home or 'the model'} run on every token, though its "
            f"router picks {choice.chosen}. The count is of what ran; a sparse implementation does "
            f"{choice.chosen}/{choice.among} of the experts' work."
        )

    def expert_shares(self, steps_share: Fraction, *, is_assumed: bool) -> dict[str, ExpertShares]:
        """Return the shares for each module with experts' weights.

        ``steps_share`` turns a choice's tokens into those that reach the experts in one step. If the routing
        ``is_assumed``, the count has spread tokens evenly, while tokens that choose independently share some.
        """
        shares = {}
        for choice, home, params, _ in self._experts.values():
            chosen, tokens = Fraction(choice.chosen, choice.among), self._choices[choice] * steps_share
            in_use = 1 - (1 - float(chosen)) ** float(tokens)
            if home in self._dense:
                macs, read = chosen, in_use
            elif is_assumed:
                macs, read = Fraction(1), in_use / min(tokens * chosen, 1)
            else:
                macs, read = Fraction(1), 1.0
            for name in params:
                if self._weights[name]:
                    is_frozen = not any(weight.is_trainable for weight in self._weights[name])
                    shares[name] = ExpertShares(macs, min(read, 1.0), is_frozen)
        return shares

    def _dense_experts(self) -> list[str]:
        """List the sets of experts whose MACs are those of every expert on every token."""
        if not self._experts:
            return []
        macs: Counter[str] = Counter()
        for entry in self._entries:
            if entry.phase == "forward" and entry.cost.macs:
                macs.update(dict.fromkeys(lineage(entry.module), entry.cost.macs))
        grouped = {entry.module for entry in self._entries if "grouped" in entry.op}
        return [
            home
            for choice, home, _, matrix_params in self._experts.values()
            if home not in grouped and macs[home] >= self._choices[choice] * matrix_params > 0
        ]

    def unused_modules_note(
        self, modules: Mapping[str, ModuleInfo], was_never_read: Callable[[Tensor], bool]
    ) -> str | None:
        """Return a note that names the largest modules with parameters that didn't run, if there are any."""
        busy = {entry.module for entry in self._entries}
        busy.update(name for name, info in modules.items() if info.calls)
        for name, weights in self._weights.items():
            if name not in busy and not all(w.tensors and was_never_read(w.tensors[0]) for w in weights):
                busy.add(name)
        busy.update(name for experts in self._experts.values() for name in experts.params)
        busy = {ancestor for name in busy for ancestor in lineage(name)}
        idle: Counter[str] = Counter()
        for name, info in modules.items():
            if info.params and name not in busy:
                outermost = [above for above in lineage(name) if above not in busy][-1]
                idle[outermost] += info.params
        whole = sum(info.params for info in modules.values())
        if "" in idle or not idle or idle.total() < _IDLE_SHARE * whole:
            return None
        names = ", ".join(name for name, _ in idle.most_common(_MOST_NAMES))
        if len(idle) > _MOST_NAMES:
            names += f" and {len(idle) - _MOST_NAMES} more"
        return (
            f"{names} didn't run on this input. The {units.parameters(idle.total())} parameters there "
            "are in the total and the memory, but add no work."
        )

    def _experts_near(self, choice: TopKChoice) -> list[_Experts]:
        """Find the experts that a choice selects among, in the module that chose or the two above it."""
        if choice.chosen >= choice.among:
            return []
        for ancestor in islice(lineage(choice.module), _LEVELS_ABOVE_ROUTER):
            candidates = (self._experts_in(name, choice) for name in self._inside[ancestor])
            if found := [experts for experts in candidates if experts is not None]:
                return found
        return []

    def _experts_in(self, name: str, choice: TopKChoice) -> _Experts | None:
        """Return a module's experts, if any: matrices stacked in one parameter, or a list of modules."""
        module = self._modules[name]
        stacked = [w for w in self._weights[name] if w.tensors and w.tensors[0].shape[:1] == (choice.among,)]
        if matrices := sum(w.params for w in stacked if w.tensors[0].dim() == 3):
            if isinstance(module, nn.Conv1d):
                return None
            # A 2-D one is the experts' bias, unless the router itself lives here.
            params = matrices if name == choice.module else sum(w.params for w in stacked)
            sliced = sum(w.params for w in self._slices[name] if w.tensors and w.tensors[0].dim() == 3)
            return _Experts(choice, name, {name: params} | self._adapters_of(name), min(matrices, sliced))
        is_list = isinstance(module, nn.ModuleList | nn.ModuleDict) and len(module) == choice.among
        parent = self._modules.get(name.rpartition(".")[0])
        # A stack of layers may have the same length by chance, so a name has to suggest experts too.
        names = f"{name} {type(parent).__name__} {choice.module}"
        if not (is_list and _EXPERT.search(names)) or name in lineage(choice.module):
            return None
        weights = {inner: self._weights[inner] for inner in self._inside[name]}
        sizes = {inner: sum(w.params for w in own) for inner, own in weights.items()}
        matrices = sum(
            w.params for own in weights.values() for w in own if w.tensors and w.tensors[0].dim() > 1
        )
        return _Experts(choice, name, sizes, matrices)

    def _adapters_of(self, name: str) -> dict[str, int]:
        """Return the parameters of the adapters that peft has wrapped around stacked experts, by module."""
        wrapper = re.sub(r"(\.base_layer)+$", "", name)
        inside = self._inside[wrapper] if wrapper != name else []
        return {inner: sum(w.params for w in self._weights[inner]) for inner in inside if inner != name}
