"""What one example leaves in the cache on disk: the frames that were captured for it, and their verdict.

The key only has to pin what a frame's own fingerprint leaves out, and to keep different models apart.
"""

from __future__ import annotations

import logging
import sys
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from opcost import disk_cache
from opcost.reports.swaps import Swaps
from opcost.runtime.call import state_of
from opcost.torch_private import dynamo_saved_frames, pickling
from opcost.torch_private.dynamo_saved_frames import SavedFrame
from opcost.trials.discovery import Participants
from opcost.version import __version__

_MOST_NEIGHBOURS = 2  # The other models that may share an entry.

log = logging.getLogger("opcost")


class Conditions(NamedTuple):
    """What a verdict's timings depend on, besides the graphs."""

    sizes: list[int] | None = None
    threads: int = 0
    wider: object = None
    """The layers that quantisation has left wider."""


class Entry(NamedTuple):
    """The contents of one file in the cache."""

    frames: Sequence[SavedFrame] = ()
    verdict: Swaps = Swaps((), (), None, None, backward=False)
    timed_under: Conditions = Conditions()
    sound_variants: frozenset[int] = frozenset()
    """The variants of an example of those sizes that passed their check and wrote to no tensor, by number."""

    def beside(self, earlier: Entry) -> Entry:
        """Add an earlier entry's other frames, as a model that differs only in a setting has the same key."""
        others = [frame for frame in earlier.frames if frame not in self.frames]
        if not others:
            return self
        frames = [*self.frames, *others[: _MOST_NEIGHBOURS * len(self.frames)]]
        return self._replace(frames=frames, sound_variants=self.sound_variants & earlier.sound_variants)


def key_for(example: Participants, *options: Any) -> str | None:
    """Return the key of an example's entry, or None if graphs can't be cached."""
    if disk_cache.folder() is None:
        return None
    if not dynamo_saved_frames.CAN_SAVE_FRAMES:
        log.info("graphs aren't cached, as that needs torch 2.14 or newer")
        return None
    call = example.call
    facts = (
        (sys.version, sys.flags.optimize, __version__, disk_cache.source_digest()),
        (torch.__version__, torch.version.git_version, dynamo_saved_frames.compiler_settings()),
        (torch.backends.mkldnn.enabled, torch.backends.cuda.flash_sdp_enabled(), _compiler_and_cpu()),
        (options, example.trains, sorted(example.counters)),
        (getattr(call.model, "__qualname__", ""), len(call.args), sorted(call.kwargs)),
        [(name, type(module).__qualname__, module.training) for module, name in example.names().items()],
        sorted(str((tensor.dim(), tensor.dtype, tensor.device)) for tensor in call.inputs),
        [(t.dtype, t.is_nested or t.shape) for module in example.outermost for t in state_of(module)],
    )
    return f"graphs\n{facts!a}"


def read(key: str) -> Entry:
    """Return the entry for a key, which is empty if there is none."""
    data = disk_cache.read(key)
    return pickling.loads(zlib.decompress(data)) if data else Entry()


def write(key: str, entry: Entry) -> None:
    disk_cache.write(key, zlib.compress(pickling.dumps(entry), level=1))


def _compiler_and_cpu() -> str:
    try:
        from opcost.backends.cpu.target import toolchain
    except (ImportError, OSError):  # Graphs run as plain torch here.
        return ""
    return toolchain()
