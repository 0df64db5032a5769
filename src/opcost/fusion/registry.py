"""The library's kernels by name, which is how a torch.compile graph refers to one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple


class RegisteredKernel(NamedTuple):
    """The two forms of one of the library's functions."""

    definition: Callable[..., Any]
    """The plain torch code, called as `definition(*tensors, *options)`."""
    run: Callable[..., Any]
    """The fused form, called as `run(tensors, options)`."""


LIBRARY_KERNELS: dict[str, RegisteredKernel] = {}
