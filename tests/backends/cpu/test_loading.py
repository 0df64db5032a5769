"""These tests cover what generated code needs from Windows and macOS, and the fallback if it can't load."""

import ctypes
import subprocess
import sys
from types import SimpleNamespace

import llvmlite.binding as llvm
import pytest
from llvmlite import ir

from opcost.backends.cpu import symbols, target
from opcost.backends.cpu.builder import I64, FunctionBuilder, address_of
from opcost.backends.cpu.integers import word
from opcost.backends.fallback import LoadError
from tests.backends.cpu import unloadable

# The triples are as llvmlite forms them on each system. It asks for ELF on Windows.
SYSTEMS = {
    "windows": ("x86_64-pc-windows-msvc-elf", "x86-64-v3", "+avx2,+fma,+f16c"),
    "old windows": ("x86_64-pc-windows-msvc-elf", "x86-64", ""),
    "apple": ("arm64-apple-darwin23.0.0", "apple-m1", "+neon"),
}
LIST_SYMBOLS = """
import sys, torch, opcost
from torch import nn
from opcost.backends.cpu import symbols, target
other = target.Target(*sys.argv[1:])
target.host = lambda: other
found = set()
def link(code, addresses, name):
    found.update(symbols.undefined_symbols(code))
    return 0
target.link = link
from opcost.backends.cpu import entry, launch
entry.job_runner(), entry.sequence_runner()
entry._load = lambda emit: lambda *arguments: None
entry.job_runner.cache_clear(), entry.sequence_runner.cache_clear()
for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
    x = torch.ones(40, 300, dtype=dtype, requires_grad=True)
    opcost.functional.softmax(opcost.functional.gelu(x), 0).sum().backward()
    opcost.fuse(lambda x: x.floor() + x.sqrt())(x.detach())
convolutions = nn.Conv2d(32, 32, 3), nn.Conv2d(32, 32, 3, groups=32)
model = nn.Sequential(*convolutions, nn.MaxPool2d(2), nn.Linear(8, 16))
def attend(x):
    return nn.functional.scaled_dot_product_attention(y := model(x), y, y)
from opcost.capture.backend import backend
with torch.no_grad():
    torch.compile(attend, backend=backend)(torch.ones(1, 32, 20, 20))
print(*found)
"""


@pytest.mark.parametrize(
    ("system", "needed", "allowed"),
    [
        ("windows", "__chkstk", {"memset", "memcpy"}),
        pytest.param("old windows", "__chkstk", {"memset", "memcpy"}, marks=pytest.mark.sweep),
        ("apple", "bzero", {"memset", "memcpy"}),
    ],
)
def test_code_for_another_system_calls_only_what_that_system_has(system, needed, allowed):
    """Nothing is run: each kernel is compiled for that system, and its object file is read."""
    found = subprocess.check_output([sys.executable, "-c", LIST_SYMBOLS, *SYSTEMS[system]], text=True)
    assert set(found.split()) - allowed == {needed}


def calling(name):
    """Return a module whose function `f` returns `name(-5)`."""
    builder = FunctionBuilder(module := ir.Module("test"), "f", I64, ())
    builder.ret(builder.intrinsic(name, I64, word(-5)))
    return module


@pytest.mark.parametrize("system", SYSTEMS)
def test_undefined_symbols_are_read_from_each_kind_of_object_file(system):
    code = target.object_code(calling("elsewhere"), target.Target(*SYSTEMS[system]))
    assert symbols.undefined_symbols(code) == {"elsewhere"}


def test_a_missing_function_is_an_error_and_not_the_end_of_the_process():
    with pytest.raises(LoadError, match="needs not_in_any_library"):
        target.load(calling("not_in_any_library"), "f")


@pytest.mark.skipif(sys.platform == "win32", reason="it would replace the real routine")
def test_the_stack_probe_of_windows_comes_from_ntdll(monkeypatch):
    probe = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(lambda number: 2 * number)
    libraries = {"ntdll": SimpleNamespace(__chkstk=probe)}
    monkeypatch.setattr(symbols, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(ctypes, "CDLL", libraries.__getitem__)
    function = ctypes.CFUNCTYPE(ctypes.c_int64)(target.load(calling("__chkstk"), "f"))
    assert function() == -10 and llvm.address_of_symbol("__chkstk") == address_of(probe)


@pytest.mark.parametrize("reason", unloadable.BREAKS)
def test_code_that_cannot_be_loaded_gives_torchs_result_and_one_warning(reason):
    done = subprocess.run([sys.executable, unloadable.__file__, reason], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    [warning] = done.stdout.splitlines()
    assert warning.startswith("opcost's kernels don't run on cpu") and reason in warning
    assert "a graph runs as plain torch" not in done.stderr
