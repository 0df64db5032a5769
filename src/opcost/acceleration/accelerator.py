"""Capture a model's graphs, and keep them if they agree with the original and are faster."""

from __future__ import annotations

import logging
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any, TypeVar

import torch
from torch import nn

from opcost.acceleration import saved
from opcost.acceleration.attempt import Attempt
from opcost.acceleration.checking import GraphChecker
from opcost.acceleration.example import examine
from opcost.acceleration.forwards import (
    GraphForward,
    LayerForward,
    installed_on,
    reinstall,
    why_not_replaceable,
)
from opcost.acceleration.graphs import COMPILER_OFF, Captures, ModelGraphs
from opcost.acceleration.misses import Tally
from opcost.acceleration.quantizer import OverBudget, Quantizer
from opcost.acceleration.size_caches import size_caches
from opcost.acceleration.swaps import swaps_of, uncaptured_layers, unswapped_modules
from opcost.acceleration.timing import time_regions
from opcost.acceleration.variants import variants_of
from opcost.acceleration.workers import pool
from opcost.backends.cpu.buffers import return_free_memory
from opcost.errors import OpcostError
from opcost.frame_stack import with_room
from opcost.graph.widths import FLOAT
from opcost.measure.timers import HostTimer, timer_for
from opcost.progress import shown_on_terminal
from opcost.reports.swaps import Left, Quantization, Swaps
from opcost.runtime.call import Backward, Call
from opcost.runtime.interrupts import safe_interrupts, uninterrupted
from opcost.runtime.snapshot import Snapshot
from opcost.runtime.tensors import distinct_bytes
from opcost.torch_private.compiled import is_compiler_off
from opcost.trials.comparison import Verdict
from opcost.trials.discovery import Participants
from opcost.trials.failures import raise_if_internal
from opcost.trials.optimizers import save_weights
from opcost.trials.timing import is_clear_gain
from opcost.trials.trial import Trial

_TIMING_SECONDS = 2.0
_MOST_VARIANTS = 16
_one_at_a_time = threading.RLock()  # Two at once would spoil each other's timings and snapshots.

log = logging.getLogger("opcost")
R = TypeVar("R")
ResultMaker = Callable[[Swaps, "Accelerator", Backward, bool], R]
"""Makes the result from the swaps, the accelerator, ``backward``, and whether the graphs came from disk."""


def _renew_lock() -> None:
    """Give a forked child a lock that no thread holds, as the one that was preparing isn't copied."""
    global _one_at_a_time
    _one_at_a_time = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


class Accelerator:
    """One model's graphs, the forwards that run them, and the earlier forwards that those replaced."""

    def __init__(self, model: Any, graphs: ModelGraphs, tolerance: float, will_serve: bool = True) -> None:
        """Unless the graphs ``will_serve``, they get no variants, and are neither loaded nor saved."""
        self.model, self.graphs, self.will_serve = model, graphs, will_serve
        self.tolerance = tolerance
        self.forwards: dict[nn.Module, GraphForward] = {}
        self.earlier: list[GraphForward] = []
        self.is_undone = False

    def prepare(
        self, args: Any, kwargs: Mapping[str, Any] | None, backward: Backward, result: ResultMaker[R]
    ) -> R:
        """Capture, check and time the graphs for one kind of call, and install them if they win.

        `result` is called while an interrupt can still take the graphs out again.
        """
        with _one_at_a_time:
            return self._prepare(args, kwargs, backward, result)

    def _prepare(
        self, args: Any, kwargs: Mapping[str, Any] | None, backward: Backward, result: ResultMaker[R]
    ) -> R:
        attempt = self._new_attempt()
        try:
            with safe_interrupts():
                swaps = with_room(self._try, args, kwargs, backward, attempt)
                if swaps.swaps:
                    self._keep(attempt)
                else:
                    self._roll_back(attempt)
                return result(swaps, self, backward, attempt.is_cached())
        except BaseException:  # Also once the graphs are in, as the caller then gets no result to undo.
            uninterrupted(lambda: self._roll_back(attempt))
            raise
        finally:
            for function in attempt.known_frames:
                function.forget_saved()
            if self.will_serve:
                return_free_memory()  # Tracing and packing leave much of the heap free, but in pieces.

    def _new_attempt(self) -> Attempt:
        graphs = self.graphs
        return Attempt(
            len(graphs.compiled), len(graphs.forms), dict(self.forwards), list(self.earlier), graphs.widths
        )

    def _try(
        self, args: Any, kwargs: Mapping[str, Any] | None, backward: Backward, attempt: Attempt
    ) -> Swaps:
        """Find the call's modules, take out any earlier graphs, and capture, check and time new ones."""
        option = "quantize" if self.graphs.bits < FLOAT else "freeze"
        if self.graphs.packed and backward:
            raise OpcostError(f"frozen weights can't be trained; leave out {option} or backward")
        with self._preparing(), shown_on_terminal():
            example = examine(self.model, Call.of(self.model, args, kwargs, backward))
            pool.note_use()
            if self.graphs.packed and example.is_training_step:
                raise OpcostError(
                    f"frozen weights can't be trained, and this is a training step; leave out {option}"
                )
            if is_compiler_off():
                return _rejection(example, COMPILER_OFF.text)
            self.graphs.discard_failed()
            self.graphs.counters |= example.counters | size_caches(example.called)
            attempt.displaced = installed_on(example.names())
            self._enlist(_roots(example), GraphForward, attempt)
            for forward in attempt.displaced:
                forward.remove()
            snapshot = Snapshot(example.call, is_repeated=True)
            if example.is_training_step:
                save_weights(snapshot, example.names())
            with torch.set_grad_enabled(example.trains), attempt.trial(example, snapshot) as trial:
                swaps = self._judge(example, trial, attempt)
            frozen = distinct_bytes([t for values in self.graphs.frozen() for t in values.tensors()])
            return replace(swaps, frozen_bytes=frozen) if swaps.swaps else swaps

    def _judge(self, example: Participants, trial: Trial, attempt: Attempt) -> Swaps:
        """Check and time the example's graphs, and cover its variants, with what the cache on disk has."""
        options = bool(self.graphs.packed), self.graphs.bits, self.tolerance, len(self.graphs.forms)
        key = saved.key_for(example, *options) if self.will_serve else None
        if key:
            attempt.entry = saved.read(key)
            attempt.captures.saved = list(attempt.entry.frames)
        reason = self._capture_and_check(example, trial, attempt)
        if reason and attempt.entry.frames:
            log.info("capturing again, as a graph from disk may be why the check failed: %s", reason)
            self._discard_graphs(attempt)
            attempt.captures = Captures(saved=[])
            reason = self._capture_and_check(example, trial, attempt)
        if reason:
            return _rejection(example, reason)
        if attempt.entry.frames and not attempt.is_cached():
            log.info("the graphs on disk weren't used: they are for other code, settings or sizes")
        try:
            quantization, error = self._quantize(example, trial, attempt)
        except OverBudget as refusal:
            return _rejection(example, str(refusal))
        wider = quantization.wider if quantization else None
        conditions = saved.Conditions(attempt.captures.sizes, torch.get_num_threads(), wider)
        is_timed = attempt.is_cached() and attempt.entry.timed_under == conditions
        swaps = attempt.entry.verdict if is_timed else self._timed(example, trial)
        if not swaps.swaps:
            return swaps
        swaps = replace(swaps, error=error, quantization=quantization)
        sound: frozenset[int] = frozenset()
        if self.will_serve and self.graphs.on_miss != "capture" and not example.trains:
            sound = self._cover_variants(example, attempt)
        frames = list({id(frame): frame for frame in attempt.frames() if frame}.values())
        if key and frames and not (is_timed and attempt.is_cached()):
            earlier = attempt.entry._replace(frames=attempt.captures.saved or ())
            saved.write(key, saved.Entry(frames, swaps, conditions, sound).beside(earlier))
        return swaps

    def _quantize(
        self, example: Participants, trial: Trial, attempt: Attempt
    ) -> tuple[Quantization | None, float]:
        """Quantise the checked graphs if the user asked for that. Also returns the outputs' error."""
        if self.graphs.bits == FLOAT:
            return None, attempt.error
        known = attempt.entry.verdict
        return Quantizer(self.graphs, example, trial, self.tolerance).run(known.quantization, known.error)

    def _cover_variants(self, example: Participants, attempt: Attempt) -> frozenset[int]:
        """Get graphs for made-up calls. Return the numbers of those that a restart needn't check again."""
        is_restart = attempt.is_cached() and attempt.entry.timed_under.sizes == attempt.captures.sizes
        calls = [seen for seen in attempt.captures.calls if seen.module in example.outermost]
        keeps_state = example.builds_state or bool(size_caches(example.called))
        variants = islice(variants_of(calls, keeps_state), _MOST_VARIANTS)
        sound = set()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They would be about calls that the user never made.
            for number, call in enumerate(variants):
                variant, was_sound = replace(example, call=call), number in attempt.entry.sound_variants
                is_loaded = is_restart and was_sound and self._load_variant(variant, attempt)
                if is_loaded or self._try_variant(variant, attempt):
                    sound.add(number)
        return frozenset(sound)

    def _attempt_within(self, parent: Attempt) -> Attempt:
        attempt = self._new_attempt()
        attempt.forwards, attempt.captures = parent.forwards, Captures(parent.captures.saved)
        attempt.known_frames = {function: function.frame_count for function in parent.known_frames}
        attempt.entry = parent.entry
        return attempt

    def _load_variant(self, variant: Participants, parent: Attempt) -> bool:
        """Run a made-up call unchecked, and keep its graphs if all come from disk. Return whether they do."""
        attempt, snapshot = self._attempt_within(parent), Snapshot(variant.call, is_repeated=True)
        try:
            with (
                self.graphs.unrounded(),
                attempt.applied(variant.call) as call,
                self.graphs.own_run(attempt.captures),
            ):
                call.run()
            if attempt.is_cached() or not attempt.frames():
                return True
        except Exception as error:
            log.debug("a variant of the example fails on its saved graphs", exc_info=error)
        finally:
            snapshot.restore()
        self._discard_graphs(attempt)
        return False

    def _try_variant(self, variant: Participants, parent: Attempt) -> bool:
        """Capture and check a made-up call. Nothing is kept if the model refuses it, or its graphs differ.

        Returns whether it passed, with no write to a tensor and no graphs for more layers.
        """
        attempt, enlisted = self._attempt_within(parent), len(parent.forwards)
        with ExitStack() as stack:
            try:
                snapshot = Snapshot(variant.call, is_repeated=True)
                trial = stack.enter_context(attempt.trial(variant, snapshot))
            except Exception as error:
                log.debug("the model refuses a variant of the example", exc_info=error)
                return False
            if reason := self._capture_and_check(variant, trial, attempt):
                log.debug("a variant of the example is left to torch: %s", reason)
                self._discard_graphs(attempt)
        parent.known_frames = attempt.known_frames | parent.known_frames  # It may have enlisted layers.
        is_checked = not reason and all(graph.steps for graph in self.graphs.compiled[attempt.known_graphs :])
        return is_checked and not (snapshot.has_seen_writes() or len(parent.forwards) > enlisted)

    def _enlist(self, modules: Iterable[nn.Module], kind: type[GraphForward], attempt: Attempt) -> None:
        """Add these modules' forwards to those that are being tried."""
        for module in modules:
            forward = self.forwards.get(module) or kind(module, self.graphs, self.graphs.function_for(module))
            attempt.known_frames.setdefault(forward.function, forward.function.frame_count)
            attempt.forwards.append(forward)

    @contextmanager
    def _preparing(self) -> Iterator[None]:
        """Keep the hits and misses of our own runs from the user."""
        tally, self.graphs.tally, self.graphs.is_preparing = self.graphs.tally, Tally(), True
        try:
            yield
        finally:
            self.graphs.tally, self.graphs.is_preparing = tally, False
            torch.clear_autocast_cache()  # It would hand our runs' casts of the weights to the caller's.

    def _keep(self, attempt: Attempt) -> None:
        self.earlier += [
            f for f in attempt.displaced if f.graphs is not self.graphs and f not in self.earlier
        ]
        self.forwards |= {forward.module: forward for forward in attempt.forwards}
        reinstall(self.forwards.values())

    def _discard_graphs(self, attempt: Attempt) -> None:
        for graph in self.graphs.compiled[attempt.known_graphs :]:
            graph.reject()
        for function, count in attempt.known_frames.items():  # Dynamo's own graph may be what was wrong.
            function.discard_after(count)
        del self.graphs.forms[attempt.known_forms :]

    def _roll_back(self, attempt: Attempt) -> None:
        self._discard_graphs(attempt)
        if self.graphs.widths != attempt.widths_before:
            self.graphs.quantize(attempt.widths_before)
        for forward in attempt.forwards:
            forward.remove()
        self.forwards, self.earlier = attempt.forwards_before, attempt.earlier_before
        reinstall(attempt.displaced)

    def _capture_and_check(self, example: Participants, trial: Trial, attempt: Attempt) -> str:
        """Capture the graphs and check their results. Returns the reason why they can't be kept, if any."""
        with self.graphs.unrounded():
            return self._capture_and_check_floats(example, trial, attempt)

    def _capture_and_check_floats(self, example: Participants, trial: Trial, attempt: Attempt) -> str:
        def capture() -> None:
            with trial.running() as call, self.graphs.own_run(attempt.captures):
                call.run()

        try:
            log.info("capturing the model with Dynamo")
            capture()
            tried = {forward.module for forward in attempt.forwards}
            if layers := [m for m in uncaptured_layers(self.graphs.compiled, example) if m not in tried]:
                self._enlist(layers, LayerForward, attempt)
                capture()
            log.info("checking the graph against the original")
            verdict = trial.check()
            attempt.error = verdict.error
            if verdict.gap and not verdict.difference:
                return self._check_each_graph(trial, attempt)
            return _disagreement(verdict, "the model's")
        except Exception as error:
            trial.run_original()  # If the model now fails by itself, this raises, and no graph is blamed.
            raise_if_internal(error)
            log.debug("the graph failed", exc_info=error)
            first_line = str(error).strip().partition("\n")[0]
            cause = f"{type(error).__name__}: {first_line[:100]}"
            return f"with the graph, the {'training step' if example.trains else 'model'} raises {cause}"

    def _check_each_graph(self, trial: Trial, attempt: Attempt) -> str:
        """Check the graphs one by one, and leave to torch any new one that this run doesn't reach."""
        checker = GraphChecker()
        with trial.running() as call, self.graphs.own_run(watcher=checker):
            call.run()
        if checker.failure:
            unchecked = "the graph can't be checked, as torch's own operators give other results on each run"
            return _disagreement(checker.failure, "its own") or unchecked
        for graph in self.graphs.compiled[attempt.known_graphs :]:
            if graph.steps and graph not in checker.checks:
                graph.reject()
        return ""

    def _timed(self, example: Participants, trial: Trial) -> Swaps:
        """The swaps and their gain. There are none if the graphs aren't faster."""
        timer, names = timer_for(trial.device), example.names()
        log.info("timing the regions")
        times = time_regions(trial, self.graphs, timer)
        swaps = tuple(swaps_of(times, names))
        left = unswapped_modules(times, example, swaps, names)
        if not swaps:
            return Swaps((), left, None, None, example.trains)
        log.info("timing the whole model")
        gain = sum(swap.seconds_before - swap.seconds_after for swap in swaps)
        # Wall times, so that a device's wait for the host counts too.
        timings = trial.time(HostTimer(timer.now), _TIMING_SECONDS, gain)
        if timings.speedup <= 1:
            return _rejection(
                example, f"the graph isn't faster: it runs at {timings.speedup:.2f} times the speed"
            )
        return Swaps(swaps, left, *timings.seconds, example.trains, not is_clear_gain(timings))

    def undo(self) -> None:
        """Take our forwards out, free the frozen values, and put back the forwards that ours replaced."""
        for forward in self.forwards.values():
            forward.retire()
        for values in self.graphs.frozen():
            values.clear()
        if not self.is_undone:
            reinstall(self.earlier)
        self.is_undone = True


def _roots(example: Participants) -> list[nn.Module]:
    """The modules whose forwards the graphs replace."""
    return [module for module in example.outermost if not why_not_replaceable(module)]


def _rejection(example: Participants, reason: str) -> Swaps:
    names = example.names()
    left = tuple(Left(names[root], type(root).__name__, reason) for root in _roots(example))
    return Swaps((), left, None, None, example.trains)


def _disagreement(verdict: Verdict, whose: str) -> str:
    if difference := verdict.difference:
        return f"the graph changes {whose} {difference.key.role.value}: {difference}"
    return ""
