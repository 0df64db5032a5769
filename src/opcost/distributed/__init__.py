"""Combining the reports of many ranks."""

from opcost.distributed.gathering import gather

__all__ = ["gather"]
