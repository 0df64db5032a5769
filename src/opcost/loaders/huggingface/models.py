"""Choosing the transformers class for a config, and building a model of that class."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from opcost.errors import OpcostError
from opcost.loaders.allocation import creating
from opcost.loaders.failures import cause
from opcost.loaders.hub_guard import safetensors_only
from opcost.loaders.huggingface.configs import needs_remote_code
from opcost.loaders.workload import Request

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel


def build(
    transformers: ModuleType, source: str, config: PretrainedConfig, request: Request, device: torch.device
) -> PreTrainedModel:
    """Build a model with random weights or, with ``--pretrained``, load its own from safetensors."""
    dtype = config.dtype
    factory = _factory(transformers, source, config, request)
    trust = {"trust_remote_code": request.trust_remote_code} if hasattr(factory, "from_config") else {}
    if request.pretrained:
        try:
            with safetensors_only():
                model = factory.from_pretrained(
                    source, config=config, dtype=dtype, use_safetensors=True, **trust
                )
        except OSError as error:
            raise OpcostError(
                f"got no safetensors for {source}, and won't unpickle other weights; leave out --pretrained"
            ) from error
        return model.to(device)
    # Building or loading in the dtype, not casting afterwards, keeps float32 buffers such as rotary ones.
    try:
        with creating(device, dtype), safetensors_only():  # A config can name a backbone's checkpoint.
            model = factory.from_config(config, **trust) if trust else factory(config)
            return model.to(device)
    except (
        ValueError,
        TypeError,
        LookupError,
        ArithmeticError,
        AttributeError,
        AssertionError,
        OSError,
    ) as error:
        fix = "check its config.json and --set" if request.settings else "check its config.json"
        raise OpcostError(f"transformers can't build {source} ({cause(error)}); {fix}") from error


def untie_head(written: dict[str, Any], model: PreTrainedModel) -> None:
    """Untie the head if the config says to. T5's family ties it regardless, until a checkpoint is loaded."""
    if written.get("tie_word_embeddings") is False and getattr(model.config, "tie_word_embeddings", False):
        head = model.get_output_embeddings()
        if head is not None and head.weight is model.get_input_embeddings().weight:
            head.weight = torch.nn.Parameter(head.weight.detach().clone())


def _factory(transformers: ModuleType, source: str, config: PretrainedConfig, request: Request) -> Any:
    """Return the class that the checkpoint was saved from, with its head, or else the config's usual one."""
    architectures = config.architectures or []
    remote = {
        auto: str(code)
        for auto, code in getattr(config, "auto_map", {}).items()
        if auto.startswith("AutoModel")
    }
    if remote and request.trust_remote_code:
        named = [auto for auto, code in remote.items() if code.rpartition(".")[2] in architectures]
        return getattr(transformers, (named or list(remote))[0])
    for architecture in architectures:
        found = getattr(transformers, architecture, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    kind = type(config)
    if request.image and kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    if kind in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForSeq2SeqLM
    if kind in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
        return transformers.AutoModelForSpeechSeq2Seq
    if (
        kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        and kind not in transformers.MODEL_FOR_MASKED_LM_MAPPING
    ):
        return transformers.AutoModelForCausalLM
    if kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    if remote and kind not in transformers.MODEL_MAPPING:
        raise needs_remote_code(source)
    return transformers.AutoModel
