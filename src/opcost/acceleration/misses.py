"""Counting the calls that ran on graphs, and saying of the others what differed and what to do."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from torch import Tensor, nn

from opcost.lowering.values import dtype_name
from opcost.torch_private.dispatch import Args, Kwargs
from opcost.torch_private.dynamo_guards import Miss, MissKind

OnMiss = Literal["warn", "capture", "raise"]
Form = dict[tuple[Any, ...], str]
"""What a call is like apart from its sizes and values: a description of each part, by the path to it."""

_MOST_REASONS, _MOST_DIFFERENCES = 32, 3
_MODEL = ("model",)
_ADD = "pass such a call to the result's `add`"
_LEARN = f'{_ADD}, or set on_miss="capture"'
_REMEDIES = {
    MissKind.GUARD: _LEARN,
    MissKind.REPLACED_CODE: _LEARN,
    MissKind.NO_GRAPH: _LEARN,
    MissKind.LAYOUT: f"call .contiguous() on it, or {_ADD}",
    MissKind.GRAD_MODE: "run inference under torch.no_grad(), and accelerate with backward=True to train",
    MissKind.NOT_CAPTURED: _ADD,
    MissKind.INTERCEPTED: "make the call without it",
    MissKind.COMPILER_OFF: "turn it back on",
}

log = logging.getLogger("opcost")


class Tally:
    """The numbers of calls that ran wholly on graphs, and of those that didn't, by reason."""

    def __init__(self) -> None:
        self.hits = 0
        self.misses: Counter[str] = Counter()

    def count_miss(self, reason: str, warns: bool) -> None:
        """Count a miss. With ``warns``, the first is logged."""
        if warns and not self.misses:
            log.warning("an accelerated call missed its graphs: %s. Later misses are in `misses`.", reason)
        has_room = reason in self.misses or len(self.misses) < _MOST_REASONS
        self.misses[reason if has_room else "other"] += 1


def reason_for(miss: Miss, ran_graphs: bool) -> str:
    """Say what differed, how much of the call ran the original, and what to do."""
    extent = "part of the call still ran on graphs" if ran_graphs else "none of the call ran on graphs"
    return f"{miss.text}; {extent}; {_REMEDIES[miss.kind]}"


def form_of(module: nn.Module, args: Args, kwargs: Kwargs) -> Form:
    """Describe a call of a module."""
    form: Form = {_MODEL: "in train mode" if module.training else "in eval mode"}
    for key, value in (*enumerate(args), *kwargs.items()):
        form.update(_described((None, key), value))
    return form


def _described(path: tuple[Any, ...], value: Any) -> Iterator[tuple[tuple[Any, ...], str]]:
    if isinstance(value, Tensor):
        dtype = dtype_name(value.dtype)
        article = "a" if value.is_nested or value.numel() else "an empty"
        yield (
            path,
            f"{article} {value.dim()}-d {dtype} tensor" + ("" if value.is_cpu else f" on {value.device}"),
        )
    elif value is None or isinstance(value, bool):
        yield path, str(value)
    elif isinstance(value, list | tuple):
        yield path, f"a {type(value).__name__} of {len(value)}"
    else:
        yield path, f"of type {type(value).__name__}"
        if isinstance(value, Mapping):
            for key, item in value.items():
                if not isinstance(item, Mapping) or len(path) < 4:  # A mapping may hold itself.
                    yield from _described((*path, key), item)


def in_terms_of_the_call(miss: Miss, form: Form, known: Sequence[Form]) -> Miss:
    """Blame a failed guard on how the call differs from the nearest captured one, if it does."""
    if miss.kind not in (MissKind.GUARD, MissKind.LAYOUT):
        return miss
    nearest = min((list(_differences(form, other)) for other in known), key=len, default=[])
    return Miss(MissKind.GUARD, ", and ".join(nearest[:_MOST_DIFFERENCES])) if nearest else miss


def _differences(form: Form, known: Form) -> Iterator[str]:
    for path in form | known:
        name, noun = _name_of(path)
        if path not in known:
            yield f"a new {noun}, {name}"
        elif path not in form:
            yield f"a missing {noun}, {name}"
        elif form[path] != known[path]:
            yield f"{name} is {form[path]}, not {known[path]}"


def _name_of(path: tuple[Any, ...]) -> tuple[str, str]:
    """Return how a user would name a part of a call, and what kind of part it is."""
    if path == _MODEL:
        return "the model", "model"
    _, first, *keys = path
    name = first if isinstance(first, str) else f"args[{first}]"
    name += "".join(f"[{key!r}]" for key in keys)
    if keys:
        return f"`{name}`", "key"
    return f"`{name}`", "keyword" if isinstance(first, str) else "argument"
