"""Noticing what a module's Python does besides giving its result."""

from __future__ import annotations

import random
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from opcost.counting.tensors import is_strided, storages_of, tensors_in
from opcost.torch_private import dispatch
from opcost.torch_private.dispatch import Args, Kwargs, Operator


class ModuleState:
    """Some modules' attributes and buffers, and the random generators.

    It is taken in the middle of a user's run, where a ``Snapshot`` would follow hooks to the whole model and to
    a sharding wrapper's freed memory. So it looks only one container deep.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        held = [value for module in modules for value in (vars(module), *vars(module).values())]
        self._containers = [(c, c.copy()) for c in held if isinstance(c, dict | list | set | deque)]
        contents = [item for container, _ in self._containers for item in _contents(container)]
        with dispatch.unobserved():
            tensors = [t.data for t in contents if type(t) is Tensor and is_strided(t) and not t.is_meta]
            self._tensors = [(tensor, tensor.clone()) for tensor in tensors]
            self._random = random.getstate(), torch.get_rng_state()

    def put_back(self) -> bool:
        """Undo every change, and say whether there was one."""
        with dispatch.unobserved():
            containers = [(now, then) for now, then in self._containers if not _holds_the_same(now, then)]
            tensors = [(now, then) for now, then in self._tensors if not torch.equal(now, then)]
            python, generator = self._random
            drew = python != random.getstate() or not torch.equal(generator, torch.get_rng_state())
            for container, contents in containers:
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(contents)
            for tensor, values in tensors:
                with torch.inference_mode(tensor.is_inference()):
                    tensor.copy_(values)
            if drew:
                random.setstate(python)
                torch.set_rng_state(generator)
        return bool(containers or tensors or drew)


def _contents(container: Any) -> Iterable[Any]:
    contents: Iterable[Any] = container.values() if isinstance(container, dict) else container
    return contents


def _holds_the_same(now: Any, then: Any) -> bool:
    return len(now) == len(then) and all(map(is_, _contents(now), _contents(then)))


class _Births(dispatch.Mode):
    """Knows which of the memory that operators allocated is still in use."""

    def __init__(self) -> None:
        super().__init__()
        self.alive: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def dispatch(self, op: Operator, args: Args, kwargs: Kwargs) -> Any:
        out = op(*args, **kwargs)
        old = {id(storage) for tensor in tensors_in(*args) for storage in storages_of(tensor)}
        self.alive.update(s for t in tensors_in(out) for s in storages_of(t) if id(s) not in old)
        return out


def keeps_tensors(function: Callable[[], object]) -> bool:
    """Whether a tensor that ``function`` makes outlives its result: in a global list, say."""
    births = _Births()
    with torch.no_grad(), births.pushed():
        function()
    return bool(births.alive)
