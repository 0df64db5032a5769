"""Sizing a key-value cache as a serving engine holds it, from the tensors that the model's own cache has.

transformers' cache keeps a whole prompt alive behind a window's view, and copies itself at each step. An
engine holds each entry once, in the dtype that it is told to.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from opcost.counting.kv_caches import cached_tensors
from opcost.lowering.values import dtype_name
from opcost.reports.least_work import CACHE_BITS, CacheLayers, KVCache
from opcost.reports.memory import MemorySample

_PER_TOKEN = re.compile(r"keys|values|(key|value)_cache")  # Tokens are on the last axis but one.
_POOLED = re.compile(r"compressed_states|index\w*keys")  # One entry for each token, or for each few.


class _Held(NamedTuple):
    """A tensor of a cache, with the layer that holds it and its name there."""

    owner: object
    name: str
    tensor: Tensor


def cache_in(
    output: object, is_duplicate: Callable[[Tensor], bool], sharers: Mapping[int, int]
) -> KVCache | None:
    """Describe the cache object in a model's output, if it has one with anything in it.

    ``sharers`` has the layers whose heads an engine would share among ranks, each with how many.
    """
    cache = _cache_object(output)
    if cache is None:
        return None
    held = [item for item in _held(cache) if not is_duplicate(item.tensor)]
    if not held:
        return None
    growing = [(owner, tensor) for owner, name, tensor in held if _PER_TOKEN.fullmatch(name)]
    tokens = max((_length(owner, tensor) for owner, tensor in growing), default=0)
    batch = held[0].tensor.size(0)
    state = 0
    widths: dict[int | None, float] = defaultdict(float)
    layers = getattr(cache, "layers", None) or ()
    ranks = {id(layer): sharers.get(index, 1) for index, layer in enumerate(layers)}
    for owner, name, tensor in held:
        size = tensor.nbytes // batch // min(ranks.get(id(owner), 1), tensor.size(1))
        if _PER_TOKEN.fullmatch(name):
            widths[getattr(owner, "sliding_window", None)] += size / tensor.size(-2)
        elif _POOLED.fullmatch(name) and tokens:
            widths[None] += size / tokens
        else:
            state += size
    typical = growing[0][1] if growing else held[0].tensor
    dtype = dtype_name(typical.dtype)
    return KVCache(dtype, batch, tokens, tuple(CacheLayers(n, window) for window, n in widths.items()), state)


def _cache_object(output: object) -> object | None:
    if isinstance(output, Mapping):
        output = tuple(output.values())
    if not isinstance(output, tuple):
        return None
    return next((v for v in output if "Cache" in type(v).__name__ and hasattr(v, "__dict__")), None)


def _held(cache: Any) -> Iterator[_Held]:
    """Yield each tensor of a cache."""
    if hasattr(cache, "self_attention_cache"):  # The encoder's keys and values don't grow.
        yield from _held(cache.self_attention_cache)
        yield from (_Held(None, "", item.tensor) for item in _held(cache.cross_attention_cache))
        return
    for owner in (cache, *(getattr(cache, "layers", None) or ())):
        for name, value in getattr(owner, "__dict__", {}).items():
            if name == "layers":
                continue
            for tensor in cached_tensors(value, is_inside=True):
                if tensor.dim() > 1 and tensor.numel():
                    yield _Held(owner, name, tensor)


def _length(layer: object, keys: Tensor) -> int:
    """Return the tokens that a layer has seen, which are more than it keeps if it has a window."""
    seen = getattr(layer, "cumulative_length", None)
    return max(seen, keys.size(-2)) if isinstance(seen, int) else keys.size(-2)


def in_dtype(cache: KVCache, dtype: str | None) -> KVCache:
    """Return the cache with its keys and values in another dtype. Recurrent state keeps its own."""
    if dtype is None or cache.dtype not in CACHE_BITS or not cache.layers:
        return cache
    scale = CACHE_BITS[dtype] / CACHE_BITS[cache.dtype]
    layers = tuple(replace(part, bytes_per_token=part.bytes_per_token * scale) for part in cache.layers)
    return replace(cache, dtype=dtype, layers=layers)


def with_cache_held(samples: Sequence[MemorySample], own: KVCache, held: KVCache) -> tuple[MemorySample, ...]:
    """Resize the samples' cache from the model's ``own`` dtype. What it has beyond an engine's is "other"."""
    resized = []
    for sample in samples:
        needed = min(sample.use.cache, own.bytes)
        stored = needed * held.bytes // own.bytes
        use = replace(sample.use, cache=stored, other=sample.use.other + sample.use.cache - needed)
        resized.append(replace(sample, use=use, batch_bytes=sample.batch_bytes + stored - needed))
    return tuple(resized)
