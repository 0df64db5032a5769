"""Setting a language model up as it is served: for a prompt's pass, or for generating tokens."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from opcost.counting import Counter
from opcost.counting.model_tracker import CALLS_INSIDE
from opcost.errors import OpcostError
from opcost.loaders.blocks import recurrent_layers
from opcost.loaders.workload import Workload
from opcost.torch_private.patching import patched

if TYPE_CHECKING:
    from transformers import PreTrainedModel

log = logging.getLogger("opcost")

# The names under which an output holds a generation's cache, and under which the model takes it back.
_CACHES = ("cache", "past_key_values", "cache_params", "state")
_TOKENS_A_REPORT = 8
_RECURRENT_TOKENS = 16


def keep_last_logits(workload: Workload) -> None:
    """Make the head run on the last token alone, which is all that generation needs of a prompt."""
    model: PreTrainedModel = workload.model
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        workload.kwargs["logits_to_keep"] = 1
    elif model.can_generate() and (head := model.get_output_embeddings()) is not None:
        head.register_forward_pre_hook(lambda _, args: (args[0][..., -1:, :], *args[1:]))
    else:
        raise OpcostError(f"{type(model).__name__} has no head that generates; leave out --last-logits")
    workload.notes.append("Only the last token's logits are computed.")


def decode(workload: Workload, tokens: int) -> None:
    """Fill a cache from the prompt, and replace ``forward`` with a loop that generates ``tokens`` tokens."""
    model: PreTrainedModel = workload.model
    prompt = workload.kwargs
    key = "decoder_input_ids" if "decoder_input_ids" in prompt else "input_ids"
    cannot = OpcostError(f"{type(model).__name__} doesn't generate with a cache; leave out --decode")
    if key not in prompt or not model.can_generate():
        raise cannot
    # The counter supplies the values of meta masks and positions.
    with (
        workload.running(type(model).__name__, backward=False),
        _short_recurrences(model) if prompt[key].is_meta else nullcontext(),
        Counter(model),
    ):
        output = model(**prompt, use_cache=True)
    cache = next((name for name in output if name in _CACHES), "")
    if cache not in inspect.signature(model.forward).parameters:  # **kwargs would ignore the cache.
        raise cannot
    workload.kwargs = {key: prompt[key][:, -1:].clone(), cache: output[cache]}
    step, cached = model.forward, prompt[key].shape[1]
    setting = f"after {cached:,} in the cache. The prompt's own pass is left out."
    if key == "decoder_input_ids":
        encoded = output["encoder_last_hidden_state"]
        workload.kwargs["encoder_outputs"] = (encoded,)
        setting = (
            f"after {cached:,} in the decoder's cache and {encoded.size(-2):,} from the encoder. "
            "The encoder's pass is left out, and so is the decoder's first, which makes cross-attention's "
            "keys and values."
        )
    # transformers 4's state-space models can't tell their position from their cache.
    needs_position = cache == "cache_params" and "cache_position" in inspect.signature(step).parameters

    @wraps(step)
    @torch.no_grad()
    def generate(**inputs: Any) -> Any:
        for token in range(tokens):
            if token > 0 and token % _TOKENS_A_REPORT == 0:
                log.info("generated %d of %d tokens", token, tokens)
            if needs_position:
                inputs["cache_position"] = torch.full((1,), cached + token, device=inputs[key].device)
            result = step(**inputs, use_cache=True)
            inputs[cache] = result[cache]
        return result

    setattr(generate, CALLS_INSIDE, tokens)
    model.forward = generate
    workload.notes.append(f"Tokens generated one at a time: {tokens:,}, {setting}")


@contextmanager
def _short_recurrences(model: PreTrainedModel) -> Iterator[None]:
    """Run recurrent layers on a few tokens only, which leaves a meta state of the same size.

    They loop over the prompt in Python, which takes minutes for a long one.
    """
    with ExitStack() as stack:
        for layer in recurrent_layers(model).values():
            stack.enter_context(patched(layer, "forward", partial(_on_few_tokens, layer.forward)))
        yield


def _on_few_tokens(
    forward: Callable[..., Tensor], hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    length = hidden_states.size(1)

    def cut(value: Any) -> Any:
        has_tokens = isinstance(value, Tensor) and value.dim() > 1 and value.size(1) == length
        return value[:, :_RECURRENT_TOKENS] if has_tokens else value

    few = forward(cut(hidden_states), *map(cut, args), **{name: cut(value) for name, value in kwargs.items()})
    return few.new_empty(len(few), length, *few.shape[2:])
