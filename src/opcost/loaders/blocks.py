"""Finding a model's repeated blocks, which are the units of checkpointing and of sharding."""

from __future__ import annotations

from collections import Counter

from torch import nn


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the outermost modules that have weights and share a list with another module of their class."""
    blocks: list[nn.Module] = []
    pending = [model]
    for module in pending:
        children = [child for child in module.children() if any(True for _ in child.parameters())]
        kinds = Counter(map(type, children)) if isinstance(module, nn.ModuleList | nn.Sequential) else {}
        for child in children:
            is_repeated = kinds.get(type(child), 0) > 1 and not isinstance(child, nn.ModuleList)
            (blocks if is_repeated else pending).append(child)
    return list(dict.fromkeys(blocks))
