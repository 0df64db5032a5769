"""Cost rules for torch.distributed's collectives: the bytes sent, and this rank's share of the additions.

The figures are those of a ring, which sends the least that any algorithm can, whatever the back end runs.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from opcost.costs import Cost
from opcost.counting.registry import formula
from opcost.counting.rules.common import with_bytes, work
from opcost.counting.rules.movement import NOTHING
from opcost.runtime.tensors import distinct_bytes, size, tensors_in
from opcost.torch_private.distributed import group_of


class Transfer(NamedTuple):
    """One rank's traffic in one collective."""

    kind: str
    group_size: int
    bytes: int  # The size of the whole tensor, over all ranks.
    sent_bytes: int


def _names(plain: str, functional: str = "") -> list[str]:
    return [f"c10d.{name}" for name in plain.split()] + [f"_c10d_functional.{n}" for n in functional.split()]


_OPERATORS = {
    "all_reduce": _names(
        "allreduce_ allreduce_coalesced_", "all_reduce all_reduce_ all_reduce_coalesced all_reduce_coalesced_"
    ),
    "all_gather": _names(
        "allgather_ _allgather_base_ allgather_coalesced_ allgather_into_tensor_coalesced_",
        "all_gather_into_tensor all_gather_into_tensor_out all_gather_into_tensor_coalesced",
    ),
    "reduce_scatter": _names(
        "reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_",
        "reduce_scatter_tensor reduce_scatter_tensor_out reduce_scatter_tensor_coalesced",
    ),
    "all_to_all": [*_names("alltoall_ alltoall_base_", "all_to_all_single"), "_dtensor.shard_dim_alltoall"],
    "broadcast": _names("broadcast_", "broadcast broadcast_"),
    "reduce": _names("reduce_"),
    "gather": _names("gather_ gather_into_tensor_"),
    "scatter": _names("scatter_"),
    "send": _names("send", "isend"),
    "recv": _names("recv_ recv_any_source_", "irecv"),
    "send_recv": _names("", "batch_p2p_ops"),
    "barrier": _names("barrier monitored_barrier_"),
}
KINDS = {name: kind for kind, names in _OPERATORS.items() for name in names}
GATHERED_WEIGHTS = "fsdp.split_with_sizes_copy"  # FSDP2 unpacks a layer's whole parameters with it.


def transfer(kind: str, arguments: Mapping[str, Any]) -> Transfer:
    """Return this rank's traffic in a collective of this ``kind``, from its arguments by name."""
    ranks, rank = _place_in_group(arguments)
    pieces = [distinct_bytes(tensor) for tensor in tensors_in(_named(arguments, "input", "tensor"))]
    given = sum(pieces)
    root = arguments.get("root_rank", arguments.get("src", 0))
    whole = given
    if kind == "reduce_scatter":
        sent = given * (ranks - 1) // ranks
    elif kind == "all_reduce":  # A reduce-scatter, then an all-gather.
        sent = 2 * given * (ranks - 1) // ranks
    elif kind == "all_gather":
        results = tensors_in(_named(arguments, "output"))  # They may differ in size.
        whole = sum(map(distinct_bytes, results)) or given * ranks
        sent = given * (ranks - 1)
    elif kind == "all_to_all":
        splits = arguments.get("input_split_sizes") or (pieces if len(pieces) == ranks else [1] * ranks)
        sent = given - given * splits[rank] // max(sum(splits), 1)
    elif kind == "broadcast":  # Each rank passes the tensor on, except the last in the ring.
        sent = 0 if (rank + 1) % ranks == root else given
    elif kind in ("reduce", "gather"):
        whole = given * ranks if kind == "gather" else given
        sent = 0 if rank == root else given
    elif kind == "scatter":  # Only the root has inputs.
        piece = distinct_bytes(_named(arguments, "output"))
        whole = piece * ranks
        sent = piece * (ranks - 1) if rank == root else 0
    elif kind == "send_recv":
        sent = sum(n for n, op in zip(pieces, arguments["op_list"], strict=True) if "send" in op)
    elif kind == "barrier":
        whole = sent = 0
    else:
        sent = given if kind == "send" else 0
    return Transfer(kind, ranks, whole, sent)


def _named(arguments: Mapping[str, Any], *prefixes: str) -> Any:
    """Return the first argument whose name has one of the prefixes, such as input, inputs or input_list."""
    return next((value for name, value in arguments.items() if name.startswith(prefixes)), None)


def _place_in_group(arguments: Mapping[str, Any]) -> tuple[int, int]:
    """Return the size of a collective's process group, and this process's rank in it."""
    group = group_of(_named(arguments, "process_group", "group_name"))
    return group.size(), group.rank()


def _cost(kind: str, *, arguments: Mapping[str, Any], out: object) -> Cost:
    """Return a collective's local cost: its share of the additions, and the bytes that it touches."""
    if kind == "barrier":
        return NOTHING
    inputs = tensors_in(_named(arguments, "input", "tensor"))
    results = tensors_in(_named(arguments, "output"), out)
    if kind == "recv":
        inputs, results = [], inputs
    elif kind == "all_reduce" and not results:
        results = inputs
    ranks, _ = _place_in_group(arguments)
    additions = sum(map(size, inputs)) * (ranks - 1) // ranks if "reduce" in kind else 0
    return with_bytes(work(additions), reads=inputs, writes=results)


for _kind, _operators in _OPERATORS.items():
    _words = "free: it moves data"
    if "reduce" in _kind:
        _words = "(n - 1) / n additions for each element, on each of n ranks"
    formula(" ".join(_operators), _words, by_shape=False)(partial(_cost, _kind))


@formula(
    "_c10d_functional.wait_tensor _c10d_functional._wrap_tensor_autograd _dtensor.mesh_get_process_group "
    "c10d.check_for_nan",
    "free: it waits for a collective, or checks one",
    by_shape=False,
)
def waiting() -> Cost:
    return NOTHING


@formula("fsdp.all_gather_copy_in fsdp.chunk_cat", "free: it packs tensors into one", by_shape=False)
def packing(tensors: Any) -> Cost:
    return Cost(bytes=2 * distinct_bytes(tensors))


@formula(f"{GATHERED_WEIGHTS} fsdp.copy_", "free: it copies", by_shape=False)
def unpacking(whole: Any) -> Cost:
    return Cost(bytes=2 * distinct_bytes(whole))
