"""Record which ATen operators one call of a torch function runs, without running them."""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from opcost.errors import FuseError
from opcost.fusion.shape_inference import infer_results, needs_values
from opcost.lowering.checks import require
from opcost.lowering.decompositions import decomposition_of
from opcost.lowering.fragment import AtenCall, TensorRef, leaves, map_leaves
from opcost.lowering.operators import name_of
from opcost.source_lines import calling_line
from opcost.torch_private.dispatch import Args, Kwargs, Mode, decomposition, schema_of

_LIBRARIES = tuple(str(Path(file).parent) + os.sep for file in (torch.__file__, Path(__file__).parent))

_DISTRIBUTIONS = str(Path(torch.__file__).parent / "distributions") + os.sep
_NEEDS_VALUES = "it needs a tensor's value (for a branch, use torch.where)"


def _checking_distribution() -> str:
    """If `torch.distributions` is validating a value now, the distribution's class name. Otherwise ""."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        if frame.f_code.co_filename == _DISTRIBUTIONS + "distribution.py":
            return type(frame.f_locals["self"]).__name__
        frame = frame.f_back
    return ""


@dataclass(frozen=True)
class CallSite:
    """Where the user's code calls an operation."""

    operation: str
    file: str
    line: int

    @staticmethod
    def of(func: Any) -> CallSite:
        """Find where the user's code is calling this torch function now."""
        operation: str = getattr(func, "__name__", str(func))
        if operation == "__get__":
            operation = getattr(func.__self__, "__name__", operation)
        caller = calling_line()
        return CallSite(operation, caller.file, caller.line)

    def error(self, reason: object) -> FuseError:
        """Make the error that says why the operation here can't be fused, and quotes its line."""
        text = linecache.getline(self.file, self.line).strip()
        where = f"{self.file}, line {self.line}" + (f"\n    {text}" if text else "")
        return FuseError(f"can't fuse `{self.operation}`: {reason}\n  at {where}")


@dataclass
class OpRecorder(Mode):
    """A dispatch mode that notes each ATen operator in `entries`, and answers with proxies.

    `detached` says that gradients are off for this call alone. `make_proxy` makes the tensor for a `Ref`.
    """

    site: CallSite
    detached: bool
    make_proxy: Callable[[TensorRef], torch.Tensor]

    def __post_init__(self) -> None:
        Mode.__init__(self)  # type: ignore[no-untyped-call]
        self.entries: list[AtenCall] = []

    def _ref_of(self, value: Any) -> Any:
        """Replace a proxy by its `Ref`. A real tensor, which the torch function itself made, is refused."""
        if isinstance(value, torch.Tensor) and not hasattr(value, "ref"):
            if self.site.operation == "__setitem__":
                raise self.site.error("it changes part of a tensor in place (use torch.where or masked_fill)")
            raise self.site.error("it makes a tensor of its own (make it first, and pass it in)")
        return value.ref if isinstance(value, torch.Tensor) else value  # type: ignore[attr-defined]

    def dispatch(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        """Record an operator, or the simpler ones that it decomposes into."""
        schema, name = schema_of(op), name_of(op)
        if name == "empty":  # the workspace that batch_norm makes and never reads
            return op(*args, **{**kwargs, "device": "cpu"})
        if parts := decomposition_of(op) or (
            decomposition(op, nested=False) if schema.is_composite else None
        ):
            with self.pushed():
                if (result := parts(*args, **kwargs)) is not NotImplemented:
                    return result
        if name == "_local_scalar_dense" and (distribution := _checking_distribution()):
            with self.pushed():  # The check is made when the kernel has run.
                require(
                    args[0], ValueError, f"a value or a parameter is outside the support of {distribution}"
                )
            return True
        refs, named_refs = map_leaves((tuple(args), kwargs), self._ref_of)
        operands = [ref for ref in leaves((refs, tuple(named_refs.values()))) if isinstance(ref, TensorRef)]
        if needs_values(op, [ref.spec for ref in operands]):
            raise self.site.error(_NEEDS_VALUES)
        if schema.writes and (schema.is_view or not schema.parameters[0].written):
            raise self.site.error(
                "it changes a tensor's shape or an `out` tensor in place (return a new one)"
            )
        device = self._device(operands, kwargs.get("device"))
        specs = [spec._replace(device=device) for spec in infer_results(op, args, kwargs)]
        results = refs[:1] if schema.writes else tuple(map(TensorRef, specs))
        self.entries.append(AtenCall(op, refs, named_refs, results, self.detached))
        if schema.writes or not results:
            return args[0] if results else None
        tensors = [self.make_proxy(ref) for ref in results]
        if name in ("split", "split_with_sizes", "unbind"):
            return tensors
        return tuple(tensors) if tensors[1:] else tensors[0]

    def _device(self, operands: Sequence[TensorRef], asked: torch.device | None) -> torch.device:
        """The device of an operator's results, from its operands and its `device` argument."""
        specs = [ref.spec for ref in operands]
        # As in torch, a CPU tensor with no dimensions goes with any device.
        devices = {spec.device for spec in specs if spec.shape or spec.device.type != "cpu"}
        devices |= {asked} if asked else set()
        if len(devices) > 1:
            raise self.site.error(f"it has tensors on {' and '.join(sorted(map(str, devices)))}")
        return devices.pop() if devices else torch.device("cpu")
