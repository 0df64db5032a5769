"""Each quantisation format's size, against a formula for a small model."""

import json
from pathlib import Path

import pytest

import opcost
from tests.cli.test_configs import rewrite
from tests.cli.test_huggingface import folder
from tests.versions import needs_transformers_5

WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_key_value_heads": 2, "dtype": "bfloat16"}
# The weights of two layers, and the numbers of their matrices, outputs and inputs.
ATTENTION, MLP, HEAD = 2 * 4 * 256**2, 2 * 3 * 256 * 512, 64 * 256
LINEAR, MATRICES, OUTPUTS, INPUTS = ATTENTION + MLP, 14, 2 * (5 * 256 + 2 * 512), 2 * (6 * 256 + 512)
EXPERTS, ROUTERS = 4 * MLP, 2 * 4 * 256
NVFP4, MXFP4 = 1 / 2 + 1 / 16, 1 / 2 + 1 / 32
FP4_WEIGHTS = {"num_bits": 4, "type": "float", "group_size": 16}

stacked = needs_transformers_5("in 4, experts are linear layers")


def saved_bytes(cli, kind, settings, *options, beside=None):
    """What the settings take off the weights' size, with the quantised report."""
    model = folder(kind, **WIDE)
    dense = cli.report("count", model, "--seq", 1, *options)
    if settings:
        rewrite(kind, quantization_config=settings)
    if beside:
        Path(kind, "hf_quant_config.json").write_text(json.dumps({"quantization": beside}))
    packed = cli.report("count", model, "--seq", 1, *options)
    assert (packed.macs, packed.params) == (dense.macs, dense.params)
    return dense.memory.weights - packed.memory.weights, dense, packed


def tensors(*groups, **more):
    config_groups = {str(at): {"targets": targets, "weights": w} for at, (targets, w) in enumerate(groups)}
    return {
        "quant_method": "compressed-tensors",
        "config_groups": config_groups,
        "ignore": ["lm_head"],
        **more,
    }


@pytest.mark.parametrize(
    ("settings", "weights", "stored"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, LINEAR, LINEAR * (1 / 2 + 4 / 64)),
        ({"load_in_8bit": True}, LINEAR, LINEAR + 4 * OUTPUTS),
        (
            {"load_in_4bit": True, "llm_int8_skip_modules": ["mlp"]},
            ATTENTION + HEAD,
            (ATTENTION + HEAD) * 9 / 16,
        ),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, LINEAR, LINEAR * (1 / 2 + 2.5 / 128)),
        (
            {"quant_method": "gptq", "bits": 4, "group_size": -1},
            LINEAR,
            LINEAR / 2 + 2.5 * OUTPUTS + 4 * INPUTS,
        ),
        (
            {"quant_method": "gptq", "bits": 8, "group_size": 64, "dynamic": {"-:.*mlp.*": {}}},
            ATTENTION,
            ATTENTION * (1 + 3 / 64) + 4 * 8 * 256,
        ),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, LINEAR, LINEAR * (1 + 4 / 128**2)),
        ({"quant_method": "fp8", "ignored_layers": ["model.layers.*.self_attn"]}, MLP, MLP + 4 * 6),
        (tensors((["Linear"], {"num_bits": 8, "strategy": "channel"})), LINEAR, LINEAR + 2 * OUTPUTS),
        (tensors((["Linear"], {"num_bits": 8, "type": "float"})), LINEAR, LINEAR + 2 * MATRICES),
        (
            tensors((["Linear"], {"num_bits": 4, "group_size": 32, "symmetric": False})),
            LINEAR,
            LINEAR * (1 / 2 + 2.5 / 32),
        ),
        (
            tensors((["Linear"], {"num_bits": 4, "group_size": 128, "actorder": "group"})),
            LINEAR,
            LINEAR * (1 / 2 + 2 / 128) + 4 * INPUTS,
        ),
        (  # An expression comes before a class, whichever group is first.
            tensors((["Linear"], {"num_bits": 8, "type": "float"}), (["re:.*mlp.*"], FP4_WEIGHTS)),
            LINEAR,
            ATTENTION + 2 * 8 + MLP * NVFP4,
        ),
        (
            tensors((["Linear"], FP4_WEIGHTS), ignore=["re:.*self_attn"]),
            MLP + HEAD,
            (MLP + HEAD) * NVFP4,
        ),
        (
            {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["model.layers.*.self_attn*"]},
            MLP,
            MLP * NVFP4,
        ),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {
                    "lm_head": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
                    "model.layers.1.self_attn.q_proj": {"quant_algo": "FP8"},
                },
            },
            HEAD + 256**2,
            HEAD * NVFP4 + 256**2 + 4,
        ),
    ],
)
def test_weights_count_at_their_stored_size(cli, settings, weights, stored):
    saved, dense, packed = saved_bytes(cli, "llama", settings)
    assert saved == 2 * weights - stored
    assert dense.bytes - packed.bytes == pytest.approx(saved, abs=2 * OUTPUTS)  # An element for each row.
    assert any("with their scales" in note for note in packed.setup.size_notes)


@stacked
@pytest.mark.parametrize(
    ("settings", "saved"),
    [
        ({"load_in_4bit": True}, ATTENTION * (2 - 9 / 16)),  # It replaces linear layers alone.
        ({"quant_method": "mxfp4"}, EXPERTS * (2 - MXFP4)),
        (
            {
                "quant_method": "fp8",
                "weight_block_size": [64, 64],
                "scale_fmt": "ue8m0",
                "expert_dtype": "fp4",
            },
            ATTENTION * (1 - 1 / 64**2) + EXPERTS * (2 - MXFP4),
        ),
        # The checkpoint's names, which transformers changes as it loads.
        (tensors((["re:.*block_sparse_moe.experts.*w[123]$"], FP4_WEIGHTS)), EXPERTS * (2 - NVFP4)),
        (
            {"quant_method": "awq", "bits": 4, "modules_to_not_convert": ["gate"]},
            (ATTENTION + EXPERTS) * (1.5 - 2.5 / 128),
        ),
    ],
)
def test_each_format_has_its_own_rule_for_experts(cli, settings, saved):
    assert saved_bytes(cli, "mixtral", settings)[0] == saved


def test_a_file_beside_the_config_quantises_weights_and_cache(cli):
    beside = {
        "quant_algo": "NVFP4",
        "kv_cache_quant_algo": "FP8",
        "exclude_modules": ["*.mlp.gate", "lm_head"],
    }
    saved, dense, packed = saved_bytes(cli, "llama", None, beside=beside)
    assert saved == LINEAR * (2 - NVFP4)
    assert (packed.cache.dtype, packed.cache.bytes_per_token) == ("float8", dense.cache.bytes_per_token // 2)
    assert cli.report("count", "hf:llama", "--cache-dtype", "bf16").cache.dtype == "bfloat16"


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"quant_method": "novel"}, []),
        ({"quant_method": "modelopt", "quant_algo": "W2_NOVEL"}, []),
        ({"quant_method": "awq", "bits": 4, "group_size": "many"}, []),
        (tensors((["re:("], FP4_WEIGHTS)), []),
        (tensors((["no_such_layer"], FP4_WEIGHTS)), []),
        ({"load_in_4bit": True}, ["--backward"]),
    ],
)
def test_a_full_size_has_a_note_beside_it_and_in_the_answer(cli, settings, options):
    model = folder("llama")
    rewrite("llama", quantization_config=settings)
    report = cli.report("count", model, *options)
    text = " ".join(str(report).split())
    assert "full size" in text[text.index("Memory") : text.index("LlamaForCausalLM built")]
    assert any("full size" in note for note in report.on("h100").notes)


def test_weight_bits_shrinks_experts_too(cli):
    model = folder("mixtral", **WIDE)
    dense, packed = (cli.report("count", model, "--seq", 4, *more) for more in ([], ["--weight-bits", 4]))
    saved = dense.memory.weights - packed.memory.weights
    assert saved == pytest.approx((ATTENTION + EXPERTS) * (2 - 1 / 2 - 2 / 128), abs=2 * ROUTERS)


def test_each_tensor_parallel_rank_has_its_share_of_the_quantised_weights(cli):
    saved, _, packed = saved_bytes(
        cli, "llama", {"quant_method": "fp8", "weight_block_size": [64, 64]}, "--tp", 2
    )
    assert saved == LINEAR * (1 - 4 / 64**2) / 2
    assert packed.on("h100").dtypes == ["float8", "bfloat16"]


def test_fsdp_shards_and_gathers_quantised_weights_at_their_stored_size(cli):
    model = folder("llama", **WIDE | {"num_hidden_layers": 8})
    options = ("count", model, "--seq", 1, "--lora", 1, "--fsdp", 4)
    dense, packed = cli.report(*options), cli.report(*options, "--weight-bits", 4)
    layer, stored = LINEAR // 2, LINEAR // 2 * (1 / 2 + 2 / 128)
    assert (packed.macs, packed.params) == (dense.macs, dense.params)
    # Each layer is gathered for both passes, but the last is still there for its backward pass.
    assert dense.sent_bytes - packed.sent_bytes == (16 * 2 * layer - 15 * stored) * 3 / 4
    most = max(sample.use.weights for sample in packed.memory_samples)
    assert 8 * stored / 4 + stored < most < 8 * stored / 4 + 2 * stored


@stacked
def test_modelopt_leaves_the_rest_of_an_fp8_checkpoint_as_it_was(cli):
    experts = {f"model.layers.{layer}.block_sparse_moe.experts": {"quant_algo": "NVFP4"} for layer in (0, 1)}
    settings = {"quant_method": "fp8", "weight_block_size": [64, 64], "ignore": ["*.self_attn.*"]}
    settings |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": experts}
    assert saved_bytes(cli, "mixtral", settings)[0] == ATTENTION * (1 - 4 / 64**2) + EXPERTS * (2 - NVFP4)


def test_the_file_beside_a_modelopt_config_gives_only_the_cache_dtype(cli):
    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["*self_attn*"]}
    beside = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}
    saved, _, packed = saved_bytes(cli, "llama", settings, beside=beside)
    assert (saved, packed.cache.dtype) == (MLP * (2 - NVFP4), "float8")


@pytest.mark.parametrize("key", ["quantization", "quant_config"])
def test_settings_may_be_under_another_key(cli, key):
    model = folder("llama", **WIDE)
    dense = cli.report("count", model, "--seq", 1)
    rewrite("llama", **{key: {"bits": 4, "group_size": 64}})
    packed = cli.report("count", model, "--seq", 1)
    assert dense.memory.weights - packed.memory.weights == LINEAR * (2 - 1 / 2 - 2 / 64)


def test_a_full_size_has_its_note_in_python_too(cli):
    model = folder("llama")
    rewrite("llama", quantization_config={"quant_method": "novel"})
    report = opcost.count(*opcost.build(model, seq=4))
    assert "full size" in " ".join(str(report).split()) and "full size" in report.on("h100").notes[1]


@pytest.mark.parametrize("serving", [[], ["--decode", 2]])
def test_fsdp_serves_quantised_weights(cli, serving):
    options = ("count", folder("llama", **WIDE), "--seq", 4, "--weight-bits", 8, *serving)
    whole, part = cli.report(*options), cli.report(*options, "--fsdp", 4)
    assert (part.macs, part.cache.bytes, part.backward.calls) == (whole.macs, whole.cache.bytes, 0)
    blocks, rest = LINEAR + 2 * OUTPUTS + 2 * 4 * 256, 2 * (2 * HEAD + 256)
    # FSDP2 keeps the embeddings and the head, once the prompt has gathered them.
    assert part.sent_bytes == (2 * blocks if serving else blocks + rest) * 3 / 4
