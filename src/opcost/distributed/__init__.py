"""Reports over many ranks."""

from opcost.distributed.gathering import gather

__all__ = ["gather"]
