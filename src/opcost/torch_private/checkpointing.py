"""Running a model with its activation checkpoints turned off, which torch has no public switch for."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils import checkpoint

from opcost.torch_private.patching import patched

_GENERATORS = ("_checkpoint_without_reentrant_generator_impl", "_checkpoint_without_reentrant_generator")


@contextmanager
def checkpoints_skipped() -> Iterator[None]:
    """Inside, `torch.utils.checkpoint.checkpoint` just calls its function. Other threads see no change."""
    thread = threading.get_ident()
    name = next(name for name in _GENERATORS if hasattr(checkpoint, name))
    generator, apply = getattr(checkpoint, name), checkpoint.CheckpointFunction.apply

    def around_function(*args: Any, **kwargs: Any) -> Any:
        """Return the generator that torch advances before and after it calls the function."""
        if threading.get_ident() != thread:
            return generator(*args, **kwargs)
        return (None for _ in range(1))

    def reentrant(function: Callable[..., Any], keeps_random_state: bool, *args: Any) -> Any:
        if threading.get_ident() != thread:
            return apply(function, keeps_random_state, *args)
        return function(*args)

    with (
        patched(checkpoint, name, around_function),
        patched(checkpoint.CheckpointFunction, "apply", staticmethod(reentrant)),
    ):
        yield
