"""Give a function proxies in place of its tensor arguments, and new lists in place of its lists of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from operator import is_
from sys import getrefcount
from typing import NamedTuple

from torch import Tensor

from opcost.errors import FuseError
from opcost.fusion.identity import has_another_name
from opcost.fusion.kept import real_of
from opcost.fusion.proxy import Proxy
from opcost.fusion.tracer import Tracer
from opcost.torch_private.dispatch import Args, Kwargs

_CHANGED_ELSEWHERE = (
    "can't fuse a function whose list argument changes, and is in its reach under another name (use one name)"
)
_LIST_KEPT = "can't fuse a function that stores its list argument (store a copy, or do that before the call)"


class ListArgument(NamedTuple):
    """A caller's list of tensors, and the list that the function is given in its place."""

    original: list[object]
    given: list[object]
    proxies: tuple[Proxy, ...]
    """What `given` held at first."""
    tensors: tuple[Tensor, ...]
    """What `original` held at first."""


# The reference count of a `given` list that only its record holds.
_UNSHARED = next(getrefcount(each.given) for each in [ListArgument([], [], (), ())])


def bind_to_proxies(
    tracer: Tracer, function: Callable[..., object], args: Args, kwargs: Kwargs, lists: list[ListArgument]
) -> Callable[[], object]:
    """Bind the function to a proxy for each tensor argument, and for each in a list or a tuple of tensors.

    A tensor that is nested deeper is found when the function uses it, as a captured one is. The lists that
    were replaced are added to `lists`.
    """
    values = [*args, *kwargs.values()]
    single, several, tensors = [], [], []
    for at, value in enumerate(values):
        if isinstance(value, Tensor):
            single.append(at)
            tensors.append(value)
        elif type(value) in (tuple, list) and value and all(isinstance(item, Tensor) for item in value):
            several.append(at)
    for at in several:
        tensors += values[at]
    proxies = iter(tracer.begin(list(map(real_of, tensors))))
    for at in single:
        values[at] = next(proxies)
    for at in several:
        original = values[at]
        items = tuple(islice(proxies, len(original)))
        if type(original) is tuple:
            values[at] = items
        elif earlier := next((each for each in lists if each.original is original), None):
            values[at] = earlier.given
        else:
            values[at] = list(items)
            lists.append(ListArgument(original, values[at], items, tuple(original)))
    if not kwargs:
        return partial(function, *values)
    keywords = dict(zip(kwargs, values[len(args) :], strict=True))
    return partial(function, *values[: len(args)], **keywords)


def write_back(
    tracer: Tracer, lists: list[ListArgument], function: Callable[..., object], args: Args
) -> None:
    """Make in the caller's lists the changes that the function made in its own."""
    for original, given, proxies, tensors in lists:
        is_changed = not _has_same_items(given, proxies)
        missed_a_change = is_changed and has_another_name(original, function, args)
        if missed_a_change or not _has_same_items(original, tensors):
            tracer.refusal = tracer.refusal or FuseError(_CHANGED_ELSEWHERE)
        elif is_changed and not tracer.refusal:
            real = dict(zip(map(id, proxies), tensors, strict=True))
            original[:] = [real.get(id(item), item) for item in given]


def check_not_stored(lists: list[ListArgument]) -> None:
    """Raise if the function has stored a list that it was given, which isn't the caller's."""
    if any(getrefcount(each.given) > _UNSHARED for each in lists):
        raise FuseError(_LIST_KEPT)


def _has_same_items(now: Sequence[object], before: Sequence[object]) -> bool:
    return len(now) == len(before) and all(map(is_, now, before))
