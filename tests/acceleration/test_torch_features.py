"""An accelerated model in the rest of torch and opcost."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import opcost
from tests.acceleration.helpers import (
    Lambda,
    accelerated,
    assert_close,
    assert_same_output,
    attribute_names,
    convnet,
    mlp,
)
from tests.reports.helpers import CEILINGS
from tests.versions import needs_torch


@pytest.fixture(params=[mlp, convnet])
def models(request):
    model, x = request.param()
    result, plain = accelerated(model, x)
    assert result.swaps
    assert_same_output(model, plain, x)
    return model, plain, x


@torch.no_grad()
def test_a_deep_copy_has_swaps_of_its_own(machine, models):
    model, plain, x = models
    twin, changed = copy.deepcopy(copy.deepcopy(model)), copy.deepcopy(plain)
    for side in (twin, changed):
        side[1].weight.mul_(3)
    assert_same_output(twin, changed, x)
    assert_same_output(model, plain, x)
    assert machine.run(twin, x)[1] == machine.run(model, x)[1] > 0


def test_a_deep_copy_of_a_parametrized_module(models):
    model, plain, x = models
    for side in (model, plain):
        parametrize.register_parametrization(side[1], "weight", nn.Tanh())
    twin = copy.deepcopy(model)
    model[1].eps = 9.0
    assert_same_output(twin, plain, x)


@torch.no_grad()
def test_a_shallow_copy_follows_its_own_attributes():
    model, x = nn.LayerNorm(16), torch.randn(8, 16)
    opcost.accelerate(model, x)
    for twin in (copy.copy(model), model._replicate_for_data_parallel()):
        twin.eps, twin.weight, twin.bias = 9.0, model.weight, model.bias
        assert_close(twin(x), nn.functional.layer_norm(x, (16,), eps=9.0))


def test_a_saved_model_needs_no_opcost(models):
    (model, plain, x), file = models, io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    assert b"opcost" not in file.getvalue()
    for loaded in (torch.load(file, weights_only=False), pickle.loads(pickle.dumps(model))):
        assert attribute_names(loaded) == attribute_names(plain)
        assert_same_output(loaded, plain, x)


TOOLS = {
    "compile": lambda model, x: torch.compile(model, backend="eager", fullgraph=True),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "jit.trace": lambda model, x: torch.jit.trace(model, x),
    "jit.script": lambda model, x: torch.jit.script(model),
}


@pytest.mark.parametrize("tool", TOOLS)
@torch.no_grad()
def test_torchs_tracers_see_the_plain_model(models, tool):
    model, plain, x = models
    converted = TOOLS[tool](model, x)
    assert_close(converted(2 * x), plain(2 * x))
    assert "opcost" not in str(getattr(converted, "graph", ""))
    assert_same_output(model, plain, x)


def test_what_is_compiled_is_left_and_still_compiles():
    (model, x), graphs = mlp(), []
    compiled = torch.compile(model[1], backend=lambda graph, inputs: graphs.append(graph) or graph)
    model[1] = Lambda(lambda self, x: self.inner(x).tanh(), inner=compiled)
    result = opcost.accelerate(model, x)
    assert result.swaps and not result.misses
    assert_close(model[1](x), compiled._orig_mod(x).tanh())
    assert graphs


def test_function_transforms(models):
    model, plain, x = models
    doubled = {name: 2 * parameter.detach() for name, parameter in plain.named_parameters()}

    @torch.no_grad()
    def results(side):
        return (
            torch.func.functional_call(side, doubled, x),
            side(x),
            torch.func.vmap(side)(torch.stack([x, -x])),
            torch.func.grad(lambda x: side(x).sin().sum())(x),
            torch.func.jvp(side, (x,), (x,)),
        )

    assert_close(results(model), results(plain))


@torch.no_grad()
def test_a_function_mode_still_sees_torchs_functions():
    class Swap(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return args[0].tanh() if func is nn.functional.gelu else func(*args, **kwargs or {})

    model, x = nn.GELU(), torch.randn(8, 16)
    opcost.accelerate(model, x)
    model(x)
    with Swap():
        assert_close(model(x), x.tanh())


def test_threads(models):
    model, plain, x = models
    inputs = [torch.cat([x * at] * (1 + at % 3)) for at in range(24)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(torch.no_grad()(model), inputs))
    assert_close(outputs, list(map(torch.no_grad()(plain), inputs)))


@pytest.mark.parametrize("make", [mlp, convnet])
@pytest.mark.parametrize("backward", [False, True])
def test_counts_stay_the_same(make, backward):
    model, x = make()
    with torch.set_grad_enabled(backward):
        before = opcost.count(model, x, backward=backward)
        result = opcost.accelerate(model, x, backward=backward)
        after = opcost.count(model, x, backward=backward)
    assert result.swaps and not result.misses and not after.uncounted
    assert (after.macs, after.params, after.flops) == (before.macs, before.params, before.flops)


@pytest.mark.parametrize(
    ("make", "backward", "kernels"),
    [
        (mlp, False, {("opcost.product", "024"), ("opcost.fused", "15")}),
        (convnet, False, {("opcost.convolution", "03")}),
        (mlp, True, {("opcost.fused", "135")}),
    ],
)
def test_a_profile_shows_the_kernels_that_run(machine, monkeypatch, make, backward, kernels):
    monkeypatch.setattr("opcost.profiling.profiler.measure_ceilings", lambda *_, **__: CEILINGS)
    monkeypatch.setattr("opcost.profiling.profiler.timer_for", machine.for_device)
    model, x = make()
    with torch.set_grad_enabled(backward):
        before = opcost.count(model, x, backward=backward)
        result = opcost.accelerate(model, x, backward=backward)
        report = opcost.profile(model, x, backward=backward, repeats=1, remedies=False)
    for phase in ("forward", "backward")[: 1 + backward]:
        found = {(e.op, e.module) for e in report.entries if e.op.startswith("opcost.") and e.phase == phase}
        assert found == {(op, module) for op, modules in kernels for module in modules}
    assert (report.macs, report.forward.flops) == (before.macs, before.forward.flops)
    assert not report.uncounted and not result.misses


@needs_torch("2.13", "Dynamo has to trace the fused encoder layer")
@torch.no_grad()
def test_torchs_transformer_encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2, norm=nn.LayerNorm(16)).eval(), torch.randn(2, 4, 16)
    result, plain = accelerated(model, x)
    assert result.explain().count("attention ") == 2 and not result.left
    assert_same_output(model, plain, x)
    assert_close(model(x, src_key_padding_mask=PADDINGS[1]), plain(x, src_key_padding_mask=PADDINGS[1]))


PADDINGS = torch.tensor([[[0] * 4, [0] * 4], [[0] * 4, [0, 0, 1, 1]], [[0] * 4, [1, 0, 0, 0]]]).bool()


@pytest.mark.parametrize(
    ("example", "is_float", "is_hooked"), [(0, False, False), (1, True, False), (0, False, True)]
)
@torch.no_grad()
def test_an_encoders_padding_is_as_in_eager(machine, example, is_float, is_hooked):
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
            self.encoder = nn.TransformerEncoder(layer, 2, norm=nn.LayerNorm(16))
            nn.init.normal_(self.encoder.norm.bias)

        def forward(self, x, padding):
            return self.encoder(x, src_key_padding_mask=padding).mean(1).tanh()

    model, x = Pooled().eval(), torch.randn(2, 4, 16)
    paddings = torch.zeros(3, 2, 4).masked_fill(PADDINGS, -torch.inf) if is_float else PADDINGS
    if is_hooked:
        model.encoder.layers[0].register_forward_hook(lambda module, args, output: output * 2)
    result, plain = accelerated(model, (x, paddings[example].clone()))
    assert result.swaps
    for padding in map(torch.clone, paddings):
        output, regions = machine.run(model, x, padding)
        assert_close(output, plain(x, padding))
        assert regions
    assert is_hooked or not result.misses


class CacheUpdate(nn.Module):
    def forward(self, new, keys, length):
        keys.index_copy_(2, length + 1, new.exp())
        length.add_(1)
        return keys.sum(2)


@needs_torch("2.14", "a trace has to learn that index_copy_'s sizes are equal")
@torch.no_grad()
def test_a_profile_has_rows_for_a_static_caches_update():
    model, args = CacheUpdate(), (torch.randn(1, 2, 1, 8), torch.zeros(1, 2, 5, 8), torch.tensor([0]))
    assert opcost.accelerate(model, args).swaps
    report = opcost.profile(model, args, repeats=1, remedies=False)
    assert {"opcost.scatter", "opcost.integer_sum"} <= report.by_op().keys()
    assert args[2].item() == 0 and not args[1].any()
