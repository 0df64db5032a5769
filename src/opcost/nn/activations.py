"""Activation modules. Under TorchScript, which can't compile our kernels, each runs torch's function."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.jit import is_scripting  # type: ignore[attr-defined]
from torch.nn import functional as F

from opcost import functional


class Sigmoid(nn.Sigmoid):
    """A `torch.nn.Sigmoid` that runs `opcost.functional.sigmoid`."""

    def forward(self, input: Tensor) -> Tensor:
        return torch.sigmoid(input) if is_scripting() else functional.sigmoid(input)


class Tanh(nn.Tanh):
    """A `torch.nn.Tanh` that runs `opcost.functional.tanh`."""

    def forward(self, input: Tensor) -> Tensor:
        return torch.tanh(input) if is_scripting() else functional.tanh(input)


class LogSigmoid(nn.LogSigmoid):
    """A `torch.nn.LogSigmoid` that runs `opcost.functional.logsigmoid`."""

    def forward(self, input: Tensor) -> Tensor:
        return F.logsigmoid(input) if is_scripting() else functional.logsigmoid(input)


class SiLU(nn.SiLU):
    """A `torch.nn.SiLU` that runs `opcost.functional.silu`."""

    def forward(self, input: Tensor) -> Tensor:
        return F.silu(input, self.inplace) if is_scripting() else functional.silu(input, self.inplace)


class Mish(nn.Mish):
    """A `torch.nn.Mish` that runs `opcost.functional.mish`."""

    def forward(self, input: Tensor) -> Tensor:
        return F.mish(input, self.inplace) if is_scripting() else functional.mish(input, self.inplace)


class GELU(nn.GELU):
    """A `torch.nn.GELU` that runs `opcost.functional.gelu`."""

    def forward(self, input: Tensor) -> Tensor:
        if is_scripting():
            return F.gelu(input, approximate=self.approximate)
        return functional.gelu(input, self.approximate)


class Softplus(nn.Softplus):
    """A `torch.nn.Softplus` that runs `opcost.functional.softplus`."""

    def forward(self, input: Tensor) -> Tensor:
        if is_scripting():
            return F.softplus(input, self.beta, self.threshold)
        return functional.softplus(input, self.beta, self.threshold)


class Softmax(nn.Softmax):
    """A `torch.nn.Softmax` that runs `opcost.functional.softmax`."""

    def forward(self, input: Tensor) -> Tensor:
        return F.softmax(input, self.dim) if is_scripting() else functional.softmax(input, self.dim)


class LogSoftmax(nn.LogSoftmax):
    """A `torch.nn.LogSoftmax` that runs `opcost.functional.log_softmax`."""

    def forward(self, input: Tensor) -> Tensor:
        return F.log_softmax(input, self.dim) if is_scripting() else functional.log_softmax(input, self.dim)


class Swish(nn.Module):
    """A module that computes `input * sigmoid(beta * input)`, with one learnable `beta`.

    Args:
        beta: The parameter's initial value.
        device: The parameter's device.
        dtype: The parameter's dtype.
    """

    def __init__(
        self, beta: float = 1.0, device: torch.device | str | None = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.beta = nn.Parameter(torch.tensor(float(beta), device=device, dtype=dtype))
        """The learnable scalar."""

    def forward(self, input: Tensor) -> Tensor:
        if is_scripting():
            return input * torch.sigmoid(self.beta * input)
        return functional.swish(input, self.beta)
