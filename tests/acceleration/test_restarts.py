"""Graphs from the cache on disk. A "restart" imports the model's source afresh, so no object is the same."""

import copy
import enum
import importlib.metadata
import importlib.util
import os
import struct
import subprocess
import sys
import zlib
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

import opcost
from opcost import disk_cache
from opcost.acceleration import accelerator, saved
from opcost.backends.cpu import target
from opcost.capture.executable import Executable
from opcost.torch_private import dynamo_saved_frames
from opcost.trials.trial import Trial
from tests.acceleration.helpers import Lambda, assert_close, between, convnet, gradients, mlp, swapped
from tests.acceleration.test_workers import ON_A_FAKE_CLOCK
from tests.capture.helpers import logged

pytestmark = pytest.mark.skipif(not dynamo_saved_frames.CAN_SAVE_FRAMES, reason="needs a newer torch")
ANOTHER_CPU = replace(target.host(), features=target.host().features.partition(",")[2])
OVERWRITES = "_overwrite_module_params_on_conversion"  # Dynamo reads it as a constant.

# Each step clamps at 100, which no value of the example reaches. So no check on the example sees a change.
SOURCE = """
import abc, dataclasses, enum, functools, os, types
import torch
from torch import nn

LIMIT, TABLE, SENTINEL = 100.0, {"limit": 100.0}, object()

def clamped(x, limit=100.0, *, other=100.0):
    return x.clamp(max=min(limit, other, clamped.limit))
clamped.limit = 100.0

def limiter(limit):
    return lambda x: x.clamp(max=limit)

def decorated(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)
    return wrapper

@torch.compiler.assume_constant_result
def constant():
    return constant.value
constant.value = 100.0

scope = {"LIMIT": 100.0}
exec("def generated(x): return x.clamp(max=LIMIT)", scope)
generated = scope["generated"]

settings = types.ModuleType("settings")

class Level(enum.Enum):
    HIGH, LOW = 100.0, 1.0

@dataclasses.dataclass
class Options:
    limit: float = 100.0

class Strict(abc.ABC):
    pass

class Helper:
    def apply(self, x):
        return x.clamp(max=100.0)

class Base(nn.Module):
    shared = 100.0

    def inherited(self, x):
        return x.clamp(max=100.0)

class Model(Base):
    def __init__(self):
        super().__init__()
        self.linear, self.act, self.helper = nn.Linear(16, 16), nn.Hardtanh(-100.0, 100.0), Helper()
        self.limit, self.closure, self.level, self.marker = 100.0, limiter(100.0), Level.HIGH, SENTINEL
        self.partial, self.steps = functools.partial(torch.clamp, max=100.0), [torch.relu]

    @property
    def computed(self):
        return 100.0

    @decorated
    def wrapped(self, x):
        return x.clamp(max=100.0)  # edited

    def forward(self, x):
        x = self.wrapped(self.inherited(self.helper.apply(self.act(self.linear(x)))))
        x = self.partial(self.closure(clamped(nn.functional.hardtanh(x, -100.0, 100.0))))
        for step in self.steps:
            x = generated(step(x))
        limits = [LIMIT, TABLE["limit"], self.limit, self.shared, self.computed, self.level.value, constant()]
        limits += [Options().limit, float(os.environ.get("A_LIMIT", 100)), getattr(self, "extra", 100.0)]
        if hasattr(settings, "STRICT") or isinstance(self.helper, Strict):
            limits.append(50.0)
        if self.marker is not SENTINEL or torch.__future__.get_overwrite_module_params_on_conversion():
            limits.append(50.0)
        return x.clamp(max=min(limits)) * 2
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPCOST_CACHE", str(tmp_path / "cache"))
    with torch.no_grad():
        yield tmp_path / "cache"


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Give a function that writes the model's source to its file, and imports that."""

    def load(source=SOURCE):
        (path := tmp_path / "served.py").write_text(source)
        module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("served", path))
        monkeypatch.setitem(sys.modules, "served", module)
        exec(compile(source, path, "exec"), vars(module))
        torch.compiler.reset()
        torch._dynamo.symbolic_convert._import_module.cache_clear()
        return module

    return load


def example():
    return torch.randn(8, 16)


def assert_follows_eager(model, result):
    """Compare a call whose values reach every limit."""
    x, hits = example() * 1000, result.hits
    ours = model(x)
    assert result.hits == hits + 1
    result.undo()
    torch.testing.assert_close(ours, model(x), rtol=1e-3, atol=1e-2)
    return ours


def halved(*args):
    return args[-1].clamp(max=50.0)


def set_cell(function, value):
    function.__closure__[0].cell_contents = value


def patched_hardtanh(x, *_):
    return x.clamp(-50.0, 50.0)


def patched_product(x, y):
    return x.clamp(max=50.0).mul(y)


CHANGES = {
    "global": lambda code, model, patch: setattr(code, "LIMIT", 50.0),
    "item of a global": lambda code, model, patch: code.TABLE.update(limit=50.0),
    "global of no module": lambda code, model, patch: code.scope.update(LIMIT=50.0),
    "new global of a module": lambda code, model, patch: setattr(code.settings, "STRICT", True),
    "global function": lambda code, model, patch: setattr(code, "clamped", halved),
    "hidden builtin": lambda code, model, patch: setattr(code, "min", lambda *_: 50.0),
    "function attribute": lambda code, model, patch: setattr(code.clamped, "limit", 50.0),
    "default": lambda code, model, patch: setattr(code.clamped, "__defaults__", (50.0,)),
    "keyword default": lambda code, model, patch: code.clamped.__kwdefaults__.update(other=50.0),
    "function's code": lambda code, model, patch: setattr(code.Helper.apply, "__code__", halved.__code__),
    "closure": lambda code, model, patch: set_cell(model.closure, 50.0),
    "decorated method": lambda code, model, patch: set_cell(code.Model.wrapped, halved),
    "constant result": lambda code, model, patch: setattr(code.constant, "value", 50.0),
    "method": lambda code, model, patch: setattr(code.Helper, "apply", halved),
    "hidden method": lambda code, model, patch: setattr(model.helper, "apply", halved),
    "base's method": lambda code, model, patch: setattr(code.Base, "inherited", halved),
    "new override": lambda code, model, patch: setattr(code.Model, "inherited", halved),
    "class attribute": lambda code, model, patch: setattr(code.Base, "shared", 50.0),
    "abstract base": lambda code, model, patch: code.Strict.register(code.Helper),
    "property": lambda code, model, patch: setattr(code.Model, "computed", property(lambda self: 50.0)),
    "dataclass": lambda code, model, patch: setattr(code.Options.__init__, "__defaults__", (50.0,)),
    "attribute": lambda code, model, patch: setattr(model, "limit", 50.0),
    "new attribute": lambda code, model, patch: setattr(model, "extra", 50.0),
    "layer's option": lambda code, model, patch: setattr(model.act, "max_val", 50.0),
    "enum": lambda code, model, patch: setattr(model, "level", code.Level.LOW),
    "sentinel": lambda code, model, patch: setattr(model, "marker", object()),
    "partial": lambda code, model, patch: model.partial.keywords.update(max=50.0),
    "activation": lambda code, model, patch: setattr(model, "steps", [nn.functional.relu6]),
    "longer list": lambda code, model, patch: model.steps.append(halved),
    "hook": lambda code, model, patch: model.act.register_forward_hook(halved),
    "torch's class": lambda code, model, patch: patch.setattr(nn.Hardtanh, "forward", halved),
    "torch's function": lambda code, model, patch: patch.setattr(nn.functional, "hardtanh", patched_hardtanh),
    "tensor's method": lambda code, model, patch: patch.setattr(torch.Tensor, "__mul__", patched_product),
    "environment": lambda code, model, patch: patch.setenv("A_LIMIT", "50"),
    "torch's state": lambda code, model, patch: patch.setattr(torch.__future__, OVERWRITES, True),
}


@pytest.mark.parametrize("freeze", [False, True])
def test_a_restart_traces_and_times_nothing(imported, monkeypatch, freeze):
    first = opcost.accelerate(imported().Model(), example(), freeze=freeze)
    monkeypatch.setattr(Executable, "of", None)
    monkeypatch.setattr(accelerator, "timer_for", None)
    checks, check = [], Trial.check
    monkeypatch.setattr(Trial, "check", lambda trial: checks.append(trial) or check(trial))
    model = imported().Model()  # It has other weights.
    second = opcost.accelerate(model, example(), freeze=freeze)
    assert (first.cached, second.cached, len(checks)) == (False, True, 1)
    assert (str(second), second.swaps, second.explain()) == (str(first), first.swaps, first.explain())
    assert assert_follows_eager(model, second).max() == 200


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_the_example_does_not_show(imported, monkeypatch, change):
    opcost.accelerate(imported().Model(), example())
    model = (code := imported()).Model()
    CHANGES[change](code, model, monkeypatch)
    result = opcost.accelerate(model, example() / 10)
    assert not result.cached
    assert assert_follows_eager(model, result).max() <= 100


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize(
    "change", ["global", "method", "torch's class", "environment", "sentinel", "new global of a module"]
)
def test_a_graph_is_guarded_against_later_changes(imported, monkeypatch, change, is_cached):
    if is_cached:
        opcost.accelerate(imported().Model(), example())
    model = (code := imported()).Model()
    result = opcost.accelerate(model, example())
    CHANGES[change](code, model, monkeypatch)
    assert result.cached == is_cached and model(example() * 1000).max() <= 100 and result.misses


@pytest.mark.parametrize(
    ("old", "new"), [("100.0)  # edited", "50.0)"), ("HIGH, LOW = 100", "HIGH, LOW = 50")]
)
def test_edited_source(imported, old, new):
    opcost.accelerate(imported().Model(), example())
    for is_cached in (False, True):
        model = imported(SOURCE.replace(old, new)).Model()
        result = opcost.accelerate(model, example())
        assert result.cached == is_cached and assert_follows_eager(model, result).max() == 100


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (saved, "__version__", "0.0"),
        (disk_cache, "source_digest", str),
        (torch.version, "git_version", "other"),
        (sys, "version", "3.99"),
        (target.llvmlite, "__version__", "0.0"),
        (target, "host", lambda: ANOTHER_CPU),
    ],
)
def test_other_versions_and_cpus(monkeypatch, owner, name, value):
    assert [opcost.accelerate(*mlp()).cached for _ in range(2)] == [False, True]
    monkeypatch.setattr(owner, name, value)
    assert not opcost.accelerate(*mlp()).cached


@pytest.mark.parametrize(
    "is_strict",
    [
        lambda: importlib.util.find_spec("a_plugin") is not None,
        lambda: importlib.metadata.version("a_plugin") == "2",
    ],
)
def test_a_package_that_was_installed_or_upgraded(tmp_path, monkeypatch, is_strict):
    def start():
        model = Lambda(lambda self, x: (x * 2 + 1).clamp(max=50.0 if is_strict() else 100.0))
        result = opcost.accelerate(model, example())
        return result.cached, assert_follows_eager(model, result).max()

    (record := tmp_path / "a_plugin.dist-info").mkdir()
    (record / "METADATA").write_text("Name: a_plugin\nVersion: 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert [start(), start()] == [(False, 100), (True, 100)]
    (record / "METADATA").write_text("Name: a_plugin\nVersion: 2\n")
    (tmp_path / "a_plugin.py").touch()
    importlib.invalidate_caches()
    assert [start(), start()] == [(False, 50), (True, 50)]


def test_other_options_and_modes():
    def is_cached(change=lambda model: model, **options):
        model, x = mlp()
        return opcost.accelerate(model := change(model), x.to(model[0].weight.dtype), **options).cached

    assert [is_cached(), is_cached(on_miss="raise")] == [False, True]
    assert not any([is_cached(freeze=True), is_cached(backward=True)])
    assert not any([is_cached(nn.Module.double), is_cached(nn.Module.train)])
    with torch.autocast("cpu"):
        assert not is_cached()
    assert is_cached()  # The graph under autocast has joined its entry.
    with torch._dynamo.config.patch(skip_no_tensor_aliasing_guards_on_parameters=False):
        assert not is_cached()


def test_an_example_of_another_size_is_timed_but_not_traced(machine):
    opcost.accelerate(*mlp())
    machine.with_graph = lambda: 0.5
    result = opcost.accelerate(mlp()[0], torch.randn(40, 16))
    assert result.cached and result.speedup == pytest.approx(2)


def test_sizes_that_a_saved_graph_does_not_take():
    def start(length):
        model = Lambda(lambda self, x: x.tanh() + 1 if len(x) < 10 else x.tanh() - 1)
        result = opcost.accelerate(model, torch.zeros(length, 16))
        assert [model(torch.zeros(n, 16)).mean() for n in (9, 10)] == [1, -1] and result.hits == 1
        return result.cached

    assert [start(4), start(6), start(12)] == [False, True, False]


@pytest.mark.variants
def test_variants_and_additions_are_saved():
    for is_cached in (False, True):
        model, x = convnet()
        plain = copy.deepcopy(model)
        result = opcost.accelerate(model, x, on_miss="raise")
        last = x.contiguous(memory_format=torch.channels_last)
        assert result.cached == result.add(last).cached == is_cached
        for given in (x[:1], torch.randn(5, 3, 9, 4), last):
            assert_close(model(given), plain(given))


@pytest.mark.variants
@pytest.mark.parametrize(("max_norm", "checks"), [(None, 1), (1.0, 4)])
def test_a_restart_checks_only_the_variants_that_write(monkeypatch, max_norm, checks):
    counts, check = [], Trial.check
    monkeypatch.setattr(Trial, "check", lambda trial: counts.append(1) or check(trial))
    for expected in (4, checks):
        model = nn.Sequential(nn.Embedding(64, 16, max_norm=max_norm), mlp()[0]).eval()
        plain = copy.deepcopy(model)
        counts.clear()
        opcost.accelerate(model, torch.randint(64, (4, 5)), on_miss="raise")
        assert len(counts) == expected
        assert_close(model.state_dict(), plain.state_dict())
        assert_close(model(tokens := torch.randint(64, (1, 1))), plain(tokens))


@pytest.mark.variants
def test_a_restart_quantises_its_variants():
    model, x = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)).eval(), torch.randn(8, 64)
    outputs = []
    for is_cached in (False, True):
        result = opcost.accelerate(twin := copy.deepcopy(model), x, quantize="int8", on_miss="raise")
        assert result.cached == is_cached
        outputs.append(twin(x[:1]))
    assert torch.equal(*outputs) and not torch.allclose(outputs[0], model(x[:1]), atol=1e-5)


def scaled_by_its_largest(self, x):
    largest = x.max().item()
    return (x / largest + self.eps).tanh() * (largest + 1)


def test_a_float_that_is_read_from_a_tensor(folder):
    for is_cached in (False, True):
        torch.compiler.reset()
        plain = copy.deepcopy(model := Lambda(scaled_by_its_largest, eps=0.5).eval())
        x = torch.rand(8, 16)
        result = opcost.accelerate(model, x, on_miss="raise")
        assert result.cached == is_cached
        for later in (3 * x, -x):
            assert_close(model(later), plain(later))
        files = [path.read_bytes()[32:] for path in folder.iterdir()]
        [graphs] = [zlib.decompress(data) for data in files if data.startswith(b"\x78\x01")]
        for value in (x.max().item(), x.max().item() + 1):
            assert struct.pack(">d", value) not in graphs and repr(value).encode() not in graphs


@pytest.mark.variants
def test_a_language_model():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, eos_token_id=None, pad_token_id=0)
    for is_cached in (False, True):
        model = transformers.LlamaForCausalLM(config).eval()
        plain, options = copy.deepcopy(model), {"max_new_tokens": 3}
        result = opcost.accelerate(model.generate, torch.randint(1, 64, (1, 5)), options, on_miss="raise")
        tokens = torch.randint(1, 64, (3, 7))
        assert result.cached == is_cached
        assert torch.equal(model.generate(tokens, **options), plain.generate(tokens, **options))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        y = self.first(x).tanh()
        with torch.no_grad():
            y = y.sin() if x.sum() > 0 else y.cos()
        return self.second(y).relu() if x.sum() > -500 else y * 3


def test_graph_breaks():
    for is_cached in (False, True):
        torch.compiler.reset()
        plain = copy.deepcopy(model := Branching())
        result = opcost.accelerate(model, torch.ones(8, 16), on_miss="capture")
        for value in (2.0, -1.0, -9.0):  # The last two take branches that weren't saved.
            assert_close(model(x := torch.full((8, 16), value)), plain(x))
        assert (result.cached, result.hits, result.misses) == (is_cached, 3, {})


def test_training():
    for is_cached in (False, True):
        model, x = mlp()
        plain = copy.deepcopy(model)
        result = opcost.accelerate(model, x, backward=True)
        with torch.enable_grad():
            assert_close(gradients(model, x), gradients(plain, x))
        assert (result.cached, result.hits) == (is_cached, 1)


def test_a_loaded_graph_knows_its_modules():
    found = []
    for rows in (8, 9):
        result = opcost.accelerate(mlp()[0], torch.randn(rows, 16))  # Another size is timed again.
        found.append((result.cached, swapped(result)))
    assert found == [(False, found[1][1]), (True, [("0",), ("1",), ("2", "3"), ("4",), ("5",)])]


def test_a_saved_graph_that_fails_its_check_is_captured_again(monkeypatch):
    opcost.accelerate(*convnet())
    loads = Executable.loads

    def spoiled(*args):
        executable = loads(*args)
        output = executable.graph.output_node()
        output.args = ((executable.steps[-2].outputs[0],),)
        return executable

    monkeypatch.setattr(Executable, "loads", spoiled)
    model, x = convnet()
    expected, result = model(x), opcost.accelerate(model, x)
    assert result.swaps and not result.cached
    assert_close(model(x), expected)


@torch.library.custom_op("restarts::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: torch.ops.restarts.doubled(x),
        lambda self, x: x + hash("text") % 2,
        lambda self, x: x / id(self),
    ],
)
def test_what_may_differ_in_another_process_is_never_saved(function):
    for _ in range(2):
        model = between(Lambda(function))
        result = opcost.accelerate(model, example())
        assert result.swaps and not result.cached


DEFAULT_LEVEL = 100.0


class Level(enum.Enum):
    HIGH, LOW = 100.0, 50.0

    @classmethod
    def _missing_(cls, value):
        return cls(DEFAULT_LEVEL)


def test_a_global_that_only_an_untraced_method_reads(monkeypatch):
    for level in (100.0, 50.0):
        monkeypatch.setitem(globals(), "DEFAULT_LEVEL", level)
        model = between(Lambda(lambda self, x: x.clamp(max=Level("default").value)))
        assert not opcost.accelerate(model, example()).cached


def test_a_patch_of_what_a_function_of_torchs_calls(monkeypatch):
    def start():
        model = between(Lambda(lambda self, x: nn.functional.lp_pool1d(x.abs(), 1, 1)))
        return model, opcost.accelerate(model, example())

    start()
    model, result = start()
    monkeypatch.setattr(nn.functional, "avg_pool1d", lambda x, *_, **__: x.clamp(max=limits[0]))
    limits = [50.0]
    model(example())
    assert result.cached and result.misses
    for limits[0] in (50.0, 70.0):
        model, result = start()
        assert not result.cached
        assert_follows_eager(model, result)


def test_nothing_of_the_weights_or_the_example_is_saved(folder):
    model, x = mlp()
    tensors = [x, *model.parameters()]
    for tensor in tensors:
        tensor.copy_(torch.rand_like(tensor) + 1)
    opcost.accelerate(model, x, freeze=True)
    files = [path.read_bytes()[32:] for path in folder.iterdir()]
    [graphs] = [zlib.decompress(data) for data in files if data.startswith(b"\x78\x01")]
    for tensor in tensors:
        assert not any(tensor.flatten()[:2].numpy().tobytes() in data for data in (graphs, *files))


def test_a_damaged_entry_is_replaced(folder):
    opcost.accelerate(*mlp())
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert [opcost.accelerate(*mlp()).cached for _ in range(2)] == [False, True]


def test_a_folder_that_takes_no_writes(monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    opcost.accelerate(*mlp())
    monkeypatch.setattr(disk_cache, "_replace", fail)
    monkeypatch.setattr(os, "utime", fail)
    results = [opcost.accelerate(*make()) for make in (mlp, convnet, convnet)]
    assert [result.cached for result in results] == [True, False, False] and all(r.swaps for r in results)


@pytest.mark.skipif(sys.platform == "win32", reason="needs Unix permissions")
def test_a_folder_that_others_can_write_to_is_not_read(folder):
    opcost.accelerate(*mlp())
    folder.chmod(0o777)
    with logged() as messages:
        assert not opcost.accelerate(*mlp()).cached
    assert "other users" in messages[0]


def test_an_older_torch_saves_no_graphs(monkeypatch):
    monkeypatch.setattr(dynamo_saved_frames, "CAN_SAVE_FRAMES", False)
    assert all(result.swaps and not result.cached for result in (opcost.accelerate(*mlp()) for _ in range(2)))


WORKERS = """
import multiprocessing, sys, torch, opcost, torch._dynamo

class Model(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh() * (2 if "one" in {"one", "two", "three"} else 3)

@torch.no_grad()
def start(_):
    model, x = Model(16, 16), torch.randn(8, 16)
    expected, result = model(x), opcost.accelerate(model, x, on_miss="raise")
    torch.testing.assert_close(model(x), expected)
    return result.cached

if __name__ == "__main__":
    torch.set_num_threads(1)
    with multiprocessing.get_context(sys.argv[1]).Pool(int(sys.argv[2]), maxtasksperchild=1) as workers:
        print(all(workers.map(start, range(int(sys.argv[2])), chunksize=1)))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_eight_workers_fill_a_cache_that_a_spawned_one_starts_from(tmp_path, folder):
    (script := tmp_path / "workers.py").write_text(ON_A_FAKE_CLOCK + WORKERS)
    paths = os.pathsep.join(map(os.path.abspath, [Path(__file__).parents[2], *sys.path]))

    def run(cache, *arguments):
        variables = {**os.environ, "PYTHONPATH": paths, "OPCOST_CACHE": str(cache)}
        return subprocess.check_output([sys.executable, script, *arguments], env=variables, timeout=900)

    assert run(folder, "fork", "8").strip() == b"False"
    assert run(folder.rename(tmp_path / "in an image"), "spawn", "1").strip() == b"True"
