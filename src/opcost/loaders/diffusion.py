"""One denoising step of a diffusers model, built from its config alone."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator
from typing import Any, cast

import torch

from opcost.errors import OpcostError
from opcost.loaders import limits
from opcost.loaders.allocation import check_room, creating
from opcost.loaders.failures import cause
from opcost.loaders.guesses import Guess, first_that_runs, given_inputs, tensors_of
from opcost.loaders.hub import ConfigFile
from opcost.loaders.inputs import InputSpec
from opcost.loaders.options import flag
from opcost.loaders.packages import require
from opcost.loaders.quantization.reading import scheme_of, settings_in
from opcost.loaders.settings import check_type, keywords_of, unknown_key
from opcost.loaders.workload import Request, Workload

_DENOISERS = ("transformer", "unet")
_TEXT_WIDTHS = (
    "encoder_hid_dim caption_channels joint_attention_dim text_embed_dim text_dim cross_attention_dim"
)
_CLIP_TOKENS, _T5_TOKENS, _T5_WIDTH = 77, 512, 2048
_VAE_SCALE, _PIXELS, _VIDEO_FRAMES = 8, 1024, 13


def describes(file: ConfigFile) -> bool:
    """Return whether a config is that of a diffusers pipeline or model."""
    return "_class_name" in file.contents and "model_type" not in file.contents


def load(file: ConfigFile, request: Request) -> Workload:
    """Build a pipeline's U-Net or transformer, or the model that the config itself describes, with inputs."""
    for option in ("decode", "audio", "last_logits", "pretrained", "tp", "ep", "chunked_loss", "cache_dtype"):
        if getattr(request, option):
            raise OpcostError(f"{flag(option)} isn't for diffusers models; leave it out")
    parts = (file.neighbour(f"{part}/config.json") for part in _DENOISERS if part in file.contents)
    denoiser = next(filter(None, parts), file)
    device = request.device or torch.device("cpu" if request.timed else "meta")
    if device.type != "meta":
        check_room(_build(denoiser, request, torch.device("meta")), device, request.backward)
    model = _build(denoiser, request, device).train(request.backward)
    name, accepted = type(model).__name__, inspect.signature(model.forward).parameters
    weights = "no" if device.type == "meta" else "random"
    workload = Workload(model, notes=[f"{name} with {weights} weights."])
    if "timestep" in accepted:
        workload.notes.append(
            "This is one denoising step, without the text encoder and the VAE. Classifier-free guidance "
            "doubles the batch."
        )
    workload.quantization = scheme_of(settings_in(denoiser.contents, denoiser), workload.size_notes)
    guesses = list(_guesses(model, _scale(file, denoiser), request))
    given = given_inputs(request, list(guesses[0]), accepted, name)

    def inputs(guess: Guess) -> dict[str, Any]:
        return {key: tensors_of(value, key, model.dtype, device) for key, value in (guess | given).items()}

    workload.kwargs = first_that_runs(workload, guesses, inputs, request)
    return workload


def _build(file: ConfigFile, request: Request, device: torch.device) -> Any:
    """Build the diffusers model that a config names, with the request's settings and random weights."""
    diffusers = require("diffusers", "diffusers: models need")
    name = str(file.contents["_class_name"])
    kind = getattr(diffusers, name, None) if not name.endswith("Pipeline") else None
    if not (isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin)):
        raise OpcostError(f"{file.label} names {name}, which is no model of diffusers and holds no denoiser")
    known = keywords_of(kind)
    for key, value in request.settings.items():
        if key not in known:
            raise unknown_key(key, name, known)
        check_type(key, file.contents.get(key), value)
    settings = {key: value for key, value in file.contents.items() if key != "quantization_config"}
    limits.check_counts(settings)
    diffusers.logging.set_verbosity_error()
    try:
        with creating(device, request.dtype or torch.float32):
            return cast(Any, kind).from_config(settings | dict(request.settings)).to(device)
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:
        raise OpcostError(f"diffusers can't build {name} ({cause(error)}); check {file.label}") from error


def _scale(pipeline: ConfigFile, denoiser: ConfigFile) -> int:
    """Return the number of pixels that one latent element covers along each side."""
    vae = pipeline.neighbour("vae/config.json")
    if vae is None:
        takes_pixels = denoiser.contents.get("in_channels") in (1, 3)
        return 1 if takes_pixels else _VAE_SCALE
    stated = vae.contents.get("spatial_compression_ratio") or vae.contents.get("scale_factor_spatial")
    stages = vae.contents.get("block_out_channels") or vae.contents.get("encoder_block_out_channels")
    if stated:
        return int(stated)
    return 1 << (len(stages) - 1) if stages else _VAE_SCALE  # Each stage but the last halves the sides.


def _guesses(model: Any, scale: int, request: Request) -> Iterator[Guess]:
    """Yield guesses at a denoiser's arguments, one for each layout of latents: image, video or sequence."""
    config, accepted = model.config, inspect.signature(model.forward).parameters
    batch = request.batch_size
    size = config.get("sample_size") or _PIXELS // scale
    if isinstance(size, int):
        size = (size, size)
    height, width = config.get("sample_height") or size[0], config.get("sample_width") or size[-1]
    if request.image:
        height, width = (math.ceil(side / scale) for side in request.image)
    conditions = _conditions(config, batch, request.seq)
    patches = (height // 2) * (width // 2)  # Flux and its kin take squares of four elements as tokens.
    text = conditions["encoder_hidden_states"].shape[1] if "encoder_hidden_states" in conditions else 0
    conditions |= {"img_ids": InputSpec((patches, 3), "float32"), "txt_ids": InputSpec((text, 3), "float32")}
    if "img_shapes" in accepted:
        conditions["img_shapes"] = [[(1, height // 2, width // 2)]] * batch
    conditions = {name: value for name, value in conditions.items() if name in accepted}
    channels = config.get("in_channels") or 3
    layouts = [
        (channels, height, width),
        (channels, _VIDEO_FRAMES, height, width),
        (_VIDEO_FRAMES, channels, height, width),
        (channels, width),
    ]
    if conditions.keys() & {"img_ids", "img_shapes"}:
        layouts = [(patches, channels)]
    for layout in layouts:
        yield {next(iter(accepted)): InputSpec((batch, *layout)), **conditions}


def _conditions(config: Any, batch: int, tokens: int | None) -> Guess:
    """Return the inputs that a config implies besides the latents. The caller drops those the model lacks."""

    def spec(*shape: int, dtype: str | None = None) -> InputSpec:
        return InputSpec((batch, *shape), dtype)

    conditions: Guess = {"timestep": spec(dtype="int64")}
    if text := next(filter(None, map(config.get, _TEXT_WIDTHS.split())), None):
        text = text if isinstance(text, int) else text[0]
        length = tokens or (_T5_TOKENS if text > _T5_WIDTH else _CLIP_TOKENS)
        conditions["encoder_hidden_states"] = spec(length, text)
        conditions["encoder_hidden_states_mask"] = spec(length)
    elif tokens:
        raise OpcostError("the model takes no text, so --seq sizes nothing; use --image")
    if pooled := config.get("pooled_projection_dim"):
        conditions["pooled_projections"] = spec(pooled)
    if config.get("guidance_embeds"):
        conditions["guidance"] = spec()
    if config.get("num_class_embeds") or config.get("norm_type") == "ada_norm_zero":
        conditions["class_labels"] = spec()
    if projected := config.get("time_cond_proj_dim"):
        conditions["timestep_cond"] = spec(projected)
    if config.get("addition_embed_type") == "text_time":  # SDXL: six sizes, and the text's pooled vector.
        pooled = config["projection_class_embeddings_input_dim"] - 6 * config["addition_time_embed_dim"]
        conditions["added_cond_kwargs"] = {"text_embeds": spec(pooled), "time_ids": spec(6)}
    elif config.get("norm_type") == "ada_norm_single":  # PixArt
        conditions["added_cond_kwargs"] = {"resolution": spec(2), "aspect_ratio": spec(1)}
    return conditions
