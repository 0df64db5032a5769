import inspect
import itertools

import pytest
import torch
from torch import nn

import opcost
from opcost.compat import deepspeed as ours
from tests.compat.models import CONVOLUTIONAL_MACS, Function, convolutional, footprint, parameters_of


@pytest.fixture(scope="module")
def theirs():
    from deepspeed.profiling import flops_profiler  # It takes seconds.

    return flops_profiler


def flops_of(package, model, run):
    profiler = package.FlopsProfiler(model)
    profiler.start_profile()
    run()
    profiler.stop_profile()
    flops = profiler.get_total_flops()
    profiler.end_profile()
    return flops


def products():
    return nn.Sequential(nn.Sequential(nn.Linear(400, 30, bias=False)), nn.Linear(30, 50, bias=False))


def test_signatures_are_deepspeeds(theirs):
    assert parameters_of(ours.get_model_profile) == parameters_of(theirs.get_model_profile)
    for name, method in inspect.getmembers(theirs.FlopsProfiler, inspect.isfunction):
        if name != "is_expert_tensor_parallelism_enabled":
            assert parameters_of(getattr(ours.FlopsProfiler, name)) == parameters_of(method)


@pytest.mark.parametrize("shapes", [((2, 3, 4), (4,)), ((4,), (2, 3, 4))])
def test_a_broadcast_product_counts_its_result(theirs, shapes):
    model = Function(lambda a, b: torch.mul(a, b))

    def run():
        model(*map(torch.randn, shapes)).sum()  # Neither the inputs nor the sum are the model's work.

    assert flops_of(ours, model, run) == flops_of(theirs, model, run) == 24


def test_work_counts_when_no_module_is_called():
    a, b = torch.ones(2, 3, 4), torch.ones(4)
    assert flops_of(ours, nn.Module(), lambda: torch.mul(a, b)) == 24


@pytest.mark.parametrize("as_string", [True, False])
@pytest.mark.parametrize("options", [{}, {"ignore_modules": [nn.Linear]}, {"warm_up": 0}])
@pytest.mark.parametrize("rows", [1, 700])
def test_results_are_deepspeeds_for_products(theirs, as_string, options, rows):
    mine, real = (
        package.get_model_profile(
            products(), (rows, 400), print_profile=False, as_string=as_string, **options
        )
        for package in (ours, theirs)
    )
    assert mine == real
    assert list(map(type, mine)) == list(map(type, real))


def test_where_the_figures_differ(theirs):
    """As docs/other-counters.md and the API reference describe them."""
    x = torch.ones(1, 5, 4)
    for model, expected in (
        (nn.Linear(4, 8), [360, 320]),
        (nn.SiLU(), [80, 20]),
        (Function(lambda x: x * x), [20, 0]),
    ):
        assert [flops_of(package, model, lambda: model(x)) for package in (ours, theirs)] == expected  # noqa: B023


def test_a_training_loop_counts_forward_passes_until_it_is_reset():
    model, x = convolutional(), torch.randn(1, 3, 8, 8)
    profiler = ours.FlopsProfiler(model)
    profiler.start_profile()
    model(x).sum().backward()
    model(x)
    assert profiler.get_total_macs() == 2 * CONVOLUTIONAL_MACS
    profiler.reset_profile()
    model(x)
    profiler.start_profile()
    model(x)
    profiler.stop_profile()
    model(x)
    assert profiler.get_total_macs() == CONVOLUTIONAL_MACS
    profiler.end_profile()
    profiler.end_profile()
    assert torch._C._len_torch_dispatch_stack() == 0


def test_the_duration_sums_the_forward_operators(monkeypatch):
    """On this clock, each operator takes one second."""
    monkeypatch.setattr(ours, "perf_counter", itertools.count().__next__)
    model, x = Function(lambda x: x.sin().cos().sin()), torch.ones(4, requires_grad=True)
    profiler = ours.FlopsProfiler(model)
    profiler.start_profile()
    model(x).sum().backward()
    profiler.end_profile()
    assert profiler.get_total_duration() == 3


def test_generate_and_keyword_arguments():
    model = products()
    model.generate = lambda x, times: [model(x) for _ in range(times)]
    options = {"args": [torch.ones(400)], "kwargs": {"times": 3}, "print_profile": False, "as_string": False}
    assert ours.get_model_profile(model, mode="generate", **options)[1] == 3 * 13_500


def test_a_lazy_model_stays_lazy():
    model = nn.LazyLinear(3, bias=False)
    assert ours.get_model_profile(model, (2, 5), print_profile=False, as_string=False) == (60, 30, 15)
    assert model.has_uninitialized_params()


def test_the_profile_is_printed_or_written(capsys, tmp_path):
    ours.get_model_profile(products(), (2, 400), ignore_modules=[nn.Sequential], top_modules=2)
    printed = capsys.readouterr().out
    assert "13.5 K params, 27 KMACs, 54 KFLOPs" in printed.splitlines()[0]
    assert "  1 (Linear): 1.5 K params, 3 KMACs" in printed
    assert "0 (Sequential)" not in printed
    ours.get_model_profile(products(), (2, 400), detailed=False, output_file=tmp_path / "new" / "profile.txt")
    written = (tmp_path / "new" / "profile.txt").read_text()
    assert "Sequential 24 KMACs" in written
    assert "(Linear)" not in written
    assert not capsys.readouterr().out


def test_nothing_is_left_on_the_model_even_after_an_error():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    before = footprint(model)
    ours.get_model_profile(model, (2, 4), print_profile=False)
    with pytest.raises(RuntimeError, match="shapes"):
        ours.get_model_profile(model, (2, 5), warm_up=0)
    assert footprint(model) == before
    assert torch._C._len_torch_dispatch_stack() == 0


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ours.FlopsProfiler(products()).get_total_flops(), "start_profile"),
        (lambda: ours.get_model_profile(products()), "no input"),
        (lambda: ours.get_model_profile(products(), (400,), mode="train"), "'train'"),
        (lambda: ours.FlopsProfiler(torch.mul), "Module"),
    ],
)
def test_misuse_is_named(call, words):
    with pytest.raises(opcost.OpcostError, match=words):
        call()


@pytest.mark.parametrize("kind", ["number", "macs", "flops", "bytes", "params", "duration"])
def test_numbers_are_written_as_deepspeed_writes_them(theirs, kind):
    mine, original = (getattr(package, f"{kind}_to_string") for package in (ours, theirs))
    assert parameters_of(mine) == parameters_of(original)
    for number in (0, -3, 4.2e-8, 0.0123, 1, 999.999, 1000, 25_557_032, 4.089e9, 7e15):
        for options in ({}, {"precision": 0}, *({"units": units} for units in ("", "K", "G", "B", "m"))):
            assert mine(number, **options) == original(number, **options)
