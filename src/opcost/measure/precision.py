"""The arithmetic that torch's settings allow in matrix products and in convolutions.

The two have separate settings. By default on CUDA, float32 convolutions run as TF32 on the tensor cores and
float32 products don't, so their best rates differ several times over.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

FULL = "ieee"


class MatrixPrecision(NamedTuple):
    """Each field is `FULL`, or the narrower format that torch may compute in, such as "tf32"."""

    products: str = FULL
    convolutions: str = FULL


def matrix_precision(device: torch.device, dtype: torch.dtype) -> MatrixPrecision:
    """The precision that the present settings give to operands of this dtype on this device."""
    backends: Any = torch.backends
    if device.type == "cuda" and dtype == torch.float16 and backends.cuda.matmul.allow_fp16_accumulation:
        return MatrixPrecision(products="fp16")
    if dtype != torch.float32 or device.type not in ("cpu", "cuda"):
        return MatrixPrecision()
    if device.type == "cuda":  # Without cuDNN, torch runs a convolution as a product.
        convolutions = backends.cudnn.conv if backends.cudnn.enabled else backends.cuda.matmul
        settings = backends.cuda.matmul, convolutions
    elif backends.mkldnn.enabled:
        settings = backends.mkldnn.matmul, backends.mkldnn.conv
    else:
        return MatrixPrecision()
    return MatrixPrecision(*(FULL if s.fp32_precision == "none" else s.fp32_precision for s in settings))


def has_convolution_precision(op: str) -> bool:
    """Whether an operator's MACs run as a convolution's do. cuDNN's recurrent layers share their default."""
    return "conv" in op or "cudnn_rnn" in op
