"""Loading a model that ``torch.export.save`` wrote, without running code from the file.

``torch.export.load`` unpickles sample inputs, constants and some weights, evaluates size expressions and
guard code, and loads compiled libraries, so a file could run any code. This module reads only the JSON graph
and the raw tensors.
"""

from __future__ import annotations

import zipfile
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from opcost.errors import OpcostError
from opcost.loaders import limits
from opcost.loaders.allocation import check_input_size, make_tensor
from opcost.loaders.exported_graph import ExportedSubmodule, GraphCompiler, JsonObject, check_depth
from opcost.loaders.inputs import InputSpec, by_name
from opcost.loaders.workload import Request, Workload, prepare, usual_inputs
from opcost.lowering.values import dtype_name
from opcost.torch_private.export_schema import decode_enum

_STATE_NAMES = {
    "parameter": "parameter_name",
    "buffer": "buffer_name",
    "tensor_constant": "tensor_constant_name",
}


class ExportedModel(nn.Module):
    """A module that runs an exported graph, and holds its weights under their original names."""

    def __init__(self) -> None:
        super().__init__()
        self._run: Callable[..., Any]
        # Each function fetches one input of the graph: a weight, a constant, or the caller's next argument.
        self._operands: list[Callable[[Iterator[Any]], Any]] = []

    def forward(self, *inputs: Any) -> Any:
        given = iter(inputs)
        return self._run(*(operand(given) for operand in self._operands))


def load(path: Path, request: Request) -> Workload:
    """Load the model in a .pt2 file. Its default inputs have the shapes that it was exported with."""
    if not path.is_file():
        raise OpcostError(f"there is no file {path}; check the path")
    if request.batch:
        raise OpcostError("--batch can't resize an exported model's inputs; give shapes with --input")
    try:
        with zipfile.ZipFile(path) as file:
            return _build(_Archive(file), request)
    except (zipfile.BadZipFile, LookupError, ValueError, TypeError, AttributeError) as error:
        raise OpcostError(
            f"{path} is damaged or holds no exported graph; write it with torch.export.save"
        ) from error


class _Archive:
    """A reader of the JSON and raw tensors in a .pt2 archive. Pickled members are ignored."""

    def __init__(self, file: zipfile.ZipFile) -> None:
        self._file = file
        self._members = {name.partition("/")[2]: name for name in file.namelist()}
        graphs = [name for name in self._members if name.startswith("models/") and name.endswith(".json")]
        name = "models/model.json" if "models/model.json" in graphs else graphs[0]
        self.program: JsonObject = self._json(name)["graph_module"]
        self._payloads: dict[str, tuple[str, JsonObject]] = {}
        for folder in ("weights", "constants"):
            index = f"data/{folder}/{Path(name).stem}_{folder}_config.json"
            if index not in self._members:
                continue
            for key, payload in self._json(index)["config"].items():
                if not payload["use_pickle"]:
                    self._payloads[key] = (f"data/{folder}/{payload['path_name']}", payload["tensor_meta"])

    def _json(self, name: str) -> Any:
        member, label = self._file.getinfo(self._members[name]), f"{name} in {self._file.filename}"
        limits.check_size(member.file_size, limits.GRAPH_BYTES, label)
        return limits.read_json(self._file.read(member), label)

    def _read(self, name: str) -> bytes:
        member = self._file.getinfo(self._members[name])
        check_input_size((member.file_size,), torch.uint8, torch.device("cpu"))
        return self._file.read(member)

    def identity(self, key: str) -> str:
        """Return a string that is the same for tied weights, and differs for others."""
        return repr(self._payloads.get(key, key))

    def tensor(self, key: str) -> Tensor | None:
        """Return a stored tensor, or None if the archive has no raw bytes for it."""
        if key not in self._payloads or not (data := self._read(self._payloads[key][0])):
            return None
        meta = self._payloads[key][1]
        flat = torch.frombuffer(bytearray(data), dtype=decode_enum("as_scalar_type", meta["dtype"]))
        return flat.as_strided(_sizes(meta["sizes"]), _sizes(meta["strides"]), _size(meta["storage_offset"]))


def _build(archive: _Archive, request: Request) -> Workload:
    """Compile an archive's graph into a module, attach its weights, and make its inputs."""
    model, device = ExportedModel(), request.device or torch.device("cpu")
    graph = archive.program["graph"]
    compiler = GraphCompiler(lambda path, kind: _part(model, path, kind), device)
    model._run = compiler.graph(graph)
    workload = Workload(model, notes=["An exported graph keeps the train or eval mode of its export."])
    inputs: list[InputSpec] = []
    tied: dict[str, Tensor] = {}
    for spec, argument in zip(archive.program["signature"]["input_specs"], graph["inputs"], strict=True):
        ((kind, detail),) = spec.items()
        if "as_tensor" not in argument:
            constant = compiler.argument(argument)
            if "as_sym_int" in argument:
                constant = _size(graph["sym_int_values"][argument["as_sym_int"]["as_name"]])
            model._operands.append(lambda _, constant=constant: constant)  # type: ignore[misc]
            continue
        name = argument["as_tensor"]["name"]
        meta = graph["tensor_values"][name]
        dtype = dtype_name(decode_enum("as_scalar_type", meta["dtype"]))
        example = InputSpec(_sizes(meta["sizes"]), dtype, name)
        if kind == "user_input":
            inputs.append(example)
            model._operands.append(next)
            continue
        key = detail[_STATE_NAMES[kind]]
        if (identity := archive.identity(key)) not in tied:
            tensor = _weight(archive, key, example, device)
            tied[identity] = nn.Parameter(tensor, meta["requires_grad"]) if kind == "parameter" else tensor
        model._operands.append(_attach(model, key, tied[identity]))
    prepare(model, request)
    workload.args = _inputs(inputs, request, device)
    if request.inputs:
        workload.advice = f"{usual_inputs(spec.shape for spec in inputs)}, and only dynamic sizes can change"
    elif request.dtype:
        workload.advice = "a graph keeps the casts of its export, so export it in that dtype"
    return workload


def _weight(archive: _Archive, key: str, example: InputSpec, device: torch.device) -> Tensor:
    """Read a weight. One that is missing gets random positive values, since it may be a variance."""
    if device.type != "meta" and (stored := archive.tensor(key)) is not None:
        return stored
    tensor = make_tensor(example, torch.float32, device)
    return tensor.abs() / 16 if tensor.is_floating_point() else tensor


def _inputs(examples: list[InputSpec], request: Request, device: torch.device) -> tuple[Tensor, ...]:
    """Make the graph's inputs, in the shapes from ``--input`` or else those of the export."""
    names = [str(example.name) for example in examples]
    given = by_name(request.inputs, names)
    if sum(not spec.name for spec in request.inputs) > len(names) or given.keys() - set(names):
        raise OpcostError(f"the exported model's inputs are {', '.join(names)}; give --input only for those")
    tensors = []
    for name, example in zip(names, examples, strict=True):
        spec = given.get(name, InputSpec(example.shape))
        dtype = getattr(torch, str(example.dtype))
        if request.dtype and dtype.is_floating_point:
            dtype = request.dtype
        tensors.append(make_tensor(InputSpec(spec.shape, spec.dtype, name), dtype, device))
    return tuple(tensors)


def _attach(model: nn.Module, key: str, tensor: Tensor) -> Callable[[object], Tensor]:
    """Register a weight under its name. Return a getter, so that a later ``model.to`` takes effect."""
    path, _, name = key.rpartition(".")
    owner = _part(model, path, "Module") if path else model
    if isinstance(tensor, nn.Parameter):
        owner.register_parameter(name, tensor)
    else:
        owner.register_buffer(name, tensor)
    return lambda _: getattr(owner, name)


def _part(model: nn.Module, path: str, kind: str) -> ExportedSubmodule:
    """Return the submodule at ``path``, creating it if needed with the class name ``kind``."""
    check_depth(path.count(".") + 1)
    parent_path, _, name = path.rpartition(".")
    parent = _part(model, parent_path, "Module") if parent_path else model
    if not hasattr(parent, name):
        parent.add_module(name, ExportedSubmodule())
    part = getattr(parent, name)
    if not isinstance(part, ExportedSubmodule):
        raise ValueError(f"{path} is not a module")
    if type(part).__name__ in (ExportedSubmodule.__name__, "Module"):
        part.__class__ = _named_part(kind)
    return part


@cache
def _named_part(kind: str) -> type[ExportedSubmodule]:
    """Return a subclass of `ExportedSubmodule` named ``kind``, so that reports show the original class."""
    return type(kind, (ExportedSubmodule,), {})


def _size(size: JsonObject) -> int:
    """Read a fixed size, or a dynamic one's value at export. The size's expression is never evaluated."""
    return int(size["as_int"] if "as_int" in size else size["as_expr"]["hint"]["as_int"])


def _sizes(sizes: list[JsonObject]) -> tuple[int, ...]:
    return tuple(map(_size, sizes))
