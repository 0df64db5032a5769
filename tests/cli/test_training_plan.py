"""A training plan on meta tensors, against closed formulas for a small Llama."""

import json
from pathlib import Path

import pytest
import torch.distributed as dist
import transformers

import opcost
from opcost.reports import units
from tests.cli.test_huggingface import LLAMA_PAIR, LLAMA_WEIGHTS, folder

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


@pytest.mark.skipif(transformers.__version__ < "5", reason="its experts are linear layers")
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
        ("llama", "--tp 2", "doesn't divide the config's num_key_value_heads of 1"),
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
    assert rows[0]["on_card.json_seconds"] == pytest.approx(rows[0]["bytes"] / 1e6)


def test_adapters_that_the_model_bypasses_get_a_note(cli, count):
    pytest.importorskip("peft")
    layer = ("torch.nn:TransformerEncoderLayer", "--set", "d_model=8", "--set", "nhead=2", "--input", "3x1x8")
    notes = cli.report("count", *layer, "--lora", 2).setup.notes
    assert any("1 layer with LoRA, such as self_attn.out_proj" in note for note in notes)
    assert not any("doesn't call" in note for note in count("--lora", 2).setup.notes)
