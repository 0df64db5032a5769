"""`Request`, which is what the user asked to run, and `Workload`, the model and inputs built from it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from opcost.counting.meta import missing_values
from opcost.errors import OpcostError
from opcost.loaders.allocation import make_tensor
from opcost.loaders.failures import LESS_MEMORY, cause, lacks_memory
from opcost.loaders.inputs import InputSpec
from opcost.loaders.quantization.formats import Scheme
from opcost.reports.interface import Report
from opcost.runtime.setup import describe_inputs, describe_setup


class ValuesNeeded(OpcostError):
    """The model needs the values of a meta tensor, so it has to run on a real device."""

    may_use_cpu = False  # As in `Workload`, which the caller lacks if the model ran while it was set up.


@dataclass(frozen=True)
class Request:
    """The parsed options that decide which model is built, and on which inputs."""

    inputs: Sequence[InputSpec] = ()
    batch: int | None = None
    seq: int | None = None
    decode: int | None = None
    image: tuple[int, int] | None = None  # Height and width.
    audio: float | None = None  # Seconds.
    settings: Mapping[str, Any] = field(default_factory=dict)
    dtype: torch.dtype | None = None
    device: torch.device | None = None
    backward: bool = False
    timed: bool = False  # The model must really run, so the meta device won't do.
    search: bool = False  # Where a config leaves the inputs open, try each guess until one runs.
    pretrained: bool = False
    trust_remote_code: bool = False
    last_logits: bool = False
    weight_bits: int | None = None
    autocast: torch.dtype | None = None
    checkpointing: bool = False
    lora: int | None = None
    lora_targets: Sequence[str] = ()
    optimizer: str | None = None
    chunked_loss: bool = False
    cache_dtype: str | None = None  # A key of CACHE_BITS.
    fsdp: int | None = None
    tp: int | None = None
    ep: int | None = None

    @property
    def batch_size(self) -> int:
        """The first size that ``--input`` gives, or else ``--batch``."""
        return next((spec.shape[0] for spec in self.inputs if spec.shape), self.batch or 1)

    @property
    def is_sharded(self) -> bool:
        return bool(self.fsdp or self.tp or self.ep)

    @property
    def on_meta(self) -> bool:
        return self.device is not None and self.device.type == "meta"


@dataclass
class Workload:
    """A model with the arguments to call it on."""

    model: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    advice: str = ""  # The likely fix, to add to the error if the model fails.
    notes: list[str] = field(default_factory=list)  # Facts about the setup, for the report.
    size_notes: list[str] = field(default_factory=list)  # Facts on which the weights' size depends.
    # Functions that make more notes from the count.
    remarks: list[Callable[[Report], list[str]]] = field(default_factory=list)
    quantization: Scheme | None = None  # The config's.
    prefill: Callable[[], None] | None = None  # Fills the cache from the prompt, after the model's setup.
    batch: int | None = None  # The number of samples, if each takes several rows of an input.
    may_search: bool = False  # There are other guesses at the inputs, which `Request.search` would try.
    may_use_cpu: bool = False  # The model is small, and on the meta device only by default.

    @contextmanager
    def running(self, name: str, backward: bool) -> Iterator[None]:
        """Set the grad mode for the block, and turn a model's failure into an error that names its inputs."""
        try:
            with torch.set_grad_enabled(backward):
                yield
        except Exception as error:
            if clearer := missing_values(error.__cause__ or error, ""):
                what = str(error if isinstance(error, OpcostError) else clearer).partition(". ")[0]
                raise self._values_needed(what) from error
            if isinstance(error, OpcostError):
                raise
            inputs = ", ".join(describe_setup(None, describe_inputs(self.args, self.kwargs)).inputs)
            problem = f"{name} failed on the input {inputs}: {cause(error)}"
            if _blames_meta(error):
                raise self._values_needed(f"{name} can't run on meta tensors ({cause(error)})") from error
            raise OpcostError(f"{problem}; {self._fix(error)}") from error

    def _values_needed(self, problem: str) -> ValuesNeeded:
        error = ValuesNeeded(f"{problem}; add --device cpu")
        error.may_use_cpu = self.may_use_cpu
        return error

    def _fix(self, error: Exception) -> str:
        if lacks_memory(error):
            return LESS_MEMORY
        if "argument #1 'indices'" in str(error) and not self.advice:
            return "token ids need a dtype, as in --input 1x128:int64"
        return self.advice or "give the right shapes and dtypes with --input"


def needs_values(error: Exception) -> bool:
    """Return whether a run failed only because it needs real tensors."""
    return bool(missing_values(error.__cause__ or error, "")) or _blames_meta(error)


def _blames_meta(error: Exception) -> bool:
    """Return whether an error is due to the meta device, as for a missing kernel or a stray CPU tensor."""
    # Ignore a meta tensor that the message merely prints, unless it was used as a key in place of a number.
    text = str(error) if isinstance(error, KeyError) else str(error).replace("device='meta'", "")
    return bool(re.search(r"\bmeta\b|on same device|fake tensor", text, re.IGNORECASE))


def with_inputs(model: Callable[..., Any], specs: Sequence[InputSpec], request: Request) -> Workload:
    """Pair a model with new tensors for ``specs``, by default in the model's own dtype and on its device."""
    weights = model.parameters() if isinstance(model, torch.nn.Module) else ()
    weight = next((weight for weight in weights if weight.is_floating_point()), torch.empty(0))
    dtype, device = request.dtype or weight.dtype, request.device or weight.device
    return Workload(
        model,
        tuple(make_tensor(spec, dtype, device) for spec in specs if not spec.name),
        {spec.name: make_tensor(spec, dtype, device) for spec in specs if spec.name},
    )


def usual_inputs(shapes: Iterable[Iterable[int]]) -> str:
    """Return the advice for a model that fails on other inputs than its default ones."""
    return f"its usual --input is {', '.join('x'.join(map(str, shape)) for shape in shapes)}"


def prepare(model: Callable[..., Any], request: Request) -> None:
    """Put a module in the mode, dtype and device asked for."""
    if isinstance(model, torch.nn.Module):
        model.train(request.backward)
        if request.device or request.dtype:
            model.to(device=request.device, dtype=request.dtype)
