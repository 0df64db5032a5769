"""Limits on what a file or an option may ask for, so that a refusal comes before the long work."""

from __future__ import annotations

import json
import re
from typing import Any

from opcost.errors import OpcostError

NESTING = 100  # Levels of a JSON file, and of the modules in a .pt2 file.
CONFIG_BYTES = 32_000_000
GRAPH_BYTES = 500_000_000
LAYERS = 2_000
LABELS = 1_000_000
MODULES = 200_000
DECODED_TOKENS = 100_000
RANKS = 100_000
IMAGE_SIDE = 16_384
AUDIO_SECONDS = 36_000

_LAYER_KEY = re.compile(r"(n|num)_(\w+_)?layers?|(en|de)coder_layers|depths?|layers_per_block")


def read_json(data: bytes, name: object) -> Any:
    """Parse JSON. Raise ValueError if it is invalid, and OpcostError if it is nested too deeply."""
    too_deep = OpcostError(f"{name} is nested more than {NESTING} levels deep, which is the limit")
    try:
        contents = json.loads(data)
    except RecursionError as error:
        raise too_deep from error
    level = [contents]
    for _ in range(NESTING + 1):
        containers = (item.values() if isinstance(item, dict) else item for item in level if _nests(item))
        level = [inner for container in containers for inner in container if _nests(inner)]
    if level:
        raise too_deep
    return contents


def check_size(size: int, limit: int, name: object) -> None:
    if size > limit:
        raise OpcostError(f"{name} has {size:,} bytes, and the limit is {limit:,}")


def check_counts(settings: dict[str, Any]) -> None:
    """Refuse settings with more layers or labels than can be built."""
    for key, value in settings.items():
        if isinstance(value, dict):
            check_counts(value)
        name = key.rpartition(".")[2]
        if name != "num_labels" and not _LAYER_KEY.fullmatch(name):
            continue
        limit = LABELS if name == "num_labels" else LAYERS
        numbers = value if isinstance(value, list | tuple) else [value]
        for number in numbers:
            if isinstance(number, int) and number > limit:
                raise OpcostError(f"{key} is {number:,}, and the limit is {limit:,}")


def _nests(value: object) -> bool:
    return isinstance(value, dict | list)
