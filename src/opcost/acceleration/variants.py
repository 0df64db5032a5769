"""Making up the calls that a service will see, from those that its example made.

Dynamo lets a size vary only from 2 upwards, and both Python code and torch's operators may treat 1 as a
special case. So each way of being 1 gets a graph of its own, with its own guards and its own check.
"""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import product
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from opcost.runtime.call import Call
from opcost.runtime.tensors import is_strided
from opcost.torch_private.dispatch import Args, Kwargs
from opcost.trials.values import held_tensors, parts_of

# What a batch and a length of 1 become. They differ, so that code can't take them as equal.
_SEVERAL = (2, 3)
_CACHES = ("cache", "past_key_values")  # The names that transformers has had for a key-value cache.
_POSITIONS = "cache_position"  # transformers 4 passes this tensor first, and it has no batch.
_GENERATE_OPTIONS = ("use_cache", "output_attentions", "output_hidden_states")

log = logging.getLogger("opcost")


class SeenCall:
    """A call of a module without gradients, as it was before it ran."""

    def __init__(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        self.module = module
        self.args, self.kwargs = _copied((args, kwargs), lambda tensor: tensor)
        # The example may be a function that sets these modes itself.
        self._training = [part.training for part in module.modules()]
        self._is_inference = torch.is_inference_mode_enabled()
        self._casts = {
            d: torch.get_autocast_dtype(d) for d in ("cpu", "cuda") if torch.is_autocast_enabled(d)
        }

    @staticmethod
    def of(module: nn.Module, args: Args, kwargs: Kwargs) -> SeenCall | None:
        """Record a call, unless it takes gradients or its arguments can't be copied."""
        try:
            return None if torch.is_grad_enabled() else SeenCall(module, args, kwargs)
        except Exception as error:  # Copying runs the code of the user's classes.
            log.debug("a call can't be varied", exc_info=error)
            return None

    def call_of(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Call:
        """Return a call of ``function(module, *args, **kwargs)`` in the modes that this one ran in."""
        training, is_inference, casts = self._training, self._is_inference, self._casts

        def run(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            for part, is_training in zip(module.modules(), training, strict=True):
                part.training = is_training
            with ExitStack() as modes:
                modes.enter_context(torch.inference_mode() if is_inference else torch.no_grad())
                for device, dtype in casts.items():
                    modes.enter_context(torch.autocast(device, dtype))
                return function(module, *args, **kwargs)

        return Call(MethodType(run, self.module), tuple(args), dict(kwargs), backward=False)


def variants_of(calls: Sequence[SeenCall], keeps_state: bool) -> Iterator[Call]:
    """Yield calls like these that may need graphs of their own. A model is free to refuse any of them.

    A model that ``keeps_state`` may take another path after its first call, or after one of another size.
    """
    generators = {seen.module for seen in calls if _starts_text_generation(seen)}
    for seen in calls:
        try:
            if seen.module not in generators:
                yield from _resized_calls(seen, keeps_state)
            elif _starts_text_generation(seen):
                yield from _conversations(seen)
        except RuntimeError as error:  # Some kinds of tensor can't be cut, such as one quantized by channel.
            log.debug("a call can't be varied", exc_info=error)


def _resized_calls(seen: SeenCall, keeps_state: bool) -> Iterator[Call]:
    """Yield calls with other sizes, taking the batch from the first tensor, and from one that outranks it."""
    positions = seen.kwargs.get(_POSITIONS)
    tensors = [tensor for _, tensor in held_tensors((seen.args, seen.kwargs), "") if tensor is not positions]
    if not all(map(is_strided, tensors)) or (first := next((t for t in tensors if t.dim()), None)) is None:
        return
    layers = [part for part in seen.module.modules() if isinstance(part, nn.RNNBase)]
    yield from _calls_resizing(first, seen, tensors, layers, keeps_state)
    largest = max(tensors, key=Tensor.dim)
    follows_first = (
        len(largest) == len(first) or _batch_of_state(largest, layers, first.shape[:2]) is not None
    )
    if not (follows_first or _cache_name(seen) or _length_of_square(largest, first.shape[:2]) is not None):
        yield from _calls_resizing(largest, seen, tensors, layers, keeps_state)


def _calls_resizing(
    lead: Tensor,
    seen: SeenCall,
    tensors: Sequence[Tensor],
    layers: Sequence[nn.RNNBase],
    keeps_state: bool,
) -> Iterator[Call]:
    """Yield a call with the batch and the length of one tensor at 1 and above 1, on fresh tensors."""
    is_sequence = lead.dim() == 3 or (lead.dim() == 2 and not lead.is_floating_point())
    old = tuple(lead.shape[: 2 if is_sequence and not _cache_name(seen) else 1])
    if 0 in old:
        return
    choices = [(size, 1 if size > 1 else several) for size, several in zip(old, _SEVERAL, strict=False)]
    is_fresh = all(t.storage_offset() == 0 and t.stride() == _resized(t, (), ()).stride() for t in tensors)

    def arguments(sizes: Sequence[int]) -> Any:
        new = (min(sizes[0], _SEVERAL[0]), *sizes[1:])

        def resize(tensor: Tensor) -> Tensor:
            if tensor is seen.kwargs.get(_POSITIONS):
                return _resized(tensor, old[1:], new[1:])
            if tensor is lead:
                return _resized(tensor, old, new)
            if (batch := _batch_of_state(tensor, layers, old)) is not None:
                return _resized(tensor, (len(tensor), old[batch]), (len(tensor), new[batch]))
            is_like_lead = tensor.shape in (old, lead.shape)  # It is square only by chance.
            if is_sequence and not is_like_lead and (length := _length_of_square(tensor, old)) is not None:
                return _resized_square(tensor, old, new, length)
            return _resized(tensor, old, new)

        return _copied((seen.args, seen.kwargs), resize)

    if keeps_state:  # Each size has to come after another, and after itself.
        sizes = [new for new in (old, *reversed(list(product(*choices)))) for _ in range(2)]
        yield seen.call_of(_forward_each, tuple(map(arguments, sizes)), {})
    for new in product(*choices):
        if new != old or not is_fresh:
            yield seen.call_of(_forward, *arguments(new))


def _length_of_square(tensor: Tensor, sizes: Sequence[int]) -> int | None:
    """If a tensor is shaped like a mask of a sequence against itself, return which size its length is."""
    places = [at for at, size in enumerate(sizes) if size > 1 and tensor.shape[-2:] == (size, size)]
    return places[-1] if places else None


def _resized_square(mask: Tensor, old: Sequence[int], new: Sequence[int], length: int) -> Tensor:
    """Resize a mask's last two dimensions, and its first if that is the batch, or a multiple for heads."""
    before, after = list(mask.shape), [*mask.shape[:-2], new[length], new[length]]
    if mask.dim() > 2 and len(old) > 1 and len(mask) % old[1 - length] == 0:
        after[0] = len(mask) // old[1 - length] * new[1 - length]
    return _resized(mask, before, after)


def _batch_of_state(tensor: Tensor, layers: Sequence[nn.RNNBase], sizes: Sequence[int]) -> int | None:
    """If a tensor is shaped like a recurrent layer's state, return which of the sizes its batch is."""
    for layer in layers:
        depth, widths = layer.num_layers * (1 + layer.bidirectional), (layer.hidden_size, layer.proj_size)
        is_state = tensor.dim() == 3 and len(tensor) == depth and tensor.shape[2] in widths
        if is_state and (places := [at for at, size in enumerate(sizes) if size == tensor.shape[1]]):
            return places[0 if layer.batch_first else -1]
    return None


def _resized(tensor: Tensor, old: Sequence[int], new: Sequence[int]) -> Tensor:
    """Copy a tensor, cutting or repeating each leading dimension that has the ``old`` size."""
    result = tensor.detach()
    for dim, (size, before, after) in enumerate(zip(tensor.shape, old, new, strict=False)):
        if size == before:
            result = result.index_select(dim, torch.arange(after, device=tensor.device) % size)
    fresh = result.clone(memory_format=torch.contiguous_format)
    if tensor.dim() < 4 or tensor.shape[1:] != result.shape[1:] or not result.numel():
        return fresh
    # An image keeps its memory format, and a cache the order that the model gave it.
    steps = torch.empty_like(tensor[0], device="meta").stride()
    return fresh.as_strided(fresh.shape, (fresh.stride(0), *steps)).copy_(result)


def _forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module.forward(*args, **kwargs)  # The module's own hooks have already seen to the arguments.


def _forward_each(module: nn.Module, /, *calls: tuple[Args, Kwargs]) -> list[Any]:
    return [_forward(module, *args, **kwargs) for args, kwargs in calls]


def _copied(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Copy arguments, and objects such as a cache among them, with each tensor changed."""
    replaced: dict[int, Any] = {id(p): p for _, p in parts_of(value, "") if isinstance(p, nn.Module)}
    replaced |= {id(tensor): change(tensor) for _, tensor in held_tensors(value, "")}
    return copy.deepcopy(value, replaced)


def _cache_name(seen: SeenCall) -> str:
    """Return the keyword by which a call passes a key-value cache, or "" if it has none."""
    return next((name for name in _CACHES if seen.kwargs.get(name) is not None), "")


def _starts_text_generation(seen: SeenCall) -> bool:
    """Return whether a call is the one in which transformers' `generate` reads a prompt of text alone."""
    tensors = {name for name, value in seen.kwargs.items() if isinstance(value, Tensor)}
    return (
        hasattr(seen.module, "generate")
        and "return_dict" in seen.kwargs
        and _cache_name(seen) != ""
        and "input_ids" in tensors
        and tensors <= {"input_ids", "attention_mask", "position_ids", _POSITIONS}
        and seen.kwargs["input_ids"].size(-1) > 1
    )


def _conversations(seen: SeenCall) -> Iterator[Call]:
    """Yield calls of `generate`, as only that knows what it passes for padding and for a kept cache."""
    options = {name: seen.kwargs[name] for name in _GENERATE_OPTIONS if name in seen.kwargs}
    options |= {"min_new_tokens": 2, "max_new_tokens": 2, "num_beams": 1, "pad_token_id": 0}
    prompts = seen.kwargs["input_ids"][:1, -2:].repeat(2, 2)
    padded = torch.ones_like(prompts)
    padded[0, 0] = 0
    yield seen.call_of(partial(_two_turns, cache=_cache_name(seen)), (prompts[:1].clone(),), options)
    for mask in (torch.ones_like(prompts), padded):
        yield seen.call_of(_generate, (prompts, mask), options)


def _generate(model: Any, tokens: Tensor, mask: Tensor, **options: Any) -> Any:
    return model.generate(input_ids=tokens, attention_mask=mask, **options)


def _two_turns(model: Any, prompt: Tensor, cache: str, **options: Any) -> Any:
    first = _generate(model, prompt, torch.ones_like(prompt), return_dict_in_generate=True, **options)
    options[cache] = first[next(name for name in _CACHES if name in first)]
    tokens = torch.cat([first.sequences, prompt], dim=1)
    return _generate(model, tokens, torch.ones_like(tokens), **options)
