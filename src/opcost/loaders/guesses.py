"""Choosing among guesses at a model's inputs, where its config and signature leave them open."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

import torch

from opcost.counting import count
from opcost.errors import OpcostError
from opcost.loaders.allocation import check_input_size, make_tensor
from opcost.loaders.inputs import InputSpec, by_name
from opcost.loaders.workload import Request, ValuesNeeded, Workload, needs_values

# A model's keyword arguments. A tensor is an InputSpec or an IntegerInput; anything else is passed as it is.
Guess = dict[str, Any]

_MOST_TRIALS = 32
_MOST_VALUES = 1 << 24


class IntegerInput:
    """An integer input whose values matter. ``rows`` holds one sample's, which the batch repeats."""

    def __init__(self, rows: list[Any], batch: int) -> None:
        self.rows, self.batch = rows, batch

    def tensor(self, device: torch.device) -> torch.Tensor:
        return batch_of(torch.tensor(self.rows, device="cpu"), self.batch, device)


def batch_of(sample: torch.Tensor, batch: int, device: torch.device) -> torch.Tensor:
    """Repeat a CPU tensor ``batch`` times along its first axis, and move it to ``device``."""
    shape = (len(sample) * batch, *sample.shape[1:])
    if needs_no_values(shape, device):
        return torch.empty(shape, dtype=sample.dtype, device=device)
    return sample.repeat(batch, *[1] * (sample.dim() - 1)).to(device)


def needs_no_values(shape: tuple[int, ...], device: torch.device) -> bool:
    """Return whether an integer tensor is for the meta device, and too large to make on the CPU first."""
    check_input_size(shape, torch.int64, device)
    return device.type == "meta" and math.prod(shape) > _MOST_VALUES


def tensors_of(value: Any, name: str, dtype: torch.dtype, device: torch.device) -> Any:
    """Turn one argument of a guess into tensors. Its ``name`` tells whether it holds integers."""
    if isinstance(value, dict):
        return {key: tensors_of(item, key, dtype, device) for key, item in value.items()}
    if isinstance(value, IntegerInput):
        return value.tensor(device)
    if not isinstance(value, InputSpec):
        return value
    if name.endswith(("_ids", "_mask", "labels")):
        dtype = torch.int64
    return make_tensor(InputSpec(value.shape, value.dtype, name), dtype, device)


def first_that_runs(
    workload: Workload,
    guesses: Iterable[Guess],
    inputs_of: Callable[[Guess], dict[str, Any]],
    request: Request,
) -> dict[str, Any]:
    """Return the inputs of the first guess that the model accepts.

    Each trial runs the model, so the first guess is taken untried unless ``request.search`` is set.
    """
    options = list(islice(guesses, _MOST_TRIALS))
    workload.may_search = len(options) > 1
    if not (request.search and workload.may_search):
        try:
            return inputs_of(options[0])
        except OpcostError as error:  # Making the inputs may run a part of the model.
            if isinstance(error, ValuesNeeded) or not workload.may_search:
                raise
    fallback = None
    for guess in options:
        try:
            inputs = inputs_of(guess)
            dry_run(workload.model, inputs)
            return inputs
        except Exception as error:
            if fallback is None and needs_values(error):  # Missing values don't show the guess to be wrong.
                fallback = guess
    return inputs_of(options[0] if fallback is None else fallback)


def dry_run(function: Callable[..., Any], kwargs: dict[str, Any]) -> None:
    """Call a model under a count, which restores its state and knows the values of meta masks."""
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        count(function, (), kwargs)


def given_inputs(request: Request, names: list[str], accepted: Iterable[str], model: str) -> Guess:
    """Map argument names to the shapes from ``--input``. An unnamed shape takes the next of ``names``."""
    accepted = list(accepted)
    if sum(not spec.name for spec in request.inputs) > len(names):
        raise OpcostError(f"can't tell which argument an --input is for; name it, as in {accepted[0]}=1x128")
    given = by_name(request.inputs, names)
    if unknown := sorted(given.keys() - {*accepted, *names}):
        raise OpcostError(f"{model} takes no {unknown[0]}; it takes {', '.join(accepted[:4])} and more")
    return given
