"""The library's kernels by name, which is how a torch.compile graph refers to one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

Operands = tuple[Tensor | None, ...]
"""The tensors of a call of a library kernel, with None for one that is left out, such as a bias."""
Options = tuple[object, ...]
"""The other arguments of a call of a library kernel."""


class RegisteredKernel(NamedTuple):
    """The two forms of one of the library's functions."""

    definition: Callable[..., Any]
    """The plain torch code, called as `definition(*operands, *options)`."""
    run: Callable[[Operands, Options], Any]
    """The fused form."""


LIBRARY_KERNELS: dict[str, RegisteredKernel] = {}
