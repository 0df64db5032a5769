"""What to do about a finding. Only a remedy that was run and measured on the finding's own calls is given.

A change to one place has to be 1.1 times as fast, and such trials stop after 15 seconds in all. Fusing a
layer's ``forward`` is advised first, and has to agree in train and eval mode, with gradients. `accelerate` is
named only where it really replaced the finding's operator.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from opcost.measure.timers import TimingPair
from opcost.profiling import call_remedies
from opcost.profiling.benchmarks import Benchmarks
from opcost.profiling.chains import Chain, Repeats
from opcost.profiling.layers import ForwardFuser, fusing_instruction, layer_of
from opcost.profiling.model_remedies import ModelRemedies
from opcost.profiling.naming import unused_name
from opcost.profiling.records import ModuleRun, OperatorCall, TensorInfo
from opcost.reports import units
from opcost.reports.measurement import Finding, Remedy
from opcost.reports.render.finding_text import describe_remedy
from opcost.reports.swaps import Swap, Swaps
from opcost.source_lines import is_own_code

_LEAST_GAIN = 1.1
_FAMILIES = {"attention": "attention", "conv": "conv", "mm": "mm", "linear": "mm", "pool": "pool"}


@dataclass(frozen=True)
class _Gain:
    """A measured remedy for one finding."""

    speedup: float
    saved_seconds: float
    passes: str = ""  # Which passes were timed, if that needs saying.
    sentence: str = ""

    def saying(self, opening: str, caveat: str = "") -> _Gain:
        """Return the gain with its sentence, which is ``opening`` and then the figures."""
        ratio, saved = units.ratio(self.speedup), units.duration(self.saved_seconds)
        sentence = f"{opening} measured {ratio} faster{self.passes}, saving {saved}."
        return replace(self, sentence=f"{sentence} {caveat}" if caveat else sentence)


class Adviser:
    """An adviser tries changes to a finding's own calls. With no ``remedies``, it tries nothing."""

    def __init__(self, benchmarks: Benchmarks, remedies: ModelRemedies | None, is_function: bool) -> None:
        self._benchmarks, self._remedies, self._is_function = benchmarks, remedies, is_function
        self._fuser = ForwardFuser(benchmarks)
        self._snippet_names: set[str] = set()
        self._snippet_texts: dict[tuple[str, str], str] = {}  # By file, and by the text without its name.
        self.saved_by_edits = 0.0  # By the best change to each finding's own lines.

    def advise(self, finding: Finding, parts: Sequence[Repeats]) -> Finding:
        """Return the finding with its measured remedies, or with what bounds it if there are none.

        Of a layer's ``parts``, the worst one that has an edit gets it. The best edit's gain is added to
        `saved_by_edits`.
        """
        if self._remedies is None:
            return replace(finding, advice=describe_bound(finding))
        swapped = self._by_acceleration(parts, finding)
        fused = self._by_fusing_layer(parts, is_swapped=bool(swapped))
        for part in parts:
            finding, edits = self._by_edits(finding, part, is_swapped=bool(swapped))
            if edits:
                break
        self.saved_by_edits += max((gain.saved_seconds for gain in (fused, *edits) if gain), default=0.0)
        leads = parts[0].leads
        others = sorted(filter(None, [*edits, self._by_layout(leads)]), key=lambda gain: -gain.saved_seconds)
        gains = [gain for gain in (fused, swapped, *others) if gain]
        if not gains and (in_other_dtype := self._by_dtype(leads)):
            gains.append(in_other_dtype)
        if not gains:
            return replace(finding, advice=describe_bound(finding))
        alternatives = (f"Or {gain.sentence[0].lower()}{gain.sentence[1:]}" for gain in gains[1:])
        advice = " ".join([gains[0].sentence, *alternatives])
        return replace(finding, advice=advice, speedup=gains[0].speedup, saved_seconds=gains[0].saved_seconds)

    def advise_on_phase(self, finding: Finding) -> Finding:
        """Advise on the optimizer's step, or on all recomputation."""
        remedy: Remedy | None = None
        if self._remedies is not None:
            remedy = self._remedies.optimizer if finding.phase == "optimizer" else self._remedies.checkpoints
        if remedy is None:
            return replace(finding, advice=describe_bound(finding))
        advice = describe_remedy(remedy)
        return replace(finding, advice=advice, speedup=remedy.speedup, saved_seconds=remedy.saved_seconds)

    def _by_fusing_layer(self, parts: Sequence[Repeats], is_swapped: bool) -> _Gain | None:
        """The gain of ``@opcost.fuse`` on a layer's forward, which has to work for each of its runs."""
        owned: dict[ModuleRun, list[OperatorCall]] = defaultdict(list)
        for chain in (chain for part in parts for chain in part.chains):
            if run := layer_of(chain.working[0]):
                owned[run] += chain.calls
        if not owned or not _is_worth_editing(parts[0], is_swapped):
            return None
        timed = []
        for run, calls in owned.items():
            chain = Chain(tuple(calls))
            if (timings := self._fuser.time(run, chain.trains)) is None:
                return None
            timed.append((timings, chain))
        if (gain := _overall(timed)) is None:
            return None
        return gain.saying(f"{fusing_instruction(next(iter(owned)).module)}:")

    def _by_edits(self, finding: Finding, part: Repeats, is_swapped: bool) -> tuple[Finding, list[_Gain]]:
        """The gains from changing one chain's lines, and the finding with the snippet, if there is one."""
        chains = part.chains
        edits = list(self._by_other_calls(part.leads))
        has_kernel = len(chains[0].working) == 1 and call_remedies.kernel_call(chains[0].working[0])
        if chains[0].fusable and not has_kernel and _is_worth_editing(part, is_swapped):
            finding, fused = self._by_snippet(finding, chains)
            # A chain may start in another function, as where a residual sum feeds a norm.
            inner = [chain.within_function_of(chain.working[part.position]) for chain in chains]
            if not fused and 1 < len(inner[0].working) < len(chains[0].working):
                finding, fused = self._by_snippet(finding, inner)
            if fused:
                edits.append(fused)
        return finding, edits

    def _by_acceleration(self, parts: Sequence[Repeats], finding: Finding) -> _Gain | None:
        """The gain of the kernels that `accelerate` really put in the place of each part's worst operator."""
        assert self._remedies is not None
        trains = any(part.chains[0].trains for part in parts)
        for remedy, result in self._remedies.accelerations:
            found: list[Swap] = []
            for part in parts:
                leads = [lead.calls[0] for lead in part.leads]
                for module in dict.fromkeys(lead.place.module for lead in leads):
                    found += _likest(self._swaps_in(result, module), part.chains[0], leads[0])
            swaps = [swap for swap in dict.fromkeys(found) if swap.trains or not trains]
            before, after = sum(s.seconds_before for s in swaps), sum(s.seconds_after for s in swaps)
            if after and before >= _LEAST_GAIN * after:
                passes = " in the forward pass" if trains else ""
                # A kernel may hold neighbouring operators too. So this finding's share is kept within its
                # loss, unless it gains more even when it is charged the kernels' whole time.
                own = min(before, finding.seconds)
                saved = max(min(own * (1 - after / before), finding.lost_seconds), own - after)
                gain = _Gain(before / after, saved, passes)
                return gain.saying(f"{remedy.change}: the kernels that take this over")
        return None

    def _swaps_in(self, result: Swaps, module: str) -> list[Swap]:
        if not self._is_function:
            return [swap for swap in result.swaps if module in swap.modules]
        # `accelerate` starts the names of a function's modules with a class. Ours may start with a variable.
        spellings = {module, module.partition(".")[2] or module}
        return [s for s in result.swaps if any(name.partition(".")[2] in spellings for name in s.modules)]

    def _by_other_calls(self, leads: Sequence[Chain]) -> Iterator[_Gain]:
        """The gains from calling something else in the worst operator's place."""
        text = call_remedies.kernel_call(leads[0].calls[0])
        if text and (gain := self._of_each(leads, call_remedies.time_kernel)):
            yield gain.saying(f"Call {text} for that operator:")
        is_causal = all(lead.calls[0].has_causal_mask for lead in leads)
        if is_causal and (gain := self._of_each(leads, call_remedies.time_is_causal)):
            condition = "The mask is exactly causal here; a padded batch still needs it."
            yield gain.saying("Pass is_causal=True in place of the mask:", condition)

    def _by_snippet(self, finding: Finding, chains: Sequence[Chain]) -> tuple[Finding, _Gain | None]:
        """Try a fused function. Each gets a new name, so that pasting one can't replace another."""
        taken = set(self._snippet_names)
        for frame in chains[0].working[0].frames:
            taken.update(frame.run.globals, frame.run.code.co_varnames)
        name = unused_name("chain", taken)
        if (first := call_remedies.time_snippet(chains[0], name, self._benchmarks)) is None:
            return finding, None
        snippet, timed = first[0], []
        for chain in chains:
            found = call_remedies.time_snippet(chain, name, self._benchmarks)
            if found and found[0].extraction.call == snippet.extraction.call:
                timed.append((found[1], chain))
        if (gain := _overall(timed)) is None:
            return finding, None
        self._snippet_names.add(name)
        shapes = tuple(str(value) for value in snippet.arguments if isinstance(value, TensorInfo))
        # Two chains on the same lines share a snippet, as only one can take those lines' place.
        key = chains[0].working[0].source.file, snippet.text.replace(f"{name}(", "(")
        text = self._snippet_texts.setdefault(key, snippet.text)
        finding = replace(finding, replacement=text, shapes=shapes)
        return finding, gain.saying("Use the @opcost.fuse function below:")

    def _by_layout(self, leads: Sequence[Chain]) -> _Gain | None:
        """The operator's gain from channels last, if the whole model gains from it too."""
        remedy = self._remedies.layout if self._remedies else None
        if not (remedy and any(call_remedies.prefers_channels_last(lead.calls[0]) for lead in leads)):
            return None
        gain = self._of_each(leads, call_remedies.time_channels_last)
        return gain.saying(f"{remedy.change}: this operator") if gain else None

    def _by_dtype(self, leads: Sequence[Chain]) -> _Gain | None:
        cost = leads[0].calls[0].cost
        if not (self._remedies and self._remedies.dtype and cost and cost.macs):
            return None
        remedy, dtype = self._remedies.dtype
        gain = self._of_each(leads, lambda call, *rest: call_remedies.time_dtype(call, dtype, *rest))
        return gain.saying(f"{remedy.change}: this operator", remedy.caveat) if gain else None

    def _of_each(
        self, leads: Sequence[Chain], time: Callable[[OperatorCall, bool, Benchmarks], TimingPair | None]
    ) -> _Gain | None:
        results = ((time(lead.calls[0], lead.trains, self._benchmarks), lead) for lead in leads)
        return _overall([(timings, lead) for timings, lead in results if timings])


def _is_worth_editing(part: Repeats, is_swapped: bool) -> bool:
    """Return whether to try fusing. An installed library is hard to edit, so a swap is preferred there."""
    return not is_swapped or is_own_code(part.chains[0].working[part.position].source.file)


def _overall(timed: Sequence[tuple[TimingPair, Chain]]) -> _Gain | None:
    """The gain over all the chains that were timed, the slower ones too. None unless it is clear."""
    if not any(timings.wins for timings, _ in timed):
        return None
    before = sum(timings.seconds[0] for timings, _ in timed)
    after = sum(timings.seconds[1] for timings, _ in timed)
    speedup = before / after
    # A benchmark can run slower than the model did, and no more can be saved than the model spent.
    saved = sum(
        min(timings.seconds[0], sum(call.seconds for call in chain.with_backward)) * (1 - 1 / timings.speedup)
        for timings, chain in timed
    )
    passes = ", forward and backward" if timed[0][1].trains else ""
    return _Gain(speedup, saved, passes) if speedup >= _LEAST_GAIN and saved > 0 else None


def _likest(swaps: Sequence[Swap], chain: Chain, lead: OperatorCall) -> list[Swap]:
    """Of a module's swaps that hold a chain's worst operator, those with most of the chain's operators."""
    if "batch_norm" in lead.name:  # A graph has it as the arithmetic that it is made of.
        return list(swaps)
    wanted = Counter(_family(call.name) for call in chain.working)
    held = {swap: Counter(map(_family, swap.ops)) for swap in swaps}
    shared = {swap: (ops & wanted).total() for swap, ops in held.items() if _family(lead.name) in ops}
    return [swap for swap, number in shared.items() if number == max(shared.values())]


def _family(op: str) -> str:
    """An operator's name, or a word that it shares with the forms that it may have in a captured graph."""
    name = op.removeprefix("aten.").strip("_")
    return next((family for part, family in _FAMILIES.items() if part in name), name)


def describe_bound(finding: Finding) -> str:
    """The advice for a loss with no measured remedy, which says only what bounds it."""
    if finding.phase == "recompute":
        return "Checkpointing does this forward work a second time, to save memory."
    if finding.bound == "overhead":
        return "Bound by the overhead of calling operators, which takes longer than their work."
    limit = "arithmetic" if finding.bound == "compute" else "memory traffic"
    share = units.percent(finding.floor_seconds, finding.seconds)
    return f"Bound by {limit}, and runs at {share} of the rate that this machine allows."
