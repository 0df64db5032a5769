"""Cost rules for fused recurrent layers. Each has the MACs of the products that torch runs when unfused."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from opcost.costs import Cost
from opcost.counting.registry import formula
from opcost.counting.rules.activations import SIGMOID, SIGMOID_GRADIENT, TANH, TANH_GRADIENT
from opcost.counting.rules.common import count_given, first_tensor, needing_gradient, with_bytes, work
from opcost.lowering.recurrent import RECURRENT
from opcost.runtime.tensors import size

RELU, TANH_RNN, LSTM, GRU = range(4)  # cuDNN's numbers for the kinds of cell.
GATES = {RELU: 1, TANH_RNN: 1, LSTM: 4, GRU: 3}

# The cost for each hidden unit and step, after the products: adding the two sets of gates, then the cell.
CELL = {
    RELU: work(2),
    TANH_RNN: work(1) + TANH,
    LSTM: work(4 + 4) + SIGMOID * 3 + TANH * 2,  # c = f * c + i * g; h = o * tanh(c)
    GRU: work(4 + 3) + SIGMOID * 2 + TANH,  # n = tanh(a + r * b); h = n + z * (h - n)
}
_CELL_GRADIENT = {
    RELU: work(2),
    TANH_RNN: work(1) + TANH_GRADIENT,
    LSTM: work(8) + SIGMOID_GRADIENT * 3 + TANH_GRADIENT * 2,
    GRU: work(8) + SIGMOID_GRADIENT * 2 + TANH_GRADIENT,
}

_FORWARD = (
    "for each token, layer and direction: one MAC for each weight, an addition for each bias, and the gates"
)
_BACKWARD = (
    "the forward MACs once for the weights' gradients and once for those of the input and the state, "
    "as far as they are needed; and the gates' gradients"
)


def _tokens(x: Tensor) -> int:
    """Count the tokens of a padded or packed input, whose last axis holds the features."""
    return math.prod(x.shape[:-1])


def _layer(tokens: int, mode: int, weights: Sequence[Tensor]) -> Cost:
    """Return the cost of one direction of a layer. ``weights`` are input, hidden, biases and projection."""
    matrices, biases = (sum(size(w) for w in weights if w.dim() == dims) for dims in (2, 1))
    return (Cost(macs=matrices, ops=biases) + CELL[mode] * (weights[0].size(0) // GATES[mode])) * tokens


def _layer_gradient(
    tokens: int,
    batch: int,
    mode: int,
    weights: Sequence[Tensor],
    needs_input_grad: Sequence[bool],
    to_input: bool,
    to_state: bool,
) -> Cost:
    """Return the backward cost of one direction of one layer.

    ``needs_input_grad`` has a flag for each weight. ``to_input`` and ``to_state`` say whether the layer's
    input and initial state need gradients.
    """
    # The first step passes a gradient to the initial state only if that wants one.
    uses = [tokens if to_input else 0, tokens if to_state else tokens - batch]
    uses += [tokens] * (len(weights) - 2)
    cost = _CELL_GRADIENT[mode] * (tokens * weights[0].size(0) // GATES[mode])
    for weight, needed, used in zip(weights, needs_input_grad, uses, strict=True):
        if weight.dim() == 2:
            cost += Cost(macs=size(weight) * (tokens * needed + used))
        else:
            cost += work(size(weight) * (tokens - 1) * needed)
    return cost


@formula("mkldnn_rnn_layer", _FORWARD)
def mkldnn_layer(x: Tensor, *args: Any, mode: int, has_biases: bool, out: Sequence[Tensor]) -> Cost:
    weights = args[: 4 if has_biases else 2]
    return with_bytes(_layer(_tokens(x), mode, weights), reads=[x, weights, args[4:6]], writes=out[:3])


@formula("mkldnn_rnn_layer_backward", _BACKWARD, by_shape=False)
def mkldnn_layer_backward(x: Tensor, *args: Any, mode: int, has_biases: bool, out: Sequence[Tensor]) -> Cost:
    weights, state = args[: 4 if has_biases else 2], args[4]
    to_input, to_state, *needs_input_grad = needing_gradient([x, state, *weights])
    cost = _layer_gradient(_tokens(x), state.size(-2), mode, weights, needs_input_grad, to_input, to_state)
    return with_bytes(cost, reads=[x, weights, args[4:12]], writes=out)


def _by_layer(values: Sequence[Any], stride: int) -> list[Sequence[Any]]:
    """Split a flat list of weights into groups of ``stride``, one for each layer and direction."""
    return [values[start : start + stride] for start in range(0, len(values), stride)]


@formula("_cudnn_rnn miopen_rnn", _FORWARD)
def library_rnn(
    x: Tensor,
    weights: Sequence[Tensor],
    stride: int,
    *,
    hx: Any,
    cx: Tensor | None,
    mode: int,
    out: Sequence[Tensor],
) -> Cost:
    cost = Cost.total(_layer(_tokens(x), mode, layer) for layer in _by_layer(weights, stride))
    return with_bytes(cost, reads=[x, weights, hx, cx], writes=out[:3])


@formula(RECURRENT, _FORWARD)
def whole_stack(x: Tensor, state: Any, weights: Sequence[Tensor], *, out: Sequence[Tensor]) -> Cost:
    stride, mode = len(weights) // state[0].size(0), LSTM if len(state) == 2 else GRU
    return library_rnn(x, weights, stride, hx=state, cx=None, mode=mode, out=out)


@formula("_lstm_mps", _FORWARD)
def mps_lstm(
    x: Tensor, state: Any, weights: Sequence[Tensor], has_biases: bool, *, out: Sequence[Tensor]
) -> Cost:
    return library_rnn(x, weights, 4 if has_biases else 2, hx=state, cx=None, mode=LSTM, out=out)


@formula("_cudnn_rnn_backward miopen_rnn_backward", _BACKWARD, by_shape=False)
def library_rnn_backward(
    x: Tensor,
    weights: Sequence[Tensor],
    stride: int,
    *,
    hx: Tensor,
    output: Tensor,
    grad_output: Tensor | None,
    mode: int,
    bidirectional: bool,
    output_mask: Sequence[bool],
    out: Sequence[Tensor],
) -> Cost:
    to_input, to_state, to_cell, to_weights = output_mask
    needs_input_grad = _by_layer([to_weights and need for need in needing_gradient(weights)], stride)
    directions = 1 + bidirectional
    cost = work()
    for index, layer in enumerate(_by_layer(weights, stride)):
        below = needs_input_grad[: index - index % directions]
        passes_down = to_input or bool(below and (to_state or to_cell or any(map(any, below))))
        if passes_down or to_state or to_cell or any(needs_input_grad[index]):
            cost += _layer_gradient(
                _tokens(x), hx.size(-2), mode, layer, needs_input_grad[index], passes_down, to_state
            )
    return with_bytes(cost, reads=[x, weights, hx, output, grad_output], writes=out)


@formula("lstm_mps_backward", _BACKWARD, by_shape=False)
def mps_lstm_backward(*, arguments: dict[str, Any], out: Sequence[Tensor]) -> Cost:
    x, state, weights = arguments["input"], arguments["hx"], arguments["params"]
    return library_rnn_backward(
        x,
        weights,
        4 if arguments["has_biases"] else 2,
        hx=state[0],
        output=arguments["layersOutputs"],
        grad_output=arguments["grad_y"],
        mode=LSTM,
        bidirectional=arguments["bidirectional"],
        output_mask=[*needing_gradient([x, *state]), True],
        out=out,
    )


def _cell(name: str, gradient_name: str, mode: int) -> None:
    """Register the forward and backward operators of a fused cell, whose inputs are the gates' products."""

    @formula(name, "for each hidden unit: its gates, and an addition for each bias")
    def _(*, input_bias: Tensor | None, hidden_bias: Tensor | None, out: Sequence[Tensor]) -> Cost:
        each = CELL[mode] + work(GATES[mode] * count_given(input_bias, hidden_bias))
        return each * size(first_tensor(out))

    @formula(gradient_name, "for each hidden unit: its gates' gradients, and the sums for the biases")
    def _(*, has_bias: bool, out: Sequence[Tensor]) -> Cost:
        gates = size(first_tensor(out))
        return _CELL_GRADIENT[mode] * (gates // GATES[mode]) + work(2 * gates * has_bias)


_cell("_thnn_fused_lstm_cell", "_thnn_fused_lstm_cell_backward_impl", LSTM)
_cell("_thnn_fused_gru_cell", "_thnn_fused_gru_cell_backward", GRU)
