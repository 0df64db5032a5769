"""Accelerating and then forking, in processes of their own, whose thread pools no other test has started."""

import json
import os
import subprocess
import sys
from http.client import HTTPConnection
from pathlib import Path

import pytest
import torch

from tests.acceleration.helpers import assert_close

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
ROOT = Path(__file__).parents[2]
ON_A_FAKE_CLOCK = """
import pytest
from tests.acceleration.conftest import fake_machine
fake_machine(pytest.MonkeyPatch())
"""
FORK = """
import os, signal, sys, threading, torch
from torch._dynamo.convert_frame import compile_lock
from tests.acceleration.helpers import accelerated, assert_close, mlp

def in_child(function):
    if os.fork() == 0:
        signal.alarm(120)
        function()
        os._exit(0)
    assert os.wait()[1] == 0

def serve():
    torch.set_num_threads(2)
    assert_close(model(x * 1), expected)
    assert_close(model(x[:1]), expected[:1])  # This one captures.
    assert result.hits == 2 and torch.get_num_threads() == 2

def trace_for_a_while():
    with compile_lock:
        is_tracing.set()
        threading.Event().wait(0.2)

torch.set_grad_enabled(False)
torch.set_num_threads(2)
model, x = mlp()[0], torch.randn(16384, 16)
expected = model(x)
torch.set_num_threads(int(sys.argv[1]))
result, _ = accelerated(model, x, on_miss="capture")
is_tracing = threading.Event()
threading.Thread(target=trace_for_a_while).start()
is_tracing.wait()
in_child(serve)
serve()
"""
WHILE_ANOTHER_THREAD_PREPARES = """
import os, signal, threading, torch, opcost
from tests.acceleration.helpers import accelerated, assert_close, mlp

def held_up(x):
    has_begun.set()
    has_forked.wait()
    return model(x)

torch.set_num_threads(1)
(model, x), has_begun, has_forked = mlp(), threading.Event(), threading.Event()
threading.Thread(target=opcost.accelerate, args=(held_up, x)).start()
has_begun.wait()
if os.fork() == 0:
    signal.alarm(120)
    other, x = mlp()
    _, plain = accelerated(other, x)  # It may keep no graph, as the parent had torch's compiler turned off.
    assert_close(other(x), plain(x))
    os._exit(0)
has_forked.set()
assert os.wait()[1] == 0
"""
LOST_EARLIER = """
import os, signal, torch
torch.set_num_threads(2)
torch.ones(2**20).exp()
if os.fork() == 0:
    signal.alarm(120)
    torch.set_num_threads(1)
    import opcost.acceleration.workers
    os._exit(os.fork() and os.wait()[1])
assert os.wait()[1] == 0
"""


@pytest.mark.parametrize("threads", ["1", "2"])
def test_a_child_has_threads_of_its_own(threads):
    subprocess.run([sys.executable, "-c", ON_A_FAKE_CLOCK + FORK, threads], cwd=ROOT, check=True, timeout=600)


def test_a_child_does_not_wait_for_its_parents_thread():
    script = ON_A_FAKE_CLOCK + WHILE_ANOTHER_THREAD_PREPARES
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, timeout=600)


def test_a_process_that_has_lost_its_threads_can_still_fork():
    subprocess.run([sys.executable, "-c", LOST_EARLIER], check=True, timeout=600)


@torch.no_grad()
def test_the_example_server(tmp_path):
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "one", "two", "three"]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    tokenizer = transformers.BertTokenizer.from_pretrained(tmp_path)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).eval()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    script = ON_A_FAKE_CLOCK + "import runpy; runpy.run_path('examples/embedding_server.py')"
    command = [sys.executable, "-c", script, "--model", tmp_path, "--port", "0", "--threads", "2"]
    requests, answers = (["one two three"], ["two", "three one", "one"]), []
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
        try:
            port = int(server.stdout.readline().split()[-1])
            connections = [HTTPConnection("127.0.0.1", port, timeout=300) for _ in requests]
            connections[0].connect()  # One worker waits for this request, so the other takes the next.
            for connection, texts in zip(reversed(connections), requests, strict=True):
                connection.request("POST", "/", json.dumps(texts))
                answers.append(json.load(connection.getresponse()))
        finally:
            server.terminate()
    assert len({answer["worker"] for answer in answers}) == 2
    for texts, answer in zip(requests, answers, strict=True):
        sums = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state.sum(1) for text in texts]
        assert_close(torch.tensor(answer["embeddings"]), torch.nn.functional.normalize(torch.cat(sums)))
        assert (answer["hits"], answer["misses"]) == (1, {})
