"""This module applies index maps (see compiler/indexing.py), and takes their gradients, in plain torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from opcost.compiler.indexing import DimMap, IndexMap, Piece

ProgramInputs = Sequence[Tensor] | Mapping[int, Tensor]
"""A program's inputs, by their position, are passed so that a gather can find its indices."""


def _resized(shape: Sequence[int], dim: int, size: int) -> list[int]:
    """Return the shape with a new size at `dim`, which is negative."""
    return [size if at == dim else own for at, own in enumerate(shape, -len(shape))]


def _slice_of(x: Tensor, dim: int, piece: Piece) -> Tensor:
    """Return a view of the elements of the real tensor x that a piece reads, in ascending order."""
    low, high = sorted(piece.step * position + piece.offset for position in (piece.begin, piece.end - 1))
    return torch.ops.aten.slice.Tensor(x, dim, low, high + 1, max(piece.step, 1))  # type: ignore[no-any-return]


def _pieces(along: DimMap, numbers: Sequence[float], size: int) -> list[Piece]:
    """Return the pieces of a mapped dimension that aren't empty."""
    return [piece for piece in along.pieces(numbers, size) if piece.begin < piece.end]


def apply(
    index_map: IndexMap, x: Tensor, shape: Sequence[int], numbers: Sequence[float], inputs: ProgramInputs
) -> Tensor:
    """Pad, roll, pool or gather x, and so build the tensor of this shape that a program sees in its place."""
    if index_map.indices is not None:
        return x.gather(index_map.dims[0].dim, inputs[index_map.indices].long().expand(shape))
    if index_map.adds:
        x = x.to(torch.promote_types(x.dtype, torch.float32))
    for along in index_map.dims:
        fill = 0 if index_map.fill is None else numbers[index_map.fill]
        result = x.new_full(_resized(x.shape, along.dim, shape[along.dim]), fill)
        for piece in _pieces(along, numbers, shape[along.dim]):
            source = _slice_of(x, along.dim, piece)
            if piece.step < 0:
                source = source.flip(along.dim)
            target = result.narrow(along.dim, piece.begin, piece.end - piece.begin)
            if index_map.adds:
                target.add_(source)
            else:
                target.copy_(source)
        x = result
    return x


def gradient(
    index_map: IndexMap, incoming: Tensor, numbers: Sequence[float], inputs: ProgramInputs
) -> Tensor:
    """Return the real tensor's gradient, given that of the mapped one. The result is differentiable."""
    first, dims = index_map.dims[0], [along.dim for along in index_map.dims]
    shape = index_map.source_shape(incoming.shape, numbers)
    if index_map.indices is not None:
        index = inputs[index_map.indices].long().expand_as(incoming)
        return incoming.new_zeros(shape).scatter_add_(first.dim, index, incoming)
    if first.mode == "roll":
        return incoming.roll([-int(numbers[along.shift]) for along in index_map.dims], dims)
    dtype = incoming.dtype
    if index_map.adds:
        incoming = incoming.to(torch.promote_types(dtype, torch.float32))
    for along in index_map.dims:
        incoming = _sum_of_pieces(incoming, along, numbers)
    return incoming.to(dtype)


def _sum_of_pieces(incoming: Tensor, along: DimMap, numbers: Sequence[float]) -> Tensor:
    """Take the gradient back through one mapped dimension, adding each piece to the elements that it read."""
    dim, length = along.dim, int(numbers[along.length])
    pieces = _pieces(along, numbers, incoming.shape[dim])
    parts = [incoming.narrow(dim, piece.begin, piece.end - piece.begin) for piece in pieces]
    if len(parts) == 1 and pieces[0].step == 1 and parts[0].shape[dim] == length:
        return parts[0]
    channels_last = incoming.dim() == 4 and incoming.stride(1) == 1 < incoming.shape[1]
    shape = _resized(incoming.shape, dim, length)
    result = (
        incoming.new_zeros([shape[0], *shape[2:], shape[1]]).movedim(-1, 1)
        if channels_last
        else incoming.new_zeros(shape)
    )
    for piece, part in zip(pieces, parts, strict=True):
        if piece.step < 0:
            part = part.flip(dim)
        elif piece.step == 0:
            part = part.sum(dim, keepdim=True)
        _slice_of(result, dim, piece).add_(part)
    return result
