"""Launch a kernel through Triton's real launcher, into a `libcuda.so.1` that only takes notes.

Run it with an empty folder, which must also be in LD_LIBRARY_PATH and TRITON_LIBCUDA_PATH.
"""

import ctypes
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

from opcost.backends.cuda.launch import CudaLaunch
from opcost.backends.cuda.plan import CudaPlan, Problem
from opcost.backends.cuda.source import source
from opcost.backends.cuda.tiling import Limits
from opcost.compiler.graph import scalar
from opcost.compiler.program import Program, dense_spec
from opcost.torch_private import cuda_launch

STREAM = 0x5EED
NOTES = """
#include <string.h>
struct config { unsigned grid[3], block[3], shared; void *stream; } launched;
int count, sizes[64];
char arguments[64][8];
int cuLaunchKernelEx(struct config *config, void *function, void **values, void **extra) {
    launched = *config;
    for (int i = 0; i < count; i++) memcpy(arguments[i], values[i], sizes[i]);
    return 0;
}
int cuDeviceGetAttribute(int *value, int which, int device) { *value = 49152; return 0; }
int cuFuncGetAttribute(int *value, int which, void *function) { *value = which ? 0 : 1024; return 0; }
int cuCtxGetCurrent(void **context) { *context = &count; return 0; }
int cuModuleLoadData(void **module, void *image) { *module = &count; return 0; }
int cuModuleGetFunction(void **function, void *module, char *name) { *function = &count; return 0; }
"""
TYPES = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp64": ctypes.c_double}


class Config(ctypes.Structure):
    _fields_ = (("sizes", ctypes.c_uint * 7), ("stream", ctypes.c_void_p))


def build_library(folder):
    """Every other function that Triton's driver names does nothing, and succeeds."""
    driver = Path(triton.__file__).parent / "backends" / "nvidia"
    text = (driver / "driver.c").read_text() + (driver / "driver.py").read_text()
    names = {name + suffix for name in re.findall(r"\bcu[A-Z]\w+", text) for suffix in ("", "_v2", "_v3")}
    rest = "".join(f"int {name}() {{ return 0; }}\n" for name in names if f"int {name}(" not in NOTES)
    (folder / "stub.c").write_text(NOTES + rest)
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", "libcuda.so.1", "stub.c"], cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "libcuda.so.1"))


def pretend_there_is_a_gpu():
    torch.cuda.device = lambda device: nullcontext()
    torch.cuda.current_device = lambda: 0
    torch.cuda.get_device_capability = lambda device: (9, 0)
    cuda_launch.set_device, cuda_launch.current_stream = abs, lambda index: STREAM
    triton.runtime.driver.set_active(CudaDriver())


def main(folder):
    library = build_library(folder)
    pretend_there_is_a_gpu()
    slot = dense_spec("float64", (0,))
    program = Program((slot,), (slot,), (slot.leaf(0) * scalar(0),))
    problem = Problem(program, (100_003,), (0.1,), [(1,)])
    [call] = CudaPlan(problem, Limits()).calls
    code, (x, y) = source(call.stage.variant), torch.empty(2, 100_004, dtype=torch.float64)
    types = [ctypes.c_void_p] * 2 + [TYPES[kind] for _, kind in code.numbers]
    ctypes.c_int.in_dll(library, "count").value = len(types)
    (ctypes.c_int * len(types)).in_dll(library, "sizes")[:] = list(map(ctypes.sizeof, types))

    launch = CudaLaunch(*problem, torch.device("cuda", 0))
    launch([x], [y])

    config, values = Config.in_dll(library, "launched"), (ctypes.c_char * 512).in_dll(library, "arguments")
    assert list(config.sizes)[:6] == [call.stage.grid, 1, 1, 32 * code.warps, 1, 1]
    assert config.stream == STREAM
    arrived = [kind.from_buffer(values, 8 * at).value for at, kind in enumerate(types)]
    assert arrived[:2] == [(x, y)[place].data_ptr() for place in call.tensors]
    assert arrived[2:] == [call.arguments[name] for name, _ in code.numbers] and 0.1 in arrived
    return launch, x, y


if __name__ == "__main__":
    main(Path(sys.argv[1]))
