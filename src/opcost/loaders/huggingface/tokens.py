"""Making token ids: ordinary text, and the placeholders that a model replaces with an image or audio."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

from opcost.loaders.guesses import batch_of, dry_run, needs_no_values
from opcost.loaders.huggingface.configs import entries, find
from opcost.loaders.huggingface.context import ModelContext
from opcost.loaders.workload import Workload
from opcost.runtime.tensors import tensors_in

_CPU = torch.device("cpu")
_DISTINCT = 1024
_TYPE_IDS = ("mm_token_type_ids", "token_type_ids")
_TYPES = {"image": 1, "audio": 3}


def ordinary(context: ModelContext, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Make random token ids with no padding and one end token. Varied ids spread over a model's experts."""
    if needs_no_values(shape, device):
        return torch.empty(shape, dtype=torch.int64, device=device)
    text = context.text_config
    size = getattr(text, "vocab_size", None) or 2
    pad, end = (getattr(text, f"{role}_token_id", None) for role in ("pad", "eos"))
    special = [
        value for _, key, value in entries(context.config) if key.endswith(("token_id", "token_index"))
    ]
    plain = [token for token in range(min(size, _DISTINCT)) if token not in special] or [0]
    ids = torch.tensor(plain, device=_CPU)[torch.randint(len(plain), shape, device=_CPU)]
    if isinstance(end, int) and end < size and end != pad and shape and shape[-1] > 1:
        ids[..., -1] = end
    return ids.to(device)


def with_placeholders(
    context: ModelContext, media: list[str], inputs: dict[str, Any], device: torch.device
) -> dict[str, Tensor]:
    """Make ``input_ids`` with a placeholder for each vector of the ``media``, and matching token types."""
    text = ordinary(context, (1, inputs["input_ids"].shape[1]), _CPU)
    if isinstance(start := getattr(context.config, "vision_start_token_id", None), int) and "image" in media:
        text[:, 0] = start
    pieces, types = [text[:, :1]], [torch.zeros_like(text[:, :1])]
    for medium in media:
        length = _vectors(context, medium, inputs) // context.batch
        pieces.append(text.new_full((1, length), context.placeholder(medium) or 0))
        types.append(text.new_full((1, length), _TYPES[medium]))
    made = {"input_ids": torch.cat([*pieces, text[:, 1:]], 1)}
    # The model expands a single placeholder itself, and needs a mask to do so.
    if made["input_ids"].shape[1] == text.shape[1] + len(media):
        made["attention_mask"] = torch.ones_like(made["input_ids"])
    if type_ids := next((name for name in _TYPE_IDS if name in context.accepted), None):
        made[type_ids] = torch.cat([*types, torch.zeros_like(text[:, 1:])], 1)
    return {name: batch_of(row, context.batch, device) for name, row in made.items()}


def _vectors(context: ModelContext, medium: str, inputs: dict[str, Any]) -> int:
    """Count the vectors that the image or audio tower makes from the inputs, by running it."""
    model = context.model
    owners = (model, getattr(model, "model", None))
    getters = (
        getattr(owner, f"get_{medium}_{kind}", None) for owner in owners for kind in ("features", "embeds")
    )
    getter = next((g for g in getters if g and inputs.keys() & inspect.signature(g).parameters), None)
    if getter is None:
        return context.batch  # Such a model expands a single placeholder itself.
    parameters = inspect.signature(getter).parameters
    required = (name for name, parameter in parameters.items() if parameter.default is parameter.empty)
    settings = {name: value for name in required if (value := find(context.config, name))}
    kwargs = settings | {name: value for name, value in inputs.items() if name in parameters}
    results = []
    tower = Workload(model, kwargs=kwargs, may_use_cpu=context.may_use_cpu)
    with tower.running(context.name, backward=False):
        dry_run(lambda **given: results.append(getter(**given)), kwargs)
    result = getattr(results[0], "pooler_output", results[0])
    if isinstance(result, tuple) and not all(isinstance(item, Tensor) for item in result):
        result = result[0]  # The rest are for deeper layers.
    return sum(tensor.shape[:-1].numel() for tensor in tensors_in(result) if tensor.is_floating_point())
