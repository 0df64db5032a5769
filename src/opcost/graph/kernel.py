"""A program with its sizes and numbers, ready to be called on tensors under autograd.

Plain tensors take a fast path, straight to the back end. Whenever a mode, a subclass, a transform
or a tracer is in play, the call goes through the operator `opcost::fused`, which they all can see.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch

from opcost.backends import Launch, backend_for, reference
from opcost.compiler.program import Program, parse
from opcost.errors import OpcostError
from opcost.graph.autograd import AutogradKernel, Runner, TensorSequence
from opcost.graph.guarded_cache import GuardedCache
from opcost.torch_private.kernels import (
    TRACING_TYPES,
    below_autograd,
    has_plain_memory,
    in_forward_mode,
    intercepted,
    plain_grad_mode,
    transforms_active,
)
from opcost.torch_private.tensor_state import PLAIN_TYPES

MAX_LAUNCHES = 64  # input layouts for one kernel, as slices of tensors of many sizes have
_UNKNOWN: Any = object()
KNOWN_TYPES = PLAIN_TYPES | set(TRACING_TYPES)


class Kernel:
    """A program with the sizes of its axes and its numbers. Calling it on the inputs gives the outputs."""

    def __init__(
        self, program: Program, sizes: Sequence[int], numbers: Sequence[float], source_ops: str
    ) -> None:
        """`source_ops` is the serialized list of the ATen operators that the kernel replaces, or ""."""
        self.program, self.source_ops = program, source_ops
        self.sizes, self.numbers = tuple(sizes), tuple(numbers)
        self._launches: dict[Any, Launch | None] = {}
        self._autograd_kernels: dict[tuple[bool, ...], AutogradKernel] = {}
        self._runners: GuardedCache[Runner] = GuardedCache(max_buckets=2)

    def __call__(self, tensors: TensorSequence) -> TensorSequence:
        if run := self._runners.find(tensors, None):
            return run(tensors)
        if run := self.runner_for(tensors):
            self._runners.add(tensors, None, run)
            return run(tensors)
        if transforms_active():
            # Under vmap a tensor doesn't say whether the one inside it needs a gradient.
            return self.for_autograd(tuple(t.is_floating_point() for t in tensors)).record_visibly(tensors)
        plain = not intercepted() and all(type(t) in PLAIN_TYPES and not t.is_meta for t in tensors)
        if not plain and all(type(t) in KNOWN_TYPES for t in tensors):
            return self.dispatch(tensors)
        needs_grad = _needs_input_grad(tensors)
        return self.for_autograd(needs_grad).record_unguarded(tensors) if needs_grad else self.run(tensors)

    def runner_for(self, tensors: TensorSequence) -> Runner | None:
        """Make the fast path for calls like this one. There is none under a mode, or without a back end."""
        if plain_grad_mode() is None or transforms_active() or len(set(map(id, tensors))) < len(tensors):
            return None
        if not _in_plain_memory(tensors):
            return None
        needs_grad = _needs_input_grad(tensors)
        kernel = self.for_autograd(needs_grad).forward if needs_grad else self
        launch = kernel.launch_for(tensors)
        if launch is None:
            return None
        run: Runner = launch.__call__  # bound, it is quicker to call than the object
        return partial(self.for_autograd(needs_grad).record, run) if needs_grad else run

    def dispatch(self, tensors: TensorSequence) -> TensorSequence:
        """Call the kernel through torch's dispatcher, as the operator `opcost::fused`."""
        outputs: TensorSequence = torch.ops.opcost.fused.default(
            tensors, self.sizes, self.numbers, self.program.text, self.source_ops
        )
        return outputs

    def for_autograd(self, needs_input_grad: tuple[bool, ...]) -> AutogradKernel:
        """Return the forward and backward kernels for calls in which the marked inputs need a gradient."""
        known = self._autograd_kernels
        if needs_input_grad not in known:
            known.setdefault(needs_input_grad, AutogradKernel(self, needs_input_grad))
        return known[needs_input_grad]

    def with_program(self, program: Program, is_gradient: bool) -> Kernel:
        """Make a kernel with the same sizes and numbers. A gradient's kernel has no source operators."""
        return Kernel(program, self.sizes, self.numbers, "" if is_gradient else self.source_ops)

    def launch_for(self, tensors: TensorSequence) -> Launch | None:
        """Return the back end's launch for tensors laid out like these, or None if it has none."""
        key = tuple([(t.shape, t.stride(), t.dtype, t.device) for t in tensors])
        if (launch := self._launches.get(key, _UNKNOWN)) is _UNKNOWN:
            # A kernel trusts its table, so this is all that stands between a wrong shape and memory.
            found = [(tuple(t.shape), t.dtype) for t in tensors]
            expected = [
                (slot.source_shape(self.sizes, self.numbers), getattr(torch, slot.dtype))
                for slot in self.program.inputs
            ]
            if found != expected:
                raise OpcostError(f"a kernel for {expected} was given {found}")
            device, *others = {t.device for t in tensors}
            prepare = None if others or 0 in self.sizes else backend_for(device)
            strides = [t.stride() for t in tensors]
            if len(self._launches) >= MAX_LAUNCHES:
                self._launches.clear()
            launch = prepare(self.program, self.sizes, self.numbers, strides, device) if prepare else None
            self._launches[key] = launch
        return launch

    def run(self, tensors: TensorSequence) -> TensorSequence:
        """Compute the outputs, with no autograd."""
        if _in_plain_memory(tensors) and (launch := self.launch_for(tensors)):
            return launch(tensors)
        device = _on_kernel_device(tensors).device
        if device.type != "cpu" and any(map(_is_cpu_number, tensors)):
            # Unlike a copy, filling waits for nothing, and a CUDA graph can capture it.
            filled = [
                torch.full((), t.item(), dtype=t.dtype, device=device) if _is_cpu_number(t) else t
                for t in tensors
            ]
            return self.run(filled)
        return reference.run(self.program, self.sizes, self.numbers, tensors)

    def batched(self, size: int, dims: Sequence[int | None], tensors: TensorSequence) -> TensorSequence:
        """Run the kernel under vmap, with the batch as one more axis. `dims` are the batch dimensions."""
        marked = [dim is not None for dim in dims]
        moved = [t if dim is None else t.movedim(dim, 0) for t, dim in zip(tensors, dims, strict=True)]
        for at, slot in enumerate(self.program.inputs):
            index = slot.index_map.indices if slot.index_map else None
            if index is not None and marked[index] and not marked[at]:  # A gather varies with its indices.
                marked[at], moved[at] = True, moved[at].expand(size, *moved[at].shape)
        program = self.program.batched(len(self.sizes), marked)
        return kernel_for(program, (*self.sizes, size), self.numbers, self.source_ops)(moved)


@lru_cache(maxsize=1024)
def _cached(
    program: Program, sizes: tuple[int, ...], numbers: tuple[float, ...], source_ops: str, spelling: str
) -> Kernel:
    """Make a kernel once. The numbers' `spelling` tells -0.0 from 0.0."""
    return Kernel(program, sizes, numbers, source_ops)


def kernel_for(program: Program, sizes: Sequence[int], numbers: Sequence[float], source_ops: str) -> Kernel:
    """Return the kernel for a program, shared with other callers so that its launches are planned once."""
    if not all(isinstance(size, int) for size in sizes):  # symbolic sizes have no hash
        return Kernel(program, sizes, numbers, source_ops)
    return _cached(program, tuple(sizes), tuple(numbers), source_ops, repr(numbers))


def _in_plain_memory(tensors: TensorSequence) -> bool:
    return all(type(t) in PLAIN_TYPES and has_plain_memory(t) for t in tensors)


def _is_cpu_number(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "cpu" and not tensor.dim()


def _on_kernel_device(tensors: TensorSequence) -> torch.Tensor:
    """Pick a tensor on the kernel's device. A CPU tensor with no dimensions goes with any device."""
    return next((t for t in tensors if not _is_cpu_number(t)), tensors[0])


def _needs_input_grad(tensors: TensorSequence) -> tuple[bool, ...]:
    """Return whether each tensor needs a gradient, or an empty tuple if none does."""
    needs = tuple([t.requires_grad for t in tensors]) if torch.is_grad_enabled() else ()
    return needs if True in needs else ()


def _from_operator(sizes: Sequence[int], numbers: Sequence[float], program: str, source_ops: str) -> Kernel:
    """Return the kernel that the arguments of `opcost::fused` describe."""
    return kernel_for(parse(program), sizes, numbers, source_ops)


def _with_autograd(tensors: TensorSequence, *description: Any) -> list[torch.Tensor]:
    """Run `opcost::fused` at autograd's dispatch key, and record it if an input needs a gradient."""
    kernel, needs_grad = _from_operator(*description), _needs_input_grad(tensors)
    if needs_grad or in_forward_mode():
        return list(kernel.for_autograd(needs_grad or (False,) * len(tensors)).record_visibly(tensors))
    with below_autograd():
        return list(kernel.dispatch(tensors))


def _shapes(
    tensors: TensorSequence, sizes: Sequence[int], numbers: Any, program: str, source_ops: str
) -> list[torch.Tensor]:
    """Make empty outputs with the right layouts. This is the fake kernel of `opcost::fused`."""
    like = _on_kernel_device(tensors)
    return [
        like.new_empty_strided(slot.shape(sizes), slot.strides(sizes), dtype=getattr(torch, slot.dtype))
        for slot in parse(program).outputs
    ]


def _vmap(info: Any, dims: tuple[Any, ...], tensors: TensorSequence, *description: Any) -> Any:
    outputs = list(_from_operator(*description).batched(info.batch_size, dims[0], tensors))
    return outputs, [0] * len(outputs)


_library = torch.library.Library("opcost", "DEF")
_library.define(
    "fused(Tensor[] inputs, SymInt[] sizes, float[] numbers, str program, str recipe) -> Tensor[]"
)
_library.impl(
    "fused", lambda tensors, *rest: list(_from_operator(*rest).run(tensors)), "CompositeExplicitAutograd"
)
_library.impl("fused", _with_autograd, "Autograd")
torch.library.register_fake("opcost::fused", _shapes, lib=_library)
torch.library.register_vmap("opcost::fused", _vmap, lib=_library)
