"""`build`, which makes a model and its inputs from the command line's names and options."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from typing import Any

import torch

from opcost.errors import OpcostError
from opcost.loaders.attempts import load_and_run
from opcost.loaders.guesses import dry_run
from opcost.loaders.options import ModelOptions
from opcost.loaders.workload import Workload

log = logging.getLogger("opcost")


def build(
    name: str | PathLike[str],
    *,
    input: str | Sequence[int] | Sequence[str | Sequence[int]] | None = None,
    batch: int | None = None,
    seq: int | str | None = None,
    decode: int | str | None = None,
    image: str | int | tuple[int, int] | None = None,
    audio: str | float | None = None,
    set: Mapping[str, Any] | Sequence[str] | None = None,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    backward: bool = False,
    pretrained: bool = False,
    trust_remote_code: bool = False,
    last_logits: bool = False,
    weight_bits: int | None = None,
    autocast: str | torch.dtype | None = None,
    checkpointing: bool = False,
    lora: int | None = None,
    lora_targets: str | Sequence[str] | None = None,
    optimizer: str | None = None,
    chunked_loss: bool = False,
    cache_dtype: str | torch.dtype | None = None,
    fsdp: int | None = None,
    tp: int | None = None,
    ep: int | None = None,
) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """Build the model and inputs that ``opcost count NAME`` would count.

    The keywords are the command's options. What the command would put in the report's notes is logged to the
    ``opcost`` logger, at INFO level.

    `count` gives the command's figures if you call it under ``torch.no_grad()`` for a forward pass, or with
    ``backward=True`` for a backward pass with no optimizer.

    By default, a transformers model gets 128 tokens of text, on each side if it has an encoder and a decoder.
    A vision model gets the image size of its config or its image processor, and an audio model 16,000
    samples, 1,000 frames or its encoder's own length. A diffusers model gets 77 tokens of text, or 512 if the
    embeddings are wider than 2,048, and 13 latent frames of video. The report shows the shapes that were
    used.

    On the meta device, a model that generates keeps a cache even if its config turns that off. To drop it,
    set ``use_cache`` to False. With ``backward``, LayerDrop is off.

    Args:
        name: The model, as "hf:NAME", "timm:NAME", "torchvision:NAME", "file.py:factory",
            "package.module:factory", a .pt2 file, or a folder with a config.json.
        input: One shape or several to use in place of the default input, such as ``(1, 3, 224, 224)`` or
            ``"input_ids=1x128:int64"``.
        batch: The batch size of the default input.
        seq: The number of tokens of text or, in a model of audio alone, of samples or frames. "32k" is
            32,768.
        decode: Make one call of the model generate this many tokens, against a cache filled from the prompt.
        image: The image's size in pixels, as one side, ``(height, width)`` or ``"448x448"``.
        audio: The length of the audio, in seconds or as text such as ``"500ms"``.
        set: Changes to the config, or arguments for the constructor, as a mapping or as "key=value" texts.
        dtype: The floating-point dtype of the weights and inputs.
        device: The device to build on. For a model built from a config, the default is "meta".
        backward: Whether to put the model in train mode, and give a language model labels.
        pretrained: Whether to load a Hugging Face model's own weights, from safetensors.
        trust_remote_code: Whether code in the model's hub repository may run.
        last_logits: Whether to run a language model's head on the last token only.
        weight_bits: 8 or 4, to store linear layers' weights at that size. The result is for counting only.
        autocast: A 16-bit dtype in which to run the forward pass under autocast.
        checkpointing: Whether to recompute each layer in the backward pass.
        lora: The rank of LoRA adapters to add to the linear layers. This needs peft.
        lora_targets: The names of the layers that get adapters, such as ``["q_proj", "v_proj"]``.
        optimizer: An optimizer's name, such as "adamw". `count` then runs the backward pass and its step.
        chunked_loss: Whether a causal language model computes its loss for a chunk of tokens at a time.
        cache_dtype: The dtype in which to size the key-value cache, such as "fp8".
        fsdp: Make the model one of this many ranks under FSDP2. The result is for counting only.
        tp: Make the model one of this many tensor-parallel ranks, for counting only.
        ep: Spread the experts over this many ranks, for counting only.

    Returns:
        ``(model, args, kwargs)``, ready to pass to `count` or, on a real device, to `profile` and
            `accelerate`.

    Raises:
        OpcostError: The name or an option is invalid, a package is missing, or the model can't be built.
    """
    if not isinstance(name, str | PathLike):
        raise OpcostError(f"build takes a name such as 'timm:resnet50', not {type(name).__name__}")
    options = ModelOptions(
        inputs=_shapes(input),
        batch=batch,
        seq=seq,
        decode=decode,
        image=_text(image),
        audio=_text(audio),
        settings=set,
        dtype=_text(dtype),
        device=_text(device),
        backward=backward,
        pretrained=pretrained,
        trust_remote_code=trust_remote_code,
        last_logits=last_logits,
        weight_bits=weight_bits,
        autocast=_text(autocast),
        checkpointing=checkpointing,
        lora=lora,
        lora_targets=lora_targets,
        optimizer=optimizer,
        chunked_loss=chunked_loss,
        cache_dtype=_text(cache_dtype),
        fsdp=fsdp,
        tp=tp,
        ep=ep,
    )

    def checked(workload: Workload) -> Workload:
        if workload.may_search:  # The inputs are a guess, so see that they run.
            with workload.running(fspath(name), backward=False):
                dry_run(workload.model, workload.kwargs)
        return workload

    workload = load_and_run(fspath(name), options.request(timed=False), checked, with_values=True)
    for note in (*workload.notes, *workload.size_notes):
        log.info("%s", note)
    return workload.model, workload.args, workload.kwargs


def _shapes(given: str | Sequence[int] | Sequence[str | Sequence[int]] | None) -> list[str]:
    """Write one shape, or several, as the values of ``--input``."""
    if isinstance(given, str) or (given and all(isinstance(size, int) for size in given)):
        return [str(given)]
    return [str(shape) for shape in given or ()]


def _text(value: object) -> str | None:
    return None if value is None else str(value)
