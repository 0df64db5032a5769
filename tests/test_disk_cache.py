"""The cache on disk saves compiling, and whatever state it is in, it never changes a result."""

import ctypes
import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from llvmlite import ir

from opcost import disk_cache
from opcost.backends.cpu.recipes import load_routine
from opcost.cli import main
from opcost.compiler.graph import Node

posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such permissions")
SCRIPT = """
import torch, opcost
from opcost.backends.cpu import target
compiled, compile_ = [], target.object_code
target.object_code = lambda *arguments: compiled.append(1) or compile_(*arguments)
model, x = torch.nn.Sequential(torch.nn.Linear(40, 40), torch.nn.GELU()), torch.randn(50, 40)
with torch.no_grad():
    torch.testing.assert_close(torch.compile(model, backend="opcost")(x), model(x))
    torch.testing.assert_close(opcost.fuse(lambda x: x.softmax(0))(x), x.softmax(0))
print(len(compiled))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPCOST_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def compilations():
    return int(subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, check=True).stdout)


def test_a_later_process_compiles_only_what_was_damaged(folder):
    first, files = compilations(), list(folder.iterdir())
    assert first == len(files) > 2
    files[0].write_bytes(files[0].read_bytes()[:-1])
    assert compilations() == 1


def test_a_routine_is_found_by_all_of_its_arguments():
    written = []

    def emit(*arguments):
        written.append(arguments)
        module = ir.Module("opcost")
        function = ir.Function(module, ir.FunctionType(ir.IntType(64), []), "f")
        ir.IRBuilder(function.append_basic_block()).ret(ir.IntType(64)(len(written)))
        return module

    zero, negative_zero = (Node("const", (), "float32", value) for value in (0.0, -0.0))
    sums = [Node("add", (left, negative_zero), "float32") for left in (zero, negative_zero)]
    calls = [(1,), (True,), (1.0,), ("1",), ((1,),), (frozenset([1]),), (1, 1), (zero,), *zip(sums)]
    for _ in range(2):
        routines = [load_routine(emit, arguments, "f") for arguments in calls]
        assert [ctypes.CFUNCTYPE(ctypes.c_int64)(routine)() - 1 for routine in routines] == [
            *range(len(calls))
        ]
    assert len(written) == len(calls)


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_missing(folder, damage):
    disk_cache.write("key", b"code")
    [path] = folder.iterdir()
    assert disk_cache.read("key") == b"code"
    path.write_bytes(damage(path.read_bytes()))
    assert disk_cache.read("key") is None


def test_an_entry_under_anothers_name_is_missing(folder):
    disk_cache.write("one", b"1")
    [one] = folder.iterdir()
    disk_cache.write("two", b"2")
    one.replace(*set(folder.iterdir()) - {one})
    assert disk_cache.read("two") is None


@posix
@pytest.mark.parametrize("mode", [0o020, 0o002])
def test_what_other_users_can_write_to_is_not_read(folder, mode):
    disk_cache.write("key", b"code")
    for path in (folder, *folder.iterdir()):
        private = path.stat().st_mode
        path.chmod(private | mode)
        assert disk_cache.read("key") is None
        path.chmod(private)
        assert disk_cache.read("key") == b"code"


@posix
def test_only_root_may_fill_it_for_another_user(folder, monkeypatch):
    disk_cache.write("key", b"code")
    assert all(path.stat().st_mode & 0o004 for path in folder.iterdir())
    if os.geteuid() == 0:
        monkeypatch.setattr(os, "geteuid", lambda: 1000)
        assert disk_cache.read("key") == b"code"
        os.chown(folder, 1001, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert disk_cache.read("key") is None


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_nothing(folder, monkeypatch, code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    disk_cache.write("old", b"code")
    monkeypatch.setattr(os, "replace", fail), monkeypatch.setattr(os, "utime", fail)
    disk_cache.write("new", b"code")
    assert (disk_cache.read("old"), disk_cache.read("new"), len(list(folder.iterdir()))) == (b"code", None, 1)


def test_eight_writers_at_once():
    def work(_):
        for number in range(20):
            disk_cache.write(str(number), bytes([number]) * 50_000)
            assert disk_cache.read(str(number)) == bytes([number]) * 50_000

    with ThreadPoolExecutor(8) as pool:
        assert len(list(pool.map(work, range(8)))) == 8


def test_the_size_is_bounded_and_other_files_stay(folder, monkeypatch, capsys):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 64_000)
    folder.mkdir(0o755)
    (folder / "notes.txt").write_text("mine")
    for number in range(200):
        disk_cache.write(str(number), bytes(968))
        assert sum(status.st_size for status in disk_cache.entries(folder).values()) <= 64_000
    assert disk_cache.read("199") and not disk_cache.read("0")
    assert main(["cache"]) == 0 and f"Entries: {len(disk_cache.entries(folder))}." in capsys.readouterr().out
    assert main(["cache", "--clear"]) == 0 and [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_it_can_be_turned_off(folder, monkeypatch, capsys):
    monkeypatch.setenv("OPCOST_CACHE", "off"), monkeypatch.chdir(folder.parent)
    disk_cache.write("key", b"code")
    assert disk_cache.read("key") is None and not list(folder.parent.iterdir())
    assert main(["cache"]) == 0 and "off" in capsys.readouterr().out
