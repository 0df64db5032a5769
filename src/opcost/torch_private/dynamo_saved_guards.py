"""Dynamo's guards as plain data, and building them again in another process.

A guard is a place to look, such as `model.eps`, and a kind of test. Dynamo takes the expected value from
whatever is at that place when it builds the guard. So we save the places and kinds, and a fingerprint of the
values. If a later frame has the same fingerprint, Dynamo builds the guards from that frame's own objects.
"""

from __future__ import annotations

import json
from abc import ABC, ABCMeta
from collections.abc import Callable, Iterable
from functools import partial
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._dynamo import guards as dynamo_guards
from torch._dynamo import output_graph
from torch._dynamo.guards import GuardBuilder
from torch._guards import Guard, GuardsSet, Source
from torch.fx.experimental import symbolic_shapes
from torch.utils import _device
from torch.utils._ordered_set import OrderedSet

from opcost.torch_private.dynamo_assumptions import Assumptions
from opcost.torch_private.dynamo_guards import guard_modules
from opcost.torch_private.dynamo_missing_guards import guard_relation
from opcost.torch_private.dynamo_module_guards import MEASURES, ModuleGuard
from opcost.torch_private.dynamo_module_tests import ModuleTests, Test
from opcost.torch_private.fingerprint import Fingerprint, Unsaveable

_C: Any = torch._C
Scope = dict[str, Any]
Sizes = dict[str, list[int | None]]
"""A tensor's "size" and "stride", with None for each that may vary."""

_ON_STATE = frozenset(
    {
        *("GLOBAL_STATE", "GRAD_MODE", "DETERMINISTIC_ALGORITHMS", "FSDP_TRAINING_STATE", "DEFAULT_DEVICE"),
        *("TORCH_FUNCTION_STATE", "DUAL_LEVEL", "AUTOGRAD_SAVED_TENSORS_HOOKS", "SHAPE_ENV"),
    }
)
_ON_VALUE = frozenset(
    {
        *("CONSTANT_MATCH", "EQUALS_MATCH", "BOOL_MATCH", "NONE_MATCH", "ID_MATCH", "FUNCTION_MATCH"),
        *("CLOSURE_MATCH", "BUILTIN_MATCH", "CLASS_MATCH", "MODULE_MATCH"),
    }
)
ON_CONTENTS: dict[str, Callable[..., Any]] = {
    "TYPE_MATCH": lambda value: None,
    "NOT_NONE_MATCH": lambda value: None,
    "DUPLICATE_INPUT": lambda value, source_b: None,
    "RELATION": lambda value, other, form, holds: None,
    "HASATTR": lambda value, attr: hasattr(value, attr),
    "NOT_PRESENT_IN_GENERIC_DICT": lambda value, attr: attr in vars(value),
    **dict.fromkeys(("SEQUENCE_LENGTH", "EMPTY_NN_MODULE_HOOKS_DICT"), len),
    **dict.fromkeys(("DICT_KEYS_MATCH", "MAPPING_KEYS_CHECK"), lambda value: list(value.keys())),
    **dict.fromkeys(
        ("DICT_CONTAINS", "DICT_NOT_CONTAINS", "SET_CONTAINS", "SET_NOT_CONTAINS"),
        lambda value, key: key in value,
    ),
}
"""What each of the other kinds of guard pins besides a class. A frame with any further kind isn't saved."""
_KINDS = {*_ON_STATE, *_ON_VALUE, *ON_CONTENTS, "TENSOR_MATCH"}


class SavedGuards(NamedTuple):
    """A frame's guards, without the values that they expect."""

    modules: ModuleTests
    guards: list[tuple[Source, str, dict[str, Any]]]
    """Each other one's place, kind and options."""
    tensors: dict[Source, Sizes]
    ordered: set[Source]
    """The dicts whose order matters."""
    on_sizes: list[str]
    """The conditions on the sizes that vary, as Python source."""

    @staticmethod
    def of(output: Any, modules: ModuleTests, others: list[Guard]) -> SavedGuards:
        """Return the guards that have just been built for an `OutputGraph`."""
        if output.torch_function_mode_stack or output.functorch_layers or output.aotautograd_guards:
            raise Unsaveable("it was traced under a mode or a transform")
        kinds = {_builder_of(name): name for name in _KINDS}
        saved = SavedGuards(modules, [], {}, output.guard_on_key_order, [])
        # Globals that belong to no module are found through a function that an earlier guard leads to.
        for guard in sorted(others, key=lambda guard: "___unnamed_scope" in guard.name):
            positional = getattr(guard.create_fn, "args", ())
            if (kind := kinds.get(guard.inner_create_fn())) is None or positional:
                raise Unsaveable(f"it has a guard of the kind {guard.create_fn_name()}")
            saved.guards.append((guard.originating_source, kind, options_of(guard)))
            if kind == "TENSOR_MATCH":
                layout = output.input_source_to_sizes_strides[guard.originating_source]
                fixed = {name: dynamo_guards.convert_to_concrete_values(layout[name]) for name in layout}
                saved.tensors[guard.originating_source] = fixed
            elif kind == "SHAPE_ENV":
                saved.on_sizes.extend(guard.code_list or ())
        return saved

    def describe(self, fingerprint: Fingerprint, variables: Scope, scope: Scope) -> None:
        """Add all that the guards would expect, if they were built on a frame's variables and globals."""
        state = json.loads(_C._dynamo.guards.GlobalStateGuard().__getstate__())
        del state["num_threads"]
        fingerprint.add(state, torch.is_inference_mode_enabled(), _device.CURRENT_DEVICE)
        fingerprint.add(torch.autograd.forward_ad._current_level, _C._len_torch_function_stack())
        names, helpers = {"L": variables, "G": scope}, dict(dynamo_guards._get_closure_vars())
        values: dict[Source, Any] = {}
        for source, kind, options in self.guards:
            if kind in _ON_STATE:
                continue
            value = source.get_value(names, helpers, values)
            if value is hash:
                raise Unsaveable("it calls hash, whose results differ between processes")
            if kind in _ON_VALUE:
                fingerprint.add(fingerprint.exact(value), fingerprint.identity(value))
            elif kind == "TENSOR_MATCH":
                fingerprint.add(_tensor_facts(value, self.tensors[source]))
            else:
                contents = ON_CONTENTS[kind](value, **options)
                if kind == "DICT_KEYS_MATCH" and source not in self.ordered:
                    contents = frozenset(contents)
                fingerprint.add(fingerprint.exact(type(value)), fingerprint.exact(contents))
            if kind == "TYPE_MATCH":
                fingerprint.add(_instance_facts(fingerprint, value))
        parts = self.modules.values_in(variables)
        for test, places in self.modules.tested.items():
            fingerprint.add([_pinned_by(test, parts[place], fingerprint) for place in places])
        fingerprint.add(_abstract_bases([*values.values(), *parts]))

    def build(self, code: CodeType, variables: Scope, scope: Scope, assumptions: Assumptions) -> Any:
        """Return a guard manager that expects the values which a frame has now."""
        guards = (Guard(s, partial(_builder_of(kind), **options)) for s, kind, options in self.guards)
        state = output_graph.OutputGraphGuardsState(
            local_scope=variables,
            global_scope=scope,
            torch_function_mode_stack=[],
            guard_on_key_order=self.ordered,
            input_source_to_sizes_strides=self.tensors,  # type: ignore[arg-type]
            dual_level=torch.autograd.forward_ad._current_level,
            functorch_layers=[],
            current_device=_device.CURRENT_DEVICE,
            global_state_guard=_C._dynamo.guards.GlobalStateGuard(),
            _guards=GuardsSet(OrderedSet(guards)),
            _aotautograd_guards=[],
            skip_guards_check=True,
        )
        conditions = symbolic_shapes._ShapeGuardsHelper(self.on_sizes)
        sizes = dynamo_guards.ShapeCodeParts(conditions, conditions, None, True, [])
        output = output_graph.OutputGraphCommon(state)
        manager = dynamo_guards.CheckFunctionManager(code, output, shape_code_parts=sizes).guard_manager
        guard_modules(manager, ModuleGuard(self.modules, variables), assumptions)
        return manager


def options_of(guard: Guard) -> dict[str, Any]:
    """Return the keywords that a guard is built with, apart from the value that it expects."""
    options = getattr(guard.create_fn, "keywords", {})
    return {name: option for name, option in options.items() if name not in ("value", "recompile_hint")}


def _builder_of(kind: str) -> Any:
    return guard_relation if kind == "RELATION" else getattr(GuardBuilder, kind)


def _pinned_by(test: Test, value: Any, fingerprint: Fingerprint) -> Any:
    """Describe what a `ModuleGuard` that was made on a value would expect of it."""
    if test is Test.TYPE:
        return fingerprint.exact(type(value)), _instance_facts(fingerprint, value)
    if test is Test.TENSOR:
        return _tensor_facts(value, {"size": value.shape}), value.stride()
    return MEASURES[test](value)


def _instance_facts(fingerprint: Fingerprint, value: Any) -> Any:
    """Describe what Dynamo has no guard on: which objects are the same, and attributes that hide methods."""
    if isinstance(value, Tensor | type | ModuleType):  # A package gains a name with each import.
        return None
    return fingerprint.identity(value), sorted(getattr(value, "__dict__", ()))


def _abstract_bases(values: Iterable[Any]) -> list[list[bool]]:
    """Return which abstract classes among the values each value belongs to, as `register` changes that."""
    kinds = dict.fromkeys(value if issubclass(type(value), type) else type(value) for value in values)
    bases = [kind for kind in kinds if type(kind) is ABCMeta and kind is not ABC]
    return [[issubclass(kind, base) for kind in kinds] for base in bases]


def _tensor_facts(tensor: Tensor, layout: Sizes) -> Any:
    """Describe a tensor as its guard would. A size that varies is only 0, 1 or more."""
    if type(tensor) not in (Tensor, nn.Parameter) or not tensor.is_cpu or tensor.layout is not torch.strided:
        raise Unsaveable("it has tensors that aren't plain ones on the CPU")
    keys = _C._dispatch_keys(tensor) | _C._dispatch_tls_local_include_set()
    keys = keys - _C._dispatch_tls_local_exclude_set()
    sizes = [
        min(n, 2) if fixed is None else n for n, fixed in zip(tensor.shape, layout["size"], strict=False)
    ]
    return type(tensor).__name__, tensor.dtype, tensor.requires_grad, keys.raw_repr(), tensor.dim(), sizes
