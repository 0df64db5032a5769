"""Cost rules for random numbers and dropout. Any draw is one call of the special function "random"."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from opcost.costs import Cost
from opcost.counting.registry import formula
from opcost.counting.rules.common import per_element, with_bytes, work
from opcost.runtime.tensors import size

DROPOUT = work(2, random=1)
DROPOUT_GRADIENT = work(2)

per_element(
    "_standard_gamma_grad _dirichlet_grad", "one derivative of an incomplete gamma function", work(igamma=1)
)
per_element("native_dropout_backward _masked_scale", "g * mask * scale", DROPOUT_GRADIENT)
per_element(
    "bernoulli normal poisson binomial _standard_gamma _sample_dirichlet _philox_key_split "
    "_philox_key_fold_in",
    "one random draw",
    work(random=1),
)


@formula(
    "rand randn randint randperm rand_like randn_like randint_like random uniform normal_ "
    "normal_functional bernoulli_ exponential cauchy geometric log_normal _philox_normal _philox_uniform "
    "_fill_mem_eff_dropout_mask",
    "one random draw, for each element",
)
def fill_at_random(*args: Any, out: Tensor) -> Cost:
    return with_bytes(work(random=size(out)), reads=args[1:], writes=out)


@formula(
    "native_dropout _fused_dropout", "a random draw and x * mask * scale, for each element; free in eval"
)
def dropout(x: Tensor, *, train: bool | None = True) -> Cost:
    return DROPOUT * (0 if train is False else size(x))


@formula("multinomial", "a running sum of the weights, and one random draw for each sample")
def multinomial(weights: Tensor, *, out: Tensor) -> Cost:
    return work(size(weights), random=size(out))
