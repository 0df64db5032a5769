import sys
from dataclasses import dataclass

import pytest
import torch

import opcost
from opcost.cli import main
from tests.profiling.conftest import graphs as graphs
from tests.profiling.conftest import machine as machine


@dataclass
class Command:
    """Runs ``opcost`` in this process, in a folder of its own."""

    capsys: pytest.CaptureFixture

    def __call__(self, *arguments):
        status = main(list(map(str, arguments)))
        return status, *self.capsys.readouterr()

    def output(self, *arguments):
        status, out, err = self(*arguments)
        assert status == 0, err
        return out

    def report(self, *arguments):
        self.output(*arguments, "--json", "saved.json")
        return opcost.load("saved.json")

    def error(self, *arguments):
        """The one line of a command that fails."""
        self.capsys.readouterr()
        status, out, err = self(*arguments)
        assert (status, out) == (2, "")
        (line,) = err.splitlines()
        assert line.startswith("opcost: error: ")
        return line


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("COLUMNS", "80")
    threads = torch.get_num_threads()
    yield Command(capsys)
    torch.set_num_threads(threads)
