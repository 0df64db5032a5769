"""Each quantisation library's rules: which layers it converts, and what it stores with their weights."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from opcost.loaders.quantization.formats import Scheme, WeightFormat, in_groups, microscaled, nvfp4
from opcost.loaders.quantization.layers import Layer
from opcost.loaders.quantization.patterns import Matcher, by_part, by_regex, by_wildcard, listed
from opcost.reports.least_work import CACHE_BITS

Settings = Mapping[str, Any]

_SKIP_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules", "skip_modules")
_BIT_KEYS = ("bits", "nbits", "num_bits", "weight_bits", "w_bit")


def _converted(settings: Settings) -> Matcher:
    """Match the linear layers and experts that transformers' quantisers replace."""
    is_skipped = by_part(name for key in _SKIP_KEYS for name in listed(settings.get(key)))
    return lambda layer: layer.is_inner and not (layer.is_kept_wide or is_skipped(layer))


def _uniform(form: WeightFormat, is_converted: Matcher, caveat: str = "") -> Scheme:
    return Scheme(form.name, lambda layer: form if is_converted(layer) else None, caveat=caveat)


def bitsandbytes(settings: Settings) -> Scheme:
    """Read bitsandbytes' settings. Stacked experts stay, and so does the head unless skips are listed."""
    if settings.get("load_in_4bit") or settings.get("_load_in_4bit"):
        nested = settings.get("bnb_4bit_use_double_quant")  # A byte for a scale, and a float for 256 scales.
        form = in_groups("4-bit bitsandbytes", 4, 64, 1 + 4 / 256 if nested else 4)
    elif settings.get("load_in_8bit") or settings.get("_load_in_8bit"):
        form = in_groups("8-bit bitsandbytes", 8, None, 4)
    else:
        raise ValueError("it sets neither load_in_4bit nor load_in_8bit")
    skips = settings.get("llm_int8_skip_modules")
    kinds = ("linear",) if skips is None else ("linear", "head")
    is_skipped = by_part(listed(skips))
    return _uniform(form, lambda layer: layer.kind in kinds and not (layer.is_kept_wide or is_skipped(layer)))


def fp8(settings: Settings) -> Scheme:
    """Read FP8 settings. Each block, or else each matrix, has a scale: a byte if it is a power of two."""
    outputs, inputs = settings.get("weight_block_size") or (None, None)
    form = WeightFormat("fp8", 8, (outputs, inputs), 1 if settings.get("scale_fmt") == "ue8m0" else 4)
    experts = {"fp8": form, "fp4": microscaled(4)}[settings.get("expert_dtype") or "fp8"]
    is_converted = _converted(settings)

    def format_of(layer: Layer) -> WeightFormat | None:
        if not is_converted(layer):
            return None
        return experts if layer.kind == "experts" else form

    return Scheme("fp8", format_of)


def mxfp4(settings: Settings) -> Scheme:
    is_converted = _converted(settings)
    return _uniform(microscaled(4), lambda layer: "experts" in layer.names[0] and is_converted(layer))


def _with_zeros(method: str, settings: Settings) -> WeightFormat:
    """Return GPTQ's or AWQ's format: a 16-bit scale and a packed zero point for each group."""
    bits = settings.get("bits") or settings["w_bit"]
    group = settings.get("group_size", settings.get("q_group_size", 128))
    # GPTQ also stores each input's group, as an int32.
    return in_groups(f"{bits}-bit {method}", bits, group, 2 + bits / 8, 4 if method == "gptq" else 0)


def awq(settings: Settings) -> Scheme:
    return _uniform(_with_zeros("awq", settings), _converted(settings))


def gptq(settings: Settings) -> Scheme:
    """Read GPTQ's settings: the language model's blocks, with exceptions in `dynamic` or `extra_config`."""
    is_converted, usual = _converted(settings), _with_zeros("gptq", settings)
    chosen = [name for names in settings.get("modules_in_block_to_quantize") or () for name in listed(names)]
    is_chosen = by_part(chosen or ["*"])
    exceptions: list[tuple[Matcher, WeightFormat | None]] = []
    for pattern, changes in (settings.get("dynamic") or settings.get("extra_config") or {}).items():
        is_skipped = pattern.startswith("-:") or changes.get("bits", 0) >= 16
        form = None if is_skipped else _with_zeros("gptq", {**settings, **changes})
        exceptions.append((by_regex([re.sub(r"^[+-]:", "", pattern)]), form))

    def format_of(layer: Layer) -> WeightFormat | None:
        is_inside = is_converted(layer) and is_chosen(layer) and not layer.is_in_tower
        if not (is_inside or (layer.kind == "head" and settings.get("lm_head"))):
            return None
        return next((form for matches, form in exceptions if matches(layer)), usual)

    return Scheme(usual.name, format_of)


def compressed_tensors(settings: Settings) -> Scheme:
    """Read compressed-tensors' groups. Among their targets, names outrank patterns, and those classes."""
    groups = [group for group in (settings["config_groups"] or {}).values() if group.get("weights")]
    formats = {
        target: _tensor_format(group["weights"])
        for group in groups
        for target in listed(group.get("targets", "Linear"))
    }
    find_target, find_ignored = _target_finder(list(formats)), _target_finder(listed(settings.get("ignore")))

    def format_of(layer: Layer) -> WeightFormat | None:
        target = find_target(layer)
        return formats[target] if target and not find_ignored(layer) else None

    is_sparse = (settings.get("sparsity_config") or {}).get("format", "dense") != "dense"
    caveat = "The config's sparsity isn't applied." if is_sparse else ""
    return Scheme("compressed-tensors", format_of, _cache_dtype(settings), caveat)


def _target_finder(targets: list[str]) -> Callable[[Layer], str | None]:
    """Return a function that finds the most specific of compressed-tensors' targets that a layer matches."""
    plain = set(targets)
    patterns = [(text, by_regex([text[3:]])) for text in sorted(targets) if text.startswith("re:")]

    def find(layer: Layer) -> str | None:
        # A checkpoint has a linear layer for each expert.
        classes = (
            ["Linear"] if layer.kind == "experts" else [kind.__name__ for kind in type(layer.module).__mro__]
        )
        found = [name for name in layer.names if name in plain]
        found += [text for text, matches in patterns if matches(layer)]
        found += [name for name in classes if name in plain]
        return found[0] if found else None

    return find


def _tensor_format(weights: Settings) -> WeightFormat:
    """Read compressed-tensors' description of one group's weights."""
    bits, group = weights.get("num_bits", 8), weights.get("group_size")
    kind = weights.get("type", "int").lower()
    if kind not in ("int", "float"):
        raise ValueError(f"weights of type {kind}")
    if kind == "float" and bits == 4 and group == 16:
        return nvfp4()
    if kind == "float" and group == 32 and (bits < 8 or "int8" in str(weights.get("scale_dtype"))):
        return microscaled(bits)
    name = f"{'fp' if kind == 'float' else kind}{bits}"
    scale_bytes = 2 if weights.get("symmetric", True) else 2 + bits / 8
    if block := weights.get("block_structure"):
        outputs, inputs = map(int, block.split("x")) if isinstance(block, str) else block
        return WeightFormat(name, bits, (outputs, inputs), scale_bytes)
    if group is None and weights.get("strategy") != "channel":
        return WeightFormat(name, bits, scale_bytes=scale_bytes)
    is_reordered = weights.get("actorder") in ("group", "dynamic", True)  # Each input's group is an int32.
    return in_groups(name, bits, group, scale_bytes, 4 if is_reordered else 0)


def modelopt(settings: Settings) -> Scheme:
    """Read ModelOpt's settings: one algorithm for all layers but those excluded, or one for each listed."""
    if "quant_algo" not in settings:
        return compressed_tensors(settings)
    is_excluded = by_wildcard(listed(settings.get("exclude_modules")) + listed(settings.get("ignore")))
    own = {name: _algorithm(layer) for name, layer in (settings.get("quantized_layers") or {}).items()}
    usual = None if own else _algorithm(settings)

    def format_of(layer: Layer) -> WeightFormat | None:
        if is_excluded(layer):
            return None
        is_usual = layer.is_inner and not layer.is_in_tower
        return next((own[name] for name in layer.names if name in own), usual if is_usual else None)

    return Scheme("ModelOpt", format_of, _cache_dtype(settings))


def _algorithm(settings: Settings) -> WeightFormat | None:
    """Return the format of one of ModelOpt's algorithms, such as "NVFP4" or "W4A8_AWQ"."""
    name, group = str(settings["quant_algo"]).upper(), settings.get("group_size")
    if name == "NONE":
        return None
    if "NVFP4" in name:
        return nvfp4(group)
    if mx := re.search("MXFP([468])", name):
        return microscaled(int(mx[1]))
    if name.startswith("FP8"):
        if "PER_CHANNEL" in name:
            return in_groups("fp8", 8, None, 4)
        return WeightFormat("fp8", 8, (128, 128) if re.search("PB|BLOCK", name) else (None, None))
    if integer := re.match("(?:W|INT)([48])", name):
        bits = int(integer[1])
        return in_groups(f"int{bits}", bits, (group or 128) if bits == 4 else None, 4)
    raise ValueError(f"the algorithm {name}")


def _cache_dtype(settings: Settings) -> str | None:
    if isinstance(scheme := settings.get("kv_cache_scheme"), Mapping):
        dtype = f"{scheme.get('type', 'int')}{scheme.get('num_bits', 8)}"
        if dtype not in CACHE_BITS:
            raise ValueError(f"a cache in {dtype}")
        return dtype
    name = str(scheme or settings.get("kv_cache_quant_algo")).upper()
    return {"FP8": "float8", "INT8": "int8", "NVFP4": "float4"}.get(name)


def by_stated_bits(settings: Settings) -> Scheme:
    """Read the config of a library whose rules we don't know, if it says how many bits a weight has."""
    words = " ".join(str(settings.get(key, "")) for key in ("quant_method", "quant_type", "weights")).lower()
    stated = [settings[key] for key in _BIT_KEYS if key in settings]
    stated += sorted(map(int, re.findall(r"(?:int|fp|float)_?([2468])(?!\d)", words)))
    if not stated:
        raise ValueError(f"the method {settings.get('quant_method')}")
    if "nvfp4" in words or "mxfp" in words:
        form = nvfp4() if "nvfp4" in words else microscaled(stated[0])
    else:
        name = f"{stated[0]:g}-bit {settings.get('quant_method', 'weights')}"
        form = in_groups(name, stated[0], settings.get("group_size") or settings.get("q_group_size"), 2)
    return _uniform(
        form, _converted(settings), "opcost doesn't know this method's rules, so the size is rough."
    )


READERS: dict[str, Callable[[Settings], Scheme]] = {
    "auto-round": gptq,
    "awq": awq,
    "bitsandbytes": bitsandbytes,
    "compressed-tensors": compressed_tensors,
    "fp8": fp8,
    "gptq": gptq,
    "modelopt": modelopt,
    "mxfp4": mxfp4,
}
