"""The operator `opcost::recurrent`, which stands for a whole `nn.LSTM` or `nn.GRU` in a graph.

torch's own operators unroll their steps when they are traced, which would fix the sequence's length.
"""

from __future__ import annotations

import torch
from torch import Tensor

RECURRENT = "opcost.recurrent"


def _recurrent(
    input: Tensor, state: list[Tensor], weights: list[Tensor], layers: int, bidirectional: bool
) -> list[Tensor]:
    """Return the output and the final state. An LSTM has two tensors of state, and time comes first."""
    has_biases = any(weight.dim() == 1 for weight in weights)
    options = has_biases, layers, 0.0, False, bidirectional, False  # No dropout, and not batch first.
    if len(state) == 2:
        return [result.contiguous() for result in torch.lstm(input, state, weights, *options)]
    return [result.contiguous() for result in torch.gru(input, state[0], weights, *options)]


def _results(
    input: Tensor, state: list[Tensor], weights: list[Tensor], layers: int, bidirectional: bool
) -> list[Tensor]:
    directions = 2 if bidirectional else 1
    output = input.new_empty((*input.shape[:2], state[0].shape[2] * directions))
    return [output, *(input.new_empty(part.shape) for part in state)]


_library = torch.library.Library("opcost", "FRAGMENT")
_library.define(
    "recurrent(Tensor input, Tensor[] state, Tensor[] weights, int layers, bool bidirectional) -> Tensor[]"
)
_library.impl("recurrent", _recurrent, "CPU")
torch.library.register_fake("opcost::recurrent", _results, lib=_library)
