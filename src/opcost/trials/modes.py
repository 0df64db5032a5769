"""The dispatch modes under which runs are compared."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opcost.lowering.fragment import map_leaves
from opcost.lowering.operators import is_random
from opcost.measure.agreement import is_narrow
from opcost.runtime.tensors import has_values, is_strided, storages_of, tensors_in
from opcost.torch_private import dispatch
from opcost.torch_private.dispatch import Args, Kwargs, Operator
from opcost.torch_private.tensor_state import PLAIN_TYPES


class ComparedRun(dispatch.Mode):
    """A mode that notes any work in 16 bits, as under the call's own autocast.

    With ``in_any_layout``, it gives an element the same random number in any layout. torch draws in the order
    of memory, so dropout would give a channels-last image another mask.
    """

    def __init__(self, in_any_layout: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ran_narrow = False
        self._in_any_layout = in_any_layout

    def dispatch(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        inputs, schema = tensors_in(*args, *kwargs.values()), dispatch.schema_of(op)
        self.ran_narrow = self.ran_narrow or is_narrow(inputs)
        if not (self._in_any_layout and _draws_for_permuted_image(op, args)):
            return dispatch.run(op, args, kwargs, inputs)
        result = op(args[0].contiguous(), *args[1:], **kwargs)
        if schema.writes_first:
            return args[0].copy_(result)
        return map_leaves(result, partial(_laid_out_like, args[0]))


def _draws_for_permuted_image(op: Operator, args: Args) -> bool:
    """Return whether an operator draws random numbers for an image that isn't contiguous."""
    if not is_random(op) or not args or "attention" in dispatch.schema_of(op).name:
        return False
    image = args[0]
    return isinstance(image, Tensor) and is_strided(image) and image.dim() == 4 and not image.is_contiguous()


def _laid_out_like(model: Tensor, value: Any) -> Any:
    """Return a tensor of ``model``'s shape in its layout too, and any other value as it is."""
    is_alike = isinstance(value, Tensor) and value.shape == model.shape
    return torch.empty_like(model, dtype=value.dtype).copy_(value) if is_alike else value


class Noise(dispatch.Mode):
    """A mode that moves each operator's results by a random relative amount, somewhat above rounding's.

    Two runs with one seed and opposite sizes move a near tie in both directions, so one of them tips it.
    """

    def __init__(self, size: float, seed: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._size, self._seed = size, seed

    def dispatch(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        inputs, schema = tensors_in(*args, *kwargs.values()), dispatch.schema_of(op)
        result = dispatch.run(op, args, kwargs, inputs)
        if schema.is_view or schema.writes or not any(tensor.is_floating_point() for tensor in inputs):
            return result
        with dispatch.unobserved():
            old = {id(storage) for tensor in inputs for storage in storages_of(tensor)}
            for tensor in filter(_is_plain, tensors_in(result)):
                if tensor.is_floating_point() and id(tensor.untyped_storage()) not in old:
                    self._disturb(tensor)
        return result

    def _disturb(self, tensor: Tensor) -> None:
        """Add noise in place. Whole numbers, such as masks and counts, are exact and stay so."""
        self._seed += 1
        generator = torch.Generator(tensor.device).manual_seed(self._seed)
        noise = torch.randn(tensor.shape, generator=generator, device=tensor.device, dtype=torch.float32)
        moved = tensor * noise.mul_(self._size).add_(1)
        tensor.data.copy_(tensor.where(tensor == tensor.round(), moved))


def _is_plain(tensor: Tensor) -> bool:
    """Return whether a tensor is dense, and holds elements of its own that torch can compute with."""
    if type(tensor) not in PLAIN_TYPES or not (is_strided(tensor) and has_values(tensor)):
        return False
    return tensor.element_size() > 1 and 0 not in tensor.stride()
