"""What is found, what is kept, and what the result says."""

import pytest
import torch
from torch import nn

import opcost
from opcost.acceleration import whole_model
from opcost.fusion.traced import Traced
from tests.acceleration.helpers import (
    Lambda,
    Norm,
    accelerated,
    assert_close,
    assert_same_output,
    attribute_names,
    between,
    convnet,
    mlp,
    reasons,
    swapped,
)


@pytest.mark.parametrize("make", [nn.GELU, lambda: nn.SiLU(inplace=True), lambda: nn.LayerNorm(16), Norm])
def test_a_small_module_is_swapped_and_its_kernel_runs(machine, make):
    model, x = between(make()), torch.randn(8, 16)
    result, plain = accelerated(model, x)
    assert swapped(result) == [("1",)]
    assert_same_output(model, plain, x)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert machine.run(model, x)[1] == 1


def test_neighbours_become_one_kernel(machine):
    model, x = convnet()
    result, plain = accelerated(model, x)
    assert swapped(result) == [("1", "2")] and result.swaps[0].kind == "BatchNorm2d + SiLU"
    assert_same_output(model, plain, x)
    with torch.no_grad():
        assert machine.run(model, x)[1] == 1


def test_neighbours_that_no_one_kernel_holds_are_swapped_apart():
    model, x = nn.Sequential(nn.Softmax(0), nn.Softmax(1)), torch.randn(8, 16)
    result, plain = accelerated(model, x)
    assert swapped(result) == [("0",), ("1",)]
    assert_same_output(model, plain, x)


def test_a_module_that_starts_two_runs_gets_both(machine):
    shared, x = nn.GELU(), torch.randn(8, 16)
    model = nn.Sequential(shared, Norm(), nn.Linear(16, 16), shared, Norm())
    result, plain = accelerated(model, x)
    assert_same_output(model, plain, x)
    with torch.no_grad():
        assert machine.run(model, x)[1] == len(result.swaps) == 2


def test_the_outermost_small_module_is_the_swap():
    outer = Lambda(lambda self, x: x + self.act(self.norm(x)), norm=Norm(), act=nn.GELU())
    model, x = between(outer), torch.randn(8, 16)
    result, plain = accelerated(model, x)
    assert swapped(result) == [("1",)] and set(reasons(result)) == {"0", "2"}
    assert_same_output(model, plain, x)


def test_keywords_and_several_results(machine):
    class AddNorm(Norm):
        def forward(self, x, *, residual, scale=1.0):
            total = x + scale * residual
            return {"normed": super().forward(total), "total": total}

    model, x, residual = AddNorm(), torch.randn(8, 16), torch.randn(8, 16)
    assert swapped(opcost.accelerate(model, x, {"residual": residual})) == [("",)]
    with torch.no_grad():
        for keywords in ({"residual": residual}, {"residual": residual, "scale": 3.0}):
            out, kernels = machine.run(model, x, **keywords)
            assert kernels == 1
            assert_close(out, AddNorm.forward(model, x, **keywords))


def test_a_function_has_the_modules_that_it_calls_swapped():
    norm, x = Norm(), torch.randn(8, 16)
    assert swapped(opcost.accelerate(lambda x: norm(x @ x.T @ x), x)) == [("Norm",)]


@pytest.mark.parametrize("cost", [0.97, 1.5])
def test_a_kernel_that_is_not_clearly_faster_is_left(machine, cost):
    machine.cost = lambda modules, x: cost if isinstance(modules[0], nn.GELU) else 0.5
    result = opcost.accelerate(*mlp())
    assert swapped(result) == [("1",), ("5",)]
    assert reasons(result)["3"] == "the kernel isn't clearly faster"


def test_a_shared_module_uses_its_kernel_only_at_the_sizes_where_it_wins(machine):
    machine.cost = lambda modules, x: 0.5 if len(x) == 8 else 2.0
    model = Lambda(lambda self, x: self.act(torch.cat([self.act(x)] * 2)), act=nn.GELU())
    (swap,) = opcost.accelerate(model, torch.randn(8, 16)).swaps
    with torch.no_grad():
        assert machine.run(model, torch.randn(8, 16))[1] == swap.calls == 1


def test_a_far_smaller_input_takes_the_original(machine):
    model = nn.GELU()
    opcost.accelerate(model, torch.randn(1000, 16))
    assert [machine.run(model, torch.randn(rows, 16))[1] for rows in (2000, 500, 1)] == [1, 1, 0]


def test_all_is_left_if_the_whole_model_gets_slower(machine, monkeypatch):
    monkeypatch.setattr(whole_model, "_RACE_SECONDS", 1.0)
    machine.in_model = 1.1
    model, x = mlp()
    names = attribute_names(model)
    result = opcost.accelerate(model, x)
    assert not result.swaps and "whole model was slower" in reasons(result)["1"]
    assert attribute_names(model) == names


def test_a_wrong_kernel_is_left(monkeypatch):
    finish = Traced.finish
    monkeypatch.setattr(Traced, "finish", lambda self: finish(self) * 1.001)
    result = opcost.accelerate(between(Norm()), torch.randn(8, 16))
    assert reasons(result)["1"] == "the kernel's result differs"


def test_a_swap_that_the_rest_of_the_model_amplifies_is_left():
    def forward(self, x):
        return torch.cat([torch.sin(1e8 * self.norm(x)), self.act(x)])

    result = opcost.accelerate(Lambda(forward, norm=Norm(), act=nn.GELU()), torch.randn(8, 16))
    assert swapped(result) == [("act",)] and reasons(result)["norm"] == "it changes the model's outputs"


def test_candidates_are_timed_on_their_own_device(machine):
    opcost.accelerate(*mlp())
    assert set(machine.devices) == {torch.device("cpu")}


def test_the_result_prints_the_gain_the_swaps_and_the_reasons(machine, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    machine.cost = lambda modules, x: 2.0 if isinstance(modules[0], nn.GELU) else 0.25
    result = opcost.accelerate(*mlp())
    assert result.speedup == pytest.approx(1.25) and result.swaps[0].speedup == pytest.approx(4)
    lines = str(result).splitlines()
    assert lines[0] == "Swapped in 2 kernels: the model went from 1.00 us to 0.80 us (1.25x)"
    assert ["Norm", "1", "1.00", "ms", "250", "us", "4.00x"] in [line.split() for line in lines]
    assert "- GELU: the kernel isn't clearly faster" in lines
    assert "- No kernel can hold the operators of Linear x3 (addmm)" in lines
    assert max(map(len, lines)) <= 80


def test_a_gain_that_the_model_does_not_show_is_called_noise(machine):
    machine.in_model = 1.001
    assert "within the noise" in " ".join(str(opcost.accelerate(*mlp())).split())


def test_a_model_with_nothing_small():
    result = opcost.accelerate(nn.Linear(4, 4), torch.randn(2, 4))
    assert not result.swaps and result.speedup is None and str(result).startswith("Swapped nothing")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: (nn.LazyLinear(4), torch.randn(2, 4)), "lazy"),
        (lambda: (nn.Linear(4, 4, device="meta"), torch.randn(2, 4, device="meta")), "meta"),
        (lambda: (nn.GELU, torch.randn(2, 4)), "pass an instance"),
    ],
)
def test_what_cannot_be_accelerated_is_refused(make, message):
    with pytest.raises(opcost.OpcostError, match=message):
        opcost.accelerate(*make())


def test_a_model_in_ddp_is_refused():
    wrapper = type("DistributedDataParallel", (nn.Sequential,), {})(nn.GELU())
    with pytest.raises(opcost.OpcostError, match="before you wrap it"):
        opcost.accelerate(wrapper, torch.randn(8, 16))


@pytest.mark.parametrize("convert", [torch.Tensor.to_sparse, torch.Tensor.cfloat, lambda x: x[:0]])
def test_tensors_that_no_kernel_takes(convert):
    model, x = nn.Tanh(), torch.randn(8, 16)
    assert "takes" in reasons(opcost.accelerate(model, convert(x)))[""]
    assert opcost.accelerate(model, x).swaps
    assert_close(model(convert(x)), convert(x).tanh())


def test_modules_that_are_not_ours_to_change_are_left():
    model, x = mlp()
    patched = model[1].forward = lambda x: x.tanh()
    model[3] = torch.jit.script(model[3])
    model[5] = opcost.nn.LayerNorm(16)
    result = opcost.accelerate(model, x)
    assert not result.swaps and model[1].forward is patched
    assert [reasons(result)[name] for name in "135"] == [
        "other code has replaced its forward",
        "it is compiled",
        "it is opcost's already",
    ]
