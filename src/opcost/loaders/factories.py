"""Models from the user's own code: ``file.py:factory`` and ``package.module:factory``."""

from __future__ import annotations

import copy
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager, nullcontext
from dataclasses import fields, is_dataclass
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from opcost.errors import OpcostError
from opcost.loaders.failures import suggest
from opcost.loaders.settings import keywords_of, unknown_key
from opcost.loaders.workload import Request, Workload, prepare, with_inputs
from opcost.runtime.tensors import named_tensors


def load(name: str, request: Request, hint: str) -> Workload:
    """Import and call a factory, which returns a model, ``(model, args)`` or ``(model, args, kwargs)``.

    ``hint`` is the advice to give if the factory's module can't be found.
    """
    source, _, attribute = name.rpartition(":")
    with _as_script(source):
        module = _import_file(Path(source).expanduser()) if source.endswith(".py") else _import(source, hint)
        factory = _find(module, source, attribute.removesuffix("()"))
        with torch.device("meta") if request.on_meta else nullcontext():
            built = _call(factory, name, request.settings)
    model, examples = built, []
    if isinstance(built, tuple | list) and built:
        model, *examples = built
    if not callable(model) or len(examples) > 2:
        raise OpcostError(
            f"{name} returned {type(built).__name__}; return a model, (model, args) or (model, args, kwargs)"
        )
    prepare(model, request)
    workload = _with_examples(name, model, examples, request)
    if request.backward and isinstance(model, torch.nn.Module) and not list(model.parameters()):
        _train_inputs(workload)
    return workload


def _train_inputs(workload: Workload) -> None:
    """Make the inputs require gradients, for a backward pass through a model that has no parameters."""
    inputs = [tensor for _, tensor in named_tensors((workload.args, workload.kwargs))]
    if not any(tensor.requires_grad for tensor in inputs):
        for tensor in inputs:
            tensor.requires_grad_(tensor.is_floating_point())
        workload.notes.append("The model has no parameters, so the inputs need a gradient.")


def _with_examples(name: str, model: Callable[..., Any], examples: list[Any], request: Request) -> Workload:
    """Pair a model with the inputs from ``--input``, or else with those that its factory returned."""
    if request.inputs:
        return with_inputs(model, request.inputs, request)
    if not examples:
        raise OpcostError(f"{name} needs an input; add --input 1x3x224x224, or return (model, args) from it")
    if request.batch:
        raise OpcostError(f"--batch can't resize the inputs that {name} returns; give shapes with --input")
    args, kwargs = examples if len(examples) == 2 else (examples[0], {})
    if isinstance(args, Mapping):
        kwargs = {**args, **(kwargs or {})}
        args = ()
    elif type(args) is not tuple:
        args = (args,)
    advice = "check the inputs that it returns, with several in a tuple, or give shapes with --input"
    return Workload(model, _moved(args, request), _moved(dict(kwargs or {}), request), advice)


@contextmanager
def _as_script(source: str) -> Iterator[None]:
    """Hide our command line from an imported script, so that one which parses arguments uses its defaults."""
    arguments, sys.argv = sys.argv, [source]
    try:
        yield
    except SystemExit as error:
        raise OpcostError(
            f'{source} exited while it was loaded; move its script under `if __name__ == "__main__":`'
        ) from error
    finally:
        sys.argv = arguments


def _import_file(path: Path) -> ModuleType:
    """Import a .py file under a module name that isn't taken yet."""
    if not path.is_file():
        fix = suggest(path.name, (file.name for file in path.parent.glob("*.py")), "check the path")
        raise OpcostError(f"there is no file {path}; {fix}")
    # As `python file.py` does, so that the file can import its neighbours.
    sys.path.insert(0, str(path.resolve().parent))
    name = path.stem
    while name in sys.modules:
        name += "_"
    spec = spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None  # True of every .py path.
    module = module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    return module


def _import(source: str, hint: str) -> ModuleType:
    if not all(part.isidentifier() for part in source.split(".")):
        raise OpcostError(f"{source!r} is neither a .py file nor a module's name; {hint}")
    sys.path.insert(0, str(Path.cwd()))  # As `python -m` does.
    try:
        return import_module(source)
    except ModuleNotFoundError as error:
        if not f"{source}.".startswith(f"{error.name}."):
            raise
        raise OpcostError(f"there is no module {source!r} to import; {hint}") from error


def _find(module: ModuleType, source: str, attribute: str) -> Any:
    """Look up a dotted attribute in a module, suggesting close names if it is missing."""
    found: Any = module
    for part in attribute.split("."):
        if not hasattr(found, part):
            names = [name for name, value in vars(found).items() if callable(value) and name[0] != "_"]
            fix = suggest(part, names, "name a function or class that builds the model")
            raise OpcostError(f"{source} has no {attribute!r}; {fix}")
        found = getattr(found, part)
    return found


def _call(factory: Any, name: str, settings: Mapping[str, Any]) -> Any:
    """Call a factory with the settings from ``--set``.

    A module that is already built is returned as it is.
    """
    if isinstance(factory, torch.nn.Module):
        if settings:
            raise OpcostError(f"{name} is already built, so --set can't change it; name a function or class")
        return factory
    try:
        inspect.signature(factory).bind(**settings)
    except TypeError as error:
        known = keywords_of(factory) if callable(factory) else set()
        if unknown := sorted(settings.keys() - known):
            raise unknown_key(unknown[0], name, known) from error
        raise OpcostError(
            f"can't call {name} ({error}); name a function that builds the model from no arguments, "
            "or give them with --set key=value"
        ) from error
    return factory(**settings)


def _moved(value: Any, request: Request) -> Any:
    """Move the tensors in a factory's example inputs to the requested dtype and device."""
    if isinstance(value, torch.Tensor):
        return value.to(device=request.device, dtype=request.dtype if value.is_floating_point() else None)
    if isinstance(value, list | tuple):
        items = [_moved(item, request) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, MutableMapping):
        value = copy.copy(value)
        for key, item in list(value.items()):
            value[key] = _moved(item, request)
    elif is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in fields(value):
            object.__setattr__(value, field.name, _moved(getattr(value, field.name, None), request))
    return value
