"""How ``--tp``, ``--ep`` and ``--fsdp`` arrange a cluster's ranks.

If ``--ep`` asks for more ranks than ``--tp`` has, each further group runs a batch of its own, and the groups
exchange tokens.
"""

from __future__ import annotations

from dataclasses import dataclass

from opcost.errors import OpcostError
from opcost.loaders import limits
from opcost.loaders.workload import Request


@dataclass(frozen=True)
class Cluster:
    """Groups of tensor-parallel ranks that each have a batch. Experts are spread over the same ranks."""

    tensor: int
    data: int
    expert: int

    @staticmethod
    def of(request: Request) -> Cluster:
        tensor, expert = request.tp or 1, request.ep or 1
        cluster = Cluster(tensor, request.fsdp or max(expert // tensor, 1), expert)
        if cluster.ranks > limits.RANKS:
            raise OpcostError(
                f"--fsdp and --tp need {cluster.ranks:,} ranks, and the limit is {limits.RANKS:,}"
            )
        if max(tensor, expert) % min(tensor, expert):
            raise OpcostError(
                f"--ep {expert} shares the ranks of --tp {tensor}, so one has to divide the other"
            )
        if cluster.ranks % expert:
            raise OpcostError(f"--ep {expert} has to divide the {cluster.ranks:,} ranks of --fsdp and --tp")
        return cluster

    @property
    def ranks(self) -> int:
        return self.tensor * self.data

    @property
    def expert_batches(self) -> int:
        """How many groups' batches share one set of experts."""
        return max(self.expert // self.tensor, 1)

    @property
    def expert_slices(self) -> int:
        """How many ranks share each expert's inner width."""
        return max(self.tensor // self.expert, 1)
