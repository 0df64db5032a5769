"""Finding the device and dtype of a step's matrix products. Under autocast they differ from the weights'."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

import torch

from opcost.runtime.tensors import has_values, tensors_in
from opcost.torch_private import dispatch
from opcost.torch_private.dispatch import Args, Kwargs, Operator

_PRODUCT = re.compile(r"aten\..*(mm|mv|matmul|linear|conv|attention|rnn)")


class ProductObserver(dispatch.Mode):
    """Counts the elements that go into matrix products, for each device and dtype."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._products: Counter[tuple[torch.device, torch.dtype]] = Counter()

    @property
    def main(self) -> tuple[torch.device, torch.dtype] | None:
        """The device and dtype with the most elements, or None if no product has run."""
        return max(self._products, key=self._products.__getitem__, default=None)

    def dispatch(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        inputs = tensors_in(*args, *kwargs.values())
        if _PRODUCT.match(dispatch.schema_of(op).name):
            for tensor in inputs:
                # 8-bit products have no probe, and DTensor plans with tensors that have no values.
                if tensor.is_floating_point() and tensor.element_size() > 1 and has_values(tensor):
                    self._products[tensor.device, tensor.dtype] += tensor.numel()
        return dispatch.run(op, args, kwargs, inputs)
