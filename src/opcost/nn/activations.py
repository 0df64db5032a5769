"""Activation modules."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from opcost import functional


class Sigmoid(nn.Sigmoid):
    def forward(self, input: Tensor) -> Tensor:
        return functional.sigmoid(input)


class Tanh(nn.Tanh):
    def forward(self, input: Tensor) -> Tensor:
        return functional.tanh(input)


class LogSigmoid(nn.LogSigmoid):
    def forward(self, input: Tensor) -> Tensor:
        return functional.logsigmoid(input)


class SiLU(nn.SiLU):
    def forward(self, input: Tensor) -> Tensor:
        return functional.silu(input, self.inplace)


class Mish(nn.Mish):
    def forward(self, input: Tensor) -> Tensor:
        return functional.mish(input, self.inplace)


class GELU(nn.GELU):
    def forward(self, input: Tensor) -> Tensor:
        return functional.gelu(input, self.approximate)


class Softplus(nn.Softplus):
    def forward(self, input: Tensor) -> Tensor:
        return functional.softplus(input, self.beta, self.threshold)


class Softmax(nn.Softmax):
    def forward(self, input: Tensor) -> Tensor:
        return functional.softmax(input, self.dim)


class LogSoftmax(nn.LogSoftmax):
    def forward(self, input: Tensor) -> Tensor:
        return functional.log_softmax(input, self.dim)


class Swish(nn.Module):
    """x sigmoid(beta x), with one learnable beta."""

    def __init__(
        self, beta: float = 1.0, device: torch.device | str | None = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.beta = nn.Parameter(torch.tensor(float(beta), device=device, dtype=dtype))

    def forward(self, input: Tensor) -> Tensor:
        return functional.swish(input, self.beta)
