"""The entry points let other Python threads run, and share each stage out among torch's threads."""

import os
import subprocess
import sys
from array import array

import pytest
import torch
from llvmlite import ir

from opcost.backends.cpu import entry, target, team
from opcost.backends.cpu.builder import I32, VOID, FunctionBuilder
from opcost.backends.cpu.job import (
    CONTEXT_STAGE,
    CONTEXT_TABLE,
    CONTEXT_TENSORS,
    Head,
    Job,
    KernelCall,
    Place,
)
from opcost.backends.cpu.launch import JobLaunch


@pytest.fixture(scope="module")
def kernel():
    """A kernel that asks Python whether it holds the GIL."""
    b = FunctionBuilder(module := ir.Module("test"), "kernel", VOID, ("begin", "end", "context"))
    b.store(b.trunc(b.call_python("PyGILState_Check"), I32), b.word_at(b.words[2], CONTEXT_TENSORS).pointer)
    b.ret_void()
    return target.load(module, "kernel")


def job_of(kernel, is_long):
    """Two blocks, which are or aren't worth two threads."""
    return Job([KernelCall(array("q", Head(kernel, 0, 0, 2, 1 if is_long else 2, 0)), [Place(0)])], 1)


@pytest.mark.parametrize("is_long", [False, True])
def test_one_job_releases_the_gil_unless_it_is_brief(kernel, is_long):
    job, held = job_of(kernel, is_long), torch.tensor([-1], dtype=torch.int32)
    JobLaunch(job, [], [4])([held])
    assert held.item() == (not is_long)


def test_a_run_of_jobs_releases_the_gil_for_all_of_them(kernel):
    job, held = job_of(kernel, is_long=False), torch.tensor([-1, -1], dtype=torch.int32)
    values = array("q", [job.address, 0, 4, 8])
    steps = array("q", [12, 1, *(0, 1, 0, 1, 1), *(0, 1, 0, 1, 2), 3])
    entry.sequence_runner()(steps.buffer_info()[0], values.buffer_info()[0], 0, held)
    assert held.tolist() == [0, 0]


def stages_of_sums(blocks, stages, grain):
    """Run stages in which each block adds 1 and a far block's earlier result to its own."""
    b = FunctionBuilder(module := ir.Module("test"), "kernel", VOID, ("begin", "end", "context"))
    begin, end, context = b.words
    count = b.read_record(Head, b.word_at(context, CONTEXT_TABLE)).blocks
    before = b.word_at(context, CONTEXT_TENSORS) + b.word_at(context, CONTEXT_STAGE) * count * 8
    with b.for_range(begin, end) as block:
        address = before + (count + block) * 8
        b.write_words(address, [b.word_at(address) + b.word_at(before, count - 1 - block) + 1])
    b.ret_void()
    table = array("q", Head(target.load(module, "kernel"), 0, stages - 1, blocks, grain, 0))
    sums = torch.zeros(stages + 1, blocks, dtype=torch.int64)
    JobLaunch(Job([KernelCall(table, [Place(0)])], 1), [], [sums.nbytes])([sums])
    return torch.equal(sums, torch.arange(stages + 1)[:, None].expand_as(sums))


@pytest.mark.parametrize("threads", [2, 3, 7])
@pytest.mark.parametrize(("blocks", "grain"), [(1, 1), (2, 1), (5, 2), (130, 1), (1001, 1), (1001, 300)])
def test_each_block_runs_once_after_the_whole_stage_before(threads, blocks, grain):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert stages_of_sums(blocks, 200, grain)
    finally:
        torch.set_num_threads(before)


def test_nothing_hangs_when_the_pool_gives_fewer_threads_than_were_asked_for():
    program = f"import torch, {__name__} as m; torch.set_num_threads(4); print(m.stages_of_sums(1001, 50, 1))"
    environment = os.environ | {"OMP_THREAD_LIMIT": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, timeout=120)
    assert done.stdout.strip() == b"True", done.stderr


def test_the_threads_code_compiles_for_arm(monkeypatch):
    monkeypatch.setattr(target, "host", lambda: target.named("neon"))
    team.emit_worker(module := ir.Module("test"))
    assert "isb" in target.listing(module, target.host(), assembly=True)
