"""Guessing the arguments that carry audio: a waveform, or frames of features.

An encoder with a fixed window, such as Whisper's, gets as many windows as the clip fills. Each is a row of
the input, but the clip is still one sample in rates and batch sizes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torch import nn

from opcost.loaders.guesses import Guess
from opcost.loaders.huggingface.configs import find
from opcost.loaders.huggingface.context import ModelContext
from opcost.loaders.inputs import InputSpec

if TYPE_CHECKING:
    from transformers import PretrainedConfig

_SAMPLE_RATE = 16_000  # Most speech models use this rate. The default input is this many samples.
_FRAME_RATE = 100  # Mel spectrograms have a frame every 10 ms.
_FRAMES = 1_000
_WIDTHS = (
    "input_feat_per_channel",
    "feature_projection_input_dim",
    "num_mel_bins",
    "input_feat_size",
    "feature_size",
)
_FRAME_MASKS = ("input_features_mask", "feature_attention_mask", "audio_mel_mask")


def waveforms(context: ModelContext, name: str) -> Iterator[Guess]:
    """Guess the shape of raw audio samples, with or without a channel axis."""
    config, seconds = _audio_config(context), context.request.audio
    if hasattr(config, "num_mel_bins") and hasattr(config, "time_stride"):  # A spectrogram, as in AST.
        yield {name: context.spec(config.max_length, config.num_mel_bins)}
        return
    rate = find(config, "sampling_rate", "sample_rate") or _SAMPLE_RATE
    samples = math.ceil(seconds * rate) if seconds else _length(context) or _SAMPLE_RATE
    layouts = [[config.audio_channels]] if hasattr(config, "audio_channels") else [[], [1]]
    for channels in layouts:
        yield {name: context.spec(*channels, samples)}
    if patches := find(config, "patch_sizes"):  # The model takes only whole patches.
        step = math.prod(patches)
        yield {name: context.spec(math.ceil(samples / step) * step)}


def features(context: ModelContext, name: str) -> Iterator[Guess]:
    """Guess the shape of a spectrogram, with time first or last."""
    config, seconds = _audio_config(context), context.request.audio

    def guess(frames: int, *shape: int, windows: int = 1) -> Guess:
        batch = context.batch * windows
        masks = {key: InputSpec((batch, frames), "bool") for key in _FRAME_MASKS if key in context.accepted}
        return {name: InputSpec((batch, *shape)), **masks}

    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        frames = 2 * config.max_source_positions  # Whisper's encoder takes windows of this length alone.
        windows = math.ceil(seconds * _FRAME_RATE / frames) if seconds else 1
        yield guess(frames, config.num_mel_bins, frames, windows=windows)
    stated = find(config, *_WIDTHS)
    first = next((m.in_features for m in context.model.modules() if isinstance(m, nn.Linear)), None)
    for width in dict.fromkeys(filter(None, (stated, 80, 128, first))):
        bins = find(config, "num_mel_bins") or 80
        stacked = width // bins if width % bins == 0 else 1  # Some models take several frames as one.
        frames = math.ceil(seconds * _FRAME_RATE / stacked) if seconds else _length(context) or _FRAMES
        yield guess(frames, frames, width)
        yield guess(frames, width, frames)
        if width == stated:
            yield guess(frames, 1, frames, width)


def _audio_config(context: ModelContext) -> PretrainedConfig:
    return context.part("encoder", "audio_config", "encoder_config")


def _length(context: ModelContext) -> int | None:
    """Return ``--seq`` as the audio's length, or None if the model has text, whose length it then gives."""
    return None if context.decodes or "input_ids" in context.accepted else context.request.seq
