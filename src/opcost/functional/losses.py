"""Loss functions."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional as F

from opcost.fusion.library import library_kernel

_cross_entropy = library_kernel("cross_entropy", lambda *arguments: F.cross_entropy(*arguments))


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
