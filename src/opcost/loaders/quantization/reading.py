"""Finding a model's quantisation settings, in its config or beside it, and the library that wrote them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

from opcost.loaders.hub import ConfigFile
from opcost.loaders.quantization.formats import Scheme
from opcost.loaders.quantization.libraries import READERS, by_stated_bits

_KEY = "quantization_config"
_KEYS = (_KEY, "compression_config", "quantization", "quant_config", "quantisation_config")
_OLDER_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_CACHE_KEY = "kv_cache_quant_algo"
_MODELOPT_KEYS = ("quant_algo", "quantized_layers", "config_groups", "ignore", "exclude_modules")


def settings_in(written: Mapping[str, Any], file: ConfigFile) -> list[Any]:
    """List the settings of each quantisation of a checkpoint, the latest first. ``written`` is its config."""
    found = _in_config(written)
    is_turned_off = _KEY in written and not written[_KEY] and file.contents.get(_KEY) != written[_KEY]
    if is_turned_off or Path(file.label).name != "config.json":
        return found
    if beside := file.neighbour("hf_quant_config.json"):
        modelopt = {"quant_method": "modelopt", **_flat(beside.contents)}
        if not found or _method(found[0]) != "modelopt":
            return [modelopt, *found]
        # The config has ModelOpt's settings too, but its copy may lack the cache's dtype.
        found[0] = found[0] | {_CACHE_KEY: found[0].get(_CACHE_KEY) or modelopt.get(_CACHE_KEY)}
    for name, method in _OLDER_FILES.items():
        if not found and (beside := file.neighbour(name)):
            found.append({"quant_method": method, **beside.contents})
    return found


def _in_config(written: Mapping[str, Any]) -> list[Any]:
    """List the settings in a config or a nested one. ModelOpt's may be written over an FP8 checkpoint's."""
    parts = (written, *(part for part in written.values() if isinstance(part, dict)))
    settings = next((part[key] for part in parts for key in _KEYS if part.get(key)), None)
    if not isinstance(settings, dict):
        return [settings] if settings else []
    settings = {"expert_dtype": written.get("expert_dtype"), **_flat(settings)}
    if "quant_algo" in settings and settings.get("quant_method") == "fp8":
        return [settings, {key: value for key, value in settings.items() if key not in _MODELOPT_KEYS}]
    return [settings]


def _flat(settings: dict[str, Any]) -> dict[str, Any]:
    inner = settings.get("quantization")
    return settings | inner if isinstance(inner, dict) else settings


def scheme_of(found: list[Any], notes: list[str]) -> Scheme | None:
    """Read the result of `settings_in`. Settings that can't be read add to ``notes``."""
    try:
        schemes = [_read(settings) for settings in found]
    except (LookupError, TypeError, ValueError, AttributeError, re.error) as error:
        why = f"it lacks or can't have {error}" if isinstance(error, KeyError) else str(error)
        notes.append(
            f"opcost can't read the model's quantisation ({why}), so its weights count at their full size. "
            "--weight-bits gives a rough one."
        )
        return None
    return reduce(_layered, schemes) if schemes else None


def _layered(latest: Scheme, earlier: Scheme) -> Scheme:
    """Return a scheme in which the layers that the latest leaves alone stay as they were."""
    return replace(latest, format_of=lambda layer: latest.format_of(layer) or earlier.format_of(layer))


def _read(settings: Any) -> Scheme:
    if not isinstance(settings, dict):
        raise ValueError("it is no JSON object")
    return READERS.get(_method(settings), by_stated_bits)(settings)


def _method(settings: Any) -> str:
    """Return the name of the library that wrote some settings. Older ones don't state it."""
    if not isinstance(settings, dict):
        return ""
    method = str(settings.get("quant_method") or "").strip().lower().replace("_", "-")
    if method.startswith("modelopt") or "quant_algo" in settings:
        return "modelopt"
    if not method and ("load_in_4bit" in settings or "load_in_8bit" in settings):
        return "bitsandbytes"
    return "compressed-tensors" if "config_groups" in settings else method
