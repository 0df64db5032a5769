"""A training plan on meta tensors, against closed formulas for a small Llama."""

import inspect
import json
from dataclasses import fields
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import opcost
from opcost.loaders.options import ModelOptions
from opcost.reports import units
from tests.cli.test_huggingface import LLAMA_PAIR, LLAMA_WEIGHTS, TEXT, folder
from tests.cli.test_serving import model_of
from tests.versions import needs_transformers_5

HEAD = 16 * 64
LAYERS = LLAMA_WEIGHTS - HEAD
PARAMS = LLAMA_WEIGHTS + HEAD + 5 * 16  # With the table of embeddings, and the norms.


@pytest.fixture
def count(cli):
    def count(*options, kind="llama", **changes):
        return cli.report("count", folder(kind, **changes), "--seq", 8, *options)

    return count


@pytest.mark.parametrize(("name", "states"), [("sgd-momentum", 1), ("AdamW", 2)])
def test_an_optimizer_adds_its_state_to_the_peak(count, name, states):
    deep = {"num_hidden_layers": 16}  # So that one tensor's temporaries are small beside the state.
    plain, report = count("--optimizer", "sgd", **deep), count("--optimizer", name, **deep)
    assert report.peak_bytes - plain.peak_bytes == pytest.approx(states * 4 * report.params, rel=0.05)
    assert report.macs == count("--backward", **deep).macs
    assert plain.optimizer.flops == 2 * plain.params < report.optimizer.flops


def test_checkpointing_recomputes_the_layers_and_saves_less(cli, count):
    plain, report = count("--backward"), count("--checkpointing")
    last_products = 2 * 16 * 32  # Recomputation stops once it has what the backward pass needs.
    assert (
        8 * (LAYERS - last_products) + 64 * LLAMA_PAIR
        <= report.recompute.macs
        <= 8 * LAYERS + 64 * LLAMA_PAIR
    )
    assert report.saved_bytes < plain.saved_bytes / 2
    blocks = cli.report("count", "demo", "--checkpointing", "--device", "meta").by_module()
    assert (
        all(blocks[f"blocks.{index}"].recompute.macs for index in range(4))
        and not blocks["head"].recompute.macs
    )


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_autocast_runs_products_in_16_bits_on_float32_weights(count, device):
    report = count("--autocast", "bf16", "--device", device)
    products = [e for e in report.by_module()["lm_head"].entries if e.cost.macs]
    assert [e.cost.bytes for e in products] == [2 * (8 * 16 + HEAD + 8 * 64)]
    assert report.setup.dtype == "float32"


def test_lora_trains_the_adapters_alone(count):
    report = count("--lora", 2, "--optimizer", "sgd")
    adapters = 2 * 2 * (2 * (16 + 16) + 2 * (16 + 8) + 3 * (16 + 32))
    assert (report.params, report.optimizer.flops) == (PARAMS + adapters, 2 * adapters)
    assert report.by_module()["lm_head"].backward.macs == 8 * HEAD  # The input's gradient, and no weight's.
    assert count("--lora", 2, "--weight-bits", 4).macs == report.macs


def test_fsdp_gives_one_ranks_traffic_and_state(count):
    whole, report = count("--optimizer", "sgd"), count("--fsdp", 4, "--optimizer", "sgd")
    assert (report.macs, report.causal_macs, report.params) == (whole.macs, whole.causal_macs, PARAMS)
    assert (report.optimizer.flops, report.setup.inputs) == (2 * PARAMS // 4, whole.setup.inputs)
    traffic = report.by_collective()
    assert traffic["reduce_scatter"].sent_bytes == 4 * PARAMS * 3 // 4
    # Each layer is gathered for both passes, and the rest once.
    assert traffic["all_gather"].sent_bytes == 4 * (PARAMS + LAYERS + 4 * 16) * 3 // 4
    mixed = count("--fsdp", 4, "--autocast", "bf16").by_collective()
    assert mixed["all_gather"].sent_bytes == traffic["all_gather"].sent_bytes // 2
    assert not dist.is_initialized()


def test_tp_splits_the_products_and_reduces_twice_a_layer(count):
    report = count("--tp", 2, num_key_value_heads=2)
    layers = LAYERS + 2 * 2 * 8 * 16
    assert report.by_module()["model.layers"].macs == (8 * layers + 64 * LLAMA_PAIR) // 2
    reductions = report.by_collective()["all_reduce"]
    assert (reductions.calls, reductions.bytes) == (4, 4 * 4 * 8 * 16)
    decoding = count("--tp", 2, "--decode", 1, num_key_value_heads=2)
    assert decoding.by_module()["model.layers"].macs == (layers + 9 * LLAMA_PAIR) // 2
    both = count("--tp", 2, "--fsdp", 2, "--optimizer", "adamw", "--checkpointing", num_key_value_heads=2)
    assert both.forward.macs == report.macs and both.uncounted == {}
    assert "With one tensor-parallel rank, every layer stays whole." in count("--tp", 1).setup.notes


@needs_transformers_5("in 4, experts are linear layers")
def test_tp_splits_each_expert(count):
    whole, part = (
        count("--backward", *more, kind="mixtral", num_key_value_heads=2) for more in ([], ["--tp", 2])
    )
    rows = [report.by_module()["model.layers.0.mlp.experts"] for report in (whole, part)]
    assert rows[0].macs == 2 * rows[1].macs == 3 * 8 * 2 * 3 * 16 * 32
    assert part.params == whole.params


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("llama", "--optimizer adamv", "did you mean"),
        ("llama", "--optimizer adamw --decode 2", "leave out --optimizer"),
        ("llama", "--autocast fp32", "use one of float16, bfloat16"),
        ("llama", "--weight-bits 3", "takes 8 or 4"),
        ("llama", "--weight-bits 4 --backward", "add --lora"),
        ("llama", "--tp 4", "doesn't divide the config's num_attention_heads of 2"),
        ("llama", "--ep 2", "no stacked experts"),
        ("llama", "--tp 2 --ep 3", "one has to divide the other"),
        ("llama", "--fsdp 3 --ep 2", "has to divide the 3 ranks"),
        ("llama", "--lora-targets q_proj", "add --lora"),
        ("llama", "--lora 2 --lora-targets q_prj", "did you mean q_proj"),
        ("llama", "--cache-dtype fp9", "use fp8"),
        ("llama", "--cache-dtype fp8 --backward", "is for serving"),
        ("llama", "--tokens 1e12", "as in --on h100"),
        ("llama", "--tokens lots --on h100", "such as 1e12"),
        ("llama", "--mfu 40 --on h100", "0.4 or 40%"),
        ("t5", "--chunked-loss", "for causal language models"),
        ("llama", "--fsdp 2 --device cpu", "count on meta tensors"),
        ("llama", "--fsdp 1000000", "the limit is 100,000"),
        ("gpt2", "--tp 2", "no tensor-parallel plan"),
    ],
)
def test_a_plan_that_cannot_be_gets_one_line(cli, kind, options, message):
    assert message in cli.error("count", folder(kind), *options.split())
    assert not dist.is_initialized()


def test_a_model_can_turn_autocast_off_by_its_inputs_device(cli):
    Path("net.py").write_text(
        "import torch\nclass Net(torch.nn.Linear):\n    def forward(self, x):\n"
        "        with torch.autocast(device_type=x.device.type, enabled=False):\n"
        "            return super().forward(x)\n"
        "def build():\n    return Net(4, 8, bias=False), torch.ones(2, 4)"
    )
    report = cli.report("count", "net.py:build", "--device", "meta", "--autocast", "bf16")
    assert report.bytes == 4 * (8 + 32 + 16)


def test_the_steady_steps_memory_has_each_kind(count):
    memory = count("--optimizer", "adamw", num_hidden_layers=16).memory
    params = PARAMS + 7 * (LAYERS + 4 * 16)
    assert memory["optimizer"] == pytest.approx(8 * params, rel=0.01)


def write_card():
    """So slow at reading that memory bounds every operator."""
    Path("card.json").write_text(json.dumps({"flops": 1e18, "bandwidth": 1e6, "memory": 1e9}))


def test_on_adds_a_bound_whose_tokens_are_those_generated(cli):
    write_card()
    options = ("count", folder("llama"), "--seq", 8, "--decode", 4, "--batch", 2, "--on", "card.json")
    text = cli.output(*options, "--json", "r.json")
    rate = units.rate(2 * 4 / (opcost.load("r.json").bytes / 1e6))
    assert "not a prediction" in text and f"at most {rate} tokens/s" in text
    assert f"{rate} tokens/s" in cli.output(*options, "--md", "-")
    assert "On NVIDIA H100" in cli.output("show", "r.json", "--on", "h100")
    assert "unknown device 'h1000'" in cli.error("count", "missing.py:build", "--on", "h1000")


def test_on_adds_columns_to_a_table(cli):
    write_card()
    options = ("--sweep", "batch=1,1000000", "--on", "card.json", "--json", "-")
    rows = json.loads(cli.output("count", folder("llama"), *options))["rows"]
    assert [row["on_card.json_fits"] for row in rows] == [True, False]
    alone = cli.report("count", "hf:llama").on("card.json")
    assert rows[0]["on_card.json_seconds"] == alone.seconds == pytest.approx(alone.bytes / 1e6)


def test_adapters_that_the_model_bypasses_get_a_note(cli, count):
    pytest.importorskip("peft")
    layer = ("torch.nn:TransformerEncoderLayer", "--set", "d_model=8", "--set", "nhead=2", "--input", "3x1x8")
    notes = cli.report("count", *layer, "--lora", 2).setup.notes
    assert any("1 layer with LoRA, such as self_attn.out_proj" in note for note in notes)
    assert not any("doesn't call" in note for note in count("--lora", 2).setup.notes)


@needs_transformers_5("in 4, the plan leaves the head whole")
def test_days_and_gpu_hours_are_the_whole_clusters(cli, count):
    report = count("--tp", 2, "--fsdp", 4, "--checkpointing", "--optimizer", "sgd", num_key_value_heads=2)
    card = opcost.Hardware("card", flops=1e9, bandwidth=1e15, interconnect=1e6)
    estimate = report.on(card, mfu=0.4, total_tokens=1e12)
    flops_a_token = 6 * (LLAMA_WEIGHTS + 2 * 2 * 8 * 16 + 8 * LLAMA_PAIR)  # Recomputation is no model FLOP.
    assert estimate.gpu_hours == pytest.approx(1e12 * flops_a_token / (0.4 * 1e9) / 3600, rel=1e-3)
    assert estimate.days == pytest.approx(estimate.gpu_hours / 8 / 24)
    assert estimate.traffic_seconds == report.sent_bytes / 1e6
    assert report.on(card, total_tokens=1e12).days == pytest.approx(1e12 / (4 * 8) * estimate.seconds / 86400)
    text = " ".join(
        cli.output("show", "saved.json", "--on", "h100", "--tokens", "1T", "--mfu", "40%").split()
    )
    days = units.whole_or_digits(report.on("h100", mfu=0.4, total_tokens=1e12).days)
    assert f"1.00 T tokens take {days} days on 8 devices" in text and "at 450 GB/s" in text


@pytest.mark.parametrize(
    ("dtype", "peak", "rate", "is_beyond_this_code"),
    [
        (torch.bfloat16, "float32 peak of 8.10", 8.1e12, False),
        (torch.float16, "float16 peak of 65.0", 65e12, True),
    ],
)
def test_an_mfu_names_its_peak_and_says_if_this_code_falls_short(dtype, peak, rate, is_beyond_this_code):
    x = torch.empty(4096, 4096, device="meta", dtype=dtype)
    estimate = opcost.count(lambda x: (x @ x).relu().relu().relu(), x).on("t4", mfu=0.9)
    text = " ".join(str(estimate).split())
    assert f"90% of the {peak} TFLOP/s, a step takes {units.duration(2 * 4096**3 / (0.9 * rate))}" in text
    assert ("This code is too slow for that MFU" in text) == is_beyond_this_code


def test_adapters_and_their_state_are_float32_in_a_16_bit_model(count):
    pytest.importorskip("peft")
    report = count("--lora", 2, "--lora-targets", "q_proj", "--dtype", "bf16", "--optimizer", "adamw")
    adapters = 2 * 2 * (16 + 16)
    assert report.memory.optimizer == pytest.approx(2 * 4 * adapters, abs=4 * 4)  # And four step counts.


@pytest.mark.parametrize("options", [{"mfu": 40}, {"mfu": "0.4"}, {"total_tokens": 0}, {"total_tokens": 1e9}])
def test_a_run_that_cannot_be_planned_is_an_error(options):
    with pytest.raises(opcost.OpcostError, match=r"mfu|tokens"):
        opcost.count(torch.nn.Linear(2, 2), torch.ones(1, 2)).on("h100", **options)


def test_a_step_moves_the_weights_and_the_optimizers_state_both_ways(count):
    assert count("--optimizer", "adamw").on("h100").bytes == pytest.approx(2 * 3 * 4 * PARAMS, rel=0.01)


def test_the_logits_show_as_the_spike_and_a_chunked_loss_removes_them(cli):
    model = folder("llama", vocab_size=5000, max_position_embeddings=4096)
    whole, chunked = (
        cli.report("count", model, "--seq", 4096, more) for more in ("--backward", "--chunked-loss")
    )
    for report, rows in ((whole, 4096), (chunked, 1024)):
        top = report.largest_tensors[0]
        assert (top.bytes, top.shape.split("x")[-2:]) == (4 * rows * 5000, [str(rows), "5000"])
        assert sum(tensor.bytes for tensor in report.largest_tensors) <= report.peak_bytes
    assert "lm_head" in {tensor.module for tensor in whole.largest_tensors}
    assert "Largest tensors at the peak" in str(whole)
    assert (chunked.forward.macs, chunked.backward.macs) == (whole.forward.macs, whole.backward.macs)
    assert chunked.peak_bytes < whole.peak_bytes / 3


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_chunked_loss_has_the_plain_ones_value_and_gradients(cli, monkeypatch, kind):
    monkeypatch.setattr("opcost.loaders.huggingface.chunked_loss._TOKENS", 5)
    results = []
    for is_chunked in (False, True):
        model, _, inputs = opcost.build(
            folder(kind), seq=8, batch=2, device="cpu", backward=True, chunked_loss=is_chunked
        )
        loss = model.eval()(**inputs).loss
        results.append((loss, torch.autograd.grad(3 * loss, list(model.parameters()))))
    torch.testing.assert_close(*results)


def test_a_chunked_loss_finds_a_body_that_transformers_misnames(cli):
    model = model_of("llama4_text", **TEXT, num_local_experts=2, intermediate_size_mlp=32, head_dim=8)
    whole, chunked = (cli.report("count", model, more).macs for more in ("--backward", "--chunked-loss"))
    assert whole == chunked


def test_adamw8bit_keeps_a_byte_for_each_moment(count):
    report = count("--optimizer", "adamw8bit", hidden_size=128, intermediate_size=128, vocab_size=128)
    norms = 5 * 128  # Small tensors keep float32 moments.
    assert report.memory.optimizer == (report.params - norms) * 2 * (1 + 4 / 256) + 8 * norms
    assert report.uncounted == {} and report.optimizer.flops == 22 * report.params


def test_lora_targets_choose_the_layers(count):
    report = count("--lora", 2, "--lora-targets", "q_proj, v_proj", "--lora-targets", "lm_head")
    assert report.trainable_params == 2 * (2 * (16 + 16 + 16 + 8) + 16 + 64)
    split = count("--lora", 2, "--tp", 2, num_key_value_heads=2)
    assert split.trainable_params == count("--lora", 2, num_key_value_heads=2).trainable_params


@needs_transformers_5("in 4, experts are linear layers")
def test_each_expert_has_adapters_of_which_a_token_uses_its_own(count):
    plain, report = count("--backward", kind="mixtral"), count("--lora", 2, kind="mixtral")
    attention, experts = 2 * 2 * (32 + 24 + 24 + 32), 2 * 4 * (4 * (16 + 64) + 2 * (32 + 16))
    assert report.trainable_params == attention + experts
    assert report.active_params == plain.active_params + attention + experts // 2
    least = sum(sum(work.macs.values()) for work in report.least_work if ".experts" in work.module)
    assert least == 2 * 2 * 8 * 2 * 3 * 16 * 32  # Frozen experts need no gradient, and no merged copy.


def test_build_takes_every_option_of_the_model():
    renamed = {"inputs": "input", "settings": "set"}
    options = {renamed.get(field.name, field.name) for field in fields(ModelOptions)}
    assert options == inspect.signature(opcost.build).parameters.keys() - {"name"}


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "adamw", "fsdp": 2, "tp": 2, "chunked_loss": True},
        {"optimizer": "adamw8bit", "lora": 2, "lora_targets": "q_proj", "weight_bits": 4, "fsdp": 2},
        {"decode": 2, "cache_dtype": "fp8", "tp": 2},
    ],
)
def test_a_built_model_counts_as_the_command_does_each_time(count, options):
    flags = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in options.items()
    ]
    expected = count(*flags)
    built = opcost.build("hf:llama", seq=8, **options)
    for _ in range(2):
        with torch.no_grad():
            report = opcost.count(*built)
        assert not dist.is_initialized()
        for figure in ("macs", "flops", "params", "sent_bytes", "peak_bytes", "cache"):
            assert getattr(report, figure) == getattr(expected, figure), figure
