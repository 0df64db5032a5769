"""An ``@opcost.fuse`` function to paste in place of a chain's lines, and the checks that it must pass.

It has to give the plain function's results and gradients, on the call's shapes and on at least one other. So
there is no snippet for code that takes only one shape, for code with no source file, or for lines that also
do something else, such as set an attribute.
"""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, product
from typing import Any

import torch

from opcost.counting.pricing import Pricer
from opcost.fusion import fuse
from opcost.profiling.benchmarks import Candidate, results_agree
from opcost.profiling.chains import Chain
from opcost.profiling.extraction import Extraction, extractions
from opcost.profiling.frames import FrameState
from opcost.profiling.observers import CallRecorder
from opcost.profiling.records import OperatorCall, TensorInfo
from opcost.profiling.samples import needing_gradients, sample_arguments, with_layout

_MOST_GUESSES = 8  # At which tensors a module's or a product's result is.
_OTHER_SHAPES = 2


@dataclass(frozen=True)
class Snippet:
    """Some of the user's lines as a function, with the arguments that it had in one run of a chain."""

    extraction: Extraction
    name: str
    arguments: tuple[Any, ...]  # Constants, and a TensorInfo for each tensor.
    plain: Callable[..., Any]

    @cached_property
    def fused(self) -> Callable[..., Any]:
        return fuse(self.plain)

    @property
    def text(self) -> str:
        """The function to paste, then in comments the lines to replace and the call to write."""
        parts = self.extraction
        edit = [
            f"In place of this, from line {parts.line}:",
            textwrap.indent(parts.replaced, "    "),
            "write:",
            textwrap.indent(parts.call, "    "),
        ]
        comments = textwrap.indent("\n".join(edit), "# ", lambda line: True)
        return "\n".join([*parts.imports, "@opcost.fuse", parts.definition, comments])

    def is_safe(self) -> bool:
        """Whether fusing keeps the results and all gradients, on the recorded shapes and on other ones."""
        arguments = needing_gradients(self.arguments)
        with torch.inference_mode(False), torch.enable_grad():
            resized = (each for each in _resized(arguments) if Candidate(self.plain, each).runs())
            others = list(islice(resized, _OTHER_SHAPES))
            return bool(others) and all(
                results_agree(Candidate(self.plain, each), Candidate(self.fused, each))
                for each in (arguments, *others)
            )


def snippet_for(chain: Chain, name: str) -> Snippet | None:
    """The lines that make a chain as a function called ``name``, if they can be moved to one."""
    for frame, last_line in _spans(chain):
        for extraction in extractions(frame, last_line, name):
            namespace = dict(frame.run.globals)
            exec(compile(extraction.definition, "<opcost snippet>", "exec"), namespace)
            for arguments in islice(_argument_guesses(extraction, chain), _MOST_GUESSES):
                if _runs_chain(namespace[name], arguments, chain):
                    return Snippet(extraction, name, arguments, namespace[name])
    return None


def _spans(chain: Chain) -> Iterator[tuple[FrameState, int]]:
    """The innermost function that makes the whole chain: its state at the start, and the last line."""
    calls = _own_calls(chain)
    for frame in calls[0].frames:
        states = [next((other for other in call.frames if other.run is frame.run), None) for call in calls]
        found = [state for state in states if state is not None]
        if len(found) == len(calls):
            yield min(found, key=lambda state: state.line), max(state.line for state in found)
            return


def _own_calls(chain: Chain) -> list[OperatorCall]:
    return [call for call in chain.needed if not call.is_free] or chain.working


def _argument_guesses(extraction: Extraction, chain: Chain) -> Iterator[tuple[Any, ...]]:
    """Guess which of a chain's inputs are results such as ``self.fc(x)``, which no variable holds."""
    known = {_viewed(a.value)[-1] for a in extraction.arguments if isinstance(a.value, TensorInfo)}
    by_base = {}
    for info in chain.inputs:
        views = _viewed(info)
        if not info.weight and views[-1] not in known:
            by_base[views[-1]] = views
    wanted = sum(argument.is_computed for argument in extraction.arguments)
    if len(by_base) < wanted:
        return
    for guess in product(*list(by_base.values())[:wanted]):
        computed = iter(guess)
        yield tuple(next(computed) if a.is_computed else a.value for a in extraction.arguments)


def _viewed(info: TensorInfo) -> list[TensorInfo]:
    """A tensor, the one that it is a view of, and so on."""
    found = [info]
    while (producer := found[-1].producer) is not None and producer.is_free and producer.inputs:
        found.append(producer.inputs[0])
    return found


def _runs_chain(function: Callable[..., Any], arguments: Sequence[Any], chain: Chain) -> bool:
    """Whether a function runs all of a chain's operators, on the same shapes and dtypes, and no product."""

    def tally(calls: Sequence[OperatorCall]) -> Counter[tuple[str, ...]]:
        return Counter(call.signature for call in calls)

    recorder = CallRecorder(None, Pricer(None))
    try:
        tensors = sample_arguments(arguments)
        with torch.no_grad(), recorder.observing():
            function(*tensors)
    except Exception:
        return False
    ran = list(recorder.calls.values())
    return tally(_own_calls(chain)) <= tally(ran) and not any(call.cost and call.cost.macs for call in ran)


def _resized(arguments: Sequence[Any]) -> Iterator[list[Any]]:
    """The arguments with one size changed wherever it appears, for each size. Weights' sizes come last."""
    infos = [value for value in arguments if isinstance(value, TensorInfo)]
    sizes = dict.fromkeys(size for info in infos for size in info.shape if size > 1)
    for old in sorted(sizes, key=lambda size: any(info.weight and size in info.shape for info in infos)):
        new = 2 * old if old < 8 else old // 4 * 2  # Even, for code that splits a size in halves.
        yield [_with_size(value, old, new) for value in arguments]


def _with_size(value: Any, old: int, new: int) -> Any:
    if isinstance(value, TensorInfo):
        return with_layout(value, _with_size(value.shape, old, new), torch.contiguous_format)
    if isinstance(value, tuple):
        return tuple(_with_size(item, old, new) for item in value)
    return new if type(value) is int and value == old else value
