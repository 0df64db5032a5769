"""Guessing the arguments that carry an image, from a model's signature, config and image processor.

An image processor in the model's folder decides how an image is resized and tiled. Otherwise the config does:
a tower of fixed size gets that size, and others get the nearest whole grid of patches.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch

from opcost.compiler.layout import ceil_div
from opcost.loaders.guesses import Guess, IntegerInput
from opcost.loaders.huggingface.configs import find
from opcost.loaders.huggingface.context import ModelContext
from opcost.loaders.inputs import InputSpec

if TYPE_CHECKING:
    from transformers import PretrainedConfig

ImageSize = tuple[int, int]

_USUAL_SIZE = (224, 224)
_FRAMES = 8
_DENSE_HEADS = ("Detection", "Segmentation")


def guesses(context: ModelContext, name: str) -> Iterator[Guess]:
    """Yield guesses at an image as the argument ``name``, with the arguments that describe its layout."""
    vision = context.part("vision_config", "encoder")
    channels = find(vision, "num_channels", "in_channels", "in_chans")
    channels = channels if isinstance(channels, int) else 3
    asked, native = context.request.image, _pair(getattr(vision, "image_size", None))
    if asked and "input_ids" in context.accepted and (processed := _processed(context, asked)):
        yield processed
    sizes = [asked] if asked else _default_sizes(context, vision)
    for size in sizes:
        if layouts := list(_as_patches(context, vision, name, channels, size)):
            yield from layouts
            continue
        if "image_sizes" in context.accepted:
            yield from _with_sizes(context, name, channels, size, native)
        if native and "aspect_ratio_ids" in context.accepted:  # Mllama pads an image to all its tiles.
            tiles = find(vision, "max_num_tiles") or 1
            layout = {
                "aspect_ratio_ids": IntegerInput([[1]], context.batch),
                "aspect_ratio_mask": context.spec(1, tiles),
            }
            yield {name: context.spec(1, tiles, channels, *native), **layout}
        stretch = {}
        if asked and native and "input_ids" in context.accepted:
            size = native  # As the model's processor would resize it.
        elif asked and asked != native and "interpolate_pos_encoding" in context.accepted:
            stretch = {"interpolate_pos_encoding": True}
        frames = find(vision, "num_frames", "frames_per_clip") or (_FRAMES if "video" in name else None)
        # Some models take a set of images, or a pair to match.
        leading_axes = [[frames]] if frames else [[], [1], [2]]
        for axes in leading_axes:
            yield {name: context.spec(*axes, channels, *size), **stretch}


def _default_sizes(context: ModelContext, vision: PretrainedConfig) -> Iterator[ImageSize]:
    """Yield the image sizes to try. A detector's config has no size, or only its backbone's."""
    own = _pair(getattr(vision, "image_size", None) or getattr(vision, "crop_size", None))
    detectors = import_module("transformers").MODEL_FOR_OBJECT_DETECTION_MAPPING
    is_dense = context.name.endswith(_DENSE_HEADS) or type(context.config) in detectors
    if own and not is_dense:
        yield own
        return
    saved = context.file.neighbour("preprocessor_config.json")
    from_file = _processor_size(saved.contents) if saved else None
    others = [_processor_size(_default_processor(context)), _pair(find(context.config, "image_size"))]
    sizes = [from_file, own, *others, _USUAL_SIZE] if is_dense else [from_file, _USUAL_SIZE, *others]
    yield from dict.fromkeys(filter(None, sizes))


def _default_processor(context: ModelContext) -> dict[str, Any]:
    """Return the default settings of the model's class of image processor, or {} if it can't be made."""
    with suppress(Exception):  # There may be none, or it may need Pillow or torchvision.
        kinds = import_module("transformers").IMAGE_PROCESSOR_MAPPING[type(context.config)]
        kind = next(filter(None, kinds.values() if isinstance(kinds, dict) else kinds))
        return dict(kind().to_dict())
    return {}


def _processor_size(settings: dict[str, Any]) -> ImageSize | None:
    """Return the image size in an image processor's settings, if they give a usable one."""
    size = settings.get("size")
    if settings.get("do_center_crop") and settings.get("crop_size"):
        size = settings["crop_size"]
    if isinstance(size, dict):
        edge = size.get("shortest_edge") or size.get("longest_edge")
        size = (size.get("height") or edge, size.get("width") or edge)
    pair = _pair(size)
    return pair if pair and max(pair) < 3000 else None  # Qwen's "edges" are counts of pixels.


def _pair(size: Any) -> ImageSize | None:
    """Return a config's size as (height, width), or None if it isn't made of positive integers."""
    sides = size if isinstance(size, list | tuple) and size else [size]
    return (sides[0], sides[-1]) if all(isinstance(side, int) and side > 0 for side in sides) else None


def _processed(context: ModelContext, size: ImageSize) -> Guess | None:
    """Guess by running the model's own image processor on a blank image. Return None if there is none."""
    files = ("preprocessor_config.json", "processor_config.json")
    if context.request.settings or max(size) > 8192 or not any(map(context.file.neighbour, files)):
        return None
    try:
        processor = import_module("transformers").AutoImageProcessor.from_pretrained(
            context.file.source, trust_remote_code=context.request.trust_remote_code
        )
        made = processor(images=[import_module("PIL.Image").new("RGB", size[::-1])], return_tensors="pt")
    except Exception:  # The guesses from the config remain.
        return None
    guess: Guess = {}
    for name, value in made.items():
        if name not in context.accepted or not isinstance(value, torch.Tensor):
            continue
        if value.is_floating_point():
            guess[name] = InputSpec((context.batch * len(value), *value.shape[1:]))
        else:
            guess[name] = IntegerInput(value.tolist(), context.batch)
    return guess


def _as_patches(
    context: ModelContext, vision: PretrainedConfig, name: str, channels: int, size: ImageSize
) -> Iterator[Guess]:
    """Guess for a tower of any resolution, which takes the image as patches together with their grid."""
    patch = (_pair(find(vision, "patch_size")) or (16, 16))[0]
    merged = find(vision, "spatial_merge_size", "merge_size", "merge_kernel_size", "pooling_kernel_size")
    merge = (_pair(merged) or (1, 1))[0]
    rows, columns = (merge * max(round(side / (patch * merge)), 1) for side in size)
    patches, width, batch = rows * columns, channels * patch * patch, context.batch
    for grid in (key for key in context.accepted if key in ("grid_thw", "image_grid_thw")):
        layout = {grid: IntegerInput([[1, rows, columns]], batch)}
        layout |= {
            key: IntegerInput([merge], batch) for key in context.accepted if key.endswith("merge_sizes")
        }
        frames = find(vision, "temporal_patch_size", "patch_temporal") or 1
        for shape in ((frames * width,), (channels, patch, patch)):
            yield {name: InputSpec((batch * patches, *shape)), **layout}
    if "spatial_shapes" in context.accepted:
        mask = next((key for key in context.accepted if key.startswith("pixel_a")), "attention_mask")
        shapes = IntegerInput([[rows, columns]], batch)
        yield {name: context.spec(patches, width), mask: context.spec(patches), "spatial_shapes": shapes}
    for key in (key for key in context.accepted if key in ("pixel_position_ids", "image_position_ids")):
        positions = [[x, y] for y in range(rows) for x in range(columns)]
        yield {name: context.spec(patches, width), key: IntegerInput([positions], batch)}
    if "target_sizes" in context.accepted:
        strip = InputSpec((1, channels, patch, batch * patches * patch))
        yield {name: strip, "target_sizes": IntegerInput([[rows, columns]], batch)}


def _with_sizes(
    context: ModelContext, name: str, channels: int, size: ImageSize, native: ImageSize | None
) -> Iterator[Guess]:
    """Guess for a model that takes ``image_sizes``: one image as in Pixtral, or tiles as in LLaVA-NeXT."""
    vision = context.part("vision_config")
    if native and (grids := getattr(context.config, "image_grid_pinpoints", None)):
        best = import_module("transformers.image_processing_utils").select_best_resolution(size, grids)
        tiles = 1 + (best[0] // native[0]) * (best[1] // native[1])
        yield {
            name: context.spec(tiles, channels, *native),
            "image_sizes": IntegerInput([list(size)], context.batch),
        }
    elif find(vision, "rope_theta", "rope_parameters") and (patch := _pair(find(vision, "patch_size"))):
        step = patch[0] * (find(context.config, "spatial_merge_size") or 1)
        scale = min(1.0, max(native or size) / max(size))
        sides = [ceil_div(int(side * scale), step) * step for side in size]
        yield {name: context.spec(channels, *sides), "image_sizes": IntegerInput([sides], context.batch)}
