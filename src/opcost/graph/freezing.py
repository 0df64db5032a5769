"""Freeze weights: do once the work that depends only on them, and pack them for the product kernels."""

from __future__ import annotations

import hashlib
import weakref
from array import array
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from opcost.backends.cpu.huge_pages import in_huge_pages
from opcost.backends.storages import extent, hold
from opcost.graph.aliasing import Aliasing
from opcost.graph.builder import GraphBuilder
from opcost.graph.kinds import KINDS, job_inputs
from opcost.graph.kinds.record import Packing
from opcost.graph.nodes import Effects, base_and_offset, is_tensor, origin_of, spec_of
from opcost.graph.passes import is_deterministic
from opcost.graph.regions import FrozenNodes, GraphStep, Region, TorchCall
from opcost.graph.runner import GraphFunction, WrapperCodegen, can_run_natively
from opcost.graph.widths import FLOAT, Widths, layer_of
from opcost.lowering.fragment import leaves
from opcost.lowering.sizes import Symbolic, hint
from opcost.torch_private.dispatch import unobserved
from opcost.torch_private.kernels import without_autocast
from opcost.torch_private.tensor_state import base_of, total_version, version_of

_SOURCE, _SOURCE_BYTES = "_opcost_weight", "_opcost_weight_bytes"


class PackedWeights:
    """A cache that packs each parameter once for all graphs. An entry lives while a graph uses it."""

    def __init__(self) -> None:
        self._cache: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()
        self._kept: dict[Hashable, Tensor] | None = None

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """Keep each copy until the block ends, for graphs that are linked again and again."""
        self._kept = {}
        try:
            yield
        finally:
            self._kept = None

    def pack(self, weight: Tensor, packer: Callable[..., Tensor], *options: Hashable) -> Tensor:
        """Return `packer(weight, *options)`, or an equal copy that the cache has.

        A view of a parameter is found without packing it. Any other weight is found by its copy's bytes.
        """
        source, packed = getattr(base_of(weight), _SOURCE, None), None
        if source is not None and isinstance(owner := source(), nn.Parameter):
            layout = weight.data_ptr(), weight.shape, weight.stride(), weight.dtype
            key: Hashable = id(owner), version_of(owner), layout, packer, options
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


class FrozenTensors:
    """The frozen values for a call, with a table of the addresses of the tensors that native code reads.

    Finding and checking a tensor's address takes four calls into torch, and a model has hundreds of weights.
    """

    def __init__(self, values: Sequence[Tensor], addressed: Sequence[Tensor], extents: Sequence[int]) -> None:
        """Hold the storage of each `addressed` tensor, and check that it has its extent in bytes."""
        self.values = values
        self._storages: list[torch.UntypedStorage] = []
        self._addresses = [hold(*pair, self._storages) for pair in zip(addressed, extents, strict=True)]
        self._sizes = list(map(torch.UntypedStorage.nbytes, self._storages))
        self._table = array("q", self._addresses)
        self.addresses_end = self._table.buffer_info()[0] + 8 * len(self._table)

    def starts_with(self, weights: Sequence[Tensor]) -> bool:
        """Return whether the table's first addresses are still those of these weights."""
        count = len(weights)
        if list(map(Tensor.data_ptr, weights)) != self._addresses[:count]:
            return False
        return list(map(torch.UntypedStorage.nbytes, self._storages[:count])) == self._sizes[:count]


@dataclass
class _FrozenEntry:
    """The values that were computed from one model's weights."""

    state: tuple[int, ...]
    """The sum of the weights' versions, and their addresses. A change makes the entry stale."""
    values: Sequence[Tensor]
    kept: list[object]
    """Weak references that evict the entry, and the weights' memory, so that no address is reused."""
    latest: FrozenTensors | None = None


class FrozenValues:
    """A cache of what a graph computes from weights alone, with an entry for each live model."""

    def __init__(self, compute: GraphFunction, addressed: Sequence[int], extents: Sequence[int]) -> None:
        """`addressed` indexes the values that native code reads. `extents` is as `FrozenTensors` takes it."""
        self._compute, self._addressed, self._extents = compute, addressed, extents
        self._cache: dict[tuple[int, ...], _FrozenEntry] = {}

    def __call__(self, weights: Sequence[Tensor], read_in_place: Sequence[Tensor]) -> FrozenTensors:
        """Return the values, which are computed again if one of the `weights` has changed.

        The table of addresses starts with those of the weights that native code reads in place.
        """
        entry = self._entry(weights)
        tensors = entry.latest
        if tensors is None or not tensors.starts_with(read_in_place):
            addressed = [*read_in_place, *(entry.values[index] for index in self._addressed)]
            tensors = entry.latest = FrozenTensors(entry.values, addressed, self._extents)
        return tensors

    def _entry(self, weights: Sequence[Tensor]) -> _FrozenEntry:
        key, state = tuple(map(id, weights)), (total_version(weights), *map(Tensor.data_ptr, weights))
        if (known := self._cache.get(key)) is None or known.state != state:
            self._cache.pop(key, None)
            with unobserved(), without_autocast(), torch.inference_mode(False), torch.no_grad():
                held = list(map(_held, weights))
                values = self._compute(*held)
            watchers = [weakref.ref(weight, lambda _: self._cache.pop(key, None)) for weight in weights]
            state = (state[0], *map(Tensor.data_ptr, held))
            known = self._cache[key] = _FrozenEntry(state, values, [*watchers, *held])
        return known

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
        if _is_fixed_weight(node, aliasing) or _is_fixed_result(node, frozen, aliasing):
            frozen.add(node)
    return frozen


def _is_fixed_weight(node: Node, aliasing: Aliasing) -> bool:
    if not (node.op == "placeholder" and node.meta.get("weight") and is_tensor(node)):
        return False
    if node in aliasing.writes or node in aliasing.exposed:
        return False
    return not _is_symbolic(spec_of(node).shape)


def _is_fixed_result(node: Node, frozen: set[Node], aliasing: Aliasing) -> bool:
    """Return whether a node is a constant, or always makes the same value of `frozen` ones."""
    if node.op != "get_attr" and (not is_deterministic(node) or origin_of(node).needs_grad):
        return False
    if not frozen.issuperset(node.all_input_nodes) or _is_symbolic((node.args, tuple(node.kwargs.values()))):
        return False
    return aliasing.is_private(node) or aliasing.base(node) is not node


def _is_symbolic(values: tuple[object, ...]) -> bool:
    return any(isinstance(leaf, Symbolic) for leaf in leaves(values))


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
        region.inputs = job_inputs(region)
    return steps


def freeze_weights(
    graph: Graph, steps: Sequence[GraphStep], packed: PackedWeights, widths: Widths
) -> tuple[list[GraphStep], FrozenValues | None]:
    """Move the steps that depend only on weights into a `FrozenValues`.

    Returns the steps that are left for each call, the first of which fetches the frozen values, and that
    cache. The cache is None if nothing could be frozen. The graph gains nodes, and the given steps stay as
    they are.
    """
    builder, aliasing = GraphBuilder(graph), Aliasing(graph)
    frozen = _frozen_nodes(graph, aliasing)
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
    needed = _bases_read_by(always)
    kept = [node for step in once for node in step.outputs if node in needed]
    weights = [node for node in _bases_read_by(once) if node.op == "placeholder"]
    extents = _native_extents(always)
    in_place = []
    if weights:  # An entry ends with these. One with none would hold a model's other weights for ever.
        in_place = [n for n in extents if _is_fixed_weight(n, aliasing) and not aliasing.may_change(n)]
    indices = [index for index, node in enumerate(kept) if node in extents]
    addressed = [*in_place, *(kept[index] for index in indices)]
    compute = WrapperCodegen(graph, once, native=True, kept=kept).function(weights, kept)
    values = FrozenValues(compute, indices, [extents[node] for node in addressed])
    with graph.inserting_before(graph.output_node()):
        origin = origin_of(once[0].nodes[0])._replace(operation="frozen weights")
        call = builder.opaque(values, (weights, in_place), {}, None, origin, Effects.READS)
    return [TorchCall(call, frozen=FrozenNodes(kept, addressed)), *always], values


def _bases_read_by(steps: Iterable[GraphStep]) -> dict[Node, None]:
    return dict.fromkeys(base_and_offset(node)[0] for step in steps for node in step.inputs)


def _native_extents(steps: Iterable[GraphStep]) -> dict[Node, int]:
    """Return the bytes that native code may read of each of its operands whose layout never varies."""
    extents = {}
    for node in _bases_read_by(filter(can_run_natively, steps)):
        if not is_tensor(node):  # A packed weight has no spec, and is ours.
            extents[node] = 0
        elif not _is_symbolic(layout := spec_of(node)[:2]):
            shape, strides = (list(map(hint, sizes)) for sizes in layout)
            extents[node] = extent(shape, strides, spec_of(node).dtype)
    return extents
