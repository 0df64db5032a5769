"""The values that we assume for meta tensors when a model reads them, each with a note for the report."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Set
from functools import partial

import torch
from torch import Tensor

from opcost.counting.lazy_values import CPU
from opcost.torch_private.dispatch import Args, Kwargs, Schema

ORDINARY_INPUTS = (
    "Meta inputs have no values, so they are taken as ordinary tokens in order, with no padding."
)
BALANCED_ROUTING = (
    "Meta tensors have no scores to route by, so tokens are taken as spread evenly over the experts."
)
ARBITRARY_CHOICES = (
    "Meta tensors have no scores to choose by, so argmax and sampling give arbitrary indices, and generation "
    "runs to its length limit."
)
FINITE_VALUES = "Meta tensors have no values to test for infinity or NaN, so they are taken as finite."

# A function that makes the assumed values, and the note that tells the user of them.
Assumption = tuple[Callable[[], Tensor], str]

# The operators that pick elements by score, each with the position of the indices among its results.
CHOOSERS = {"aten.topk": 1, "aten.max": 1, "aten.argmax": 0, "aten.multinomial": 0}
# The operators whose result is true throughout if their operands are, and likewise false.
JOINERS = ("aten.all", "aten.any", "aten.mul", "aten.bitwise_and", "aten.bitwise_or")
_TRUE, _FALSE = partial(torch.tensor, True, device=CPU), partial(torch.tensor, False, device=CPU)
_TOKEN = 7  # This avoids the ids that vocabularies start with: padding, start, end and unknown.
_FILLS = {
    r".*padding_mask|.*token_type_ids": 0,  # torch's padding masks are true where they hide.
    r"(.*attention_)?mask|labels": 1,
    r"(.*input_)?ids|tokens|inputs?|idx|x": _TOKEN,
}


def for_input(name: str, tensor: Tensor) -> Assumption | None:
    """Assume values for token ids, positions or a padding mask, going by ``name``. Other inputs give None."""
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dim() not in (1, 2):
        return None
    if re.fullmatch(r".*position_ids|cache_position", name):
        return partial(torch.arange, tensor.size(-1), device=CPU), ORDINARY_INPUTS
    if tensor.dtype == torch.bool and not name.endswith(("attention_mask", "padding_mask")):
        return None  # Another boolean input may select elements, or mask every query-key pair.
    for pattern, value in _FILLS.items():
        if re.fullmatch(pattern, name):
            return partial(torch.full, (), value, device=CPU), ORDINARY_INPUTS
    return None


def for_choice(schema: Schema, args: Args, kwargs: Kwargs, indices: Tensor) -> Assumption | None:
    """Assume indices for top-k, argmax or sampling that cycle through all the candidates.

    The cycle starts in the middle, far from a vocabulary's special tokens.
    """
    scores = args[0]
    dim = schema.bind(args, kwargs).get("dim", -1)
    if not (scores.is_floating_point() and scores.dim() and dim in (-1, scores.dim() - 1)):
        return None
    note = BALANCED_ROUTING if schema.name == "aten.topk" else ARBITRARY_CHOICES
    return partial(_in_turn, tuple(indices.shape), scores.size(-1)), note


def for_finite_test(name: str, args: Args) -> Assumption | None:
    """Assume the result of a test for infinity or NaN. Other operators give None.

    torch runs ``isfinite(x)`` as ``(x == x) * (abs(x) != inf)``.
    """
    if name in ("aten.isinf", "aten.isnan"):
        return _FALSE, FINITE_VALUES
    if name == "aten.eq" and args[0] is args[1]:
        return _TRUE, FINITE_VALUES
    if name == "aten.ne" and isinstance(args[1], float) and args[1] == math.inf:
        return _TRUE, FINITE_VALUES
    return None


def for_joined_tests(makers: Set[object]) -> Assumption | None:
    """Pass an assumed test's result through one of `JOINERS` uncomputed, so that any size can be tested.

    ``makers`` are the functions that make the values of the operator's arguments.
    """
    for maker in (_TRUE, _FALSE):
        if makers == {maker}:
            return maker, FINITE_VALUES
    return None


def _in_turn(shape: tuple[int, ...], candidates: int) -> Tensor:
    return ((torch.arange(math.prod(shape), device=CPU) + candidates // 2) % candidates).view(shape)
