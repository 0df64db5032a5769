"""Making a transformers config from its file, with the changes that ``--set`` asks for.

A list with an entry for each layer is cut or repeated to match a new number of layers. If the config says
that the output head isn't tied to the embeddings, the head gets its own weights.
"""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from opcost.errors import OpcostError
from opcost.loaders import limits
from opcost.loaders.failures import cause
from opcost.loaders.hub import ConfigFile
from opcost.loaders.huggingface import spelling
from opcost.loaders.settings import UnknownSetting, check_type, unknown_key
from opcost.loaders.workload import Request
from opcost.lowering.values import dtype_name

if TYPE_CHECKING:
    from transformers import PretrainedConfig

# Every config accepts these keys, though it has no such attribute until one is set.
_COMMON_KEYS = ("attn_implementation", "experts_implementation", "quantization_config", "num_labels")
# Setting a key removes these others, which would override it.
_SUPERSEDED = {"num_labels": ("id2label", "label2id"), "dtype": ("torch_dtype",), "torch_dtype": ("dtype",)}


def read(
    transformers: ModuleType, file: ConfigFile, request: Request
) -> tuple[PretrainedConfig, dict[str, Any], list[str]]:
    """Return the config object and the JSON that it was made from, both with ``--set`` applied, and notes."""
    written = copy.deepcopy(file.contents)
    limits.check_counts(written)
    has_own_code = request.trust_remote_code and "auto_map" in written
    notes = list(spelling.normalize(transformers, written, file.label, has_own_code))
    config = _config_of(
        transformers, file, written, request, f"can't use {file.label} ({{}}); mend that file"
    )
    if request.settings:
        for key, value in request.settings.items():
            _set(config, written, key.split("."), value, key)
        notes += spelling.normalize(transformers, written, "--set", has_own_code)
        # Rebuild the config, so that the values it derives from a setting are updated.
        config = _config_of(transformers, file, written, request, "the config refuses --set ({})")
    notes += spelling.check_sizes(config, written, file.label)
    if not request.trust_remote_code:
        _drop_hub_kernels(config)
    _name_placeholders(config)
    return config, written, notes


def _config_of(
    transformers: ModuleType, file: ConfigFile, written: dict[str, Any], request: Request, problem: str
) -> PretrainedConfig:
    """Make a config object from JSON. ``problem`` is the error message, with {} for the cause."""
    try:
        kind = transformers.AutoConfig
        if request.trust_remote_code and "AutoConfig" in (written.get("auto_map") or {}):
            kind = type(kind.from_pretrained(file.source, trust_remote_code=True))
        with TemporaryDirectory() as folder:  # Only from a file does transformers read every spelling.
            Path(folder, "config.json").write_text(json.dumps(written), "utf-8")
            attention = written.get("attn_implementation")  # transformers 4 takes it only as an argument.
            options = {"attn_implementation": attention} if attention else {}
            config = kind.from_pretrained(folder, trust_remote_code=False, **options)
    except Exception as error:  # Each config checks its values in its own way.
        if "trust_remote_code" in str(error):
            raise needs_remote_code(file.source) from error
        if "model type" in str(error) or "model_type" in str(error):
            raise OpcostError(
                f"transformers doesn't know the model type in {file.label}; check that file, or upgrade"
            ) from error
        raise OpcostError(problem.format(cause(error))) from error
    config.name_or_path = file.source
    return config


def needs_remote_code(source: str) -> OpcostError:
    return OpcostError(f"{source} needs code of its own to run; if you trust it, add --trust-remote-code")


def _set(config: Any, written: dict[str, Any], path: list[str], value: Any, label: str) -> None:
    """Change one key of the JSON ``written``. ``config`` was made from it, and supplies default keys."""
    is_config = not isinstance(config, dict)
    known = {**written, **(vars(config) if is_config else config)}
    aliases = config.attribute_map if is_config else {}
    key, *inner = path
    key = aliases.get(key, key)
    is_property = getattr(getattr(type(config), key, None), "fset", None) is not None
    if not (key in known or is_property or (is_config and key in _COMMON_KEYS)):
        inside = [f"{name}.{key}" for name, part in known.items() if _is_config(part) and hasattr(part, key)]
        if inside and not inner:
            prefix = label.removesuffix(path[0])
            raise UnknownSetting(f"--set: did you mean {' or '.join(prefix + name for name in inside)}?")
        raise unknown_key(key, "the config", [*known, *aliases])
    old: Any = known.get(key)
    if inner:
        if not (_is_config(old) or isinstance(old, dict)):
            raise OpcostError(f"--set {label}: {key} holds no settings of its own")
        if not isinstance(written.get(key), dict):
            written[key] = dict(old) if isinstance(old, dict) else json.loads(old.to_json_string())
        _set(old, written[key], inner, value, label)
        return
    check_type(label, old, value)
    for stale in (*(alias for alias, name in aliases.items() if name == key), *_SUPERSEDED.get(key, ())):
        written.pop(stale, None)
    written[key] = value
    if key.endswith(("layer", "layers")) and isinstance(old, int) and isinstance(value, int):
        for name, entries in written.items():  # A list with an entry for each layer keeps its pattern.
            if isinstance(entries, list) and len(entries) == old and ("layer" in name or "block" in name):
                written[name] = list(islice(cycle(entries), max(value, 0)))
    if isinstance(rope := written.get("rope_parameters"), dict) and key in rope:
        rope[key] = value


def _is_config(value: object) -> bool:
    return hasattr(value, "model_type")


def nested(config: PretrainedConfig) -> list[PretrainedConfig]:
    """List a config and the configs nested in it, outermost first."""
    owners = [config]
    for owner in owners:
        owners += filter(_is_config, vars(owner).values())
    return owners


def entries(config: PretrainedConfig) -> Iterator[tuple[PretrainedConfig, str, Any]]:
    """Yield (owner, key, value) for each entry of a config, and then of the configs nested in it."""
    for owner in nested(config):
        for key, value in list(vars(owner).items()):
            if not _is_config(value):
                yield owner, key, value


def settle_dtype(config: PretrainedConfig, asked: torch.dtype | None, is_quantised: bool) -> list[str]:
    """Give a config and those nested in it one dtype, and return a note if that had to be assumed."""
    saved = (
        getattr(part, "dtype", None)
        for part in (config, config.get_text_config(decoder=True), *nested(config))
    )
    known = asked or next((dtype for dtype in saved if isinstance(dtype, torch.dtype)), None)
    # Quantised checkpoints run in 16 bits. Others that name no dtype are older than the key.
    dtype = known or (torch.bfloat16 if is_quantised else torch.float32)
    for part in nested(config):
        part.dtype = dtype
    name = dtype_name(dtype)
    return [] if known else [f"The config names no dtype, so it is taken as {name}. --dtype sets another."]


def find(config: PretrainedConfig, *keys: str) -> Any:
    """Return the value of the first of ``keys`` that is set in a config or its nested configs, or None."""
    values = (value for key in keys for _, name, value in entries(config) if name == key and value)
    return next(values, None)


def disable_layerdrop(config: PretrainedConfig) -> bool:
    """Turn off LayerDrop, the random skipping of layers in training, and return whether it was on."""
    active = [(owner, key) for owner, key, value in entries(config) if key.endswith("layerdrop") and value]
    for owner, key in active:
        setattr(owner, key, 0.0)
    return bool(active)


def _name_placeholders(config: PretrainedConfig) -> None:
    """Choose image and audio token ids where the config leaves them unset. Any id gives the same count."""
    keys = [f"{medium}_token_{key}" for medium in ("image", "audio") for key in ("id", "index")]
    unset = [key for key in keys if vars(config).get(key, 0) is None]
    for offset, key in enumerate(unset, 1):
        setattr(config, key, (find(config, "vocab_size") or len(unset)) - offset)


def _drop_hub_kernels(config: PretrainedConfig) -> None:
    """Unset any attention or expert implementation that may name a hub repository, whose code would run."""
    for owner, key, value in entries(config):
        if key.endswith(("_implementation", "_implementation_internal")) and value not in ("eager", "sdpa"):
            setattr(owner, key, None)
