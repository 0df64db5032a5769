"""Computing a language model's loss for a chunk of tokens at a time, so that its logits stay small.

Each chunk's gradients are taken as soon as its loss is, as fused cross-entropy kernels do, so no product is
repeated. The model's own ``forward`` makes the logits, with whatever scaling or capping it has.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from opcost.errors import OpcostError
from opcost.loaders.workload import Workload
from opcost.torch_private.patching import patched

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_TOKENS, _MOST_CHUNKS = 1024, 128
_IGNORED = -100
_HIDDEN = "last_hidden_state"


class _KnownGradients(torch.autograd.Function):
    """A loss whose gradients by ``inputs`` have been computed already."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return None, None, *(gradient.mul_(scale) for gradient in gradients)


def chunk_loss(workload: Workload) -> None:
    """Replace a causal language model's ``forward`` by one that returns its loss, and no logits."""
    model: PreTrainedModel = workload.model
    is_causal = "labels" in workload.kwargs and not model.config.is_encoder_decoder and model.can_generate()
    if not is_causal:
        raise OpcostError(f"--chunked-loss is for causal language models, not {type(model).__name__}")
    whole = model.forward
    size = max(_TOKENS, math.ceil(workload.kwargs["labels"].numel() / _MOST_CHUNKS))

    @wraps(whole)
    def forward(*args: Any, labels: Tensor | None = None, **inputs: Any) -> Any:
        if labels is None:
            return whole(*args, **inputs)
        body, body_output, hidden, output = _without_head(model, lambda: whole(*args, **inputs))

        def logits_of(rows: Tensor) -> Tensor:
            body_output[_HIDDEN] = rows[None]
            with patched(body, "forward", lambda *_, **__: body_output):
                logits: Tensor = whole(*args, **inputs).logits[0]
            return logits

        weights = [weight for weight in model.get_output_embeddings().parameters() if weight.requires_grad]
        targets = nn.functional.pad(labels[:, 1:], (0, 1), value=_IGNORED).flatten()
        loss = _loss(hidden.flatten(0, 1), targets, logits_of, weights, size)
        return type(output)(**{**output, "loss": loss, "logits": None})

    model.forward = forward
    workload.notes.append(f"The head and the loss run on {size:,} tokens at a time.")


def _without_head(model: PreTrainedModel, run: Callable[[], Any]) -> tuple[nn.Module, Any, Tensor, Any]:
    """Run the model with its head on no token. Return its body, the body's output and states, and its own."""
    found = []

    def take_states(body: nn.Module, _: Any, output: Any) -> None:
        found.append((body, output, output[_HIDDEN]))
        output[_HIDDEN] = output[_HIDDEN][:, :0].detach()

    body = _body(model)
    with body.register_forward_hook(take_states):
        output = run()
    if not found:
        raise OpcostError(
            f"--chunked-loss can't find the hidden states of {type(model).__name__}; leave it out"
        )
    return *found[0], output


def _body(model: PreTrainedModel) -> nn.Module:
    """Return the module beside the head that has the embeddings, and so gives the head its input."""
    head, table = model.get_output_embeddings(), model.get_input_embeddings()
    owner = next((module for module in model.modules() if head in module.children()), model)
    body = next((child for child in owner.children() if table in child.modules()), model.base_model)
    parts: dict[str, nn.Module] = dict(body.named_children())
    return parts.get("decoder", body)  # Some models call that part of it themselves.


def _loss(
    hidden: Tensor, targets: Tensor, logits_of: Callable[[Tensor], Tensor], weights: list[Tensor], size: int
) -> Tensor:
    """Return the mean cross-entropy of the rows of ``hidden``, with its gradients ready."""
    count = (targets != _IGNORED).sum()
    losses, row_gradients = [], []
    weight_gradients: list[Tensor] = []
    for rows, wanted in zip(hidden.detach().split(size), targets.split(size), strict=True):
        rows.requires_grad_()
        loss = nn.functional.cross_entropy(logits_of(rows).float(), wanted, reduction="sum") / count
        losses.append(loss.detach())
        if torch.is_grad_enabled():
            own, *others = torch.autograd.grad(loss, [rows, *weights])
            row_gradients.append(own)
            if weight_gradients:
                weight_gradients = [old.add_(new) for old, new in zip(weight_gradients, others, strict=True)]
            else:
                weight_gradients = others
            del others
    total = torch.stack(losses).sum()
    if not row_gradients:
        return total
    result: Tensor = _KnownGradients.apply(
        total, [torch.cat(row_gradients), *weight_gradients], hidden, *weights
    )
    return result
