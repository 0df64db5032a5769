"""Remedies for one operator call or one chain. Each is timed against the original, or gives None."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

import opcost
from opcost.lowering.fragment import map_leaves
from opcost.measure.timers import TimingPair
from opcost.profiling.benchmarks import Benchmarks, Candidate
from opcost.profiling.chains import Chain
from opcost.profiling.records import OperatorCall, TensorInfo
from opcost.profiling.samples import with_layout
from opcost.profiling.snippets import Snippet, snippet_for
from opcost.runtime.tensors import tensors_in
from opcost.torch_private.dispatch import overloads_of, schema_of
from opcost.torch_private.kernels import without_autocast

_STATISTICS = "{self}, dim={dim}, correction={correction}, keepdim={keepdim}"
# The call in opcost.functional that does an ATen operator's job, over the names in that operator's schema.
_KERNELS = {
    **{name: name + "({self})" for name in ("sigmoid", "silu", "tanh", "mish")},
    **{name: f"{name}({_STATISTICS})" for name in ("var", "std", "var_mean", "std_mean")},
    "gelu": "gelu({self}, approximate={approximate})",
    "softplus": "softplus({self}, {beta}, {threshold})",
    "log_sigmoid_forward": "logsigmoid({self})",
    "native_layer_norm": "layer_norm({input}, {input}.shape[-{axes}:], {weight}, {bias}, {eps})",
    "_fused_rms_norm": "rms_norm({input}, {input}.shape[-{axes}:], {weight}, {eps})",
    "native_group_norm": "group_norm({input}, {group}, {weight}, {bias}, {eps})",
    "_softmax": "softmax({self}, dim={dim})",
    "_log_softmax": "log_softmax({self}, dim={dim})",
}
_ON_IMAGES = ("aten.convolution", "aten.max_pool2d", "aten.avg_pool2d", "aten.upsample", "aten._adaptive_avg")


def kernel_call(call: OperatorCall) -> str | None:
    """The text of the ``opcost.functional`` call that replaces an operator call, if there is one."""
    template = _KERNELS.get(call.name.removeprefix("aten.").removesuffix("_"))
    named = schema_of(call.op).bind(call.args, call.kwargs)
    plain = all(info.stride is not None and info.dtype.is_floating_point for info in call.inputs)
    if template is None or not plain or "out" in call.kwargs or named.get("half_to_float"):
        return None
    if "correction" in named and named["correction"] is None:
        named["correction"] = 1
    names = _argument_names(call)
    texts = {
        key: names[value] if isinstance(value, TensorInfo) else repr(value) for key, value in named.items()
    }
    return "opcost.functional." + template.format(axes=len(named.get("normalized_shape", ())), **texts)


def time_kernel(call: OperatorCall, backward: bool, benchmarks: Benchmarks) -> TimingPair | None:
    """Time an operator call against its kernel in ``opcost.functional``. What is timed is the text shown."""
    if (text := kernel_call(call)) is None:
        return None
    names = _argument_names(call)
    kernel = eval(f"lambda {', '.join(names.values())}: {text}", {"opcost": opcost, "inf": float("inf")})
    kept = 2 if call.name.endswith("_mean") else 1  # A norm's other results are for its gradient.
    original = Candidate(_replay(call, out_of_place=backward, results=kept), list(names))
    ours = Candidate(kernel, list(names))
    # The kernel never overwrites its input, so its results are compared with those of a call that doesn't.
    reference = Candidate(_replay(call, out_of_place=True, results=kept), list(names))
    with without_autocast():
        return benchmarks.time((call.name, text), original, ours, backward, reference)


def compare_with_kernels(calls: Sequence[OperatorCall], benchmarks: Benchmarks) -> None:
    """Set the ``speedup`` of each forward call that has a kernel of ours, the slowest call first."""
    for call in sorted(calls, key=lambda call: -call.seconds):
        if call.place.phase == "forward" and (timings := time_kernel(call, False, benchmarks)):
            call.speedup = timings.speedup


def time_snippet(chain: Chain, name: str, benchmarks: Benchmarks) -> tuple[Snippet, TimingPair] | None:
    """Time a chain's lines against the same lines under ``@opcost.fuse``, if that is safe to paste."""
    key = name, tuple((call.name, call.source, *map(str, call.inputs)) for call in chain.working)
    snippet = benchmarks.once(key, lambda: snippet_for(chain, name))
    if snippet is None:
        return None
    plain, fused = (Candidate(function, snippet.arguments) for function in (snippet.plain, snippet.fused))
    timings = benchmarks.time(snippet.text, plain, fused, chain.trains, reference=plain)
    if timings is None or (timings.wins and not benchmarks.once(snippet.text, snippet.is_safe)):
        return None
    return snippet, timings


def time_is_causal(call: OperatorCall, backward: bool, benchmarks: Benchmarks) -> TimingPair | None:
    """Time attention with a causal mask tensor against the same with ``is_causal=True``."""
    named = schema_of(call.op).bind(call.args, call.kwargs)
    query, key, value = operands = [named[name] for name in ("query", "key", "value")]
    described = named.get("attn_mask") or named["attn_bias"]
    length = query.shape[-2]
    grouped = query.shape[:-2] != key.shape[:-2]
    options = {"scale": named.get("scale"), "enable_gqa": grouped, "dropout_p": named.get("dropout_p") or 0.0}
    bias = torch.full((length, length), -torch.inf, dtype=query.dtype, device=value.device).triu(1)
    mask = bias.expand(*described.shape[:-2], length, length)

    def candidate(**masking: Any) -> Candidate:
        return Candidate(partial(scaled_dot_product_attention, **masking, **options), operands)

    name = ("is_causal", *options.values())
    masked = candidate(attn_mask=mask)
    with without_autocast():
        return benchmarks.time(name, masked, candidate(is_causal=True), backward, reference=masked)


def prefers_channels_last(call: OperatorCall) -> bool:
    """Whether a call works on images that aren't laid out channels last, and might gain if they were."""
    if not (call.name.startswith(_ON_IMAGES) and call.inputs and len(call.inputs[0].shape) == 4):
        return False
    return call.inputs[0].stride not in (None, _channels_last(call.inputs[0]).stride)


def time_channels_last(call: OperatorCall, backward: bool, benchmarks: Benchmarks) -> TimingPair | None:
    """Time an operator call on images against itself on the channels-last layout."""
    return _time_on(call, _channels_last, backward, benchmarks, check=True)


def time_dtype(
    call: OperatorCall, dtype: torch.dtype, backward: bool, benchmarks: Benchmarks
) -> TimingPair | None:
    """Time an operator call against itself in another dtype. Its results aren't compared here."""

    def converted(info: TensorInfo) -> TensorInfo:
        return replace(info, dtype=dtype) if info.dtype.is_floating_point else info

    return _time_on(call, converted, backward, benchmarks, check=False)


def _time_on(
    call: OperatorCall,
    change: Callable[[TensorInfo], TensorInfo],
    backward: bool,
    benchmarks: Benchmarks,
    check: bool,
) -> TimingPair | None:
    """Time a call against the same call on inputs that `change` has altered, such as in layout."""
    inputs = list(dict.fromkeys(call.inputs))
    replay = _replay(call, out_of_place=True, results=1)
    settings = repr(map_leaves((call.args, call.kwargs), lambda v: None if isinstance(v, TensorInfo) else v))
    original = Candidate(replay, inputs)
    changed = Candidate(replay, list(map(change, inputs)))
    reference = original if check else None
    with without_autocast():
        return benchmarks.time((call.name, settings), original, changed, backward, reference)


def _replay(call: OperatorCall, *, out_of_place: bool, results: int) -> Callable[..., Any]:
    """A function of a call's distinct tensors that runs its operator, and gives so many of its results."""
    op, inputs = call.op, list(dict.fromkeys(call.inputs))
    if out_of_place and call.name.endswith("_"):
        twins = overloads_of(call.name.removesuffix("_"))
        op = next((twin for twin in twins if schema_of(twin).overload == schema_of(op).overload), op)

    def replay(*tensors: Any) -> Any:
        given = dict(zip(inputs, tensors, strict=True))
        args = [given[value] if isinstance(value, TensorInfo) else value for value in call.args]
        kwargs = {key: given[v] if isinstance(v, TensorInfo) else v for key, v in call.kwargs.items()}
        found = tensors_in(op(*args, **kwargs))
        return found[0] if results == 1 else found[:results]

    return replay


def _argument_names(call: OperatorCall) -> dict[TensorInfo, str]:
    """A name for each distinct tensor: x for the first, and for the rest their names in the schema."""
    names: dict[TensorInfo, str] = {}
    for key, value in schema_of(call.op).bind(call.args, call.kwargs).items():
        if isinstance(value, TensorInfo):
            names.setdefault(value, key if names else "x")
    return names


def _channels_last(info: TensorInfo) -> TensorInfo:
    return with_layout(info, info.shape, torch.channels_last) if len(info.shape) == 4 else info
