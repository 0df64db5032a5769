"""Run a function on proxies for its tensors, to learn which kernels do its work.

The function's Python runs as it is, so it sees the current globals and attributes. Only its tensor operations
are deferred: each is looked up in the function's trace tree, or recorded there if it is new.
"""

from __future__ import annotations

import copy
from collections.abc import Container, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, is_grad_enabled

from opcost.backends import backend_for
from opcost.compiler.program import COMPUTE_DTYPES
from opcost.errors import FuseError
from opcost.fusion.compiled import RUNS_PLAINLY, run_unfused
from opcost.fusion.kept import give_values, real_of
from opcost.fusion.proxy import (
    KeptProxy,
    Proxy,
    ProxyPool,
    TorchFunction,
    call_plainly,
    escaped_proxy_error,
    make_proxy,
)
from opcost.fusion.recorder import CallSite, ProxyRecording
from opcost.fusion.trace_tree import PathIndex, TraceNode, TraceTree
from opcost.fusion.watchers import DeferredReads, UnseenWrites, memory_of
from opcost.graph.kernel import KNOWN_TYPES
from opcost.lowering.decompositions import replacement_for
from opcost.lowering.fragment import StridedSpec, TensorRef
from opcost.lowering.values import dtype_name
from opcost.torch_private.dispatch import Args, Kwargs, schema_of
from opcost.torch_private.kernels import (
    any_autocast,
    forward_grad_enabled,
    intercepted,
    modes_disabled,
)
from opcost.torch_private.tensor_state import PLAIN_TYPES

MAX_CALLS = 20_000  # of torch functions, in one call of a fused function
_NEEDS_A_TENSOR = frozenset(
    {"requires_grad", "requires_grad_", "grad", "grad_fn", "is_leaf", "backward", "data_ptr"}
    | {"untyped_storage", "numpy", "tolist", "__array__", "__deepcopy__"}
    | {"__reduce_ex__", "__set__", "storage_offset"}
)
_NEEDS_EAGER_AUTOGRAD = ("register_hook", "retain_grad")
_CHANGED_AFTER_USE = "the function goes on to change one of its tensors in place"


class _NeedsTorch(Exception):
    """Raised for a call that is fine in a fused function, but only as plain torch code."""


class Tracer:
    """Follows one call of a function through its trace tree, and adds the nodes that are missing."""

    def __init__(
        self, tree: TraceTree, may_run: bool = True, takes_symbols: bool = False, reaches_arrays: bool = False
    ) -> None:
        """Without `may_run`, a function that would have to run as plain torch code is refused.

        A trace freezes each number that the function takes from a shape. So tensors with symbolic sizes are
        left to plain torch, unless `takes_symbols` says that the caller allows for that. Watching an argument
        for NumPy's writes takes a copy, so a repeated call does that only if the function `reaches_arrays`.
        """
        self.tree, self.node = tree, tree.root
        self.may_run, self._takes_symbols, self._reaches_arrays = may_run, takes_symbols, reaches_arrays
        self.tensors: list[Tensor] = []
        """The real tensors that the function has used so far, as arguments or captured."""
        self.proxies: list[Proxy] = []
        self.symbolic = False
        """Whether a size is one of torch.compile's symbols."""
        self.refusal: FuseError | None = None
        """The first error. It is kept, as the function may catch it and take a path that eager wouldn't."""
        self.is_plain = False
        """Whether the rest of the function runs as plain torch code, its proxies having become real."""
        self._unseen_writes = UnseenWrites()
        self._index: PathIndex | None = None
        self.deferred_reads: DeferredReads | None = None
        """The mode that is in force from the first change to a real tensor until the function returns."""
        self.is_recording = False
        """Whether a new node's torch function is running, so that calls from inside it aren't nodes."""
        self._under_mode = intercepted()
        self.grad_enabled = is_grad_enabled()
        self._forward_grad, self._is_inference = forward_grad_enabled(), torch.is_inference_mode_enabled()

    def begin(self, tensors: list[Tensor]) -> Sequence[Proxy]:
        """Take the path's first node, and return a proxy for each of the function's tensor arguments."""
        starts, default_dtype = self.tree.starts, torch.get_default_dtype()
        key = default_dtype, len(tensors)
        if start := starts.find(tensors, key):
            self.tensors, self.node = tensors, start
            self._unseen_writes.watch(tensors, 0, with_contents=self._reaches_arrays)
            self.proxies = list(map(ProxyPool.acquire, start.pools))
            return self.proxies
        proxies: Sequence[Proxy] = self.call(_arguments, (default_dtype, *tensors), None)
        if not self.is_plain:
            starts.add(tensors, key, self.node)
        return proxies

    def call(self, func: TorchFunction, args: Args, kwargs: Kwargs | None) -> Any:
        """Move to the node for one call of a torch function, and return its result as proxies."""
        if self.is_recording:  # A torch function written in Python has called one of a proxy's methods.
            return func(*args, **kwargs or {})
        if self.is_plain:
            return call_plainly(func, args, kwargs)
        try:
            node = self._next_node(func, args, kwargs)
        except FuseError as error:
            # Kernels take complex tensors only in a product that is viewed as real.
            if not any(tensor.is_complex() for tensor in self.tensors):
                self.refuse(error)
            node = None
        except _NeedsTorch:
            node = None
        if node is None:
            self.run_plainly()
            return call_plainly(func, args, kwargs)
        self.node, proxies = node, self.proxies
        for pool in node.pools:
            proxies.append(pool.acquire())
        if node.written:
            self._defer_reads(node.written)
        if node.container:
            return node.container(map(proxies.__getitem__, node.result))
        if node.place is None:
            return node.result
        if node.rebinds:
            target: Proxy = args[0]
            vars(target)["ref"] = proxies[node.place].ref
        return args[0] if node.rebinds or node.returns_target else proxies[node.place]

    def _next_node(self, func: TorchFunction, args: Args, kwargs: Kwargs | None) -> TraceNode:
        """Find or record the child of the current node for a call."""
        parts: list[object] = [func]
        for value in args:
            parts.append(value.ref if type(value) is Proxy else self._key(value))
        if kwargs:
            for name, value in kwargs.items():
                parts += name, self._key(value)
        if is_grad_enabled() is not self.grad_enabled or any_autocast():
            parts += self.grad_enabled, is_grad_enabled(), forward_grad_enabled(), autocast_state()
        key = tuple(parts)
        try:
            node = self.node.children.get(key)
        except TypeError:
            raise CallSite.of(func).error("an argument is no tensor, number or shape") from None
        if node is None:
            node = self.node.children.setdefault(key, self._record(func, args, kwargs or {}))
        return node

    def run_plainly(self) -> None:
        """Have torch do the work so far, and all that follows. The function's Python goes on where it is."""
        if self.is_plain:
            return
        if not self.may_run:
            self.refuse(FuseError(RUNS_PLAINLY))
        self.is_plain = True
        proxies, self.proxies = self.proxies, []
        if proxies:
            self.check_unchanged()
            with torch.inference_mode(self._is_inference), torch.set_grad_enabled(self.grad_enabled):
                values = run_unfused(self.node, [proxy.ref for proxy in proxies], self.tensors)
                give_values(proxies, values, self.tensors)

    def rescue(self, kept: Sequence[KeptProxy]) -> None:
        """After a failure, have torch compute the tensors that the function has stored, such as a new buffer.

        They get no history: the failure may be that of a checkpoint, which stops at a saved tensor.
        """
        if not kept or self.deferred_reads or self.symbolic:  # A write mustn't be made for the second time.
            return
        proxies, refs = zip(*kept, strict=True)
        with suppress(FuseError, RuntimeError, IndexError):  # The work itself is what fails.
            self.check_unchanged()
            with torch.inference_mode(self._is_inference), torch.no_grad():
                give_values(proxies, run_unfused(self.node, refs, self.tensors), self.tensors)

    def _defer_reads(self, written: Sequence[int]) -> None:
        """From now on, trace every call that reads the memory of the real tensors at these positions."""
        if self.deferred_reads is None:
            self.deferred_reads = DeferredReads(self)
            self.deferred_reads.__enter__()  # type: ignore[no-untyped-call]
        self.deferred_reads.memory.update(memory_of(map(self.tensors.__getitem__, written)))

    def _key(self, value: Any) -> object:
        """Return an argument as part of a node's key."""
        kind = type(value)
        if kind is float:
            if value == 0 or value != value:  # -0.0 must differ from 0.0, and NaN must equal NaN.
                return kind, value.hex()
            return kind, value
        if kind is int or kind is bool:
            return kind, value
        if kind is Proxy:
            return value.ref
        if kind is tuple or kind is list:
            return kind, *map(self._key, value)
        if kind is slice:
            return kind, repr(value)
        if isinstance(value, Tensor):
            return self._tensor_key(real_of(value))
        return kind, value

    def _tensor_key(self, value: Tensor) -> object:
        """Return a real tensor as part of a node's key, and add it to `tensors` if it is new."""
        if value.layout is not torch.strided or value.is_nested or value.is_conj():
            raise _NeedsTorch
        is_ordinary = type(value) in PLAIN_TYPES and not self._under_mode
        if not is_ordinary and not all(type(size) is int for size in value.shape):
            if not self._takes_symbols:
                raise _NeedsTorch
            self.symbolic = True
        position = self._position(value)
        if position == len(self.tensors):
            self.tensors.append(value)
            self._unseen_writes.watch([value], position)
        if is_ordinary:
            return position, value.shape, value.stride(), value.dtype, value.device
        return position, type(value), StridedSpec.of(value)

    def _position(self, tensor: Tensor) -> int:
        """Return a real tensor's position in `tensors`, or the next free one."""
        for position, known in enumerate(self.tensors):
            if known is tensor:
                return position
        return len(self.tensors)

    def real_tensor(self, tensor: Proxy) -> Tensor | None:
        """Return the real tensor behind a proxy, or None for a proxy of a computed tensor."""
        given = [ref for node in self.node.path() for ref in node.given]
        return self.tensors[given.index(tensor.ref)] if tensor.ref in given else None

    def refuse(self, error: FuseError) -> NoReturn:
        """Raise an error, and keep it in case the function catches it."""
        self.refusal = copy.copy(error)  # Without the traceback, which holds the proxies.
        raise error

    def check_unread(self, written: Sequence[Tensor]) -> None:
        """Raise if the function is about to write to a real tensor that it has used.

        The kernel runs after the function has returned, so it would read the new values.
        """
        if self.is_plain:
            return
        targets = set(memory_of(written)) - {None}
        for position, memory in enumerate(memory_of(self.tensors)):
            if memory in targets:
                self._refuse_change(position)

    def check_unchanged(self) -> None:
        """Raise if a tensor that the function has used has changed with no operator."""
        if (position := self._unseen_writes.first_changed()) is not None:
            self._refuse_change(position)

    def _refuse_change(self, position: int) -> None:
        sites = [node.site for node in self.node.path() for _ in node.given]
        if position < len(sites) and (site := sites[position]):
            self.refuse(site.error(_CHANGED_AFTER_USE))

    def _record(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> TraceNode:
        """Run a torch function under the recorder, and make a new child of the current node from it."""
        if self._index is None or self._index.last is not self.node:
            self._index = PathIndex(self.node)
        site, index = CallSite.of(func), self._index
        new = self.tensors[len(index.given) :]
        self._check_recordable(site, index.length, new)
        fresh = [TensorRef(StridedSpec.of(tensor)) for tensor in new]
        given = [*index.given, *fresh]
        rebinds = site.operation == "detach_"
        if rebinds:  # Only a temporary that is no view can lose its history with nobody else seeing that.
            ref = getattr(args[0], "ref", None)
            if ref is None or ref in given or index.base(ref) is not ref:
                raise _NeedsTorch
            func = Tensor.detach

        recording = ProxyRecording(site, self.grad_enabled, make_proxy)
        grad_enabled_here = is_grad_enabled()
        self.is_recording = True
        try:
            with modes_disabled(), torch.set_grad_enabled(grad_enabled_here):
                replace = partial(self._with_new_proxies, recording, given, index.places)
                args = replace(tuple(args))
                kwargs = {name: replace(value) for name, value in kwargs.items()}
                with recording.pushed():
                    result = replacement_for(func)(*args, **kwargs)
        finally:
            self.is_recording = False
        if any(schema_of(entry.op).name == "aten._conj" for entry in recording.calls):
            raise _NeedsTorch

        node = TraceNode(self.node, site, recording.calls, fresh, rebinds=rebinds)
        _set_result(node, site, result, index.places)
        index.add(node)
        targets: set[TensorRef] = set()
        for entry in node.entries:
            targets.update(map(index.base, schema_of(entry.op).written(entry.args, entry.kwargs)))
        node.written = [at for at, ref in enumerate(given) if ref in targets]
        node.returns_target = bool(targets and args) and result is args[0]
        return node

    def _check_recordable(self, site: CallSite, length: int, new: Sequence[Tensor]) -> None:
        """Raise unless a call, with these new real tensors, can join a path of this length."""
        if length > MAX_CALLS:
            raise site.error(
                f"the function has more than {MAX_CALLS:,} operations (fuse the body of its loop)"
            )
        if site.operation in _NEEDS_A_TENSOR:
            raise site.error("inside a kernel there is no such tensor")
        if torch.is_inference_mode_enabled() != self._is_inference:
            raise _NeedsTorch
        if self.grad_enabled and not is_grad_enabled() and self._forward_grad and not forward_grad_enabled():
            raise site.error("it is inside an autograd.Function, whose own backward would be lost")
        turns_gradients_on = is_grad_enabled() and not self.grad_enabled
        if turns_gradients_on or site.operation in _NEEDS_EAGER_AUTOGRAD or not all(map(_has_kernels, new)):
            raise _NeedsTorch

    def _with_new_proxies(
        self, recording: ProxyRecording, given: Sequence[TensorRef], live: Container[TensorRef], value: Any
    ) -> Any:
        """Replace each tensor in an argument by a proxy that the recording knows."""
        if type(value) in (tuple, list):
            return type(value)(self._with_new_proxies(recording, given, live, item) for item in value)
        if not isinstance(value, Tensor):
            return value
        if not isinstance(value, Proxy):
            return recording.proxy(given[self._position(real_of(value))])
        if value.ref not in live:
            raise escaped_proxy_error(recording.site)
        return recording.proxy(value.ref)


def _arguments(default_dtype: torch.dtype, *tensors: Tensor) -> Sequence[Tensor]:
    """Stands for the call of the fused function itself, which is the first node of every path."""
    return tensors


_arguments.__name__ = "the call"


def _set_result(node: TraceNode, site: CallSite, result: Any, places: dict[TensorRef, int]) -> None:
    """Store in a node how to rebuild its result from a later call's proxies, which lie at `places` so far."""
    several = isinstance(result, tuple | list) and any(isinstance(item, Tensor) for item in result)
    if not (several or isinstance(result, Tensor)):
        node.result = result
        return
    tensors = result if several else [result]
    if not all(isinstance(tensor, Proxy) for tensor in tensors):
        raise site.error("it gives something that a kernel can't")
    refs = [tensor.ref for tensor in tensors]
    new = [ref for ref in dict.fromkeys(refs) if ref not in places]
    new_places = {ref: place for place, ref in enumerate(new, len(places))}
    found = tuple(places[ref] if ref in places else new_places[ref] for ref in refs)
    node.pools = list(map(ProxyPool, new))
    if several:
        kind = type(result)  # One of torch's named tuples takes a sequence, and no iterator.
        node.result = found
        node.container = kind if kind in (tuple, list) else lambda items: kind(tuple(items))
    else:
        [node.place] = found


def autocast_state() -> tuple[torch.dtype | None, ...]:
    """Return autocast's dtype for the CPU and for CUDA, or None where it is off."""
    kinds = ("cpu", "cuda")
    return tuple(
        torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None for kind in kinds
    )


def _has_kernels(tensor: Tensor) -> bool:
    """Return whether kernels take a tensor of this class, dtype, shape and device."""
    has_dtype = dtype_name(tensor.dtype.to_real()) in COMPUTE_DTYPES
    known = type(tensor) in KNOWN_TYPES and has_dtype and 0 not in StridedSpec.of(tensor).shape
    # A CPU number may stand beside CUDA tensors, and shouldn't load the CPU's back end.
    is_number = tensor.is_cpu and not tensor.dim()
    return known and (tensor.is_meta or is_number or backend_for(tensor.device) is not None)
