"""Reading a config as people write it, where transformers would fail or silently take a default.

A dtype such as "bf16" and a model type in another case are read as meant. A misspelt size is an error, as is
a size outside the ``text_config`` where its model type wants it. A note lists the sizes that are missing.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from types import ModuleType
from typing import TYPE_CHECKING, Any

from opcost.errors import OpcostError
from opcost.loaders.inputs import parse_float_dtype
from opcost.reports.units import some

if TYPE_CHECKING:
    from transformers import PretrainedConfig

_DTYPE_KEYS = ("dtype", "torch_dtype")
_SIZE = re.compile(
    r"(vocab|hidden|(moe_)?intermediate)_size|d_(model|ff)|n_embd|head_dim|(kv|q)_lora_rank|num_experts_per_tok"
    r"|(n|num)_(hidden_|attention_|key_value_|local_|routed_)?(layer|head|expert)s?|sliding_window"
)
_SYNONYMS = {"kv": "key_value", "n": "num", "attn": "attention", "vocabulary": "vocab", "dim": "size"}
_OPTIONAL_WORDS = re.compile(r"(?<=num_)(hidden|attention|local|routed)_|s$")
_TYPO = 0.9  # The similarity from which a key counts as a slip of another.
_MOST_KEYS = 6


def normalize(
    transformers: ModuleType, written: dict[str, Any], label: str, keep_type: bool
) -> Iterator[str]:
    """Respell the dtypes and model types in a config's JSON as transformers has them, and yield notes.

    With ``keep_type``, the model type belongs to the repository's own code.
    """
    for key in _DTYPE_KEYS:
        if written.get(key) == "auto":
            del written[key]
        elif isinstance(written.get(key), str):
            written[key] = parse_float_dtype(written[key], f"{key} in {label}")
    if not keep_type:
        yield from _resolve_model_type(transformers, written)
    for key, part in written.items():
        if isinstance(part, dict) and key.endswith("_config") and not key.startswith("quant"):
            yield from normalize(transformers, part, label, keep_type or not part.get("model_type"))


def _resolve_model_type(transformers: ModuleType, written: dict[str, Any]) -> Iterator[str]:
    """Replace an unknown model type by the one that it spells, or by that of the class that it names."""
    given, known = written.get("model_type"), transformers.CONFIG_MAPPING.keys()
    if isinstance(given, str) and given in known:
        return
    spellings = {_letters(name): name for name in known}
    if isinstance(given, str) and _letters(given) in spellings:
        written["model_type"] = spellings[_letters(given)]
        return
    architectures = written.get("architectures")
    if not isinstance(architectures, list):
        return
    for name in architectures:
        if config := getattr(getattr(transformers, str(name), None), "config_class", None):
            written["model_type"] = config.model_type
            if given:
                yield f"transformers has no model type {given}, so this is its own {name}."
            return


def _letters(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


def check_sizes(config: PretrainedConfig, written: dict[str, Any], label: str) -> list[str]:
    """Raise for a misspelt key that sets a size, and return a note on the sizes that took a default."""
    defaults = tuple(_defaults(config, written, "", label))
    if not defaults:
        return []
    return [f"The config leaves out sizes, so transformers' defaults apply: {some(defaults, _MOST_KEYS)}."]


def _defaults(config: PretrainedConfig, written: dict[str, Any], prefix: str, label: str) -> Iterator[str]:
    """Yield "key=value" for each size that a config, or one nested in it, has and its JSON lacks."""
    declared = inspect.signature(type(config)).parameters
    given = {config.attribute_map.get(key, key) for key in written} | written.keys()
    strays = {key: value for key, value in written.items() if key not in declared and type(value) is int}
    for key, parameter in declared.items():
        value = vars(config).get(config.attribute_map.get(key, key))
        if hasattr(value, "attribute_map"):
            part = written.get(key)
            if not isinstance(part, dict):
                part = _sizes_passed_down(config, value, key, written, label)
            yield from _defaults(value, part, f"{prefix}{key}.", label)
        if {key, config.attribute_map.get(key)} & given or type(value) is not int or not _SIZE.fullmatch(key):
            continue
        meant = [stray for stray in strays if _is_alike(stray, key)]
        if any(strays[stray] == value for stray in strays if stray in meant or stray.endswith(key)):
            continue  # The config's class has read another spelling.
        if meant:
            raise OpcostError(
                f"{label} has {prefix}{meant[0]}, which {type(config).__name__} doesn't read; did you mean "
                f"{key}? Rename it, or add --set {prefix}{key}={strays[meant[0]]}"
            )
        follows_from_others = parameter.default is None and key != "num_key_value_heads"
        if not follows_from_others:
            yield f"{prefix}{key}={value}"


def _sizes_passed_down(
    config: PretrainedConfig, nested: PretrainedConfig, name: str, written: dict[str, Any], label: str
) -> dict[str, Any]:
    """Return the outer sizes that the nested config ``name`` has taken. Raise for one that it has ignored."""
    if nested is not config.get_text_config(decoder=True):
        return {}
    sizes = {key: value for key, value in written.items() if _SIZE.fullmatch(key) and type(value) is int}
    for key, value in sizes.items():
        used = getattr(nested, key, None)
        if type(used) is int and used != value:
            raise OpcostError(
                f"{label} has {key} outside {name}, where {type(config).__name__} doesn't read it; move the "
                f"sizes there, or set model_type to {nested.model_type}"
            )
    return sizes


def _is_alike(one: str, other: str) -> bool:
    """Return whether two keys differ only by case, abbreviations or a slip of the finger."""

    def plain(key: str) -> str:
        words = "_".join(_SYNONYMS.get(word, word) for word in re.split(r"[\s_-]+", key.strip().lower()))
        return _OPTIONAL_WORDS.sub("", words).removeprefix("num_")

    return plain(one) == plain(other) or SequenceMatcher(None, one.lower(), other).ratio() >= _TYPO
