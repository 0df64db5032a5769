"""Run checks in processes of their own, so that none can take the others down.

A bad access on a GPU spoils every later call in its process, and a driver can crash or hang.
"""

import multiprocessing
import sys
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

PATIENCE = 120
"""The seconds that one check may take."""


class Skipped(Exception):
    """This machine lacks what a check needs."""


class Job(NamedTuple):
    section: str
    name: str
    check: Callable[[], object]
    """It passes by returning. What it returns goes into the JSON."""


def _settle(device):
    """It raises what the device's queued work raised."""
    if device != "cpu":
        torch = sys.modules["torch"]
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()


def _outcome(check, device):
    try:
        found = check()
        _settle(device)
    except Skipped as reason:
        return {"status": "skipped", "reason": str(reason)}
    except Exception as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        return {"status": "failed", "reason": reason, "traceback": traceback.format_exc()}
    return {"status": "passed", "found": found}


def _serve(connection, device):
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "opcost's kernels don't run")
    with suppress(EOFError):
        while True:
            outcome = _outcome(connection.recv(), device)
            try:
                _settle(device)
            except Exception:
                outcome["spoilt"] = True
            connection.send(outcome)


class _Worker:
    def __init__(self, device):
        self._device, self._process = device, None

    def ask(self, check, seconds):
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._connection, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs, self._device))
            self._process.start()
            theirs.close()
        try:
            self._connection.send(check)
            outcome = self._connection.recv() if self._connection.poll(seconds) else None
            reason = f"no answer in {seconds:.0f} s"
        except (EOFError, OSError):
            self._process.join(5)
            outcome, reason = None, f"its process ended with status {self._process.exitcode}"
        if outcome is None or outcome.pop("spoilt", False):
            self.stop(grace=0)
        return outcome or {"status": "failed", "reason": reason}

    def stop(self, grace=5):
        if self._process is not None:
            self._connection.close()
            self._process.join(grace)
            self._process.kill()
            self._process.join()
            self._process = None


def run_jobs(jobs, workers, deadline, device, patience=PATIENCE):
    """A result for each job, in order. The deadline is a time of `time.monotonic`."""
    results = [{"section": job.section, "name": job.name, "status": "unrun"} for job in jobs]
    pending = deque(zip(jobs, results, strict=True))

    def work():
        worker = _Worker(device)
        try:
            with suppress(IndexError):
                while (start := time.monotonic()) < deadline:
                    job, result = pending.popleft()
                    result |= worker.ask(job.check, min(patience, deadline - start))
                    result["seconds"] = round(time.monotonic() - start, 2)
        finally:
            worker.stop()

    with ThreadPoolExecutor(workers) as pool:
        try:
            for future in [pool.submit(work) for _ in range(workers)]:
                future.result()
        finally:
            pending.clear()  # after Ctrl-C
    return results
