"""Capturing a function with Dynamo on request, and otherwise only running what was captured.

`torch._dynamo.run` would accept any back end's graphs, and wouldn't report a call that matches none. So we
give Dynamo's frame evaluator our own callback, which it calls when no graph of our back end passes its
guards.
"""

from __future__ import annotations

import os
import re
import threading
import traceback
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import CodeType
from typing import Any, NamedTuple, Protocol

import torch
from torch._dynamo import convert_frame, eval_frame
from torch._dynamo.guards import DeletedGuardManagerWrapper
from torch._dynamo.types import (  # type: ignore[attr-defined]
    ConvertFrameReturn,
    FrameAction,
    FrameExecStrategy,
)
from torch._dynamo.utils import CleanupManager
from torch.fx import GraphModule
from torch.fx.experimental import _config as shapes_config

from opcost.errors import raises_internal_errors
from opcost.frame_stack import with_room
from opcost.torch_private.dynamo_absences import guarding_absences
from opcost.torch_private.dynamo_assumptions import Assumptions
from opcost.torch_private.dynamo_breaks import breaking_where_eager_differs
from opcost.torch_private.dynamo_cache_sizes import sharing_cache_sizes
from opcost.torch_private.dynamo_guards import (
    Miss,
    MissKind,
    allowing_any_thread_count,
    failed_guard,
    give_way,
    guard_assumptions,
    guarding_modules_apart,
)
from opcost.torch_private.dynamo_key_order import guarding_key_order
from opcost.torch_private.dynamo_layers.loops import replaying_layers
from opcost.torch_private.dynamo_missing_guards import adding_missing_guards, telling_zeros_apart
from opcost.torch_private.dynamo_patches import (
    beside_other_threads,
    filling_from_tensors,
    is_after_break,
    letting_floats_vary,
    without_needless_guards,
    without_torchs_advice,
)
from opcost.torch_private.dynamo_repeats import reusing_fake_results
from opcost.torch_private.dynamo_saved_frames import FrameRecorder, SavedFrame, restored
from opcost.torch_private.dynamo_shortcuts import reading_each_size_once, without_needless_work
from opcost.torch_private.dynamo_signals import SignalWatch
from opcost.torch_private.dynamo_tracing import following_inlined_calls
from opcost.torch_private.dynamo_unit_strides import allowing_any_unit_stride
from opcost.torch_private.patching import patched

_C: Any = torch._C
_set_eval_frame = _C._dynamo.eval_frame.set_eval_frame
_get_eval_frame = _C._dynamo.eval_frame.get_eval_frame_callback
_AUTOGRAD = _C.DispatchKeySet(_C.DispatchKey.AutogradFunctionality)
_AUTOGRAD = _AUTOGRAD.add(_C.DispatchKey.AutogradOther).add(_C.DispatchKey.AutogradNestedTensor)
_AS_IN_NO_GRAD = _C.DispatchKeySet(_C.DispatchKey.AutogradFunctionality).add(_C.DispatchKey.ADInplaceOrView)
_INTERCEPTION = _C.DispatchKeySet(_C._parse_dispatch_key("TESTING_ONLY_GenericMode"))
_RUN_FRAME, _RUN_ALL = (
    ConvertFrameReturn(FrameExecStrategy(action, action), apply_to_code=False)
    for action in (FrameAction.DEFAULT, FrameAction.SKIP)
)
_SETTINGS = {
    "assume_static_by_default": False,
    "specialize_float": True,
    "skip_nnmodule_hook_guards": False,
    # `weight.data = other` leaves a module's dict alone.
    "skip_tensor_guards_with_matching_dict_tags": False,
    "trace_numpy": False,
    "allow_rnn": True,  # See `dynamo_recurrent`.
    "rewrite_assert_with_torch_assert": False,  # That would raise another kind of error.
    "record_runtime_overhead": False,
    "run_gc_after_compile": False,
    "fake_tensor_cache_enabled": False,  # Its keys cost more than it saves. See `dynamo_repeats`.
    "side_effect_replay_policy": "silent",
    "recompile_limit": 2**20,
    "accumulated_recompile_limit": 2**20,
}
_MOST_GRAPHS = 64  # For one frame.
_MOST_LOOKUPS = 4
_BACKEND_ATTRIBUTES = ("_torchdynamo_orig_backend", "_torchdynamo_orig_callable")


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


class TraceOptions(NamedTuple):
    """What a trace has to be told about a model."""

    counters: Collection[str]
    """The names of the attributes whose numbers or sizes may vary."""
    untraced: Collection[CodeType]
    """The code that has to run between graphs."""
    saved: list[SavedFrame] | None = None
    """The frames from disk that may stand in for a trace. Unless this is None, new traces are saved."""


class Owner(Protocol):
    """Compiles a `CapturedFunction`'s graphs, and decides what becomes of a frame that has none."""

    def compile(
        self, module: GraphModule, discard: Callable[[], None], recorder: FrameRecorder | None
    ) -> Callable[..., Any]:
        """Return the function that runs one of Dynamo's graphs. ``discard`` makes its calls miss again."""

    def link(self, data: bytes, module_ids: dict[int, int]) -> Callable[..., Any]:
        """Return the function that runs a graph which `compile` gave to a recorder."""

    def may_capture(self, miss: Miss | None) -> bool:
        """Return whether to capture a frame now. There is no miss if the frame never had a graph."""

    def start_capture(self) -> TraceOptions | None:
        """Return the options for that capture, or None if there is no room for it. Dynamo's lock is held."""

    def note_miss(self, miss: Miss) -> None:
        """Hear that a frame will run the original code."""


class _LookAgain(Exception):
    """Raised before a call has begun, if another thread has added or moved a graph that may fit it."""


class CapturedFunction:
    """A function, together with the graphs that Dynamo has captured from it. They are freed with it."""

    def __init__(self, function: Callable[..., Any], owner: Owner) -> None:
        """``function`` must have a code object of its own, as Dynamo caches graphs by code object."""
        self._function, self._owner = function, owner
        self._options = TraceOptions((), ())
        self._recorder: FrameRecorder | None = None
        self._saved: dict[int, SavedFrame] = {}  # By the place in `_frames`.
        self._frames: list[Any] = []  # The guards and the new code of each frame that was captured.
        self._assumptions: list[Assumptions] = []
        weakref.finalize(self, _discard, self._frames, 0).atexit = False
        own = weakref.proxy(self)  # Dynamo keeps its back ends for ever.

        def opcost(module: GraphModule, inputs: Any) -> Any:
            own._assumptions[-1].add_operators(module)
            discard = partial(_discard_one, own._frames, len(own._frames))
            return own._owner.compile(module, discard, own._recorder)

        # torch would patch optimizers and tracers, and turn off distributions' validation, for the process.
        with (
            convert_frame.compile_lock,
            patched(eval_frame.TorchPatcher, "patch", staticmethod(lambda: None)),
            patched(eval_frame, "get_compiler_fn", lambda backend: backend),  # It imports much of Inductor.
        ):
            context: Any = torch._dynamo.optimize(opcost, dynamic=True)
        # This would replace nn.Module's __init__ and __setstate__ for good.
        context.on_enter = eval_frame.nothing
        self._convert, self._backend = context.callback, _unwrapped(context.callback)
        context.callback = self._as_callback(self._capture_frame)
        self._capturing = context(function)
        self._on_guard_failure = self._as_callback(self._handle_miss)

    @property
    def frame_count(self) -> int:
        """The number of frames that have been captured."""
        return len(self._frames)

    def discard_after(self, count: int) -> None:
        """Forget what was captured since there were so many frames. Such calls then miss again."""
        _discard(self._frames, count)
        del self._assumptions[count:]
        self._saved = {index: saved for index, saved in self._saved.items() if index < count}

    def saved_after(self, count: int) -> list[SavedFrame | None]:
        """Return each frame since there were so many as plain data, or None if it couldn't be saved."""
        return [self._saved.get(index) for index in range(count, len(self._frames))]

    def forget_saved(self) -> None:
        """Free the frames' plain data."""
        self._saved, self._options = {}, self._options._replace(saved=None)

    def capture(self, options: TraceOptions, /, *args: Any, **kwargs: Any) -> Any:
        """Call the function, capturing graphs where none fits."""
        self._options = options
        with _capture_settings(options.counters), _keys_as_captured():
            return self._capturing(*args, **kwargs)

    def run(self, observed: bool, /, *args: Any, **kwargs: Any) -> Any:
        """Call the function with the graphs captured so far. ``observed`` says that a mode is active."""
        if _thread.signals or threading.current_thread() is not threading.main_thread():
            return self._run(observed, args, kwargs)
        signals = SignalWatch()
        try:
            _thread.signals = signals
            signals.start()
            result = self._run(observed, args, kwargs)
        finally:
            _thread.signals = None
            signals.stop()
        signals.raise_swallowed()
        return result

    def _run(self, observed: bool, args: Any, kwargs: Any) -> Any:
        prior, lookups = _get_eval_frame(), 0
        with _keys_as_captured(observed):
            while True:
                lookups += 1
                _thread.may_look_again = lookups < _MOST_LOOKUPS
                try:  # An interrupt may come straight after any call, so the hook is set inside.
                    _set_eval_frame(self._on_guard_failure)
                    return self._function(*args, **kwargs)
                except _LookAgain:
                    continue
                finally:
                    _set_eval_frame(prior)

    def _as_callback(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """Mark a method as our back end's, so that Dynamo looks among that one's graphs before calling it."""
        callback = partial(method)
        for name in _BACKEND_ATTRIBUTES:
            setattr(callback, name, self._backend)
        return callback

    def _entries(self, frame: Any) -> list[Any]:
        entries = (e for e in _entries_of(frame.f_code) if _unwrapped(e.backend) is self._backend)
        return [e for e in entries if not isinstance(e.guard_manager, DeletedGuardManagerWrapper)]

    def _capture_frame(self, frame: Any, *rest: Any) -> Any:
        """Load a frame's trace or have Dynamo make one, and add a guard on what that assumed."""
        if frame.f_code in self._options.untraced:
            return _RUN_ALL
        if len(known := self._entries(frame)) >= _MOST_GRAPHS:
            return _RUN_FRAME
        with convert_frame.compile_lock:
            self._assumptions.append(assumptions := Assumptions())
            try:
                with allowing_any_thread_count(), telling_zeros_apart(), reading_each_size_once():
                    result = self._load(frame, assumptions) or self._trace(frame, rest, assumptions)
                if result.guarded_code:
                    guard_assumptions(result.guarded_code.guard_manager, assumptions)
                    if _breaks(result.guarded_code.code):
                        whole = [entry.guard_manager for entry in known if not _breaks(entry.code)]
                        give_way(result.guarded_code.guard_manager, whole)
                    self._frames.append(result.guarded_code)
                    _exempt_from_limit(result.guarded_code.guard_manager)
            finally:
                del self._assumptions[len(self._frames) :]
        # Dynamo would mark code that it gives up on, and then skip the graphs that it has for other calls.
        return _RUN_FRAME if known and not result.guarded_code else result

    def _load(self, frame: Any, assumptions: Assumptions) -> Any:
        """Return the first saved trace that fits a frame, if any does."""
        candidates = self._options.saved or []
        for index, saved in enumerate(candidates):
            if result := restored(saved, frame, assumptions, self._owner.link):
                candidates.append(candidates.pop(index))  # They are mostly needed once, and in order.
                self._saved[len(self._frames)] = saved
                return result
        return None

    def _trace(self, frame: Any, rest: Any, assumptions: Assumptions) -> Any:
        """Have Dynamo trace a frame, and keep a form of that which can be saved."""
        assumptions.add_code(frame.f_code, frame.f_locals.get("self"))
        self._recorder = recorder = None if self._options.saved is None else FrameRecorder()
        try:
            with (
                beside_other_threads(),
                following_inlined_calls(assumptions, self._options.untraced),
                guarding_modules_apart(assumptions, recorder.note_output if recorder else None),
                sharing_cache_sizes(),
                without_needless_guards(),
                without_torchs_advice(),
                breaking_where_eager_differs(),
                adding_missing_guards(assumptions),
                guarding_absences(assumptions),
                guarding_key_order(),
                allowing_any_unit_stride(),
                filling_from_tensors(),
                reusing_fake_results(),
                replaying_layers(),
                without_needless_work(),
                letting_floats_vary(frame),
                recorder.recording() if recorder else nullcontext(),
            ):
                result = self._convert(frame, *rest)
        finally:
            self._recorder = None
        traced = result.guarded_code
        if recorder and traced and (saved := recorder.saved(frame, traced.code, assumptions)):
            self._saved[len(self._frames)] = saved
        return result

    def _handle_miss(self, frame: Any, *rest: Any) -> Any:
        """Capture a frame that no graph matches, if the owner wants that, or else have it run eagerly."""
        is_outermost, known = frame.f_code is self._function.__code__, len(self._frames)
        may_look_again = is_outermost and _thread.may_look_again
        miss = self._miss_of(frame, may_look_again)
        if self._owner.may_capture(miss):
            with convert_frame.compile_lock:
                if may_look_again and len(self._frames) > known:
                    raise _LookAgain
                if options := self._owner.start_capture():
                    self._options = options
                    with _capture_settings(options.counters):
                        result = with_room(self._capture_frame, frame, *rest)
                    if result.guarded_code or miss is None:
                        return result
                if miss:
                    miss = Miss(MissKind.NOT_CAPTURED, miss.text)
        if miss:
            self._owner.note_miss(miss)
        return _RUN_ALL if is_outermost else _RUN_FRAME

    def _miss_of(self, frame: Any, may_look_again: bool) -> Miss | None:
        """Return why a frame has no graph, or None if it isn't expected to have one."""
        if entries := self._entries(frame):
            miss = failed_guard(entries, frame.f_locals)
            if _thread.signals:
                _thread.signals.raise_swallowed()
            if miss is None and may_look_again:
                raise _LookAgain
            return miss or Miss(MissKind.NO_GRAPH, "another thread was changing the graphs")
        if frame.f_code is self._function.__code__:
            return Miss(MissKind.NO_GRAPH, "torch has discarded the graphs")
        if is_after_break(frame):
            return Miss(MissKind.NO_GRAPH, "it took a branch that no example took")
        return None


class _ThreadState(threading.local):
    signals: SignalWatch | None = None
    may_look_again = False


_thread = _ThreadState()
if hasattr(os, "register_at_fork"):  # A child of a process that is tracing could never take the lock.
    _lock = convert_frame.compile_lock
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def _breaks(bytecode: CodeType) -> bool:
    """Return whether Dynamo's bytecode for a frame leaves its graph before the frame's end."""
    return any(name.startswith("__resume_at") for name in bytecode.co_names)


def _exempt_from_limit(manager: Any) -> None:
    """Keep an entry from using up torch.compile's recompilations, which count those for the same objects."""
    manager.id_matched_objs["<opcost>"] = weakref.ref(CapturedFunction)


def _discard(frames: list[Any], kept: int) -> None:
    """Take all but the first captured frames out of Dynamo's cache, and their graphs out of the globals."""
    while len(frames) > kept:
        _discard_one(frames, -1)
        frames.pop()


def _discard_one(frames: list[Any], index: int) -> None:
    frame = frames[index]
    manager, deleted = frame.guard_manager, DeletedGuardManagerWrapper("opcost discarded the graph")
    _exempt_from_limit(deleted)
    if manager.cache_entry is not None and manager.extra_state is not None:
        manager.extra_state.invalidate(manager.cache_entry, deleted)
    if frame.code in CleanupManager.instance:
        CleanupManager.instance._remove_id(id(frame.code))


def _unwrapped(backend: Any) -> Any:
    """Return the back end inside Dynamo's wrappers."""
    while inner := next(filter(None, (getattr(backend, name, None) for name in _BACKEND_ATTRIBUTES)), None):
        backend = inner
    return backend


def _entries_of(code: Any) -> list[Any]:
    entries: list[Any] = eval_frame._debug_get_cache_entry_list(code)
    return entries


@contextmanager
def _capture_settings(counters: Collection[str]) -> Iterator[None]:
    """Configure Dynamo for capture. The numbers and sizes in attributes named in ``counters`` may vary."""
    sources = [
        torch.compiler.config.dynamic_sources,
        *(rf".*\.{re.escape(name)}(\[\d+\])*$" for name in counters),
    ]
    settings = {name: value for name, value in _SETTINGS.items() if hasattr(torch._dynamo.config, name)}
    settings["suppress_errors"] = not raises_internal_errors()  # A frame that fails then runs eagerly.
    with (
        torch._dynamo.config.patch(settings),
        torch.compiler.config.patch(dynamic_sources=",".join(filter(None, sources))),  # type: ignore[attr-defined]
        shapes_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
    ):
        yield


def is_from_first_graph(error: Exception) -> bool:
    """Return whether an error left `CapturedFunction.run` from a graph that no other code preceded."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    start = [frame.f_code for frame in frames].index(CapturedFunction._run.__code__) + 1
    callees = [frame.f_globals.get("__name__") for frame in frames[start + 1 : start + 2]]
    return not _breaks(frames[start].f_code) and callees == [eval_frame.__name__]


def skip_tracing(function: Callable[..., Any]) -> None:
    """Stop Dynamo from starting a trace in ``function`` or its callees. A caller's trace still inlines it."""
    _C._dynamo.eval_frame.set_code_exec_strategy(function.__code__, _RUN_ALL.frame_exec_strategy)


def call_without_dynamo(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function with Dynamo's frame evaluator off, even inside a call that has it on."""
    prior = _get_eval_frame()
    try:
        _set_eval_frame(None)
        return function(*args)
    finally:
        _set_eval_frame(prior)
