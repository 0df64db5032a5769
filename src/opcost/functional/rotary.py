"""Rotary position embeddings."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opcost.fusion import is_tracing
from opcost.fusion.library import library_kernel
from opcost.lowering.rounding import rounding_once
from opcost.torch_private.kernels import intercepted, needs_torch_operators


@rounding_once
def _rotated_pair(a: Tensor, b: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return a * cos - b * sin, b * cos + a * sin


def _definition(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, backwards: bool) -> Tensor:
    """Rotate each pair of features, in plain torch code. `backwards` rotates by the opposite angle."""
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else x.chunk(2, -1)
    if backwards:
        sin = -sin
    parts = [part.to(x.dtype) for part in _rotated_pair(a, b, cos, sin)]
    return torch.stack(parts, -1).flatten(-2) if interleaved else torch.cat(parts, -1)


_rotate = library_kernel("rotary_embedding", _definition)


class _Rotation(torch.autograd.Function):
    """Rotates with a cheaper backward pass: the gradient is the opposite rotation, so `x` isn't saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, backwards: bool) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.options = interleaved, not backwards
        return _rotate((x, cos, sin), (interleaved, backwards))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Rotation.apply(gradient, *ctx.saved_tensors, *ctx.options), None, None, None, None


def _has_angles_for_pairs(input: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """Return whether the input's features make pairs, and the cosines and sines broadcast to those."""
    if not input.dim() or input.shape[-1] % 2 or cos.shape != sin.shape or cos.dim() > input.dim():
        return False
    pairs = (*input.shape[:-1], input.shape[-1] // 2)
    sizes = zip(reversed(cos.shape), reversed(pairs), strict=False)
    return all(size in (1, wanted) for size, wanted in sizes)


def rotary_embedding(input: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Return `input` with each pair of features `(a, b)` rotated to `(a cos - b sin, b cos + a sin)`.

    Args:
        input: A tensor whose last dimension has an even size, `2 * n`.
        cos: The angles' cosines. The last dimension has size `n`, and the others broadcast to the input's.
        sin: The angles' sines, of the same shape as `cos`.
        interleaved: Whether the pairs are neighbours, as in GPT-J. By default they lie `n` apart, as in
            Llama.
    """
    if not _has_angles_for_pairs(input, cos, sin):
        raise ValueError(
            f"rotary_embedding needs an even number of features, and a cosine and a sine for each pair: "
            f"got input {tuple(input.shape)}, cos {tuple(cos.shape)} and sin {tuple(sin.shape)}"
        )
    if torch.compiler.is_compiling() or is_tracing() or intercepted() or needs_torch_operators():
        return _rotate((input, cos, sin), (interleaved, False))
    if torch.is_grad_enabled() and input.requires_grad and not (cos.requires_grad or sin.requires_grad):
        rotated: Tensor = _Rotation.apply(input, cos, sin, interleaved, False)
        return rotated
    return _rotate((input, cos, sin), (interleaved, False))
