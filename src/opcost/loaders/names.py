"""Choosing the loader for a model's name."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path

from opcost.errors import OpcostError
from opcost.loaders import demo, diffusion, exported, factories, huggingface, plan, vision
from opcost.loaders.failures import suggest
from opcost.loaders.hub import read_config
from opcost.loaders.hub_guard import without_hub_kernels
from opcost.loaders.options import flag
from opcost.loaders.workload import Request, Workload

_ZOOS = {"timm": vision.load_timm, "torchvision": vision.load_torchvision}
_SPELLINGS = "hf:NAME, timm:NAME, torchvision:NAME, file.py:factory, package.module:factory or model.pt2"
_UNREADABLE = {
    "is a pickle, which could run any code": ".pt .pth .bin .ckpt .pkl .pickle .joblib",
    "has no graph": ".safetensors .gguf .npz .msgpack",
    "is an ONNX model, and opcost runs PyTorch's": ".onnx .ort",
    "is no PyTorch model": ".tflite .pb .h5 .keras .engine .trt .plan .mlmodel .mlpackage .xml .pdmodel .pte",
}
_HF_ONLY = (
    "seq",
    "decode",
    "audio",
    "last_logits",
    "pretrained",
    "trust_remote_code",
    "tp",
    "ep",
    "chunked_loss",
    "cache_dtype",
)


def load_workload(name: str, request: Request, guards: ExitStack) -> Workload:
    """Build the model that ``name`` stands for with its inputs, and apply the planning options.

    ``guards`` gains what has to stay in force until the model has run.
    """
    workload = _load(name.strip(), request, guards)
    plan.apply(workload, request)
    return workload


def _load(name: str, request: Request, guards: ExitStack) -> Workload:
    """Pass a name to its loader, after rejecting the options that this loader doesn't take."""
    prefix, _, rest = name.partition(":")
    prefix = prefix.lower()
    path = Path(name).expanduser()
    if prefix == "hf" and rest:
        return _from_config(rest.strip(), request, guards)
    has_config = any((path / file).is_file() for file in ("config.json", "model_index.json"))
    if (name and has_config) or (path.suffix.lower() == ".json" and path.is_file()):
        return _from_config(name, request, guards)

    if prefix in _ZOOS and rest:
        _refuse(request, _HF_ONLY, "hf: models")
        return _ZOOS[prefix](rest.strip(), request)
    if name != "demo" and path.suffix.lower() != ".pt2":
        _check_is_factory(name, path)
    _refuse(request, _HF_ONLY, "hf: models")
    _refuse(request, ("image",), "hf:, timm: and torchvision: models")
    if name == "demo" or path.suffix.lower() == ".pt2":
        _refuse(request, ("settings",), "models that are built from a config or by a factory")
        return demo.load(request) if name == "demo" else exported.load(path, request)
    hint = suggest(f"{prefix}:", ("hf:", "timm:", "torchvision:"), f"name a model as {_SPELLINGS}")
    return factories.load(name, request, hint)


def _from_config(name: str, request: Request, guards: ExitStack) -> Workload:
    config = read_config(name)
    if not request.trust_remote_code:
        guards.enter_context(without_hub_kernels())
    if diffusion.describes(config):
        return diffusion.load(config, request)
    return huggingface.load(config, request)


def _check_is_factory(name: str, path: Path) -> None:
    """Raise, with advice on how to name the model, unless ``name`` looks like ``source:factory``."""
    suffix = path.suffix.lower()
    if name.partition(":")[2] and not path.exists():
        return
    for why, suffixes in _UNREADABLE.items():
        if suffix in suffixes.split():
            raise OpcostError(f"{name} {why}; name file.py:factory, or a .pt2 file from torch.export.save")
    if suffix == ".py":
        raise OpcostError(f"name the function in {name} that builds the model, as in {name}:build")
    if name and path.is_dir():
        raise OpcostError(f"the folder {name} has no config.json; name a model as {_SPELLINGS}")
    if path.is_file():
        raise OpcostError(f"opcost reads no model from a file like {name}; name one as {_SPELLINGS}")
    if suffix == ".json" or name.startswith((".", "/", "~")):
        raise OpcostError(f"there is no file or folder {name}; check the path")
    guess = f"hf:{name}" if "/" in name else f"hf:{name}, timm:{name} or torchvision:{name}"
    fix = f"did you mean {guess}?" if name and ":" not in name else f"write {_SPELLINGS}"
    raise OpcostError(f"can't tell where the model {name!r} comes from; {fix}")


def _refuse(request: Request, options: tuple[str, ...], takers: str) -> None:
    """Raise if any of ``options`` is set. ``takers`` names the kinds of model that do accept them."""
    for option in options:
        if getattr(request, option):
            shapes = ", and give shapes with --input" if option in ("seq", "image", "audio") else ""
            raise OpcostError(f"{flag(option)} is for {takers}; leave it out{shapes}")
