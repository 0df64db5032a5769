"""Loss functions."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn import functional as F

from opcost.fusion.library import library_kernel
from opcost.lowering.rounding import is_autocast, rounding_once


def _definition(logits: Tensor, target: Tensor, weight: Tensor | None, *options: Any) -> Tensor:
    """Round the loss once, unless torch has a rule of its own for these dtypes: autocast's, or an error."""
    is_plain = not is_autocast(logits) and (weight is None or weight.dtype == logits.dtype)
    loss = rounding_once(F.cross_entropy) if is_plain else F.cross_entropy
    return loss(logits, target, weight, *options)


_cross_entropy = library_kernel("cross_entropy", _definition)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Return the cross-entropy loss, `-log(softmax(input))[target]`.

    Only the logits and two numbers for each row are saved for the backward pass.

    Args:
        input: The logits, of shape `(classes,)` or `(batch, classes, ...)`.
        target: Class indices, or class probabilities of the logits' shape.
        weight: An optional weight for each class.
        size_average: torch's deprecated way to set `reduction`.
        ignore_index: A target that adds nothing to the loss or to the gradient.
        reduce: torch's deprecated way to set `reduction`.
        reduction: `"mean"` or `"sum"` for one number, or `"none"` for a loss for each target.
        label_smoothing: The share of each target's probability that is spread evenly over all classes.
    """
    return _cross_entropy(
        (input, target, weight), (size_average, ignore_index, reduce, reduction, label_smoothing)
    )
