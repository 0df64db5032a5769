"""Contenders in processes of their own, so that each has its own memory, caches of code and threads.

A process is stopped while another is timed, so no pool can spin beside a peer. This needs Linux.
"""

import multiprocessing
import os
import signal
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from opcost.measure.timers import Timing, take_turns

THREADS = 2
TURN_SECONDS = 0.15

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["benchmarks.models", "torch._dynamo"])


def megabytes(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1024


def _serve(connection, setup, arguments):
    torch.set_num_threads(THREADS)
    libraries = megabytes("VmRSS")
    first_call = setup(*arguments)
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts here, after the model is built.
    start = time.perf_counter()
    call = first_call()
    named = call if isinstance(call, dict) else {"turn": call}
    result = next(iter(named.values()))()
    connection.send(
        (time.perf_counter() - start, result.detach().numpy() if torch.is_tensor(result) else result)
    )
    while (request := connection.recv()) is not None:
        if request == "memory":
            connection.send(megabytes("VmHWM") - libraries)
        elif isinstance(request, int):
            connection.send(torch.set_num_threads(request))
        else:
            call = named[request]
            call()  # The other processes have emptied the caches.
            start, calls = time.perf_counter(), 0
            while not calls or time.perf_counter() - start < TURN_SECONDS:
                call()
                calls += 1
            connection.send((time.perf_counter() - start) / calls)


class Worker:
    """`setup(*arguments)` builds a model. It gives a function that prepares that and gives the call.

    That may also give several calls by name, each of which `ask` then takes. `result` is the first one's.
    """

    def __init__(self, setup, arguments):
        self._connection, theirs = _context.Pipe()
        self._process = _context.Process(target=_serve, args=(theirs, setup, arguments))
        self._process.start()
        theirs.close()
        self.first_seconds, self.result = self._connection.recv()
        os.kill(self._process.pid, signal.SIGSTOP)

    def ask(self, request="turn"):
        """A turn's seconds for each call. "memory" gives the peak in MB, and a number sets the threads."""
        os.kill(self._process.pid, signal.SIGCONT)
        self._connection.send(request)
        answer = self._connection.recv()
        os.kill(self._process.pid, signal.SIGSTOP)
        return answer

    def close(self):
        if self._process.is_alive():
            os.kill(self._process.pid, signal.SIGCONT)
            self._connection.send(None)
        self._process.join()


@contextmanager
def started(setups):
    """Start a worker for each named pair of a setup and its arguments, one at a time. End them afterwards."""
    with ExitStack() as stack:
        workers = {}
        for name, (setup, arguments) in setups.items():
            workers[name] = Worker(setup, arguments)
            stack.callback(workers[name].close)
        yield workers


def race(turns, rounds):
    """Each named turn's times."""
    samples = take_turns(list(turns.values()), lambda taken: len(taken[0]) >= rounds)
    return {name: Timing(tuple(taken)) for name, taken in zip(turns, samples, strict=True)}
