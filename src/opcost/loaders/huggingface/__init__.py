"""Models from transformers, built from the config alone unless their weights are asked for."""

from __future__ import annotations

import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch

from opcost.counting.known_values import known_values
from opcost.errors import OpcostError
from opcost.loaders.allocation import check_room
from opcost.loaders.hub import ConfigFile
from opcost.loaders.huggingface import configs, models, serving
from opcost.loaders.huggingface.inputs import add_inputs
from opcost.loaders.packages import require
from opcost.loaders.quantization.reading import scheme_of, settings_in
from opcost.loaders.workload import Request, Workload

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def load(file: ConfigFile, request: Request) -> Workload:
    """Build a transformers model and its inputs. For a count, the default device is meta."""
    device = request.device or torch.device("cpu" if request.timed or request.pretrained else "meta")
    workload = build_model(file, request, device)
    model: PreTrainedModel = workload.model
    weights = "with pretrained weights" if request.pretrained else "with random weights"
    if device.type == "meta" and not request.pretrained:
        weights = "built from its config on the meta device, as a count needs no weights"
    workload.notes.insert(0, f"{type(model).__name__} {weights}.")
    with known_values() if device.type == "meta" else nullcontext():  # Models branch on ids and grids.
        add_inputs(workload, file, request, device)
    is_served = device.type == "meta" and not request.backward
    if is_served and model.can_generate() and "use_cache" not in request.settings:
        model.config.get_text_config(decoder=True).use_cache = True  # Training often leaves it off.
    if request.last_logits:
        serving.keep_last_logits(workload)
    if request.decode:
        workload.prefill = partial(serving.decode, workload, request.decode)
    return workload


def build_model(file: ConfigFile, request: Request, device: torch.device) -> Workload:
    """Return a transformers model with its config's quantisation and notes, but with no inputs yet."""
    transformers = require("transformers", "hf: models need")
    if tuple(map(int, transformers.__version__.split(".")[:2])) < (4, 57):
        raise OpcostError(
            f"hf: models need transformers 4.57 or later, not {transformers.__version__}; "
            "run: pip install --upgrade transformers"
        )
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    config, written, size_notes = configs.read(transformers, file, request)
    quantization = settings_in(written, file)
    size_notes += configs.settle_dtype(config, request.dtype, bool(quantization))
    notes = []
    had_layerdrop = configs.disable_layerdrop(config)
    if had_layerdrop and request.backward:
        notes.append("LayerDrop is off, so that every layer counts.")
    build = partial(models.build, transformers, file.source, config)
    if device.type != "meta":
        check_room(build(replace(request, pretrained=False), torch.device("meta")), device, request.backward)
    model = build(request, device).train(request.backward)
    workload = Workload(model, notes=notes, size_notes=size_notes)
    if not request.pretrained:
        models.untie_head(written, model)
        workload.quantization = scheme_of([] if request.weight_bits else quantization, size_notes)
    return workload
