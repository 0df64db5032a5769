"""Measuring what a change would gain, on tensors of the shapes, strides and dtypes that the model used."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opcost.measure.agreement import agree, is_narrow
from opcost.measure.timers import Race, Timer, compare
from opcost.profiling import snippets
from opcost.profiling.chains import Chain
from opcost.profiling.records import OperatorCall, TensorInfo
from opcost.profiling.snippets import Snippet
from opcost.runtime.tensors import tensors_in

_RACE_SECONDS = 0.04
_TOTAL_SECONDS = 12.0
_PROMISING = 1.25

log = logging.getLogger("opcost")


class Racer:
    """Times changes against the original, each distinct one once. None means no promise."""

    def __init__(self, timer: Timer) -> None:
        self._timer = timer
        self._spent = 0.0
        self._results: dict[Hashable, Race | None] = {}

    def kernel(self, step: OperatorCall, backward: bool = False) -> Race | None:
        """One step against its kernel in ``opcost.functional``."""
        call = snippets.kernel_call(step)
        if call is None:
            return None
        chain = Chain((step,))
        original = snippets.original_snippet(
            chain,
            in_place=not backward,
            outputs=step.outputs if step.name.endswith("_mean") else step.outputs[:1],
        )
        return self._race(original, snippets.kernel_snippet(step, call), chain.inputs, chain.inputs, backward)

    def fused(self, chain: Chain, backward: bool) -> Race | None:
        """A chain against one kernel for all of it."""
        original = snippets.original_snippet(chain, in_place=not backward)
        return self._race(original, snippets.fused_snippet(chain), chain.inputs, chain.inputs, backward)

    def channels_last(self, chain: Chain, backward: bool) -> Race | None:
        """A step on images against itself on the other memory layout."""
        relaid = [_channels_last(value) for value in chain.inputs]
        if chain.inputs[0].stride in (None, relaid[0].stride):
            return None
        original = snippets.original_snippet(chain, in_place=False)
        return self._race(original, original, chain.inputs, relaid, backward)

    def _race(
        self,
        original: Snippet,
        changed: Snippet,
        inputs: Sequence[TensorInfo],
        changed_inputs: Sequence[TensorInfo],
        backward: bool,
    ) -> Race | None:
        layouts = tuple(
            (v.shape, v.stride, v.dtype, v.device, backward and v.requires_grad)
            for v in (*inputs, *changed_inputs)
        )
        key = (original, changed, layouts)
        if key not in self._results and self._spent < _TOTAL_SECONDS:
            start = self._timer.now()
            log.info("timing replacement %d", len(self._results) + 1)
            try:
                with torch.set_grad_enabled(backward), torch.autocast(inputs[0].device.type, enabled=False):
                    self._results[key] = self._run((original, changed), (inputs, changed_inputs), backward)
            except Exception as error:
                # Code that won't fuse, or no memory for the copies, mustn't end a profile.
                log.debug("no gain measured for\n%s", changed.text, exc_info=error)
                self._results[key] = None
            self._spent += self._timer.now() - start
        return self._results.get(key)

    def _run(
        self, code: Sequence[Snippet], inputs: Sequence[Sequence[TensorInfo]], backward: bool
    ) -> Race | None:
        largest = max(value.bytes for value in inputs[0])
        values = [
            _sample(value, positive=value.bytes < largest, seed=seed) for seed, value in enumerate(inputs[0])
        ]
        operands = [
            [_laid_out(data, value, backward) for data, value in zip(values, side, strict=True)]
            for side in inputs
        ]
        calls = [partial(snippet.compiled(), *side) for snippet, side in zip(code, operands, strict=True)]
        results = [tensors_in(call()) for call in calls]
        if not agree(*results, narrow=is_narrow([*values, *results[0]])):
            return None
        if any(result.requires_grad for result in results[0]):
            gradients = [torch.ones_like(result) for result in results[0]]
            calls = [partial(_with_backward, call, gradients) for call in calls]

        pairs = zip(operands[0], values, strict=True)
        written = [(operand, data) for operand, data in pairs if not torch.equal(operand, data)]

        def reset() -> None:
            """Undo in-place steps, which would wear the values down to slow subnormals."""
            for operand, data in written:
                _fill(operand, data)

        race = Race(*compare(calls, self._timer, budget=_RACE_SECONDS, reset=reset))
        if not race.wins and race.before.best > _PROMISING * race.after.best:  # Noise may be hiding a gain.
            race = Race(*compare(calls, self._timer, budget=_RACE_SECONDS, min_rounds=25, reset=reset))
        return race


def _with_backward(call: partial[Any], gradients: list[Tensor]) -> Any:
    pairs = [
        (out, gradient)
        for out, gradient in zip(tensors_in(call()), gradients, strict=True)
        if out.requires_grad
    ]
    needed = [operand for operand in call.args if operand.requires_grad]
    return torch.autograd.grad([out for out, _ in pairs], needed, [g for _, g in pairs], allow_unused=True)


def _sample(value: TensorInfo, positive: bool, seed: int) -> Tensor:
    """Ordinary values. The small operands are scales and variances, so they are kept above 0."""
    shape = [
        min(size, 1) if stride == 0 else size
        for size, stride in zip(value.shape, value.stride or (), strict=True)
    ]
    generator = torch.Generator(value.device).manual_seed(seed)
    data = torch.randn(shape, generator=generator, device=value.device, dtype=torch.float32)
    if not value.dtype.is_floating_point:
        data = data > 0
    elif positive:
        data = data.abs() + 0.5
    return data.to(value.dtype).expand(value.shape)


def _laid_out(data: Tensor, value: TensorInfo, backward: bool) -> Tensor:
    tensor = torch.empty_strided(value.shape, value.stride or (), dtype=value.dtype, device=value.device)
    _fill(tensor, data)
    return tensor.requires_grad_(backward and value.requires_grad)


def _fill(tensor: Tensor, data: Tensor) -> None:
    """Copy into a tensor that may have broadcast axes."""
    once = tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())
    tensor[once].copy_(data[once])


def _channels_last(value: TensorInfo) -> TensorInfo:
    if len(value.shape) != 4:
        return value
    return replace(
        value, stride=torch.empty(value.shape, device="meta", memory_format=torch.channels_last).stride()
    )
