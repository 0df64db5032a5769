"""Helpers for writing cost rules."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from opcost.compiler import work as kernels
from opcost.costs import Cost
from opcost.counting.registry import formula
from opcost.runtime.tensors import distinct_bytes, size, tensors_in
from opcost.torch_private import autograd_graph as graph

Factor = Tensor | complex  # A number of any kind, or a tensor in its place.
Results = Tensor | Sequence[Tensor | None]


def work(ops: int = 0, **special: int) -> Cost:
    """Return a cost of ``ops`` plain operations and these calls of special functions."""
    return Cost(ops=ops, special=special)


def textbook(name: str) -> Cost:
    """Return the cost of one element of a function that we have a kernel for, by its textbook formula."""
    return work(**kernels.textbook(name))


def first_tensor(out: Results) -> Tensor:
    """Return the first tensor of an operator's result."""
    return tensors_in(out)[0]


def per_element(names: str, words: str, cost: Cost) -> None:
    """Register operators that do ``cost`` for each element of their result."""
    formula(names, f"{words}, for each element")(lambda *, out: cost * size(first_tensor(out)))


def per_input(names: str, words: str, cost: Cost) -> None:
    """Register operators that do ``cost`` for each element of their first argument."""
    formula(names, f"{words}, for each element of the input")(lambda x: cost * size(x))


def with_bytes(cost: Cost, *, reads: object = (), writes: object = (), extra: int = 0) -> Cost:
    """Return ``cost`` with its bytes set, for an operator that doesn't touch all of its tensors."""
    return replace(cost, bytes=distinct_bytes(reads) + distinct_bytes(writes) + extra)


def reduction_steps(values: int, results: int) -> int:
    """Return the binary operations that reduce ``values`` to ``results``. A sum of n takes n - 1."""
    return max(values - results, 0)


def count_given(*values: object) -> int:
    """Count the optional arguments that aren't None."""
    return sum(value is not None for value in values)


def differs(value: Factor, *plain: float) -> bool:
    """Return whether a factor is a tensor or differs from all the ``plain`` constants, which take no work."""
    return isinstance(value, Tensor) or value not in plain


def power(exponent: Factor) -> Cost:
    """Return the cost of raising one value to a power. Small whole powers count as products."""
    if isinstance(exponent, int | float):
        if exponent in (0.5, -0.5):
            return work(sqrt=1) if exponent > 0 else work(rsqrt=1)
        if exponent in (-2, -1, 0, 1, 2, 3, 4):
            return work({-2: 2, -1: 1, 2: 1, 3: 2, 4: 2}.get(int(exponent), 0))
    return work(pow=1)


def log2_ceiling(n: int) -> int:
    return max(n - 1, 0).bit_length()


def needing_gradient(tensors: Sequence[Tensor | None]) -> list[bool]:
    """Return which of a backward operator's saved inputs the running backward pass needs a gradient for.

    Fused kernels compute every gradient, but only the needed ones count. Outside a backward pass, all are
    needed.
    """
    node = graph.running_node()
    if node is None:
        return [tensor is not None for tensor in tensors]
    edges = [edge for edge, _ in node.next_functions if edge is not None]

    def is_wanted(tensor: Tensor) -> bool:
        own = [edge for edge in edges if edge is tensor.grad_fn or graph.leaf_of(edge) is tensor]
        return graph.will_run(own[0]) if own else True

    return [tensor is not None and tensor.requires_grad and is_wanted(tensor) for tensor in tensors]
