"""What a report holds about the work and the cache of a perfect implementation, as opposed to this code's."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from opcost.reports.ranks import Phase

# The bits of one cached value. NVFP4 has a one-byte scale for each 16 values.
CACHE_BITS = {"float32": 32, "bfloat16": 16, "float16": 16, "float8": 8, "int8": 8, "float4": 4.5, "int4": 4}


@dataclass(frozen=True)
class LeastWork:
    """The part of one entry's work that no implementation of the model can avoid."""

    phase: Phase  # "forward", "backward", "recompute" or "optimizer".
    module: str  # As in named_modules().
    op: str  # Such as "aten.addmm".
    macs: Mapping[str, int] = field(default_factory=dict, hash=False)  # By the narrowest dtype possible.
    bytes: int = 0  # Of weights, cache, optimizer state and inputs, each moved once in a step.


@dataclass(frozen=True)
class CacheLayers:
    """The layers of a cache that share a window."""

    bytes_per_token: float  # In one sequence, over all these layers.
    window: int | None = None  # The most tokens that they keep. None: all.


@dataclass(frozen=True)
class KVCache:
    """A key-value cache, as a serving engine holds it.

    A layer with a sliding window keeps only the window's tokens. Latent attention keeps its latents, and
    sparse attention its indexer's keys too. transformers 4 caches latent attention's expanded keys, so those
    are counted with it. What the counted code holds beyond this is "other" in the report's memory.
    """

    dtype: str  # The dtype of its keys and values.
    batch: int  # The number of sequences.
    tokens: int  # In each sequence, at the end of the count.
    layers: tuple[CacheLayers, ...] = ()  # The layers that grow with the sequence.
    state_bytes: int = 0  # What each sequence holds at any length: recurrent state and an encoder's keys.
    working_bytes: int = 0  # What the engine needs beside it: the largest layer's input and output.
    positions: int | None = None  # The longest sequence that the model's config allows.
    chunk_bytes: int = 0  # The most that ``working_bytes`` can be, as an engine runs tokens in chunks.

    @property
    def bytes_per_token(self) -> int:
        """What one token adds to a sequence while no window is full."""
        return round(sum(layers.bytes_per_token for layers in self.layers))

    @property
    def bytes(self) -> int:
        """The size of the whole cache at the end of the count."""
        return self.bytes_at(self.tokens)

    def bytes_at(self, tokens: int) -> int:
        """The size of the whole cache when each sequence has this many tokens."""
        grown = sum(part.bytes_per_token * min(tokens, part.window or tokens) for part in self.layers)
        return self.batch * (round(grown) + self.state_bytes)

    def longest_within(self, room: int) -> int | None:
        """The most tokens of each sequence that fit in ``room`` bytes, or None if any number does."""
        tokens, left = 0, room // self.batch - float(self.state_bytes)
        if left < 0:
            return 0
        growing = sorted(self.layers, key=lambda part: part.window or math.inf)
        while growing:
            slope = sum(part.bytes_per_token for part in growing)
            window = growing.pop(0).window
            if window is None or slope * (window - tokens) > left:
                return tokens + int(left // slope)
            left -= slope * (window - tokens)
            tokens = window
        return None
