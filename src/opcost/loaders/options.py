"""The options that decide which model is built and how it is called. torch is imported only on use."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from opcost.errors import OpcostError
from opcost.loaders import limits
from opcost.loaders.inputs import (
    parse_cache_dtype,
    parse_float_dtype,
    parse_image,
    parse_inputs,
    parse_names,
    parse_seconds,
    parse_size,
)
from opcost.loaders.settings import parse_settings

if TYPE_CHECKING:
    from opcost.loaders.workload import Request

log = logging.getLogger("opcost")

_COUNTS = {"batch": None, "seq": None, "decode": limits.DECODED_TOKENS, "lora": None}
_RANKS = {"fsdp": limits.RANKS, "tp": limits.RANKS, "ep": limits.RANKS}
_CLASHES = (("image", "inputs"), ("audio", "inputs"))
_TRAINING = ("backward", "optimizer", "checkpointing", "chunked_loss")


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The model options as they were typed on the command line or passed to `build`, before parsing."""

    inputs: Sequence[str] | None = None
    batch: int | None = None
    seq: int | str | None = None  # This and the next may be text, such as "32k".
    decode: int | str | None = None
    image: str | None = None
    audio: str | None = None
    settings: Mapping[str, Any] | Sequence[str] | None = None
    dtype: str | None = None
    device: str | None = None
    backward: bool = False
    pretrained: bool = False
    trust_remote_code: bool = False
    last_logits: bool = False
    weight_bits: int | None = None
    autocast: str | None = None
    checkpointing: bool = False
    lora: int | None = None
    lora_targets: str | Sequence[str] | None = None
    optimizer: str | None = None
    chunked_loss: bool = False
    cache_dtype: str | None = None
    fsdp: int | None = None
    tp: int | None = None
    ep: int | None = None

    def __post_init__(self) -> None:
        """Reject invalid values and combinations, and turn on ``backward`` if an option implies it."""
        for name, limit in (_COUNTS | _RANKS).items():
            value = getattr(self, name)
            if name in ("seq", "decode"):
                value = _length(value, name)
            if value is not None and (type(value) is not int or value < 1):
                raise OpcostError(f"{flag(name)} takes a whole number above 0, not {value!r}")
            if value and limit and value > limit:
                raise OpcostError(f"{flag(name)} is {value:,}, and the limit is {limit:,}")
        if self.weight_bits not in (None, 4, 8):
            raise OpcostError(f"--weight-bits takes 8 or 4, not {self.weight_bits!r}")
        serving = next((name for name in ("decode", "last_logits") if getattr(self, name)), None)
        training = next((name for name in _TRAINING if getattr(self, name)), None)
        if serving and training:
            raise OpcostError(f"{flag(serving)} generates without gradients; leave out {flag(training)}")
        if self.lora_targets and not self.lora:
            raise OpcostError("--lora-targets says where adapters go; add --lora RANK")
        for one, other in _CLASHES:
            if getattr(self, one) and getattr(self, other):
                raise OpcostError(f"{flag(one)} doesn't go with {flag(other)}; leave one out")
        shards_to_train = self.fsdp and not self.weight_bits
        if training or ((self.lora or shards_to_train) and not serving):
            object.__setattr__(self, "backward", True)
        if self.cache_dtype and self.backward:
            raise OpcostError("--cache-dtype is for serving, and training keeps no cache; leave it out")
        if self.weight_bits and self.backward and not self.lora:
            raise OpcostError(
                "quantised weights can't be trained; add --lora RANK, or leave out --weight-bits"
            )

    def request(self, timed: bool) -> Request:
        """Parse the options into a `Request`. ``timed`` says that the model will be profiled.

        What can be checked without torch is checked first, since importing it takes seconds.
        """
        inputs = parse_inputs(self.inputs or ())
        dtype = parse_float_dtype(self.dtype) if self.dtype else None
        autocast = parse_float_dtype(self.autocast, "--autocast", bits=16) if self.autocast else None
        image = parse_image(self.image) if self.image else None
        audio = parse_seconds(self.audio) if self.audio else None
        if image and max(image) > limits.IMAGE_SIDE:
            raise OpcostError(f"--image has a side of {max(image):,}, and the limit is {limits.IMAGE_SIDE:,}")
        if audio and audio > limits.AUDIO_SECONDS:
            raise OpcostError(f"--audio is {audio:,.0f} s, and the limit is {limits.AUDIO_SECONDS:,} s")
        cache_dtype = parse_cache_dtype(self.cache_dtype) if self.cache_dtype else None
        settings = parse_settings(self.settings or {})
        limits.check_counts(settings)
        for spec in inputs:
            if self.batch and spec.shape[:1] != (self.batch,):
                raise OpcostError(
                    f"--batch {self.batch} disagrees with --input; put the batch in the shape alone"
                )

        log.debug("loading torch")
        import torch

        from opcost.loaders.allocation import parse_device
        from opcost.loaders.optimizers import optimizer_named
        from opcost.loaders.workload import Request

        if self.optimizer:
            optimizer_named(self.optimizer)
        device = parse_device(self.device, timed) if self.device else None
        if self.fsdp or self.tp or self.ep:
            if self.pretrained or (device and device.type != "meta"):
                raise OpcostError(
                    "--fsdp, --tp and --ep count on meta tensors; leave out --device and --pretrained"
                )
            device = torch.device("meta")
        return Request(
            inputs=inputs,
            batch=self.batch,
            seq=_length(self.seq, "seq"),
            decode=_length(self.decode, "decode"),
            image=image,
            audio=audio,
            settings=settings,
            dtype=getattr(torch, dtype) if dtype else None,
            device=device,
            backward=self.backward,
            timed=timed,
            pretrained=self.pretrained,
            trust_remote_code=self.trust_remote_code,
            last_logits=self.last_logits,
            weight_bits=self.weight_bits,
            autocast=getattr(torch, autocast) if autocast else None,
            checkpointing=self.checkpointing,
            lora=self.lora,
            lora_targets=[name for name in parse_names(self.lora_targets or ()) if name != "all-linear"],
            optimizer=self.optimizer,
            chunked_loss=self.chunked_loss,
            cache_dtype=cache_dtype,
            fsdp=self.fsdp,
            tp=self.tp,
            ep=self.ep,
        )


def _length(value: int | str | None, name: str) -> int | None:
    return parse_size(value, flag(name)) if isinstance(value, str) else value


def flag(name: str) -> str:
    """Return an option's spelling on the command line."""
    return {"inputs": "--input", "settings": "--set"}.get(name, f"--{name.replace('_', '-')}")
