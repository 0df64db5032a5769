"""`quantize` rounds a model's layers within a budget, says what that cost, and can be undone."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import opcost
from opcost.backends.cpu import products
from opcost.cli.model_command import ModelCommand
from opcost.graph.freezing import PackedWeights
from tests.versions import needs_torch

pytestmark = pytest.mark.skipif(not products.has_integer_products(), reason="needs an 8-bit dot product")


def mlp(width=64):
    layers = [layer for _ in range(3) for layer in (nn.Linear(width, width), nn.GELU())]
    return nn.Sequential(*layers[:-1]).eval(), torch.randn(8, width)


def distance(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())


def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=200, num_hidden_layers=1, eos_token_id=None, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


@pytest.mark.parametrize(("quantize", "bits", "most"), [("int8", 8.5, 0.02), ("int4", 4.5, 0.15)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_the_result_gives_the_true_error_and_sizes(quantize, bits, most, dtype):
    model, x = mlp()
    model, x = model.to(dtype), x.to(dtype)
    expected = model(x)
    result = opcost.accelerate(model, x, quantize=quantize)
    assert 1e-3 < result.error < most
    assert result.error == pytest.approx(distance(model(x), expected), rel=1e-3)
    found, weights = result.quantization, 3 * 64 * 64
    assert (found.layers, found.bytes_before, found.wider) == (3, weights * dtype.itemsize, ())
    assert found.bytes_after == result.frozen_bytes == weights * bits / 8
    assert found.divergence is None and f"Quantised 3 layers to {quantize}" in str(result)
    assert f"as {quantize} groups" in result.explain()


@torch.no_grad()
def test_the_weights_stay_and_undo_brings_back_the_exact_results():
    model, x = mlp()
    state, expected = copy.deepcopy(model.state_dict()), model(x)
    result = opcost.accelerate(model, x, quantize="int4")
    assert not torch.equal(model(x), expected)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    result.undo()
    assert torch.equal(model(x), expected)


@torch.no_grad()
def test_a_search_and_undo_leave_no_copy_of_a_weight(monkeypatch):
    copies, pack = [], PackedWeights.pack
    monkeypatch.setattr(
        PackedWeights, "pack", lambda *args: copies.append(weakref.ref(t := pack(*args))) or t
    )
    model, x = mlp()
    result = opcost.accelerate(model, x, quantize="int4", tolerance=0.06)
    gc.collect()
    assert result.quantization.wider and len({id(held()) for held in copies if held() is not None}) == 3
    result.undo()
    gc.collect()
    assert not any(held() is not None for held in copies)


@torch.no_grad()
def test_new_weights_are_rounded_again():
    (model, x), (other, _) = mlp(), mlp()
    opcost.accelerate(model, x, quantize="int8")
    model.load_state_dict(other.state_dict())
    assert 1e-3 < distance(model(x), other(x)) < 0.02


@pytest.mark.variants
@torch.no_grad()
def test_a_sample_has_the_same_bits_in_any_batch():
    model, x = mlp()
    result = opcost.accelerate(model, x, quantize="int8")
    batch = torch.cat([x, 1e6 * torch.randn(100, 64)])
    assert torch.equal(model(batch)[:1], model(x[:1])) and torch.equal(model(batch)[:8], model(x))
    assert not result.misses


class Branches(nn.Module):
    """Branch 2 adds and takes away a large term, so rounding its weight ruins it. The last is muted."""

    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(64, 64, bias=False) for _ in range(5))
        large = 30 * torch.randn(64, 32)
        for index in (2, 4):
            self.branches[index].weight.data += (
                torch.cat([large, -large], 1) * torch.tensor([1.0, 2.0]).repeat_interleave(32) / 10
            )

    def forward(self, x):
        x = torch.cat([x, x / 2], 1)
        parts = [branch(x * (1 + at / 8)) for at, branch in enumerate(self.branches)]
        return sum(parts[:4]) + 1e-4 * parts[4]


@torch.no_grad()
def test_the_layer_that_costs_most_accuracy_stays_wider_and_is_named():
    model, x = Branches(), torch.randn(16, 32)
    expected = model(x)
    result = opcost.accelerate(model, x, quantize="int8")
    assert [(layer.module, layer.dtype) for layer in result.quantization.wider] == [("branches.2", "float")]
    assert distance(model(x), expected) < 0.05 and "to meet the tolerance: branches.2" in str(result)


@pytest.mark.parametrize("tolerance", [0.08, 0.03, 0.007])
@torch.no_grad()
def test_a_tolerance_is_met(tolerance):
    model, x = mlp()
    expected = model(x)
    result = opcost.accelerate(model, x, quantize="int4", tolerance=tolerance)
    assert result.swaps and 1e-3 < distance(model(x), expected) <= tolerance


@pytest.mark.parametrize(
    ("width", "tolerance", "time", "reason"),
    [
        (64, 1e-5, 0.8, "where the tolerance is 0.001%"),
        (16, None, 0.8, "no layer can be quantised"),
        (64, None, 1.5, "isn't faster"),
    ],
)
@torch.no_grad()
def test_with_no_gain_within_the_budget_nothing_changes(machine, width, tolerance, time, reason):
    machine.with_graph = lambda: time
    model, x = mlp(width)
    expected = model(x)
    result = opcost.accelerate(model, x, quantize="int8", tolerance=tolerance)
    assert not result.swaps and reason in result.left[0].reason
    assert torch.equal(model(x), expected) and "forward" not in vars(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int2"}, 'must be "int8", "int4" or None'),
        ({"quantize": True}, 'must be "int8", "int4" or None'),
        ({"tolerance": 0.1}, "give quantize"),
        ({"quantize": "int8", "tolerance": 0}, "above 0"),
        ({"quantize": "int8", "tolerance": float("nan")}, "above 0"),
        ({"quantize": "int8", "tolerance": "5%"}, "above 0"),
        ({"quantize": "int8", "backward": True}, "leave out quantize or backward"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(opcost.OpcostError, match=message):
        opcost.accelerate(*mlp(), **options)


@torch.no_grad()
def test_logits_get_their_divergence_and_agreement():
    model, inputs = llama(), {"input_ids": torch.randint(200, (2, 24)), "use_cache": False}
    expected = model(**inputs).logits.double().log_softmax(-1)
    result = opcost.accelerate(model, kwargs=inputs, quantize="int4", tolerance=0.5)
    found = model(**inputs).logits.double().log_softmax(-1)
    divergence = F.kl_div(found, expected, log_target=True, reduction="sum") / 48
    assert result.quantization.divergence == pytest.approx(float(divergence), rel=0.01)
    assert result.quantization.agreement == (found.argmax(-1) == expected.argmax(-1)).double().mean() < 1
    assert "KL divergence" in str(result)


@torch.no_grad()
def test_generation_is_judged_along_the_originals_tokens():
    model, prompt = llama(), torch.randint(200, (1, 6))
    options = {"max_new_tokens": 40, "do_sample": False}
    tokens = model.generate(prompt, **options)
    expected = model(tokens[:, :-1], use_cache=False).logits[:, 5:]
    result = opcost.accelerate(model.generate, prompt, options, quantize="int4", tolerance=0.5)
    assert not torch.equal(model.generate(prompt, **options), tokens) and not result.misses
    assert result.add(tokens[:, :-1].clone(), options | {"max_new_tokens": 1}).swaps
    result.undo()
    opcost.accelerate(model, tokens[:, :-1], {"use_cache": False}, quantize="int4", tolerance=0.5)
    found = model(tokens[:, :-1], use_cache=False).logits[:, 5:]
    assert result.error == pytest.approx(distance(found, expected), rel=0.05)


@pytest.mark.parametrize("learn", ["add", "capture"])
@torch.no_grad()
def test_a_later_kind_of_call_is_quantised_alike(learn):
    model, x = mlp()
    result = opcost.accelerate(model, x, quantize="int4", tolerance=0.06, on_miss="capture")
    expected = model(x)
    if learn == "add":
        assert result.add(x.view(2, 4, 64)).quantization.wider == result.quantization.wider
    assert torch.equal(model(x.view(2, 4, 64)).view(8, 64), expected) and torch.equal(model(x), expected)
    assert not result.misses


@torch.no_grad()
def test_a_later_example_over_the_budget_changes_nothing():
    model, x = mlp()
    result = opcost.accelerate(model, x / 100, quantize="int4", tolerance=0.06)
    expected = model(x)
    added = result.add(100 * x.view(2, 4, 64))
    assert not added.swaps and "as they are quantised" in added.left[0].reason
    assert torch.equal(model(x), expected)


@needs_torch("2.14", "graphs on disk")
@torch.no_grad()
def test_a_restart_with_other_weights_chooses_again(tmp_path, monkeypatch):
    monkeypatch.setenv("OPCOST_CACHE", str(tmp_path / "cache"))
    x, results = torch.randn(16, 32), []
    for order in ([0, 1, 2, 3, 4], [0, 1, 2, 3, 4], [2, 1, 0, 3, 4]):
        torch.manual_seed(0)
        model = Branches()
        model.branches = nn.ModuleList(model.branches[at] for at in order)
        results.append(opcost.accelerate(model, x, quantize="int8"))
    assert [result.cached for result in results] == [False, True, True]
    assert [result.quantization.wider[0].module for result in results] == ["branches.2"] * 2 + ["branches.0"]


@torch.no_grad()
def test_convolutions_are_quantised_unless_they_are_narrow():
    sizes = [(3, 40, 3, 1, 1), (40, 48, 3, 2, 1), (48, 48, 3, 1, 48), (48, 70, 1, 1, 1)]
    layers = [nn.Conv2d(i, o, k, stride, k // 2, groups=groups) for i, o, k, stride, groups in sizes]
    model, x = (
        nn.Sequential(*(m for layer in layers for m in (layer, nn.ReLU()))).eval(),
        torch.randn(2, 3, 12, 12),
    )
    plain = copy.deepcopy(model)
    result = opcost.accelerate(model, x, quantize="int8")
    assert result.quantization.layers == 2
    for images in (x, torch.randn(3, 3, 9, 17)):
        assert 1e-4 < distance(model(images), plain(images)) < 0.02
    assert not result.misses


@torch.no_grad()
def test_the_compile_back_end_gives_the_same_results():
    model, x = mlp()
    found = torch.compile(model, backend="opcost", options={"quantize": "int8"})(x)
    opcost.accelerate(model, x, quantize="int8")
    assert torch.equal(found, model(x))


def test_the_compile_back_end_leaves_training_exact():
    model, x = mlp()
    compiled = torch.compile(model, backend="opcost", options={"quantize": "int4"})
    torch.testing.assert_close(compiled(x), model(x))


@torch.no_grad()
def test_without_quantize_the_error_is_that_of_rounding():
    result = opcost.accelerate(*mlp())
    assert result.error < 1e-5 and result.quantization is None


def test_the_command_saves_and_shows_the_error(tmp_path, monkeypatch):
    source = (
        "from torch import nn\ndef build():\n    return nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))"
    )
    (tmp_path / "net.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "opcost.profiling.profiler.profile_call",
        lambda call, **_: (opcost.count(call.model, call.args, call.kwargs), {}),
    )
    command = ModelCommand(model="net.py:build", inputs=["4x64"], quantize="int4", tolerance=0.06)
    report = command.profile(repeats=1, accelerate=True, remedies=False)
    for name in ("report.json", "report.html", "report.md"):
        report.save(name)
    loaded = opcost.load("report.json")
    assert loaded.accelerated == report.accelerated and len(loaded.accelerated.quantization.wider) == 1
    for text in (
        str(loaded),
        *((tmp_path / name).read_text("utf-8") for name in ("report.html", "report.md")),
    ):
        assert "Kept in int8" in text


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(64, 64, bias=False)
        nn.init.orthogonal_(self.fc.weight)

    def forward(self, x):
        return self.fc(x)


@torch.no_grad()
def test_a_loop_is_judged_by_its_result():
    model, x = Regressor(), torch.randn(8, 64)

    def roll_out(x):
        for _ in range(20):
            x = model(x)
        return x

    expected = roll_out(x)
    result = opcost.accelerate(roll_out, x, quantize="int8", tolerance=0.5)
    assert result.error == pytest.approx(distance(roll_out(x), expected), rel=1e-3)
    assert result.quantization.divergence is None


@torch.no_grad()
def test_the_last_of_many_modules_is_measured_and_found(monkeypatch):
    monkeypatch.setattr("opcost.acceleration.fidelity._MOST_BYTES", 100)
    stages, x = [nn.Sequential(nn.Linear(32, 32)) for _ in range(4)] + [Branches()], torch.randn(16, 32)

    def pipeline(x):
        for stage in stages:
            x = stage(x)
        return x

    expected = pipeline(x)
    result = opcost.accelerate(pipeline, x, quantize="int8")
    assert [layer.module for layer in result.quantization.wider] == ["Branches.branches.2"]
    assert distance(pipeline(x), expected) < 0.05


class Outputs(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.wide, self.fc, self.function = nn.Linear(64, 256), nn.Linear(64, 8), function

    def forward(self, x):
        return self.function(self.wide(x), self.fc(x), x)


@torch.no_grad()
def test_labels_count_beside_floats():
    model, x = Outputs(lambda y, _, x: (y.argmax(-1), x.mean(0))), torch.randn(400, 64)
    labels, _ = model(x)
    result = opcost.accelerate(model, x, quantize="int4", tolerance=0.5)
    assert result.error == (model(x)[0] != labels).sum().item() / 400 > 0.02


@torch.no_grad()
def test_a_narrow_layer_on_the_same_input_keeps_no_other_in_floats():
    model = Outputs(lambda y, z, _: {"y": y, "logits": z.expand(3, -1, -1)})
    result = opcost.accelerate(model, torch.randn(16, 64), quantize="int8")
    assert result.quantization.layers == 2 and result.quantization.bytes_after == result.frozen_bytes


@needs_torch("2.13", "Dynamo has to trace the fused encoder layer")
@torch.no_grad()
def test_the_sizes_are_those_of_the_distinct_weights():
    layer = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval()
    model.layers[1].linear1.weight = model.layers[0].linear1.weight
    found = opcost.accelerate(model, torch.randn(2, 9, 64), quantize="int8").quantization
    weights = [weight.numel() for weight in model.parameters() if weight.dim() == 2]
    assert (found.layers, found.bytes_before, found.bytes_after) == (
        7,
        4 * sum(weights),
        sum(weights) * 8.5 / 8,
    )


@torch.no_grad()
def test_a_copy_that_captures_keeps_the_wider_layers():
    model, x = Branches(), torch.randn(16, 32)
    expected = model(x[:1])
    result = opcost.accelerate(model, x, quantize="int8", on_miss="capture")
    assert distance(copy.deepcopy(model)(x[:1]), expected) < 0.05 and result.hits == 1
