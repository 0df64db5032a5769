"""Loading and launching, with real compiled kernels and a driver that only takes notes."""

import os
import shutil
import subprocess
import sys
import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from opcost import backends, functional
from opcost.backends import fallback
from opcost.backends.cuda import support, toolchain
from opcost.backends.cuda.launch import CudaLaunch, listing
from opcost.backends.cuda.source import NAME, TritonSource
from opcost.benchmark.cases import CASES
from opcost.compiler.program import parse
from opcost.functional.listing import kernel_code
from opcost.profiling.ceilings import multiply_add_program
from opcost.torch_private import cuda_launch
from tests.backends.cuda import stub_library
from tests.backends.cuda.planning import Kernels, without_data

FIRST, SECOND = torch.device("cuda", 0), torch.device("cuda", 1)


class Driver:
    """Two GPUs, each with a current stream."""

    def __init__(self):
        self.device, self.streams, self.capability = 0, {0: 100, 1: 101}, (9, 0)
        self.launches, self.allocated_on = [], []
        self.utils = SimpleNamespace(
            load_binary=self.load_binary, get_device_properties=lambda device: {"max_shared_mem": 49152}
        )

    def get_current_device(self):
        return self.device

    def get_current_stream(self, device):
        return self.streams[device]

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def load_binary(self, name, cubin, shared, device):
        return None, SimpleNamespace(device=device, cubin=cubin), 0, 0, 1024

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, function, *rest):
            arguments = dict(zip(source.signature, rest[4:], strict=True))
            where = (self.device, function.device, stream)
            self.launches.append(
                SimpleNamespace(
                    grid=(x, y, z), cubin=function.cubin, where=where, arguments=arguments, hooks=rest[1:4]
                )
            )

        return launch

    def set_device(self, index):
        before, self.device = self.device, index
        return before

    def empty(self, shape, strides, dtype):
        self.allocated_on.append(self.device)
        return torch.empty_strided(shape, strides, dtype=dtype)

    @contextmanager
    def switch(self, device):
        before, self.device = self.device, getattr(device, "index", device)
        yield
        self.device = before


@pytest.fixture
def driver(monkeypatch):
    driver = Driver()
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(torch.cuda, "device", driver.switch)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: driver.capability)
    monkeypatch.setattr(cuda_launch, "set_device", driver.set_device)
    monkeypatch.setattr(cuda_launch, "restore_device", driver.set_device)
    monkeypatch.setattr(cuda_launch, "current_stream", driver.get_current_stream)
    monkeypatch.setattr(cuda_launch, "empty_cuda", driver.empty)
    monkeypatch.setattr(fallback, "_warned", {})
    support.obstacle.cache_clear()
    yield driver
    support.obstacle.cache_clear()
    toolchain._built_for.cache_clear()


def rms_norm_on(device):
    """A launch, and CPU tensors that lend it their addresses."""
    case = CASES["rms_norm"]
    with Kernels() as kernels:
        case.ours(*without_data(case, (6, 1024), torch.float64))
    [(inputs, sizes, numbers, text, _)] = kernels.seen
    launch = CudaLaunch(parse(text), sizes, numbers, [x.stride() for x in inputs], device)
    return launch, [torch.empty_like(x, device="cpu") for x in inputs], [torch.empty(6, 1024).double()]


def test_it_runs_on_the_tensors_device_and_its_current_stream(driver):
    launch, inputs, outputs = rms_norm_on(SECOND)
    launch(inputs, outputs)
    driver.streams[1] = 555
    launch(inputs, outputs)
    assert driver.device == 0
    rms_norm_on(FIRST)[0](inputs, outputs)
    assert [each.where for each in driver.launches] == [(1, 1, 101), (1, 1, 555), (0, 0, 100)]


def test_outputs_are_allocated_on_the_tensors_device(driver):
    launch, inputs, _ = rms_norm_on(SECOND)
    [output] = launch(inputs)
    assert (output.shape, driver.allocated_on, driver.device) == ((6, 1024), [1], 0)


def test_a_warm_launch_skips_the_python_wrappers_of_torch_and_triton(driver):
    launch, inputs, _ = rms_norm_on(FIRST)
    launch(inputs)
    files = []
    sys.setprofile(
        lambda frame, event, _: files.append(frame.f_code.co_filename) if event == "call" else None
    )
    try:
        launch(inputs)
    finally:
        sys.setprofile(None)
    assert not [file for file in files if file.startswith((*torch.__path__, *triton.__path__))]
    assert [each.hooks for each in driver.launches] == [(None, None, None)] * 2


def test_a_profiler_that_hooks_triton_sees_the_launch(driver, monkeypatch):
    launch, inputs, outputs = rms_norm_on(SECOND)
    launch(inputs, outputs)
    monkeypatch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", [print])
    launch(inputs, outputs)
    plain, hooked = driver.launches
    assert hooked.hooks[1].calls == [print] and hooked.hooks[0].get()["stream"] == 101
    assert (hooked.where, hooked.grid, hooked.arguments) == (plain.where, plain.grid, plain.arguments)


def test_a_kernel_that_cannot_be_loaded_gives_torchs_result_and_one_warning(driver, monkeypatch):
    monkeypatch.setattr(driver.utils, "load_binary", _no_compiler)
    with pytest.warns(RuntimeWarning, match="can't build for this GPU") as caught:
        for device in (FIRST, SECOND):
            launch, inputs, _ = rms_norm_on(device)
            x, weight = (tensor.normal_() for tensor in inputs)
            for _ in range(2):
                torch.testing.assert_close(launch(inputs), [torch.rms_norm(x, (1024,), weight, 1e-5)])
    assert len(caught) == 1 and not driver.launches and driver.device == 0


def test_faulty_source_raises_when_debugging_and_else_cannot_be_loaded(driver, monkeypatch):
    faulty = TritonSource(f"def {NAME}(t0):\n    tl.store(t0, missing)\n", (("t0", "*fp32"),), (), warps=1)
    monkeypatch.setenv("OPCOST_DEBUG", "1")
    with pytest.raises(triton.CompilationError, match="missing"):
        toolchain.load(faulty, (True,), 1, FIRST)
    monkeypatch.setenv("OPCOST_DEBUG", "0")
    with pytest.raises(fallback.LoadError, match="missing"):
        toolchain.load(faulty, (True,), 1, FIRST)


def test_numbers_arrive_unrounded(driver):
    launch, inputs, outputs = rms_norm_on(FIRST)
    launch(inputs, outputs)
    [launched] = driver.launches
    assert launched.grid == (6, 1, 1)
    assert {*(x.data_ptr() for x in inputs + outputs), 1e-5} <= set(launched.arguments.values())


def test_a_tensor_at_an_odd_address_gets_its_own_kernel(driver):
    launch, inputs, outputs = rms_norm_on(FIRST)
    for start in (0, 1, 2):
        launch(inputs, [outputs[0].new_empty(7 * 1024)[start:]])
    aligned, odd, aligned_again = (each.cubin for each in driver.launches)
    assert aligned == aligned_again != odd


@pytest.mark.skipif(not shutil.which("gcc"), reason="Triton's launcher needs a C compiler")
def test_tritons_own_launcher_hands_the_driver_our_grid_stream_and_arguments(tmp_path):
    folders = dict.fromkeys(("LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH", "TRITON_CACHE_DIR"), str(tmp_path))
    command = [sys.executable, "-W", "error::RuntimeWarning", stub_library.__file__, tmp_path]
    done = subprocess.run(command, env=os.environ | folders, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_gpu_that_triton_targets_is_used(driver):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert backends.backend_for(FIRST) is CudaLaunch


def _no_compiler(*_):
    raise RuntimeError("Failed to find C compiler")


OBSTACLES = {
    "can't be imported": lambda driver, patch: patch.setitem(sys.modules, toolchain.__name__, None),
    "this GPU has 7.5": lambda driver, patch: patch.setattr(driver, "capability", (7, 5)),
    "C compiler": lambda driver, patch: patch.setattr(driver, "launcher_cls", _no_compiler),
    "NVIDIA": lambda driver, patch: patch.setattr(torch.version, "hip", "6.4"),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_an_obstacle_gives_torchs_result_and_one_warning(reason, driver, monkeypatch):
    OBSTACLES[reason](driver, monkeypatch)
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        with torch._subclasses.FakeTensorMode(), Kernels() as kernels:
            results = [functional.silu(torch.empty(n, 17, device="cuda")) for n in (3, 4)]
        assert backends.backend_for(SECOND) is None
    assert len(caught) == 1
    assert [y.shape for y in results] == [(3, 17), (4, 17)]
    assert not kernels.seen


@pytest.mark.parametrize(("dtype", "kind"), [("float32", "f32"), ("bfloat16", "f32"), ("float64", "f64")])
def test_the_probe_of_the_vector_ceiling_is_fused_multiply_adds(dtype, kind):
    ptx = listing(multiply_add_program(dtype, 64), (1 << 24,), (), [(1,)], ptx=True)
    assert ptx.count(f"fma.rn.{kind}") >= 64 and f"mul.rn.{kind}" not in ptx


def test_ptx_is_listed_with_no_gpu():
    ptx = kernel_code("silu", "ptx")
    assert all(part in ptx for part in (".target sm_90", "ld.global.v4", "div.rn.f32"))
    assert ".debug" not in ptx


def test_triton_source_is_listed_with_no_triton():
    script = "import sys; sys.modules['triton'] = None; from opcost.cli import main; main()"
    command = [sys.executable, "-c", script, "explain", "silu", "--emit", "triton"]
    text = subprocess.check_output(command, text=True)
    compile(text, "listing", "exec")
    assert "@triton.jit" in text
    assert "tl.div_rn" in text
