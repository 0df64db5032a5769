"""What Dynamo traces in place of the `forward` of torch's recurrent layers, which it can't capture."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

RECURRENT_FORWARDS = (nn.LSTM.forward, nn.GRU.forward, nn.RNN.forward)
_HELPERS = (
    *("check_forward_args", "check_hidden_size", "check_input", "permute_hidden", "_update_flat_weights"),
    *("get_expected_cell_size", "get_expected_hidden_size"),
)
"""The methods that those call, and that `recurrent_forward` does without."""


def recurrent_forward(self: Any, input: Any, hx: Any = None) -> Any:
    """Run an LSTM or a GRU as `opcost::recurrent`. Any call that it doesn't take runs between graphs."""
    if not (_suits_layer(self) and isinstance(input, Tensor) and input.dim() in (2, 3)):
        torch._dynamo.graph_break()
    is_batched, is_lstm = input.dim() == 3, self.mode == "LSTM"
    x = input
    if not is_batched:
        x = input.unsqueeze(1)
    elif self.batch_first:
        x = input.transpose(0, 1)
    state_count = 2 if is_lstm else 1
    shape = (self.num_layers * (2 if self.bidirectional else 1), x.shape[1], self.hidden_size)
    if hx is None:
        state = [torch.zeros(shape[2], dtype=x.dtype, device=x.device).expand(shape)] * state_count
    else:
        parts = hx if is_lstm else [hx]
        state = [part if is_batched else part.unsqueeze(1) for part in parts]
    weights = [getattr(self, name) for name in self._flat_weights_names]
    fits = x.shape[0] > 0 and x.shape[2] == self.input_size and len(state) == state_count
    if not (fits and all(part.shape == shape for part in state) and _suits_tensors([x, *state, *weights])):
        torch._dynamo.graph_break()
    output, *final = torch.ops.opcost.recurrent.default(
        x, state, weights, self.num_layers, self.bidirectional
    )
    if not is_batched:
        output, final = output.squeeze(1), [part.squeeze(1) for part in final]
    elif self.batch_first:
        output = output.transpose(0, 1)
    return output, tuple(final) if is_lstm else final[0]


def _suits_layer(layer: Any) -> bool:
    if layer.mode not in ("LSTM", "GRU") or layer.proj_size:
        return False
    if (layer.training and layer.dropout > 0) or torch.is_autocast_enabled("cpu"):
        return False
    if hasattr(layer, "parametrizations"):  # Eager code keeps the weights that these compute.
        return False
    base = nn.LSTM if layer.mode == "LSTM" else nn.GRU
    return all(getattr(type(layer), name, None) is getattr(base, name, None) for name in _HELPERS)


def _suits_tensors(tensors: list[Tensor]) -> bool:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return False
    return all(tensor.device.type == "cpu" and tensor.dtype == torch.float32 for tensor in tensors)
