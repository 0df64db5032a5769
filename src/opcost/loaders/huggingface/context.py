"""The facts about a transformers model from which its inputs are guessed."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from opcost.loaders.hub import ConfigFile
from opcost.loaders.inputs import InputSpec
from opcost.loaders.workload import Request
from opcost.runtime.tensors import distinct_bytes

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

_TOKENS = 128
_SMALL_BYTES = 2 << 30  # A model may fall back to the CPU only if its weights are at most this size.


@dataclass(frozen=True)
class ModelContext:
    """A model, its config file and the user's options, with the sizes that follow from them."""

    model: PreTrainedModel
    file: ConfigFile
    request: Request

    @property
    def config(self) -> PretrainedConfig:
        return self.model.config

    @property
    def name(self) -> str:
        return type(self.model).__name__

    @cached_property
    def accepted(self) -> Mapping[str, inspect.Parameter]:
        """The named parameters of the model's ``forward``."""
        parameters = inspect.signature(self.model.forward).parameters
        return {name: p for name, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}

    @property
    def required(self) -> list[str]:
        return [name for name, parameter in self.accepted.items() if parameter.default is parameter.empty]

    @property
    def batch(self) -> int:
        return self.request.batch_size

    @cached_property
    def text_config(self) -> PretrainedConfig:
        return self.config.get_text_config(decoder=True)

    @property
    def positions(self) -> int | None:
        """The longest text that the config allows, in tokens, if it sets a limit."""
        keys = ("max_target_positions", "max_position_embeddings")
        limit = next(filter(None, (getattr(self.text_config, key, None) for key in keys)), None)
        return limit if isinstance(limit, int) and limit > 0 else None

    @property
    def tokens(self) -> int:
        return self.request.seq or min(_TOKENS, self.positions or _TOKENS)

    @property
    def decodes(self) -> bool:
        """Whether the model has a decoder that takes its own token ids."""
        return (
            bool(getattr(self.config, "is_encoder_decoder", False)) and "decoder_input_ids" in self.accepted
        )

    @cached_property
    def may_use_cpu(self) -> bool:
        """Whether the model is small, and the user named no device."""
        return self.request.device is None and distinct_bytes(list(self.model.parameters())) <= _SMALL_BYTES

    def part(self, *names: str) -> PretrainedConfig:
        """Return the first of these nested configs that exists, or else the model's own config."""
        parts = (getattr(self.config, name, None) for name in names)
        return next((part for part in parts if hasattr(part, "model_type")), self.config)

    def placeholder(self, medium: str) -> int | None:
        """Return the token id that stands in the text for a piece of an "image" or of "audio", if any."""
        tokens = (getattr(self.config, f"{medium}_token_{key}", None) for key in ("id", "index"))
        return next((token for token in tokens if isinstance(token, int)), None)

    def spec(self, *shape: int, dtype: str | None = None) -> InputSpec:
        """Return the spec of a batch of tensors, each with this shape."""
        return InputSpec((self.batch, *shape), dtype)
