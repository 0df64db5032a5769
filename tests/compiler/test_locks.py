"""This test forks while another thread holds one of the compiler's locks."""

import os
import threading

import pytest

from opcost.backends.cpu import target
from opcost.compiler import graph


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("lock", [target._compiling, graph._interning], ids=["compiling", "interning"])
def test_a_child_that_is_forked_while_another_thread_compiles_finds_no_lock_held(lock):
    held, forking = threading.Event(), threading.Event()
    # Later handlers run first, so the thread lets go only once the fork has begun.
    os.register_at_fork(before=forking.set)

    def hold():
        with lock:
            held.set()
            forking.wait()

    thread = threading.Thread(target=hold)
    thread.start()
    held.wait()
    if not (child := os.fork()):
        os._exit(lock.locked())
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
    assert not lock.locked()
