"""Stacks of LSTM and GRU layers."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from torch.fx import Node

from opcost.backends.cpu import products
from opcost.graph.kinds.record import (
    JobCall,
    Kind,
    Packing,
    operand,
)
from opcost.graph.nodes import arguments_of, result_index, spec_of
from opcost.graph.regions import Region
from opcost.lowering.recurrent import RECURRENT


def _gates(given: dict[str, Any]) -> int:
    return products.LSTM_GATES if len(given["state"]) == 2 else products.GRU_GATES


def _matrices(given: dict[str, Any]) -> list[Node]:
    """Return the weights without the biases: the input's and the state's, for each layer and direction."""
    return [weight for weight in given["weights"] if len(spec_of(weight).shape) == 2]


def _packings(region: Region, frozen: Collection[Node]) -> list[Packing]:
    given = arguments_of(region.nodes[0])
    matrices = _matrices(given)
    if len(set(matrices)) < len(matrices) or not all(weight in frozen for weight in matrices):
        return []
    parts = [1, _gates(given)] * (len(matrices) // 2)
    return [Packing(w, products.pack_recurrent_weight, (n,)) for w, n in zip(matrices, parts, strict=True)]


def _recurrence(region: Region) -> list[JobCall]:
    given = arguments_of(region.nodes[0])
    x, state, weights = given["input"], given["state"], given["weights"]
    directions = 2 if given["bidirectional"] else 1
    sizes: Any = *spec_of(x).shape, spec_of(state[0]).shape[2], given["layers"], directions
    wanted = tuple(at in map(result_index, region.outputs) for at in range(1 + len(state)))
    inputs = operand(x), tuple(map(operand, state)), tuple(map(operand, weights))
    arguments = products.RecurrentShape(_gates(given), *sizes), *inputs, bool(region.packed), wanted
    operands = [x, *state, *(region.packed.get(weight, weight) for weight in weights), *region.outputs]
    return [JobCall(products.recurrent_job, arguments, operands)]


RECURRENCE = Kind(_recurrence, noun="a recurrent layer", operators=(RECURRENT,), packings=_packings)
