"""Freeze weights: do once the work that depends only on them, and pack them for the product kernels."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from opcost.backends.cpu.huge_pages import in_huge_pages
from opcost.graph.aliasing import Aliasing
from opcost.graph.builder import GraphBuilder
from opcost.graph.kinds import KINDS
from opcost.graph.kinds.record import Packing
from opcost.graph.nodes import Effects, base_and_offset, is_tensor, origin_of, spec_of
from opcost.graph.passes import is_deterministic
from opcost.graph.regions import GraphStep, Region, TorchCall
from opcost.graph.runner import GraphFunction, WrapperCodegen
from opcost.graph.widths import FLOAT, Widths, layer_of
from opcost.lowering.fragment import leaves
from opcost.lowering.sizes import Symbolic
from opcost.torch_private.dispatch import unobserved
from opcost.torch_private.kernels import without_autocast
from opcost.torch_private.tensor_state import base_of, total_version, version_of

_SOURCE, _SOURCE_BYTES = "_opcost_weight", "_opcost_weight_bytes"


class PackedWeights:
    """A cache that packs each parameter once for all graphs. An entry lives while a graph uses it."""

    def __init__(self) -> None:
        self._cache: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()
        self._kept: dict[Any, Tensor] | None = None

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """Keep each copy until the block ends, for graphs that are linked again and again."""
        self._kept = {}
        try:
            yield
        finally:
            self._kept = None

    def pack(self, weight: Tensor, packer: Callable[..., Tensor], *options: Any) -> Tensor:
        """Return `packer(weight, *options)`, or an equal copy that the cache has.

        A view of a parameter is found without packing it. Any other weight is found by its copy's bytes.
        """
        source, packed = getattr(base_of(weight), _SOURCE, None), None
        if source is not None and isinstance(owner := source(), nn.Parameter):
            layout = weight.data_ptr(), weight.shape, weight.stride(), weight.dtype
            key: Any = id(owner), version_of(owner), layout, packer, options
        else:
            packed = packer(weight, *options).contiguous()
            key = packed.shape, packed.dtype, hashlib.blake2b(packed.view(torch.uint8).numpy().data).digest()
        if (found := self._cache.get(key)) is None:
            found = self._cache[key] = in_huge_pages(packer(weight, *options) if packed is None else packed)
            setattr(found, _SOURCE_BYTES, weight.nbytes)
        if self._kept is not None:
            self._kept[key] = found
        return found


def source_bytes(packed: Tensor) -> int:
    """Return the size of the weight that a packed copy was made from, or 0 for any other tensor."""
    return getattr(packed, _SOURCE_BYTES, 0)


def _held(weight: Tensor) -> Tensor:
    """Return a tensor on a weight's memory, which another thread's `weight.data = ...` leaves alone."""
    setattr(held := weight.data, _SOURCE, weakref.ref(weight))
    return held


class _FrozenEntry(NamedTuple):
    """The values that were computed from one model's weights."""

    state: tuple[int, ...]
    """The sum of the weights' versions, and their addresses. A change makes the entry stale."""
    values: Sequence[Tensor]
    kept: list[Any]
    """Weak references that evict the entry, and the weights' memory, so that no address is reused."""


class FrozenValues:
    """A cache of what a graph computes from weights alone, with an entry for each live model.

    Calling it on the weights returns the values, which are computed again if a weight has changed.
    """

    def __init__(self, compute: GraphFunction) -> None:
        self._compute = compute
        self._cache: dict[tuple[int, ...], _FrozenEntry] = {}

    def __call__(self, *weights: Tensor) -> Sequence[Tensor]:
        key, state = tuple(map(id, weights)), (total_version(weights), *map(Tensor.data_ptr, weights))
        if (known := self._cache.get(key)) is None or known.state != state:
            self._cache.pop(key, None)
            with unobserved(), without_autocast(), torch.inference_mode(False), torch.no_grad():
                held = list(map(_held, weights))
                values = self._compute(*held)
            watchers = [weakref.ref(weight, lambda _: self._cache.pop(key, None)) for weight in weights]
            state = (state[0], *map(Tensor.data_ptr, held))
            known = self._cache[key] = _FrozenEntry(state, values, [*watchers, *held])
        return known.values

    def tensors(self) -> list[Tensor]:
        """Return every tensor in the cache."""
        return [tensor for known in list(self._cache.values()) for tensor in known.values]

    def clear(self) -> None:
        """Free the values. A later call computes them again."""
        self._cache.clear()


def _frozen_nodes(graph: Graph, aliasing: Aliasing) -> set[Node]:
    """Return the nodes whose values depend only on constants and on weights that never change."""
    frozen: set[Node] = set()
    for node in graph.nodes:
        if node.op == "placeholder":
            fixed = node.meta.get("weight") and is_tensor(node) and node not in aliasing.writes
            fixed = (
                fixed and (node not in aliasing.exposed) and Symbolic not in map(type, spec_of(node).shape)
            )
        else:
            arguments = leaves((node.args, tuple(node.kwargs.values())))
            fixed = node.op == "get_attr" or (is_deterministic(node) and not origin_of(node).needs_grad)
            fixed = fixed and frozen.issuperset(node.all_input_nodes) and Symbolic not in map(type, arguments)
            fixed = fixed and (aliasing.is_private(node) or aliasing.base(node) is not node)
        if fixed:
            frozen.add(node)
    return frozen


def _packings(region: Region, frozen: set[Node], widths: Widths) -> list[Packing]:
    kind, layer = KINDS[region.kind], layer_of(region)
    bits = widths.of(layer) if layer else FLOAT
    if bits < FLOAT and (roundings := kind.roundings(region, frozen, f"int{bits} groups")):
        return roundings
    return kind.packings(region, frozen) if widths.packs_floats else []


def _pack_weights(
    region: Region, packings: list[Packing], builder: GraphBuilder, packed: PackedWeights
) -> list[GraphStep]:
    """Make a region read packed copies of its frozen weights, and return the steps that pack them."""
    steps: list[GraphStep] = []
    for weight, packer, options, format in packings:
        region.format = format
        if weight not in region.packed:
            call = region.nodes[0]
            with builder.graph.inserting_before(call):
                arguments = weight, packer, *options
                copy = builder.opaque(packed.pack, arguments, {}, None, origin_of(call), Effects.NONE)
            region.packed[weight] = copy
            steps.append(TorchCall(copy))
    if region.packed:
        operands = [node for job in KINDS[region.kind].jobs(region) for node in job.operands]
        region.inputs = [node for node in operands if node not in region.outputs]
    return steps


def freeze_weights(
    graph: Graph, steps: Sequence[GraphStep], packed: PackedWeights, widths: Widths
) -> tuple[list[GraphStep], FrozenValues | None]:
    """Move the steps that depend only on weights into a `FrozenValues`.

    Returns the steps that are left for each call, the first of which fetches the frozen values, and that
    cache. The cache is None if nothing could be frozen. The graph gains nodes, and the given steps stay as
    they are.
    """
    builder, frozen = GraphBuilder(graph), _frozen_nodes(graph, Aliasing(graph))
    once: list[GraphStep] = []
    always: list[GraphStep] = []
    for step in steps:
        if frozen.issuperset((*step.nodes, *step.outputs)) and all(map(is_tensor, step.outputs)):
            once.append(step)
            continue
        if isinstance(step, Region) and not step.needs_grad:
            step = replace(step, packed={})
            once += _pack_weights(step, _packings(step, frozen, widths), builder, packed)
        always.append(step)
    if not once:
        return always, None
    needed = {base_and_offset(node)[0] for step in always for node in step.inputs}
    kept = [node for step in once for node in step.outputs if node in needed]
    bases = dict.fromkeys(base_and_offset(node)[0] for step in once for node in step.inputs)
    weights = [node for node in bases if node.op == "placeholder"]
    values = FrozenValues(WrapperCodegen(graph, once, native=True, kept=kept).function(weights, kept))
    with graph.inserting_before(graph.output_node()):
        origin = origin_of(once[0].nodes[0])._replace(operation="frozen weights")
        call = builder.opaque(values, weights, {}, None, origin, Effects.READS)
    call.meta["frozen_values"] = kept
    return [TorchCall(call), *always], values
