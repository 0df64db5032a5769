"""Parsing shapes, dtypes, sizes and other values as people type them. This module imports no torch."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from opcost.errors import OpcostError

_DTYPE_SPELLINGS = {
    "float32": ("float", "fp32", "f32"),
    "float64": ("double", "fp64", "f64"),
    "float16": ("half", "fp16", "f16"),
    "bfloat16": ("bf16",),
    "int64": ("long", "i64"),
    "int32": ("int", "i32"),
    "int16": ("short", "i16"),
    "int8": ("i8",),
    "uint8": ("byte", "u8"),
    "bool": (),
    "complex64": ("cfloat",),
    "complex128": ("cdouble",),
}
_DTYPES = {alias: name for name, aliases in _DTYPE_SPELLINGS.items() for alias in (name, *aliases)}
_FLOATS = ("float32", "float64", "float16", "bfloat16")
_CACHE_DTYPES = {
    "float8": "fp8 f8 e4m3 e5m2 fp8_e4m3 fp8_e5m2 float8_e4m3fn float8_e5m2",
    "float4": "fp4 nvfp4",
    "int4": "i4",
}
_NUMBER = r"(\d{1,3}(?:[,_]\d{3})+|(?:\d+\.?\d*|\.\d+)(?:e\+?\d{1,2})?)\s*"
_SECONDS = {"": 1, "s": 1, "sec": 1, "seconds": 1, "ms": 0.001, "m": 60, "min": 60, "h": 3600}

_BY = "xX*\N{MULTIPLICATION SIGN}"
_INPUT = re.compile(
    rf"""[\s,;]*
    (?:(?P<name>[A-Za-z_]\w*)\s*=\s*)?
    (?: (?:torch\.Size\(\s*)? [(\[] (?P<listed>[\d\s,{_BY}]*) [)\]] (?(listed)\s*\)?)
      | (?P<crossed>\d+(?:\s*[{_BY}]\s*\d+)+)
      | (?P<commas>\d+(?:\s*,\s*\d+)+) (?!\s*,\s*\d)
      | (?P<spaces>\d+(?:\s+\d+)*) (?!\s*,\s*\d) )
    (?:\s*:\s*(?P<dtype>[A-Za-z][\w.]*))?
    (?=[\s,;]|$) [\s,;]*""",
    re.VERBOSE,
)
# A list of shapes, as Python prints one: [(1, 3), (1, 5)].
_WRAPPED = re.compile(r"\s*[(\[]\s*([(\[].*[)\]])\s*,?\s*[)\]]\s*", re.DOTALL)


@dataclass(frozen=True)
class InputSpec:
    """The shape of one input tensor.

    With a name it is a keyword argument; with no dtype it has the model's.
    """

    shape: tuple[int, ...]
    dtype: str | None = None
    name: str | None = None


def by_name(specs: Sequence[InputSpec], names: Sequence[str]) -> dict[str, InputSpec]:
    """Key specs by their own names. Each that has none takes the next of ``names``, while those last."""
    unnamed = [spec for spec in specs if not spec.name]
    return dict(zip(names, unnamed, strict=False)) | {spec.name: spec for spec in specs if spec.name}


def parse_inputs(texts: Iterable[str]) -> list[InputSpec]:
    """Parse ``--input`` values into specs. One value may describe several tensors."""
    specs = [spec for text in texts for spec in _parse_input(text)]
    names = [spec.name for spec in specs if spec.name]
    for name in names:
        if names.count(name) > 1:
            raise OpcostError(f"--input names {name!r} twice; give each input once")
    return specs


def _parse_input(text: str) -> list[InputSpec]:
    """Parse one ``--input`` value, which may list several shapes."""
    rest = text.strip().strip("'\"")
    if wrapped := _WRAPPED.fullmatch(rest):
        rest = wrapped[1]
    specs: list[InputSpec] = []
    while rest or not specs:
        match = _INPUT.match(rest)
        if match is None:
            raise OpcostError(
                f"can't read the input {text!r}; write whole sizes, such as 1x3x224x224 or ids=1x128:int64"
            )
        sizes = match["listed"] or match["crossed"] or match["commas"] or match["spaces"] or ""
        dtype = parse_dtype(match["dtype"]) if match["dtype"] else None
        specs.append(InputSpec(tuple(map(int, re.findall(r"\d+", sizes))), dtype, match["name"]))
        rest = rest[match.end() :]
    return specs


def parse_dtype(text: str) -> str:
    """Return torch's name for a dtype, given any of its usual spellings."""
    name = _DTYPES.get(text.strip().lower().removeprefix("torch."))
    if name is None:
        raise OpcostError(f"unknown dtype {text!r}; use one of {', '.join(_DTYPE_SPELLINGS)}")
    return name


def parse_float_dtype(text: str, option: str = "--dtype", bits: int | None = None) -> str:
    """Return the name of a floating-point dtype, which must have ``bits`` bits if that is given."""
    name = _DTYPES.get(text.strip().lower().removeprefix("torch."))
    allowed = [name for name in _FLOATS if name.endswith(str(bits or ""))]
    if name not in allowed:
        raise OpcostError(f"{option} can't be {text!r}; use one of {', '.join(allowed)}")
    return name


def parse_cache_dtype(text: str) -> str | None:
    """Return the name of a key-value cache's dtype, or None for "auto"."""
    spelled = text.strip().lower().removeprefix("torch.")
    narrow = (name for name, others in _CACHE_DTYPES.items() if spelled in (name, *others.split()))
    name = next(narrow, _DTYPES.get(spelled))
    if spelled != "auto" and name not in (*_CACHE_DTYPES, "int8", "bfloat16", "float16", "float32"):
        raise OpcostError(f"--cache-dtype can't be {text!r}; use fp8, int8, fp4, int4, bf16, fp16 or fp32")
    return name


def parse_size(text: str, option: str) -> int:
    """Parse a whole number. As for lengths of context, ``32k`` is 32,768 and ``1M`` is 1,048,576."""
    return _whole(
        text,
        {"": 1, "k": 1 << 10, "m": 1 << 20},
        f"{option} takes whole numbers above 0, such as 4096 or 32k",
    )


def parse_tokens(text: str) -> int:
    """Parse the tokens of a whole run, such as ``1e12``, ``300B`` or ``1.4T``."""
    scales = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
    return _whole(text, scales, "--tokens takes a whole number above 0, such as 1e12 or 300B")


def _whole(text: str, scales: Mapping[str, int], expected: str) -> int:
    match = re.fullmatch(f"{_NUMBER}([a-z]?)", text.strip().lower()) if len(text) < 40 else None
    if match and match[2] in scales:
        number = Fraction(re.sub("[,_]", "", match[1])) * scales[match[2]]
        if number >= 1 and number.denominator == 1:
            return int(number)
    raise OpcostError(f"{expected}, not {text!r}")


def parse_mfu(text: str) -> float:
    """Parse ``0.4`` or ``40%`` into 0.4."""
    if match := re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(%?)", text.strip()):
        share = float(match[1]) / 100 if match[2] else float(match[1])
        if 0 < share <= 1:
            return share
    raise OpcostError(f"--mfu takes a share of the peak, such as 0.4 or 40%, not {text!r}")


def parse_names(given: str | Iterable[str]) -> list[str]:
    """Split names that are separated by commas or spaces, or written as a Python list."""
    texts = [given] if isinstance(given, str) else given
    return [name for text in texts for name in re.findall(r"""[^\s,;\[\]"']+""", str(text))]


def parse_image(text: str) -> tuple[int, int]:
    """Parse ``448x448`` or ``448`` into a height and a width."""
    match = re.fullmatch(rf"[\s(\[]*(\d+)(?:\s*[{_BY},]\s*(\d+))?[\s)\]]*(?:px)?", text)
    if match is None or not (int(match[1]) and int(match[2] or 1)):
        raise OpcostError(f"can't read the image size {text!r}; write height x width, such as 448x448")
    return int(match[1]), int(match[2] or match[1])


def parse_seconds(text: str) -> float:
    """Parse ``30s``, ``30``, ``500ms`` or ``2min`` into seconds."""
    match = re.fullmatch(r"\s*(\d{1,9}(?:\.\d*)?|\.\d+)\s*([a-z]*)\s*", text.lower())
    if match is None or match[2] not in _SECONDS or not float(match[1]):
        raise OpcostError(f"can't read the duration {text!r}; write it like 30s, 500ms or 2min")
    return float(match[1]) * _SECONDS[match[2]]


def parse_convention(text: str) -> str | dict[str, int]:
    """Parse a convention's name, or weights such as ``exp=17,tanh=20``."""
    if not re.search("[=:]", text):
        return text.strip().lower()
    weights = {}
    for part in filter(str.strip, text.strip("{} ").split(",")):
        match = re.fullmatch(r"""\s*["']?(\w+)["']?\s*[=:]\s*(\d+)\s*""", part)
        if match is None:
            raise OpcostError(f"can't read the weight {part!r}; write whole numbers, such as exp=17,tanh=20")
        weights[match[1]] = int(match[2])
    return weights


def parse_percent(text: str) -> float:
    """Parse ``5%`` or ``5`` into 5.0. A bare fraction such as ``0.05`` is refused as ambiguous."""
    number = text.strip().removesuffix("%")
    try:
        value = float(number)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise OpcostError(f"can't read the percentage {text!r}; write it like 5% or 0.5%")
    if "%" not in text and 0 < abs(value) < 1:
        raise OpcostError(f"{text!r} could mean {value:g}% or {100 * value:g}%; write it with a % sign")
    return value
