"""Making a transformers model's inputs from the user's shapes, and from guesses for the rest."""

from __future__ import annotations

from collections.abc import Container
from functools import partial
from itertools import chain
from typing import Any

import torch

from opcost.errors import OpcostError
from opcost.loaders.guesses import Guess, first_that_runs, given_inputs, tensors_of
from opcost.loaders.hub import ConfigFile
from opcost.loaders.huggingface import arguments, tokens
from opcost.loaders.huggingface.context import ModelContext
from opcost.loaders.inputs import InputSpec
from opcost.loaders.workload import Request, Workload, usual_inputs

_LANGUAGE_HEADS = (
    "ForCausalLM",
    "ForMaskedLM",
    "LMHeadModel",
    "ForConditionalGeneration",
    "EncoderDecoderModel",
)
# The default input that each given one makes needless. A model shifts its labels to feed its decoder.
_REPLACES = {
    "inputs_embeds": "input_ids",
    "decoder_inputs_embeds": "decoder_input_ids",
    "labels": "decoder_input_ids",
}


def add_inputs(workload: Workload, file: ConfigFile, request: Request, device: torch.device) -> None:
    """Set the workload's keyword arguments. ``--input`` replaces the main input, or the one that it names."""
    context = ModelContext(workload.model, file, request)
    workload.may_use_cpu = context.may_use_cpu
    guesses = arguments.guesses(context)
    usual = next(guesses)
    shapes = {name: spec.shape[1:] for name, spec in usual.items() if isinstance(spec, InputSpec)}
    given = given_inputs(request, list(shapes), context.accepted or ["input_ids"], context.name)
    if not usual and not given:
        first = next(iter(context.accepted), "NAME")
        raise OpcostError(f"can't tell the input of {context.name}; add --input {first}=SHAPE")
    _check_given(context, given, shapes)
    if given and shapes:
        workload.advice = usual_inputs((1, *shape) for shape in shapes.values())
    elif request.image or request.audio:
        workload.advice = "try another size, or give each tensor's shape with --input"
    else:
        workload.advice = "check the config, or give the shapes and dtypes with --input"
    replaced = {_REPLACES[name] for name in given if name in _REPLACES}
    candidates = [usual] if given.keys() >= shapes.keys() - replaced else chain([usual], guesses)
    merged = (
        {key: value for key, value in guess.items() if key not in replaced} | given for guess in candidates
    )
    inputs = first_that_runs(workload, merged, partial(_inputs, context, device), request)
    workload.kwargs = inputs
    workload.notes += _media_notes(context, inputs)
    sounds = [inputs[name] for name in arguments.SOUNDS if name in inputs]
    if request.audio and any(len(sound) > context.batch for sound in sounds):
        workload.batch = context.batch  # Long audio is cut into windows, and each takes a row of the input.

    text = inputs.get("decoder_input_ids", inputs.get("labels" if context.decodes else "input_ids"))
    if text is not None:
        _check_length(context, text.shape[-1] + (request.decode or 0), workload)
        if request.backward and "labels" in context.accepted and context.name.endswith(_LANGUAGE_HEADS):
            inputs.setdefault("labels", text)


def _inputs(context: ModelContext, device: torch.device, guess: Guess) -> dict[str, Any]:
    """Make the tensors of one guess, adding placeholder tokens for its image or audio."""

    def make(name: str, spec: Any) -> Any:
        if name.endswith("input_ids") and spec.dtype in (None, "int64"):
            return tokens.ordinary(context, spec.shape, device)
        return tensors_of(spec, name, context.model.dtype, device)

    if context.request.audio and "decoder_input_ids" in guess:  # Each window of speech gets its own text.
        windows = next(guess[name].shape[0] for name in arguments.SOUNDS if name in guess)
        guess = guess | {"decoder_input_ids": InputSpec((windows, *guess["decoder_input_ids"].shape[1:]))}
    inputs = {name: make(name, spec) for name, spec in guess.items()}
    if "input_ids" in inputs and not context.request.inputs:
        media = [medium for medium in _media(inputs) if context.placeholder(medium) is not None]
        if media:
            inputs |= tokens.with_placeholders(context, media, inputs, device)
    return inputs


def _media(names: Container[str]) -> list[str]:
    """List which of "image" and "audio" are carried by arguments with these names."""
    carriers = {"image": arguments.IMAGES, "audio": arguments.SOUNDS}
    return [medium for medium, known in carriers.items() if any(name in names for name in known)]


def _media_notes(context: ModelContext, inputs: dict[str, Any]) -> list[str]:
    """Return notes on a tower that gets no input, a resized image, and added placeholder tokens."""
    notes = []
    given, takes = _media(inputs), _media(context.accepted)
    for medium, tower in (("image", "vision"), ("audio", "audio")):
        if medium in takes and medium not in given and hasattr(context.config, f"{tower}_config"):
            notes.append(f"The input has no {medium}, so the {tower} tower doesn't run. --{medium} adds one.")
    pixels, asked = inputs.get("pixel_values"), context.request.image
    if asked and pixels is not None and pixels.dim() > 3 and pixels.shape[-2:] != asked:
        notes.append(
            "The image is resized or tiled to the {}x{} that the model takes.".format(*pixels.shape[-2:])
        )
    if (asked or context.request.audio) and "input_ids" in inputs:
        extra = inputs["input_ids"].shape[1] - context.tokens
        if extra > 1:
            notes.append(f"{extra:,} placeholder tokens join the {context.tokens:,} of text.")
    return notes


def _check_given(context: ModelContext, given: Guess, shapes: dict[str, tuple[int, ...]]) -> None:
    """Reject an ``--input`` or ``--seq`` that would run, but count something other than the user meant."""
    seq = context.request.seq
    # Language models fold any leading axes into the batch, so an image's shape would pass for text.
    most_axes = 3 if context.name.endswith(("ForMultipleChoice", "DoubleHeadsModel")) else 2
    for name, spec in given.items():
        if name.endswith("input_ids") and not 2 <= len(spec.shape) <= most_axes:
            shape = "x".join(map(str, spec.shape))
            raise OpcostError(f"{name} is batch x tokens, not {shape}; write --input 1x128, or use --seq")
    if context.request.decode and "labels" in given:
        raise OpcostError("generation takes no labels; leave out --decode or --input labels")
    if seq and list(shapes) == ["pixel_values"]:
        raise OpcostError(f"{context.name} takes images, not a sequence; use --image 224x224")
    sized = [name for name, shape in shapes.items() if seq in shape]
    if sized and all(name in given and seq not in given[name].shape[1:] for name in sized):
        raise OpcostError(f"--seq {seq} disagrees with --input; put the length in the shape alone")


def _check_length(context: ModelContext, length: int, workload: Workload) -> None:
    """Add a note and advice if the text is longer than the model's config allows."""
    limit = context.positions
    if limit and length > limit:
        workload.notes.append(
            f"{length:,} tokens are more than the {limit:,} positions in the model's config."
        )
        workload.advice = f"the model has {limit:,} positions, so lower --seq"
