"""The cost rule for our own kernels, which count as the operators they replace, except for their bytes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from opcost.compiler.program import parse
from opcost.compiler.work import tally
from opcost.costs import Cost
from opcost.counting.pricing import price
from opcost.counting.registry import formula
from opcost.graph.observed import REGION_OPERATORS
from opcost.lowering.source_ops import parse_source_ops


@formula("opcost.require", "A check, which does no arithmetic.")
def _() -> Cost:
    return Cost()


@formula(
    " ".join(f"opcost.{name.partition('.')[0]}" for name in REGION_OPERATORS.values()),
    "Forward, the work of the operators that the kernel replaces. Backward, that of its gradient's graph.",
)
def _(inputs: object, sizes: Sequence[int], numbers: object, program: str, recipe: str) -> Cost | None:
    """Price a kernel from its source operators in `recipe`, or from its program if there are none."""
    if not recipe:
        work = tally(parse(program).results, lambda axes: math.prod(sizes[axis] for axis in axes))
        return Cost(ops=work.pop("ops", 0), special=work)
    parts = []
    for step in parse_source_ops(recipe, sizes):
        cost = price(step.op, step.args, step.kwargs, step.out)
        if cost is None:
            return None
        parts.append(cost * step.repeats)
    return replace(Cost.total(parts), bytes=None)
