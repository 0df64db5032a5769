"""Saving what Dynamo made of a frame, and handing that back in place of a trace in another process.

torch's own `CompilePackage` drops the guards on functions and classes, and takes a global's expected value
from the process that loads it, so it would run stale graphs. A frame saved here is used only if a
fingerprint of everything that its trace depended on comes out the same.
"""

from __future__ import annotations

import builtins
import dis
import importlib
import importlib.metadata
import importlib.util
import itertools
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo import convert_frame, output_graph
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._dynamo.types import GuardedCode, wrap_guarded_code
from torch._dynamo.utils import CleanupHook, CleanupManager
from torch._dynamo.variables import functions as function_variables
from torch._dynamo.variables import torch as torch_variables
from torch._guards import CompileId
from torch.fx import GraphModule
from torch.fx.node import map_aggregate

from opcost.errors import raises_internal_errors
from opcost.source_lines import is_opcost_code, is_standard_code, is_users_code
from opcost.torch_private.dynamo_assumptions import Assumptions, attribute_of
from opcost.torch_private.dynamo_breaks import is_own_cache
from opcost.torch_private.dynamo_module_tests import ModuleTests
from opcost.torch_private.dynamo_patches import patches_here
from opcost.torch_private.dynamo_saved_guards import SavedGuards, Scope
from opcost.torch_private.fingerprint import Fingerprint, Unsaveable, module_name, summary_of
from opcost.torch_private.patching import patched
from opcost.torch_private.pickling import Reducers, dumps, loads

CAN_SAVE_FRAMES = torch.__version__ >= "2.14"
Link = Callable[[bytes, dict[int, int]], Callable[..., Any]]
"""Makes a saved graph's function, given each module's id here by the id that it had when it was saved."""
_Query = tuple[Callable[..., Any], list[Any], dict[str, Any]]
_STATE_QUERY = re.compile(r"^_?(is|are|get|has)_|_(enabled|available)$")
_DYNAMO = os.path.dirname(torch._dynamo.__file__)
_RUN_UNTRACED = ("_missing_", "__instancecheck__", "__subclasscheck__")
_BY_NAME: Reducers = {ModuleType: lambda module: (_imported, (module_name(module.__name__),))}
_restorations = itertools.count()

log = logging.getLogger("opcost")


class SavedFrame(NamedTuple):
    """One frame's trace as plain data, in two stages: the second names objects that the first has found."""

    code: bytes
    """The digest of the code that was traced."""
    installed: dict[str, tuple[str, Any]]
    """The globals that Dynamo added under names of its own: each one's kind, and what it is made from."""
    imports: dict[str, str]
    """The modules that it added to the globals, by their aliases."""
    guards: bytes
    guarded_digest: bytes
    rest: bytes
    """The `_Rest`."""
    rest_digest: bytes
    module_ids: dict[int, int]
    """Each module's place among the fingerprint's instances, by the id that it had."""


class _Rest(NamedTuple):
    """What a trace depended on with no guard of Dynamo's, and the bytecode that it made."""

    assumed: list[tuple[Any, str]]
    queries: list[_Query]
    """The calls whose results it took as constants, such as `torch.cuda.is_available()`."""
    targets: list[Any]
    bytecode: CodeType
    globals: list[str]
    """The globals that the bytecode reads, and that the frame must have already."""

    def describe(self, fingerprint: Fingerprint, scope: Scope) -> None:
        for owner, name in self.assumed:
            fingerprint.add(fingerprint.outline(attribute_of(owner, name)))
        for function, args, kwargs in self.queries:
            fingerprint.add(fingerprint.exact(function(*args, **kwargs)))
        fingerprint.add([fingerprint.outline(target) for target in self.targets])
        fingerprint.add([name in scope and fingerprint.outline(scope[name]) for name in self.globals])


class FrameRecorder:
    """Watches one of Dynamo's traces, and saves it."""

    def __init__(self) -> None:
        self._output: Any = None
        self._refusal = ""
        self._queries: list[_Query] = []
        self._resumes: dict[CodeType, tuple[Any, ...]] = {}
        self._targets: list[Any] = []
        self._arguments: list[Any] = []
        self._graphs: list[bytes] = []

    def add_graph(self, module: GraphModule, saved: Callable[[], bytes]) -> None:
        """Note the trace's graph. ``saved`` gives its compiled form, or raises `Unsaveable`."""
        with self._or_refusal():
            self._graphs.append(saved())
        self._arguments += [(node.args, node.kwargs) for node in module.graph.nodes]
        self._targets += dict.fromkeys(n.target for n in module.graph.nodes if n.op == "call_function")

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Watch the trace that this thread makes in the block. Hold Dynamo's lock meanwhile."""

        def note_constant(store: Any, tx: Any, function: Any, name: str, args: Any, kwargs: Any) -> Any:
            if not self._note_query(function, args, kwargs):
                self._refusal = f"it takes the result of {name} as a constant"
            return store(tx, function, name, args, kwargs)

        def note_torch_call(call: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
            result, function = call(variable, tx, args, kwargs), variable.value
            is_folded = function in torch_variables.constant_fold_functions
            is_query = is_folded or _STATE_QUERY.search(getattr(function, "__name__", ""))
            if is_query and result.is_python_constant():
                self._note_query(function, args, kwargs)
            return result

        def note_package_query(call: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
            result = call(variable, tx, args, kwargs)
            if variable.value is importlib.util.find_spec:
                self._note_query(_place_of_module, args, kwargs)
            elif variable.value is importlib.metadata.version:
                self._note_query(importlib.metadata.version, args, kwargs)
            return result

        def note_cache(call: Any, variable: Any, *args: Any, **kwargs: Any) -> Any:
            if is_own_cache(variable.wrapper_obj):
                self._refusal = "an lru_cache may remember another result in another process"
            return call(variable, *args, **kwargs)

        resume = ContinueExecutionCache.lookup

        def note_resume(code: CodeType, *key: Any) -> CodeType:
            made = resume(code, *key)
            self._resumes[made] = key  # The outermost call comes last.
            return made

        with (
            patches_here(
                (function_variables, "invoke_and_store_as_constant", note_constant),
                (torch_variables.TorchInGraphFunctionVariable, "call_function", note_torch_call),
                (function_variables.SkipFunctionVariable, "call_function", note_package_query),
                (function_variables.WrapperUserFunctionVariable, "call_function", note_cache),
            ),
            patched(ContinueExecutionCache, "lookup", staticmethod(note_resume)),
        ):
            yield

    def _note_query(self, function: Any, args: Any, kwargs: Any) -> bool:
        """Note a call to repeat, if its arguments are constants. Return whether they are."""
        if not all(variable.is_python_constant() for variable in (*args, *kwargs.values())):
            return False
        options = {name: variable.as_python_constant() for name, variable in kwargs.items()}
        query = function, [variable.as_python_constant() for variable in args], options
        if query not in self._queries:
            self._queries.append(query)
        return True

    def note_output(self, output: Any, modules: ModuleTests, guards: list[Any]) -> None:
        """Keep what is needed of an `OutputGraph`, which Dynamo is about to empty."""
        with self._or_refusal():
            if output.torch_function_subclass_inlined or output.shape_env.specializations:
                raise Unsaveable("Dynamo wraps its graph")
            self._output = SimpleNamespace(
                guards=SavedGuards.of(output, modules, guards),
                installed=sorted(output.installed_globals),
                imports=dict(output.import_sources),
                traced=set(output.traced_code),
            )

    @contextmanager
    def _or_refusal(self) -> Iterator[None]:
        """Give up on saving if the block raises. It may run the user's code, and mustn't spoil the trace."""
        try:
            yield
        except Exception as error:
            if raises_internal_errors() and not isinstance(error, Unsaveable):
                raise
            self._refusal = str(error) or repr(error)

    def saved(self, frame: Any, bytecode: CodeType, assumptions: Assumptions) -> SavedFrame | None:
        """Return the trace of a frame that hasn't begun to run, or None if it can't be saved."""
        if not self._refusal:
            with self._or_refusal():
                return self._saved(frame, bytecode, assumptions)
        log.info("a graph of %s isn't cached, as %s", frame.f_code.co_name, self._refusal)
        return None

    def _saved(self, frame: Any, bytecode: CodeType, assumptions: Assumptions) -> SavedFrame:
        output, scope = self._output, frame.f_globals
        _describe(fingerprint := Fingerprint(), frame, output.guards, scope)
        installed = {name: self._recipe(name, scope, fingerprint) for name in output.installed}
        guarded_digest, numbers = fingerprint.digest(), dict(fingerprint.numbers)

        def reference(value: Any) -> Any:
            if type(value) is int and value in fingerprint.instances:
                raise Unsaveable("it keeps the id of an object")
            return value if type(value) is str and value in installed else None

        map_aggregate(self._arguments, reference)
        read = sorted(_globals_read_by(bytecode) - installed.keys() - output.imports.keys())
        assumed = [
            (owner, name)
            for owner, name in assumptions.attributes()
            # Unless a guard leads to a class or a function, it is Python's own, or the trace never used it.
            if id(owner) in numbers or not isinstance(owner, type | FunctionType)
        ]
        rest = _Rest(assumed, self._queries, self._targets, bytecode, read)
        rest.describe(fingerprint, scope)
        _refuse_unguarded_code(rest, output.traced - fingerprint.codes)
        _refuse_untraced_reads(fingerprint.codes)
        return SavedFrame(
            summary_of(frame.f_code).digest,
            installed,
            output.imports,
            dumps(output.guards, reference=reference),
            guarded_digest,
            dumps(rest, reference=lambda v: reference(v) or numbers.get(id(v)), reducers=_BY_NAME),
            fingerprint.digest(),
            {
                key: at
                for key, (at, value) in fingerprint.instances.items()
                if isinstance(value, torch.nn.Module)
            },
        )

    def _recipe(self, name: str, scope: Scope, fingerprint: Fingerprint) -> tuple[str, Any]:
        """Return the kind of a global that Dynamo has added, and what it is made from."""
        value = scope[name]
        if value is output_graph.get_builtins_dict(scope):
            return "builtins", None
        if isinstance(value, ModuleType):
            return "module", value.__name__
        if name.startswith("__compiled_fn") and len(self._graphs) == 1:
            return "graph", self._graphs[0]
        if name.startswith("__resume_at") and not torch._dynamo.config.nested_graph_breaks:
            # Code with free variables is made into a function by a closure.
            held = (value.__code__, *(cell.cell_contents for cell in value.__closure__ or ()))
            [code] = (part for part in held if type(part) is CodeType and part in self._resumes)
            return "resume", dumps(self._resumes[code])
        for number, function in enumerate(fingerprint.objects):
            if type(function) is FunctionType and function.__globals__ is value:
                return "globals", number
        raise Unsaveable(f"it needs the global {name}")


class _SavedScope(dict[str, Any]):
    """A frame's globals with those that a saved trace added, each made when it is first needed."""

    def __init__(self, saved: SavedFrame, scope: Scope, fingerprint: Fingerprint) -> None:
        self.imports = {alias: _imported(name) for alias, name in saved.imports.items()}
        super().__init__(scope | self.imports)
        self._suffix, self._objects = f"_saved_{next(_restorations)}", fingerprint.objects
        self.recipes = {name + self._suffix: recipe for name, recipe in saved.installed.items()}
        """The added globals, under names that no other trace has."""

    def __missing__(self, name: str) -> Any:
        kind, source = self.recipes[name]
        if kind == "globals":
            return self._objects[source].__globals__
        return _imported(source) if kind == "module" else output_graph.get_builtins_dict(self)

    def resolve(self, token: str | int) -> Any:
        """Return what a token in the saved data stands for: a global's new name, or a described object."""
        return token + self._suffix if isinstance(token, str) else self._objects[token]


def restored(saved: SavedFrame, frame: Any, assumptions: Assumptions, link: Link) -> Any:
    """Return what Dynamo would after tracing a frame, or None if the saved trace isn't this frame's."""
    if saved.code != summary_of(frame.f_code).digest:
        return None
    scope, fingerprint = frame.f_globals, Fingerprint()
    try:
        extended = _SavedScope(saved, scope, fingerprint)
        guards: SavedGuards = loads(saved.guards, extended.resolve)
        _describe(fingerprint, frame, guards, extended)
        if fingerprint.digest() != saved.guarded_digest:
            return None
        rest: _Rest = loads(saved.rest, extended.resolve)
        rest.describe(fingerprint, scope)
    except Exception as error:  # What a guard looks at may be gone, or may be anything at all.
        log.debug("a saved graph doesn't fit: %r", error)
        return None
    if fingerprint.digest() != saved.rest_digest:
        return None
    bytecode = rest.bytecode.replace(co_filename=frame.f_code.co_filename)
    CleanupManager.instance[bytecode] = hooks = []  # They take the globals out when the bytecode is freed.
    scope.update(extended.imports)
    for name, (kind, source) in extended.recipes.items():
        if kind == "resume":
            hooks.append(CleanupHook.create(scope, name, _resumer(frame, loads(source))))
        elif kind != "graph":
            hooks.append(CleanupHook.create(scope, name, extended[name]))
    manager = guards.build(frame.f_code, frame.f_locals, scope, assumptions)
    if not manager.check(frame.f_locals):
        return None
    instances = list(fingerprint.instances)
    ids = {old: instances[place] for old, place in saved.module_ids.items()}
    for name, (kind, source) in extended.recipes.items():
        if kind == "graph":
            hooks.append(CleanupHook.create(scope, name, torch._dynamo.disable(link(source, ids))))
    assumptions.add_attributes(rest.assumed)
    convert_frame.input_codes.add(frame.f_code)  # So that torch.compiler.reset() finds it.
    label = CompileId(frame_id=0, frame_compile_id=0)
    return wrap_guarded_code(GuardedCode(bytecode, manager, label, "Torch-Compiled Region: from disk"))


def _refuse_unguarded_code(rest: _Rest, undescribed: set[CodeType]) -> None:
    """Raise `Unsaveable` if a trace ran code that could change, or read what could, with no guard to tell."""
    for code in undescribed:
        file = code.co_filename
        if not (file.startswith(_DYNAMO) or is_opcost_code(file) or is_standard_code(file)):
            raise Unsaveable(f"no guard leads to the traced function {code.co_name}")
    owners = (
        (owner, name) for owner, name in rest.assumed if isinstance(owner, ModuleType) or owner is Tensor
    )
    for function in (*rest.targets, *(attribute_of(owner, name) for owner, name in owners)):
        if type(function) is FunctionType and is_users_code(function.__code__.co_filename):
            raise Unsaveable(f"{function.__code__.co_name} stands in for one of torch's functions")


def _place_of_module(name: str, package: str | None = None) -> tuple[str | None] | None:
    """Return what `find_spec` does, as a value that a fingerprint can hold."""
    spec = importlib.util.find_spec(name, package)
    return None if spec is None else (spec.origin,)


def _refuse_untraced_reads(described: set[CodeType]) -> None:
    """Raise `Unsaveable` if a method that Dynamo runs, and doesn't trace, reads a global."""
    for code in described:
        is_untraced = code.co_name in _RUN_UNTRACED and is_users_code(code.co_filename)
        if is_untraced and _globals_read_by(code) - vars(builtins).keys():
            raise Unsaveable(f"no guard covers what {code.co_name} reads")


def _describe(fingerprint: Fingerprint, frame: Any, guards: SavedGuards, scope: Scope) -> None:
    fingerprint.add(fingerprint.code(frame.f_code, frame.f_globals))
    fingerprint.add(fingerprint.exact(torch), fingerprint.exact(Tensor))
    guards.describe(fingerprint, frame.f_locals, scope)


def _globals_read_by(bytecode: CodeType) -> set[str]:
    """Return the names of the globals that bytecode reads. Raise `Unsaveable` if it holds a live object."""
    names = {step.argval for step in dis.get_instructions(bytecode) if step.opname == "LOAD_GLOBAL"}
    for constant in bytecode.co_consts:
        if isinstance(constant, dict | list | set):
            raise Unsaveable(f"its bytecode holds a {type(constant).__name__}")
        if isinstance(constant, CodeType):
            names |= _globals_read_by(constant)
    return names


def _imported(name: str) -> ModuleType:
    """Return a module that a trace used. One of a package that this process hasn't loaded isn't run."""
    if name.partition(".")[0] not in sys.modules:
        raise Unsaveable(f"{name} isn't loaded")
    return importlib.import_module(name)


def _resumer(frame: Any, key: tuple[Any, ...]) -> Callable[..., Any]:
    """Return the global through which a frame's bytecode carries on after a graph break."""
    code, scope = ContinueExecutionCache.lookup(frame.f_code, *key), frame.f_globals
    if code.co_freevars:
        return lambda closure: FunctionType(code, scope, None, None, closure)
    return FunctionType(code, scope)


def compiler_settings() -> list[tuple[str, Any]]:
    """Return Dynamo's switches, some of which leave guards out."""
    settings = torch._dynamo.config.get_config_copy()
    settings |= {name: len(value) for name, value in settings.items() if type(value) is set}
    return sorted((name, value) for name, value in settings.items() if type(value) in (bool, int))
