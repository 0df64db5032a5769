import os
import threading
import time

import pytest

from opcost.backends.cpu import target
from opcost.compiler import graph


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("lock", [target._compiling, graph._interning], ids=["compiling", "interning"])
def test_a_child_that_is_forked_while_another_thread_compiles_finds_no_lock_held(lock):
    held = threading.Event()

    def hold():
        with lock:
            held.set()
            time.sleep(0.1)

    thread = threading.Thread(target=hold)
    thread.start()
    held.wait()
    if not (child := os.fork()):
        os._exit(lock.locked())
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
    assert not lock.locked()
