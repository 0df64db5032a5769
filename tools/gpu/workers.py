"""Run checks in processes of their own, so that none can take the others down.

A bad access on a GPU spoils every later call in its process, and a driver can crash or hang.
"""

import multiprocessing
import threading
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from typing import NamedTuple

PATIENCE = 300
"""The seconds that one check may take."""


class Skipped(Exception):
    """This machine lacks what a check needs."""


class Check(NamedTuple):
    section: str
    name: str
    run: Callable[[], object]
    """The check passes if this returns. What it returns goes into the JSON."""


def _settle(device):
    """Wait for the device, and raise any error of its queued work."""
    if device != "cpu":
        torch = import_module("torch")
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
    if device.startswith("cuda:"):
        import_module("torch").cuda.set_device(device)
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


def unrun(checks):
    """A result for each check, as it stands before any has run."""
    return [{"section": check.section, "name": check.name, "status": "unrun"} for check in checks]


def run_checks(checks, results, workers, deadline, device, on_result=lambda: None):
    """Fill in `results`, which `unrun` made. The deadline is a time of `time.monotonic`."""
    pending, lock = deque(zip(checks, results, strict=True)), threading.Lock()

    def work():
        worker = _Worker(device)
        try:
            with suppress(IndexError):
                while (start := time.monotonic()) < deadline:
                    check, result = pending.popleft()
                    outcome = worker.ask(check.run, min(PATIENCE, deadline - start))
                    with lock:
                        result |= outcome | {"seconds": round(time.monotonic() - start, 2)}
                        on_result()
        finally:
            worker.stop()

    with ThreadPoolExecutor(workers) as pool:
        try:
            for future in [pool.submit(work) for _ in range(workers)]:
                future.result()
        finally:
            pending.clear()  # after Ctrl-C
