"""Cost rules for fused optimizer steps and gradient scaling."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from opcost.costs import Cost
from opcost.counting.registry import formula
from opcost.counting.rules.common import count_given, differs, with_bytes, work
from opcost.runtime.tensors import size

TensorList = Sequence[Tensor]


def _step(
    each: Cost,
    parameters: TensorList,
    grads: TensorList,
    state: Sequence[TensorList],
    grad_scale: Tensor | None,
) -> Cost:
    """Return the cost of a step that does ``each`` for each parameter. Only unscaling writes gradients."""
    cost = (each + work(count_given(grad_scale))) * sum(map(size, parameters))
    return with_bytes(
        cost,
        reads=[parameters, grads, state],
        writes=[parameters, state, grads if count_given(grad_scale) else None],
    )


def _adam(name: str, decay: int) -> None:
    """Register a fused Adam operator whose weight decay takes ``decay`` operations."""

    @formula(
        name,
        "for each parameter: 3 for the mean, 4 for the mean square, a sqrt, 2 for the denominator and 3 "
        f"for the update; {decay} more with weight decay and 1 with amsgrad",
    )
    def _(
        parameters: TensorList,
        grads: TensorList,
        means: TensorList,
        squares: TensorList,
        maxima: TensorList,
        *,
        weight_decay: float,
        amsgrad: bool,
        grad_scale: Tensor | None,
    ) -> Cost:
        each = work(12 + decay * bool(weight_decay) + amsgrad, sqrt=1)
        return _step(each, parameters, grads, [means, squares, maxima], grad_scale)


_adam("_fused_adam", decay=2)
_adam("_fused_adamw", decay=1)


@formula(
    "opcost.adamw_8bit", "fused AdamW with weight decay, and 4 for each of two moments to unpack and pack it"
)
def adamw_8bit(weight: Tensor, gradient: Tensor, state: TensorList) -> Cost:
    return _step(work(13 + 2 * 4, sqrt=1), [weight], [gradient], [state], None)


@formula(
    "_fused_sgd",
    "for each parameter: 2 for the update, and 2 each for weight decay, momentum and Nesterov's step",
)
def sgd(
    parameters: TensorList,
    grads: TensorList,
    velocities: TensorList,
    *,
    weight_decay: float,
    dampening: float,
    nesterov: bool,
    is_first_step: bool,
    grad_scale: Tensor | None,
) -> Cost:
    has_momentum = bool(velocities) and not is_first_step
    momentum = 2 + differs(dampening, 0) if has_momentum else 0
    each = work(2 + 2 * bool(weight_decay) + momentum + 2 * nesterov)
    return _step(each, parameters, grads, [velocities], grad_scale)


@formula(
    "_fused_adagrad",
    "for each parameter: 2 for the sum of squares, a sqrt, eps added, 3 for the update; 2 for decay",
)
def adagrad(
    parameters: TensorList,
    grads: TensorList,
    sums: TensorList,
    *,
    weight_decay: float,
    grad_scale: Tensor | None,
) -> Cost:
    return _step(work(6 + 2 * bool(weight_decay), sqrt=1), parameters, grads, [sums], grad_scale)


@formula("_amp_foreach_non_finite_check_and_unscale", "a comparison and a multiplication for each element")
def unscale(grads: TensorList) -> Cost:
    return work(2 * sum(map(size, grads)))


@formula("_amp_update_scale", "a count, a comparison and a multiplication")
def update_scale() -> Cost:
    return work(3)
