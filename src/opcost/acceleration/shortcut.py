"""Going straight to the kernel of torch's own modules, without following their Python.

Tracing a call costs more than a small kernel saves. Other people's code has to be traced each time, since it
may read anything. torch's modules read only their attributes and ``torch.nn.functional``, so while those stay
the same objects, a like input leads to the same kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from opcost.acceleration.effects import Family
from opcost.acceleration.licence import needs_of
from opcost.fusion.kernel import PLAIN_TYPES
from opcost.fusion.traced import Traced
from opcost.torch_private.kernels import any_autocast, has_plain_memory, matcher, plain_grad_mode

_FUNCTIONAL = vars(nn.functional)


class Transparent:
    """A stand-in for a module's forward that runs just the original while it is traced."""

    __slots__ = ()


class Shortcut:
    """One traced call with one tensor in and one out, to be repeated while its family is unchanged."""

    def __init__(self, family: Family, traced: Traced) -> None:
        translation, self._kernel = traced.ending.translation, traced.ending.kernel
        x, *self._constants = traced.run.tensors
        positions = [source.position for source in translation.sources]
        self._positions = None if positions == list(range(len(traced.run.tensors))) else positions
        self._matches, self._autocast = matcher(traced.run.tensors), _autocast_dtype(x)
        self._recording = plain_grad_mode()
        self._forwards = [(module, type(module).forward) for module in family.members]
        self._functions = [item for module in family.members for item in _functions_of(module)]
        self._in_place = bool(translation.overwritten)
        # A call that autograd records runs another kernel.
        self._launch = None if needs_of(traced) else self._kernel.launch_for(traced.operands)
        program, sizes = self._kernel.program, self._kernel.sizes
        out = program.outputs[0]
        layout = tuple(out.shape(sizes)), tuple(out.strides(sizes)), getattr(torch, out.dtype)
        self._can_overwrite = (
            bool(self._launch) and not program.row and layout == (x.shape, x.stride(), x.dtype)
        )

    @staticmethod
    def of(family: Family, traced: Traced, x: Tensor) -> Shortcut | None:
        translation, tensors = traced.ending.translation, traced.run.tensors
        held = set(map(id, family.contents))
        if (
            plain_grad_mode() is None
            or not all(map(_is_torchs, family.members))
            or not (x.is_floating_point() and id(x) not in held and held.issuperset(map(id, tensors[1:])))
            or not all(
                type(t) in PLAIN_TYPES and has_plain_memory(t) and t.device == x.device for t in tensors
            )
            or len(translation.returned) != 1
            or traced.assemble((x,)) is not x
            or len(translation.program.outputs) != 1
            or any(source.views for source in translation.sources)
        ):
            return None
        shortcut = Shortcut(family, traced)
        if not translation.overwritten:
            return shortcut if translation.returned == (0,) else None
        returns_x = translation.returned == ((0, ()),) and len(tensors) == 1
        return shortcut if returns_x and shortcut._can_overwrite else None

    def fits(self, x: Any) -> bool:
        if plain_grad_mode() is not self._recording or not self._matches(x, *self._constants):
            return False
        for module, forward in self._forwards:
            if type(module).forward is not forward:
                return False
        for name, function in self._functions:
            if _FUNCTIONAL[name] is not function:
                return False
        return self._autocast is None or self._autocast == _autocast_dtype(x)

    def run(self, x: Tensor, spare: bool) -> Tensor:
        """The result takes the place of a ``spare`` input, which spares the page faults of new memory."""
        operands = [x, *self._constants]
        if self._positions is not None:
            operands = list(map(operands.__getitem__, self._positions))
        if self._launch is None:
            return self._kernel(operands)[0]
        if self._in_place:
            torch.autograd.graph.increment_version(x)
        elif not (spare and self._can_overwrite):
            return self._launch(operands)[0]
        self._launch(operands, (x,))  # type: ignore[call-arg, unused-ignore]
        return x


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    return torch.get_autocast_dtype(x.device.type) if any_autocast() else None


def _is_torchs(module: nn.Module) -> bool:
    """Whether it is a class of torch's that nobody has patched."""
    forward, own = type(module).forward, vars(module).get("forward")
    return (
        type(module).__module__.startswith("torch.nn.modules.")
        and _home_of(forward).startswith("torch.nn.modules.")
        and all(_home_of(function).startswith("torch") for _, function in _functions_of(module))
        and (own is None or isinstance(own, Transparent))
    )


def _home_of(function: Any) -> str:
    """Where it was written. A wrapper often takes the ``__module__`` of what it wraps."""
    if hasattr(function, "__globals__"):
        return str(function.__globals__.get("__name__"))
    return str(getattr(function, "__module__", None)) if type(function) is type(len) else ""


def _functions_of(module: nn.Module) -> Sequence[tuple[str, Any]]:
    """Those of ``torch.nn.functional`` that its forward names."""
    names = type(module).forward.__code__.co_names
    return [(name, _FUNCTIONAL[name]) for name in names if callable(_FUNCTIONAL.get(name)) and name.islower()]
