"""Models from timm and torchvision, with random weights, so that nothing is downloaded."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from opcost.errors import OpcostError
from opcost.loaders import published
from opcost.loaders.allocation import limited_modules
from opcost.loaders.failures import cause, suggest
from opcost.loaders.inputs import InputSpec
from opcost.loaders.packages import require
from opcost.loaders.settings import keywords_of, unknown_key
from opcost.loaders.workload import Request, Workload, prepare, usual_inputs, with_inputs
from opcost.torch_private.patching import patched

_VIDEO_FRAMES = 16
_FLOW_SIZE = (512, 512)  # The published figures are for this size.
_TIMM_KEYWORDS = {"features_only", "out_indices", "output_stride", "feature_cls"}


def load_timm(name: str, request: Request) -> Workload:
    """Build a timm model. Its default input has the image size that it was trained on."""
    timm = require("timm", "timm: models need")
    if ":" not in name and not timm.is_model(name):
        fix = suggest(name, timm.list_models(), "timm.list_models() lists them")
        raise OpcostError(f"timm has no model {name!r}; {fix}")
    architecture, _, tag = name.partition(".")
    if tag and ":" not in name and name not in (tagged := timm.list_pretrained(f"{architecture}.*")):
        raise OpcostError(f"timm has no model {name!r}; {suggest(name, tagged, f'use timm:{architecture}')}")
    create = partial(timm.create_model, name, pretrained=False)
    model = _construct(name, create, request.settings, request, _TIMM_KEYWORDS)
    channels, *size = model.pretrained_cfg["input_size"]
    if request.image and model.pretrained_cfg.get("fixed_input_size") and "img_size" not in request.settings:
        model = _construct(name, partial(create, img_size=request.image), request.settings, request)
    size = request.image or request.settings.get("img_size") or size
    height, width = (size, size) if isinstance(size, int) else size
    return _on_images(model, [(request.settings.get("in_chans", channels), height, width)], request)


def load_torchvision(name: str, request: Request) -> Workload:
    """Build a torchvision model in the form of its default weights, with their input size as the default."""
    models = require("torchvision", "torchvision: models need").models
    if name.lower() not in models.list_models():
        fix = suggest(name.lower(), models.list_models(), "torchvision.models.list_models() lists them")
        raise OpcostError(f"torchvision has no model {name!r}; {fix}")
    builder, weights = models.get_model_builder(name), models.get_model_weights(name).DEFAULT
    family = builder.__module__.split(".")[2]
    if family == "detection" and request.backward:
        raise OpcostError("a detection model trains only with targets; return them from file.py:factory")
    settings = dict(request.settings)
    if downloads := [key for key in settings if key.startswith(("weights", "pretrained"))]:
        raise OpcostError(f"--set {downloads[0]} would download a pickle; name file.py:factory for that")
    if family == "vision_transformer" and request.image:
        settings.setdefault("image_size", request.image[0])
    if settings or family == "quantization":  # Published weights fix some arguments.
        create = partial(builder, **_unweighted(builder))
    else:
        create = partial(_shaped_by, weights, builder)
    # A model's module names the parts that its builder passes keywords on to.
    parts = [part for part in vars(sys.modules[builder.__module__]).values() if inspect.isfunction(part)]
    model = _construct(name, create, settings, request, keywords_of(*parts) if settings else set())
    notes = published.make_detector_repeatable(model, request.image) if family == "detection" else []
    workload = _on_images(model, _default_shapes(model, family, weights.transforms(), request), request)
    workload.notes += notes
    if not (request.inputs or request.image or request.settings or request.backward):
        workload.remarks.append(partial(published.compare, weights.meta, family, request.batch or 1))
    return workload


def _unweighted(builder: Callable[..., Any]) -> dict[str, Any]:
    """Return the arguments with which a torchvision builder downloads nothing."""
    options: dict[str, Any] = {"weights": None}
    if "weights_backbone" in inspect.signature(builder).parameters:
        options["weights_backbone"] = None  # The default downloads a pickle.
    if builder.__module__.endswith(("googlenet", "inception")):
        options["init_weights"] = False  # The default warns, and takes seconds.
    return options


def _shaped_by(weights: Any, builder: Callable[..., Any]) -> Any:
    """Build a model with the heads, norms and image size that ``weights`` imply, without downloading them."""
    with (
        patched(type(weights), "get_state_dict", lambda *args, **kwargs: {}),
        patched(nn.Module, "load_state_dict", lambda *args, **kwargs: None),
    ):
        return builder(weights=weights)


def _construct(
    name: str,
    create: Callable[..., Any],
    settings: Mapping[str, Any],
    request: Request,
    also_known: Set[str] = frozenset(),
) -> Any:
    """Call a model's constructor with ``settings``, and raise a clear error for a setting it doesn't know."""
    try:
        model = _created(partial(create, **settings), request)
    except (TypeError, ValueError, AssertionError, RuntimeError) as error:
        if not settings:
            raise
        unexpected = re.search(r"unexpected keyword argument '([\w.]+)'", str(error))
        if unexpected and unexpected[1] in settings:
            raise unknown_key(unexpected[1], name, keywords_of(type(_created(create, request)))) from error
        raise OpcostError(f"can't build {name} with these settings ({cause(error)})") from error
    # A constructor that takes any keyword may have dropped one.
    if any(p.kind == p.VAR_KEYWORD for p in inspect.signature(type(model)).parameters.values()):
        known = keywords_of(create, *{type(module) for module in model.modules()}) | also_known
        if unknown := sorted(settings.keys() - known):
            raise unknown_key(unknown[0], name, known)
    prepare(model, request)
    return model


def _created(create: Callable[[], nn.Module], request: Request) -> nn.Module:
    """Call a constructor: on the meta device if that is requested and works, and otherwise on the CPU."""
    if request.on_meta:
        # Some constructors read values, such as each layer's rate of dropout.
        with suppress(RuntimeError, NotImplementedError), torch.device("meta"), limited_modules():
            return create()
    with limited_modules():
        return create()


def _on_images(model: nn.Module, usual: list[tuple[int, ...]], request: Request) -> Workload:
    """Pair a model with the inputs from ``--input``, or else with batches of the ``usual`` shapes."""
    specs = [InputSpec((request.batch or 1, *shape)) for shape in usual]
    workload = with_inputs(model, request.inputs or specs, request)
    if request.inputs:
        workload.advice = usual_inputs(spec.shape for spec in specs)
    elif request.image:
        workload.advice = "the model doesn't take this --image size"
    return workload


def _default_shapes(model: Any, family: str, preset: Any, request: Request) -> list[tuple[int, ...]]:
    """Return the shape of each input of a torchvision model, without the batch axis."""
    if family == "optical_flow":
        return [(3, *(request.image or _FLOW_SIZE))] * 2
    if family == "detection":
        size = model.transform.fixed_size or model.transform.min_size[-1:]
    elif family == "vision_transformer":
        size = [model.image_size]
    else:
        size = getattr(preset, "crop_size", None) or preset.resize_size
    frames = (_VIDEO_FRAMES,) if family == "video" else ()
    return [(3, *frames, *(request.image or (size[0], size[-1])))]
