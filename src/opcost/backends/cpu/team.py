"""Run a sequence of jobs in one parallel region, in which the threads claim work.

Every thread walks through the same stages. A stage's blocks are cut into a *share* for each thread, and a
long share into ever shorter *pieces*. A thread runs its own share, so that its data stays in its cache from
stage to stage, and then any piece that no other thread has claimed.

A thread waits for the count of finished pieces, and never for another thread to arrive. So one thread can do
everything, if the pool has fewer than were asked for, or runs them one after another.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite import ir

from opcost.backends.cpu import target
from opcost.backends.cpu.builder import (
    I32,
    I64,
    VOID,
    FunctionBuilder,
    IRValue,
    address_of,
    constant,
    size_of,
)
from opcost.backends.cpu.integers import Int, IntLike, IntVariable, word
from opcost.backends.cpu.job import (
    CONTEXT_FAULT,
    CONTEXT_RETRY,
    CONTEXT_TENSORS,
    LINE,
    CallHead,
    Head,
    JobHead,
    Place,
)

SHARES_IN_A_GRAIN = 4  # A grain pays for waking a thread, and these threads are awake.
MOST_PIECES = 4
PIECE_GRAINS = 32  # A share gets one more piece for every so many grains, as each piece starts a kernel anew.
PATIENCE = 128  # A thread waits this many spins, a few microseconds, before it takes another's whole share.
BUSY_SPINS = 2048  # After this many spins, it lets the system run something else between them.
CLAIM_BYTES = 2 * LINE  # Each thread's memory starts with its share's counter. CPUs fetch lines in pairs.


class Team(NamedTuple):
    """What the threads of one region share. The count of finished pieces lies `CLAIM_BYTES` further on."""

    steps: IntLike
    """The steps, as `entry.sequence_runner` describes them, or 0 if `values` is the record of one job."""
    values: IntLike
    tensors: IntLike
    """The address of the array of the tensors' addresses."""
    frozen: IntLike
    """The end of a second such array, which a step indexes with negative numbers."""
    threads: IntLike
    memory: IntLike
    stride: IntLike
    """Each thread has `stride` bytes of `memory`: its share's counter, at first 0, and its workspace."""
    fault: IntLike = 0
    retry: IntLike = -1
    """The number of the latest stage that has asked for a retry."""


FAULT_OFFSET, _RETRY_OFFSET = (8 * Team._fields.index(name) for name in ("fault", "retry"))


@contextmanager
def each_job(b: FunctionBuilder, steps: Int, values: Int) -> Iterator[tuple[Int, Int]]:
    """Emit a loop over the steps, and yield the addresses of each one and of its job's record."""
    cursor = IntVariable(b, 2)
    with b.while_below(cursor, b.word_at(steps)) as start:
        step = steps + start * 8
        yield step, b.word_at(values, b.word_at(step))
        cursor.add(b.word_at(step, 1) * 3 + 2)


def emit_worker(module: ir.Module) -> IRValue:
    """Emit `worker(begin, end, team)`, which runs all of a team's jobs as the thread numbered `begin`."""
    run_job = _JobEmitter(module).emit()
    b = FunctionBuilder(module, "worker", VOID, ("begin", "end", "team"))
    thread, _, address = b.words
    team, progress = b.read_record(Team, address), b.stack(size_of(_Progress))
    b.write_words(progress, _Progress(0, 0))
    with b.if_then(team.steps.equals(0)):
        b.call(run_job, [address, thread, progress, team.values, team.tensors])
        b.ret_void()
    operands = b.stack_words(b.word_at(team.steps, 1))
    with each_job(b, team.steps, team.values) as (step, job):
        with b.for_range(0, b.word_at(step, 1)) as index:
            tensor, slot, offset = (b.word_at(step, index * 3 + at) for at in (2, 3, 4))
            addresses = b.choose(tensor < 0, team.frozen, team.tensors)
            start = b.word_at(addresses, tensor) + b.word_at(team.values, slot)
            b.write_words(operands + index * 8, [start + b.word_at(team.values, offset)])
        b.call(run_job, [address, thread, progress, job, operands])
    b.ret_void()
    return b.function


class _Progress(NamedTuple):
    """How many stages a thread has passed, and how many pieces those had."""

    stages: IntLike
    pieces: IntLike


class _Stage(NamedTuple):
    """One pass of a kernel over all its blocks."""

    number: Int
    head: Head
    is_retry: Int
    shares: Int
    pieces: Int
    """The number of pieces in each share."""


class _JobEmitter:
    """Emits the function with which one thread takes part in one job."""

    def __init__(self, module: ir.Module) -> None:
        arguments = "team", "thread", "progress", "job", "operands"
        self.b = b = FunctionBuilder(module, "job", VOID, arguments)
        self.shared, self.thread, self.progress, self.job, self.operands = b.words
        self.team = b.read_record(Team, self.shared)
        self.finished = (self.shared + CLAIM_BYTES).pointer
        self.context = b.stack_words(b.read_record(JobHead, self.job).most_tensors + CONTEXT_TENSORS)

    def emit(self) -> IRValue:
        """Emit the loops over the job's calls, and over each call's stages."""
        b, team = self.b, self.team
        workspace = team.memory + self.thread * team.stride + CLAIM_BYTES
        cursor = IntVariable(b, self.job + size_of(JobHead))
        with b.for_range(0, b.read_record(JobHead, self.job).calls):
            call, places = b.read_record(CallHead, cursor.get()), cursor.get() + size_of(CallHead)
            cursor.set(places + call.tensors * size_of(Place))
            head = b.read_record(Head, call.table)
            with b.for_range(0, call.repeats) as repeat:
                with b.for_range(0, call.tensors) as index:
                    place = b.read_record(Place, places + index * size_of(Place))
                    address = b.word_at(self.operands, place.tensor) + place.offset + repeat * place.step
                    b.write_words(self.context + (index + CONTEXT_TENSORS) * 8, [address])
                with b.for_range(head.first_stage, head.last_stage + 1) as stage:
                    b.write_words(self.context, [call.table, stage, workspace, 0, 0])
                    self._stage(head, call.is_retry)
        b.ret_void()
        return b.function

    def _stage(self, head: Head, is_retry: Int) -> None:
        """Emit this thread's part in a stage, which has ended when the code goes on."""
        b, before = self.b, self.b.read_record(_Progress, self.progress)
        with b.if_else(self.team.threads.equals(1)) as (alone, together):
            with alone:
                b.write_words(self.progress, [before.stages + 1])
                self._run(_Stage(before.stages, head, is_retry, Int(b, 1), Int(b, 1)), 0, head.blocks)
            with together:
                shares = (head.blocks * SHARES_IN_A_GRAIN).ceil_div(head.grain).at_most(head.blocks)
                shares = shares.at_most(self.team.threads).at_least(1)
                pieces = (head.blocks // (head.grain * shares * PIECE_GRAINS) + 1).at_most(MOST_PIECES)
                total = before.pieces + shares * pieces
                b.write_words(self.progress, _Progress(before.stages + 1, total))
                self._share_out(_Stage(before.stages, head, is_retry, shares, pieces), total)

    def _share_out(self, stage: _Stage, total: Int) -> None:
        """Run this thread's share, and then help or wait until `total` pieces are finished."""
        b = self.b
        with b.if_then(self.thread < stage.shares):
            self._claim(stage, self.thread)
        spins = IntVariable(b, b.choose(stage.pieces > 1, PATIENCE, 0))
        finished = IntVariable(b, self._load(self.finished))
        with b.while_below(finished, total):
            with b.if_then(spins.get().equals(PATIENCE)), b.for_range(1, stage.shares + 1) as distance:
                self._claim(stage, (self.thread + distance) % stage.shares)
            self._relax(spins.get())
            spins.add(1)
            finished.set(self._load(self.finished))

    def _claim(self, stage: _Stage, share: Int) -> None:
        """Claim and run a share's pieces until none is left.

        The share's counter only grows. It is `MOST_PIECES` times the stage's number, plus the pieces claimed.
        """
        b, counter = self.b, (self.team.memory + share * self.team.stride).pointer
        first = stage.number * MOST_PIECES
        seen = IntVariable(b, self._load(counter))
        with b.while_below(seen, first + stage.pieces) as old:
            piece = old.at_least(first) - first
            outcome = b.cmpxchg(counter, old, first + piece + 1, "monotonic")
            with b.if_then(b.extract_value(outcome, 1)):
                start, end = ((share + at) * stage.head.blocks // stage.shares for at in (0, 1))
                left, following = (Int(b, b.lshr(end - start, piece + at)) for at in (0, 1))
                self._run(stage, end - left, end - b.choose(piece + 1 < stage.pieces, following, 0))
                b.atomic_rmw("add", self.finished, word(1), "release")
            seen.set(self._load(counter))

    def _run(self, stage: _Stage, begin: IntLike, end: Int) -> None:
        """Run the kernel on some blocks, unless a fault has ended the run or a retry isn't needed."""
        b = self.b
        fault, retry = ((self.shared + offset).pointer for offset in (FAULT_OFFSET, _RETRY_OFFSET))
        is_wanted = b.or_(stage.is_retry.equals(0), self._load(retry).equals(stage.number - 1))
        with b.if_then(b.and_(b.and_(is_wanted, self._load(fault).equals(0)), end > begin), likely=True):
            b.invoke(stage.head.kernel, [begin, end, self.context])
            with b.if_then(b.word_at(self.context, CONTEXT_FAULT) > 0, likely=False):
                b.atomic_rmw("xchg", fault, b.word_at(self.context, CONTEXT_FAULT), "monotonic")
            with b.if_then(b.word_at(self.context, CONTEXT_RETRY) > 0, likely=False):
                b.atomic_rmw("xchg", retry, stage.number, "monotonic")

    def _load(self, pointer: IRValue) -> Int:
        """Load a word that other threads write, and see all that they did before."""
        return Int(self.b, self.b.load_atomic(pointer, "acquire", 8, typ=I64))

    def _relax(self, spins: Int) -> None:
        """Emit one spin of a wait."""
        b = self.b
        if target.host().x86:
            b.intrinsic("llvm.x86.sse2.pause", VOID)
        else:
            b.intrinsic("llvm.aarch64.isb", VOID, constant(I32, 15))
        with b.if_then(spins > BUSY_SPINS, likely=False):
            b.invoke(b.imported(_yield_address()), [])


def _yield_address() -> int:
    if sys.platform == "win32":
        return address_of(ctypes.windll.kernel32.SwitchToThread)
    return address_of(ctypes.CDLL(None).sched_yield)
