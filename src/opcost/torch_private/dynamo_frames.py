"""Capturing a function with Dynamo once, and from then on only running what was captured.

`torch._dynamo.run` would accept any back end's graphs, and wouldn't report a call that matches none. So we
give Dynamo's frame evaluator our own callback, which it calls when no graph of our back end passes its
guards.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch._dynamo import eval_frame
from torch._dynamo.types import (  # type: ignore[attr-defined]
    ConvertFrameReturn,
    FrameAction,
    FrameExecStrategy,
)
from torch.fx.experimental import _config as shapes_config

_C: Any = torch._C
_set_eval_frame = _C._dynamo.eval_frame.set_eval_frame
_AUTOGRAD = _C.DispatchKeySet(_C.DispatchKey.AutogradFunctionality)
_AUTOGRAD = _AUTOGRAD.add(_C.DispatchKey.AutogradOther).add(_C.DispatchKey.AutogradNestedTensor)
_AS_IN_NO_GRAD = _C.DispatchKeySet(_C.DispatchKey.AutogradFunctionality).add(_C.DispatchKey.ADInplaceOrView)
_INTERCEPTION = _C.DispatchKeySet(_C._parse_dispatch_key("TESTING_ONLY_GenericMode"))
_RUN_FRAME, _RUN_ALL = (
    ConvertFrameReturn(FrameExecStrategy(action, action), apply_to_code=False)
    for action in (FrameAction.DEFAULT, FrameAction.SKIP)
)
_SETTINGS = {
    "specialize_float": True,
    "skip_nnmodule_hook_guards": False,
    # `weight.data = other` leaves a module's dict alone.
    "skip_tensor_guards_with_matching_dict_tags": False,
    "trace_numpy": False,
    "suppress_errors": True,  # A frame that Dynamo fails on runs eagerly.
    "recompile_limit": 64,
    "accumulated_recompile_limit": 2**20,
}


def _keys_as_captured(observed: bool = False) -> AbstractContextManager[Any]:
    """Return a context with the dispatch keys that the graphs were captured under, as guards compare them.

    Inference mode gets the keys of `no_grad`. Autograd's kernels then run but record nothing, as gradients
    are off. The key by which a counter intercepts operators is removed too.
    """
    inference = torch.is_inference_mode_enabled()
    if not (inference or observed):
        return nullcontext()
    included, excluded = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    if inference:
        included, excluded = included | _AS_IN_NO_GRAD, excluded - _AUTOGRAD
    guard: AbstractContextManager[Any] = _C._ForceDispatchKeyGuard(included - _INTERCEPTION, excluded)
    return guard


class CapturedFunction:
    """A function, together with the graphs that Dynamo has captured from it for one back end."""

    def __init__(
        self, function: Callable[..., Any], backend: Callable[..., Any], on_miss: Callable[[str], None]
    ) -> None:
        """``function`` must have a code object of its own, as Dynamo caches graphs by code object.

        ``on_miss`` is called with the reason whenever `run` finds no graph for a frame.
        """
        self._function = function
        context = torch._dynamo.optimize(backend, dynamic=True)
        self._capturing = context(function)
        code = function.__code__

        def on_guard_failure(frame: Any, *_: Any) -> Any:
            """Report a frame that no graph matches, and tell Dynamo to run it eagerly."""
            ours = [entry for entry in _entries_of(frame.f_code) if _unwrapped(entry.backend) is wanted]
            if ours:
                on_miss(_failed_guard(ours, frame.f_locals))
            elif frame.f_code is code:
                on_miss("torch has discarded the graphs")
            elif frame.f_code.co_name.startswith("torch_dynamo_resume_in"):
                on_miss("it took a branch that no example took")
            return _RUN_ALL if frame.f_code is code else _RUN_FRAME

        wanted = _unwrapped(context.callback)  # type: ignore[union-attr]
        for name in _BACKEND_ATTRIBUTES:
            setattr(on_guard_failure, name, wanted)
        self._on_guard_failure = on_guard_failure

    def capture(self, counters: Collection[str], /, *args: Any, **kwargs: Any) -> Any:
        """Call the function, capturing graphs where none fits.

        Integer attributes in ``counters`` may vary.
        """
        with _capture_settings(counters), _keys_as_captured():
            return self._capturing(*args, **kwargs)

    def run(self, observed: bool, /, *args: Any, **kwargs: Any) -> Any:
        """Call the function with the graphs captured so far. ``observed`` says that a mode is active."""
        with _keys_as_captured(observed):
            prior = _set_eval_frame(self._on_guard_failure)
            try:
                return self._function(*args, **kwargs)
            finally:
                _set_eval_frame(prior)


_BACKEND_ATTRIBUTES = ("_torchdynamo_orig_backend", "_torchdynamo_orig_callable")


def _unwrapped(backend: Any) -> Any:
    """Return the back end inside Dynamo's wrappers."""
    while inner := next(filter(None, (getattr(backend, name, None) for name in _BACKEND_ATTRIBUTES)), None):
        backend = inner
    return backend


def _entries_of(code: Any) -> list[Any]:
    entries: list[Any] = eval_frame._debug_get_cache_entry_list(code)
    return entries


def _is_false(condition: str, variables: Any) -> bool:
    """Return whether a guard's source code evaluates to false for a frame's variables."""
    try:
        return not eval(condition, {"L": variables, "math": math, "torch": torch})
    except Exception:  # The text is a message, or uses names that only Dynamo's scope has.
        return False


def _failed_guard(entries: list[Any], variables: Any) -> str:
    """Describe the guard that fails for the graph that passes the most guards."""
    results = [entry.guard_manager.check_verbose(dict(variables)) for entry in entries]
    parts = max(results, key=lambda result: result.num_guards_executed).verbose_code_parts
    lines = [str(part).partition("  #")[0].splitlines()[0].strip() for part in parts] or ["a guard failed"]
    # The conditions on sizes are one guard, which lists them all.
    text = next((line for line in lines if _is_false(line, variables)), lines[0]).partition(". Guard fail")[0]
    text = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", text)
    text = re.sub(r"[LG]\['(\w+)'\]", r"\1", text)
    return re.sub(r",? (?:type_id=)?\b\d{10,}\b", "", text)[:160]


@contextmanager
def _capture_settings(counters: Collection[str]) -> Iterator[None]:
    """Configure Dynamo for capture. Integer attributes named in ``counters`` are traced as symbols."""
    sources = [torch.compiler.config.dynamic_sources, *(rf".*\.{re.escape(name)}$" for name in counters)]
    settings = {name: value for name, value in _SETTINGS.items() if hasattr(torch._dynamo.config, name)}
    with (
        torch._dynamo.config.patch(settings),
        torch.compiler.config.patch(dynamic_sources=",".join(filter(None, sources))),  # type: ignore[attr-defined]
        shapes_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
    ):
        yield


def allow_any_thread_count() -> None:
    """Remove Dynamo's guard on the thread count from the graph being compiled. Call this from a back end."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    guards = InstructionTranslator.current_tx().output.guards.inner
    for guard in [guard for guard in guards if guard.create_fn_name() == "GLOBAL_STATE"]:
        guards.discard(guard)
        guards.add(guard.originating_source.make_guard(_guard_all_but_threads))


def _guard_all_but_threads(builder: Any, guard: Any) -> None:
    """Install Dynamo's guard on torch's global state, ignoring a change in the number of threads."""
    state = builder.check_fn_manager.output_graph.global_state_guard

    def holds(_: Any) -> bool:
        if not state.check() and (changed := state.reason().replace("num_threads", "").strip()):
            raise RuntimeError(f"GLOBAL_STATE changed: {changed}")  # Dynamo takes this as the reason.
        return True

    root = builder.guard_manager.root
    takes_stack = "user_stack" in root.add_lambda_guard.__doc__ or "arg2" in root.add_lambda_guard.__doc__
    root.add_lambda_guard(holds, ["torch's global state"], *[None] * takes_stack)


def skip_tracing(function: Callable[..., Any]) -> None:
    """Stop Dynamo from starting a trace in ``function`` or its callees. A caller's trace still inlines it."""
    _C._dynamo.eval_frame.set_code_exec_strategy(function.__code__, _RUN_ALL.frame_exec_strategy)


@contextmanager
def dynamo_disabled() -> Iterator[None]:
    """Turn Dynamo's frame evaluator off for the block, inside a call that Dynamo is capturing or running."""
    prior = _set_eval_frame(None)
    try:
        yield
    finally:
        _set_eval_frame(prior)
