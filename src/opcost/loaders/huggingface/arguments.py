"""Guessing a transformers model's arguments from their names, which are the same in every model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import product

from opcost.errors import OpcostError
from opcost.loaders.guesses import Guess
from opcost.loaders.huggingface import audio, images
from opcost.loaders.huggingface.configs import find
from opcost.loaders.huggingface.context import ModelContext

IMAGES = ("pixel_values", "pixel_values_videos")
SOUNDS = ("input_features", "input_values", "audio_mel")

_Guesser = Callable[[ModelContext, str], Iterable[Guess]]
_REGIONS, _STEPS, _LATENT_FRAMES, _PATCHES = 36, 20, 100, 1024


def _text(context: ModelContext, name: str) -> Iterator[Guess]:
    """Guess the shape of token ids."""
    tokens = context.tokens
    if name == "decoder_input_ids" and context.request.decode:
        # A generation starts from one token, unless the encoder reads no text that --seq could size.
        tokens = 1 if "input_ids" in context.accepted else context.request.seq or 1
    yield {name: context.spec(tokens)}
    if codebooks := find(context.config, "num_codebooks"):  # Audio codes beside each token.
        yield {name: context.spec(tokens, codebooks + 1)}


def _per_token(*shape: int) -> _Guesser:
    """Return a guesser for an integer input that has ``shape`` for each token."""
    return lambda context, name: [{name: context.spec(context.tokens, *shape, dtype="int64")}]


def _vectors(length: int | None, *keys: str) -> _Guesser:
    """Return a guesser for a sequence of vectors, channels last or first, as wide as one of ``keys`` says."""

    def guesses(context: ModelContext, name: str) -> Iterator[Guess]:
        steps = context.request.seq or length or context.tokens
        for width in dict.fromkeys(filter(None, (find(context.config, key) for key in keys))):
            yield {name: context.spec(steps, width)}
            yield {name: context.spec(width, steps)}

    return guesses


def _hidden_states(context: ModelContext, name: str) -> Iterable[Guess]:
    """Guess ``hidden_states``, which is what a standalone tower calls its image, audio or vectors."""
    if "grid_thw" in context.accepted:
        return images.guesses(context, name)
    if "padding_cache" in context.accepted:
        return [*audio.waveforms(context, name), *_vectors(_LATENT_FRAMES, "hidden_size")(context, name)]
    return _vectors(None, "hidden_size")(context, name)


def _series(context: ModelContext, name: str) -> Iterator[Guess]:
    """Guess a time series, with the features and masks that the model requires."""
    config = context.config
    lags = max(find(config, "lags_sequence") or [0])
    length = context.request.seq or (find(config, "context_length") or context.tokens) + lags
    channels = find(config, "num_input_channels")
    companions = {
        "past_values_padding": context.spec(length, dtype="int64"),
        "past_observed_mask": context.spec(length),
        "past_time_features": context.spec(length, find(config, "num_time_features") or 0),
        "freq": context.spec(1, dtype="int64"),
    }
    needed = {key: spec for key, spec in companions.items() if key in context.required}
    values = context.spec(length, channels) if channels else context.spec(length)
    yield {name: values, **needed}


def _trajectory(context: ModelContext, name: str) -> Iterator[Guess]:
    """Guess the states, actions, returns and time steps of a decision transformer."""
    steps = context.request.seq or _STEPS
    widths = {name: find(context.config, "state_dim"), "actions": find(context.config, "act_dim")}
    if all(widths.values()):
        specs = {key: context.spec(steps, width) for key, width in (widths | {"returns_to_go": 1}).items()}
        yield specs | {"timesteps": context.spec(steps, dtype="int64")}


def _flat_patches(context: ModelContext, name: str) -> Iterator[Guess]:
    """Guess an image as flattened patches, as Pix2Struct takes it."""
    if width := find(context.config, "patch_embed_hidden_size"):
        yield {name: context.spec(_PATCHES, width + 2)}  # Each starts with its row and column.


_GUESSERS: dict[str, _Guesser] = {
    **dict.fromkeys((*IMAGES, "prompt_pixel_values", "prompt_masks"), images.guesses),
    **dict.fromkeys(("input_ids", "decoder_input_ids", "qformer_input_ids"), _text),
    "input_values": audio.waveforms,
    "input_features": audio.features,
    "audio_mel": audio.features,
    "hidden_states": _hidden_states,
    "past_values": _series,
    "states": _trajectory,
    "flattened_patches": _flat_patches,
    "bbox": lambda context, name: _per_token(find(context.config, "dim_bbox") or 4)(context, name),
    "lang_ids": lambda context, name: [{name: context.spec()}],
    "task_inputs": lambda context, name: [{name: context.spec(find(context.config, "task_seq_len") or 77)}],
    "latents": _vectors(_LATENT_FRAMES, "latent_dim", "hidden_size", "codebook_dim"),
    "inputs": _vectors(None, "d_model"),
    "inputs_embeds": _vectors(None, "input_size", "hidden_size"),
    "query_embeds": _vectors(32, "hidden_size"),
    "encoder_hidden_states": _vectors(None, "encoder_hidden_size"),
    "visual_feats": _vectors(_REGIONS, "visual_feat_dim"),
    "visual_pos": _vectors(_REGIONS, "visual_pos_dim"),
}


def guesses(context: ModelContext) -> Iterator[Guess]:
    """Yield complete sets of arguments, the likeliest first. In each, the main input comes first."""
    names = _needed(context)
    yield from _combinations(context, names)
    # An argument that the signature calls optional may still be needed.
    optional = [name for name in context.accepted if name in _GUESSERS and name not in names]
    optional = [name for name in optional if name not in ("inputs_embeds", "decoder_input_ids")]
    if context.placeholder("image") is None:
        for name in optional:
            yield from _combinations(context, [*names, name])
        if len(optional) > 1:
            yield from _combinations(context, names + optional)


def _combinations(context: ModelContext, names: list[str]) -> Iterator[Guess]:
    """Yield every combination of the guesses for the arguments in ``names``."""
    options = [found for name in names if (found := list(_GUESSERS[name](context, name)))]
    for parts in product(*options):
        yield {name: value for part in parts for name, value in part.items()}


def _needed(context: ModelContext) -> list[str]:
    """List the arguments to guess: the main input, required ones, and those that the options ask for."""
    model, accepted, request = context.model, context.accepted, context.request
    main = [model.main_input_name] if isinstance(model.main_input_name, str) else list(model.main_input_name)
    usable = [name for name in accepted if name in _GUESSERS]
    names = [name for name in main if name in usable or not accepted] or usable[:1]
    names += context.required
    takes_both = {"input_ids", "pixel_values"} <= accepted.keys() and hasattr(context.config, "vision_config")
    if takes_both and not ("input_ids" in names and context.placeholder("image") is not None):
        names += ["input_ids", "pixel_values"]
    for option, asked, carriers in (("image", request.image, IMAGES), ("audio", request.audio, SOUNDS)):
        takers = [name for name in (*names, *carriers) if name in carriers and name in accepted]
        if asked and not takers and "hidden_states" not in names:
            raise OpcostError(f"{context.name} takes no {option}; leave out --{option}")
        if asked:
            names += takers[:1]
    if context.decodes:
        names.append("decoder_input_ids")
    return [name for name in dict.fromkeys(names) if name in _GUESSERS]
