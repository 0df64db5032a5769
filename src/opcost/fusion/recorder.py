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
from torch import Tensor

from opcost.errors import FuseError
from opcost.lowering.checks import require
from opcost.lowering.eager import needs_values, result_specs
from opcost.lowering.fragment import StridedSpec, TensorRef, refs_in
from opcost.lowering.operators import name_of
from opcost.lowering.recording import Recording
from opcost.lowering.refusals import Refusal
from opcost.source_lines import calling_line
from opcost.torch_private.dispatch import Args, Kwargs, Operator, schema_of

_LIBRARIES = tuple(str(Path(file).parent) + os.sep for file in (torch.__file__, Path(__file__).parent))

_DISTRIBUTIONS = str(Path(torch.__file__).parent / "distributions") + os.sep
_REMEDIES = {Refusal.IN_PLACE: "return a new one", Refusal.OPAQUE: "make it first, and pass it in"}
_NEEDS_VALUES = "it needs a tensor's value (for a branch, use torch.where)"


def _checking_distribution() -> str:
    """Return the class name of the distribution that is validating a value now, or "" if none is."""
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
    def of(func: Callable[..., object] | str) -> CallSite:
        """Find where the user's code is calling this torch function now."""
        operation: str = getattr(func, "__name__", str(func))
        if operation == "__get__":
            operation = getattr(getattr(func, "__self__", None), "__name__", operation)
        caller = calling_line()
        return CallSite(operation, caller.file, caller.line)

    def error(self, reason: object) -> FuseError:
        """Make the error that says why the operation here can't be fused, and quotes its line."""
        where = f"{self.file}, line {self.line}"
        if text := linecache.getline(self.file, self.line).strip():
            where += f"\n    {text}"
        return FuseError(f"can't fuse `{self.operation}`: {reason}\n  at {where}")


class ProxyRecording(Recording):
    """Records one call of a torch function on proxies. `make_proxy` makes the stand-in for a reference."""

    def __init__(self, site: CallSite, grad_enabled: bool, make_proxy: Callable[[TensorRef], Tensor]) -> None:
        super().__init__(grad_enabled)
        self.site, self._make_proxy = site, make_proxy

    def proxy(self, ref: TensorRef) -> Tensor:
        """Make and register a proxy from no pool, since torch may hold on to it."""
        self.add_input(tensor := self._make_proxy(ref), ref)
        return tensor

    def reordered(self, tensor: Tensor, order: tuple[int, ...]) -> Tensor:
        return self.proxy(TensorRef(StridedSpec.of(tensor).dense(order)))

    def refuse(self, kind: Refusal, predicate: str) -> None:
        raise self.site.error(f"it {predicate} ({_REMEDIES[kind]})")

    def dispatch(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        """Record an operator, unless it needs no record or a distribution is asking for a check's result."""
        name = name_of(op)
        if name == "empty":  # batch_norm makes this workspace and never reads it.
            return op(*args, **{**kwargs, "device": "cpu"})
        if name == "_local_scalar_dense" and (distribution := _checking_distribution()):
            message = f"a value or a parameter is outside the support of {distribution}"
            with self.pushed():  # The check is made when the kernel has run.
                require(args[0], ValueError, message)
            return True
        return super().dispatch(op, args, kwargs)

    def run(self, op: Operator, args: Args, kwargs: Kwargs, described: tuple[Args, Kwargs]) -> Any:
        """Return proxies for an operator's results, whose specs torch's real kernel gives."""
        schema, operands = schema_of(op), refs_in(*described)
        if needs_values(op, [ref.spec for ref in operands]):
            raise self.site.error(_NEEDS_VALUES)
        device = self._device(operands, kwargs.get("device"))
        specs = result_specs(op, *described)
        if schema.writes_first:
            return args[0] if specs else None
        results = [self.proxy(TensorRef(spec._replace(device=device))) for spec in specs]
        if schema.returns_list:
            return results
        if len(results) > 1:
            return tuple(results)
        return results[0] if results else None

    def _device(self, operands: Sequence[TensorRef], asked: torch.device | None) -> torch.device:
        """Return the device of an operator's results, from its operands and its `device` argument."""
        specs = [ref.spec for ref in operands]
        # As in torch, a CPU tensor with no dimensions goes with any device.
        devices = {spec.device for spec in specs if spec.shape or spec.device.type != "cpu"}
        if asked:
            devices.add(asked)
        if len(devices) > 1:
            raise self.site.error(f"it has tensors on {' and '.join(sorted(map(str, devices)))}")
        return devices.pop() if devices else torch.device("cpu")
